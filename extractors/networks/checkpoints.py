"""Find a network's weights in a checkpoint, and make sure that they fill it."""

import argparse
import pickle
import re
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Mapping
from datetime import date, datetime, timedelta
from pathlib import Path, PurePosixPath, PureWindowsPath
from types import SimpleNamespace
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from extractors.networks.architectures import Architecture

_TIMM_ORDER = ("state_dict_ema", "model_ema", "state_dict", "model")
_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|module)\.")  # of torch.compile and DataParallel
# Plain data that scripts save beside the weights: options, scores, and a generator's state.
_DATA: list[Any] = [
    argparse.Namespace,
    SimpleNamespace,
    *(defaultdict, deque, dict, float, int, list, range, date, datetime, timedelta),
    np.ndarray,
    np.dtype,
    *{type(np.dtype(code)) for code in "?bBhHiIlLqQefdUO"},
    *(
        (rebuild, f"numpy.{core}.multiarray.{rebuild.__name__}")  # type: ignore[union-attr]
        for rebuild in (np.float64().__reduce__()[0], np.empty(0).__reduce__()[0])
        for core in ("core", "_core")
    ),
    *(
        (kind, f"{module}.{kind.__name__.removeprefix('Pure')}")
        for kind in (PurePosixPath, PureWindowsPath)
        for module in ("pathlib", "pathlib._local")
    ),
]


def weights_in(folder: Path) -> Path:
    """The weights file of a model's folder."""
    for pattern in ("model.safetensors", "pytorch_model.bin", "*.safetensors", "*.pth", "*.bin"):
        if len(files := list(folder.glob(pattern))) == 1:
            return files[0]
    raise FileNotFoundError(f"{folder} has no model.safetensors. Name its file with weights=.")


def load_into_module(network: nn.Module, file: Path) -> None:
    tensors = _read(file)
    weights = _select(tensors, network) or tensors
    _refuse_extra_layers(network, weights)
    _refuse_missing_layers(network.load_state_dict(weights, strict=False).missing_keys)


def build_loaded(architecture: Architecture, image_size: int, file: Path | None) -> nn.Module:
    """Build a network from ``file``, or from the hub. timm adapts other sizes and key names."""
    blank = architecture.build(image_size)
    source: dict[str, Any] = {"num_classes": 1}  # not the network's 0, so timm drops a classifier
    if file:
        source |= {"source": None, "file": str(file), "custom_load": file.suffix == ".npz"}
    if file and file.suffix != ".npz" and (weights := _select(_read(file), blank)):
        _refuse_extra_layers(blank, weights)
        source["state_dict"] = weights
    network = architecture.build(image_size, source=source)
    # timm loads leniently and does not tell what it skipped, but every write to a tensor counts.
    before, after = _learned(blank), _learned(network)
    _refuse_missing_layers([key for key in before if after[key]._version <= before[key]._version])
    return network


def _learned(network: nn.Module) -> dict[str, Tensor]:
    statistics = {key: values for key, values in network.named_buffers() if "running_" in key}
    return dict(network.named_parameters()) | statistics


def _read(file: Path) -> dict[str, Tensor]:
    """Give every tensor in the file, under the keys that lead to it, joined by dots."""
    if file.suffix == ".safetensors":
        return safetensors.torch.load_file(file)
    try:
        with torch.serialization.safe_globals(_DATA):
            return dict(_flatten(torch.load(file, map_location="cpu", weights_only=True)))
    except pickle.UnpicklingError as error:
        raise ValueError(
            "it is damaged, or holds Python objects that could run code. If you trust it, load it "
            "yourself and save the model's state_dict() alone"
        ) from error


def _flatten(content: Any, prefix: str = "") -> Iterator[tuple[str, Tensor]]:
    if isinstance(content, Tensor):
        yield prefix[:-1], content
    elif isinstance(content, Mapping | list | tuple):
        for key, part in content.items() if isinstance(content, Mapping) else enumerate(content):
            yield from _flatten(part, f"{prefix}{key}.")


def _select(tensors: dict[str, Tensor], network: nn.Module) -> dict[str, Tensor]:
    """Take the tensors under the prefix that fits the network's names. Empty if none does."""
    names = {_WRAPPERS.sub("", name): name for name in network.state_dict()}
    groups: dict[str, dict[str, Tensor]] = defaultdict(dict)
    matches: Counter[str] = Counter()
    for key, values in tensors.items():
        parts = _WRAPPERS.sub("", key).split(".")
        for depth in range(len(parts)):
            prefix, name = ".".join(parts[:depth]), ".".join(parts[depth:])
            groups[prefix][names.get(name, name)] = values
            matches[prefix] += name in names
    fitting = [prefix for prefix, count in matches.items() if 2 * count > len(names)]
    if not fitting:
        return {}

    def rank(prefix: str) -> tuple[bool, int, bool]:
        top = prefix.partition(".")[0]
        place = _TIMM_ORDER.index(top) if top in _TIMM_ORDER else len(_TIMM_ORDER)
        is_average = bool(re.search(r"(?<![a-z])ema(?![a-z])", prefix.lower()))
        return matches[prefix] < 0.8 * max(matches.values()), place, not is_average

    best, *rivals = [prefix for prefix in fitting if rank(prefix) == min(map(rank, fitting))]
    for rival in rivals:
        shared = groups[best].keys() & groups[rival].keys()
        if not all(torch.equal(groups[best][name], groups[rival][name]) for name in shared):
            raise ValueError(
                f"it holds several networks, under {best!r} and {rival!r}. Save the state_dict() "
                "of the one that you want alone"
            )
    return groups[best]


def _refuse_missing_layers(missing: list[str]) -> None:
    if missing:
        raise ValueError(f"it lacks {len(missing)} of the tensors, such as {missing[0]}")


def _refuse_extra_layers(network: nn.Module, weights: dict[str, Tensor]) -> None:
    """A deeper or adapted network would fill this one. Only its heads may be left over."""
    own = network.state_dict().keys()
    if not _learned(network).keys() <= weights.keys():
        return  # other names, which timm may translate
    heads = getattr(network, "pretrained_cfg", {}).get("classifier") or ()
    body = {name.partition(".")[0] for name in own}
    body -= {name.partition(".")[0] for name in ([heads] if isinstance(heads, str) else heads)}
    extra = [
        name
        for name in weights
        if name not in own
        and name.partition(".")[0] in body
        and re.search("weight|gamma|lora", name)
    ]
    if extra:
        raise ValueError(f"it has {len(extra)} tensors of another network, such as {extra[0]}")
