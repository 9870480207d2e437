"""Build a backbone from a timm name or a module, and load its weights once."""

import copy
import difflib
import functools
from numbers import Integral
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import nn
lazy import timm
lazy from timm.models import load_state_dict

from extractors.networks.backbone import Backbone, Preprocessing
from extractors.reading.images import digest
from extractors.runtime.repeatable import seeded

type Weights = str | PathLike[str] | None

MAX_IMAGE_SIZE = 2048
_UNUSUAL_SEED = 0x5EEDC0DE  # no user's weights file holds this seed's initial values


def load_backbone(
    backbone: str | nn.Module, weights: Weights, image_size: int, seed: int
) -> Backbone:
    """Give the frozen backbone that an extractor's parameters describe.

    Named backbones are shared between callers, so whoever trains one must copy it first.
    """
    image_size = _checked_size(image_size)
    file = None if weights is None or weights == "pretrained" else _weights_file(weights)
    if isinstance(backbone, nn.Module):
        return _from_module(backbone, file, image_size)
    if not isinstance(backbone, str):
        raise TypeError(f"backbone must be a timm name or a torch.nn.Module, got {backbone!r}.")
    if file:
        return _from_file(backbone, image_size, file, digest(file))
    return _from_name(backbone, image_size, seed if weights is None else None)


def build_network(name: str, image_size: int, seed: int = 0, **options: Any) -> nn.Module:
    """Create a timm network without its classifier; with random weights unless told otherwise."""
    if ":" not in name and not timm.is_model(name):
        close = difflib.get_close_matches(name.partition(".")[0], timm.list_models(), n=3)
        hint = f"Did you mean {' or '.join(map(repr, close))}?" if close else ""
        raise ValueError(f"backbone={name!r} is not in timm.list_models(). {hint}")
    config = timm.get_pretrained_cfg(name) if ":" not in name else None
    if config is not None and config.fixed_input_size:
        options["img_size"] = image_size
    with seeded(seed):
        return timm.create_model(name, num_classes=0, **options)


def is_built_in(name: str | None) -> bool:
    """Whether timm can build ``name`` from its own code, without asking a hub."""
    return name is not None and ":" not in name and timm.is_model(name)


def restore_backbone(state: dict[str, Any]) -> Backbone:
    """Undo :meth:`Backbone.state`, offline and without trusting ``state``.

    A missing key has the value that applied before the key existed.
    """
    architecture, weights = state["architecture"], state["weights"]
    if not is_built_in(architecture):
        raise ValueError(f"this version of timm has no {architecture!r}")
    preprocessing = Preprocessing(**{"managed_colours": False} | state["preprocessing"])
    family = architecture.partition(".")[0]  # the tag names weights, and timm may retire it
    size = _checked_size(preprocessing.image_size)
    with torch.device("meta"):
        expected = build_network(family, size).state_dict()
    if {k: v.shape for k, v in expected.items()} != {k: v.shape for k, v in weights.items()}:
        raise ValueError(f"the weights are not those of {family!r}")
    network = build_network(family, size)
    network.load_state_dict(weights)
    return Backbone(network, preprocessing, architecture)


def _checked_size(size: Any) -> int:
    if not isinstance(size, Integral) or not 8 <= int(size) <= MAX_IMAGE_SIZE:
        raise ValueError(f"image_size must be an integer from 8 to {MAX_IMAGE_SIZE}, got {size!r}.")
    return int(size)


def _weights_file(weights: Any) -> Path:
    if not isinstance(weights, str | PathLike):
        raise TypeError(f"weights must be 'pretrained', a file or None, got {weights!r}.")
    file = Path(weights).expanduser().absolute()
    if not file.is_file():
        raise FileNotFoundError(
            f"weights={str(weights)!r} is not a file. Give a weights file, 'pretrained' or None."
        )
    return file


@functools.lru_cache(maxsize=4)
def _from_name(name: str, image_size: int, seed: int | None) -> Backbone:
    """Random weights from ``seed``, or the published ones if it is None."""
    if seed is not None:
        return _wrap(build_network(name, image_size, seed), image_size, name)
    try:
        network = build_network(name, image_size, pretrained=True)
    except Exception as error:  # the hub, its HTTP client and timm each raise their own kinds
        build_network(name, image_size)  # a bad name or size is reported as itself
        raise OSError(
            f"The pretrained weights of {name!r} could not be downloaded. Download them elsewhere "
            "and pass weights='path/to/file', or choose another backbone: RegionFeatures() and "
            f"GlobalFeatures() default to DINOv2. ({type(error).__name__}: {_gist(error)})"
        ) from error
    return _wrap(network, image_size, name)


@functools.lru_cache(maxsize=4)
def _from_file(name: str, image_size: int, file: Path, content: str) -> Backbone:
    initial = build_network(name, image_size, _UNUSUAL_SEED).state_dict()
    source = {"file": str(file), "custom_load": file.suffix == ".npz"}
    try:
        network = build_network(
            name, image_size, _UNUSUAL_SEED, pretrained=True, pretrained_cfg_overlay=source
        )
    except Exception as error:
        raise ValueError(f"{file} does not hold weights for {name!r}: {_gist(error)}") from error
    # timm drops the classifier by loading leniently, which would leave missing layers random.
    missing = [
        key
        for key, values in network.named_parameters()
        if values.min() < values.max() and torch.equal(values, initial[key])
    ]
    if missing:
        raise ValueError(
            f"{file} does not hold weights for {name!r}: it lacks {len(missing)} of the layers, "
            f"such as {missing[0]}."
        )
    return _wrap(network, image_size, name)


def _from_module(module: nn.Module, file: Path | None, image_size: int) -> Backbone:
    with torch.no_grad():  # or a TorchScript module's copied weights would not be leaves
        network = copy.deepcopy(module)
    if file:
        try:
            network.load_state_dict(load_state_dict(str(file)))
        except Exception as error:
            raise ValueError(f"{file} does not hold this module's weights: {error}") from error
    return _wrap(network, image_size, None)


def _wrap(network: nn.Module, image_size: int, name: str | None) -> Backbone:
    config = getattr(network, "pretrained_cfg", {})
    known = {key: config[key] for key in ("mean", "std", "interpolation") if key in config}
    try:
        return Backbone(network, Preprocessing(image_size, **known), name)
    except (RuntimeError, AssertionError) as error:
        raise ValueError(
            f"The backbone cannot take RGB images of image_size={image_size}: {_gist(error)}"
        ) from error


def _gist(error: Exception) -> str:
    return " ".join(str(error).split())[:300]
