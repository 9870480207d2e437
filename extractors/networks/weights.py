"""Build a backbone from a timm name, a module or a saved state, and load its weights once."""

import copy
import functools
import itertools
import re
from collections.abc import Callable
from numbers import Integral
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode

from extractors.networks.architectures import (
    Architecture,
    gist,
    is_built_in,
    resolve,
    unsafe_arguments,
)
from extractors.networks.backbone import Backbone, Preprocessing
from extractors.networks.checkpoints import build_loaded, load_into_module, weights_in
from extractors.networks.outputs import Reading
from extractors.networks.texture import TextureSource
from extractors.reading.images import digest

type Weights = str | PathLike[str] | None

MAX_IMAGE_SIZE = 2048
_MAX_DERIVED_VALUES = 2**29  # in buffers that no file holds, such as tables of relative positions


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
    architecture = resolve(backbone, file)
    if backbone.startswith("local-dir:") and weights == "pretrained":
        file = weights_in(Path(backbone.partition(":")[2]).expanduser())
    if file:
        return _from_file(architecture, image_size, file, digest(file))
    return _from_name(architecture, image_size, seed if weights is None else None)


def restore_backbone(state: dict[str, Any]) -> Backbone:
    """Undo :meth:`Backbone.state`, offline and without trusting ``state``."""
    name, arguments, weights = state["architecture"], state["arguments"], state["weights"]
    if not is_built_in(name):
        raise ValueError(f"this version of timm has no {name!r}")
    if unsafe := unsafe_arguments(arguments):
        raise ValueError(f"a network is not built with the arguments {unsafe}")
    preprocessing = Preprocessing(**state["preprocessing"])
    size = _checked_size(preprocessing.image_size)
    family = Architecture(name.partition(".")[0], arguments)  # timm may retire a tag
    origin = Architecture(name, arguments, state["hub_name"])
    try:
        with _Unfilled():
            _check_shapes(family, size, weights)
            network = family.build(size)
        network.load_state_dict(weights)
        reading = state["reading"] and Reading(**state["reading"])
        texture = state["texture"] and TextureSource(**state["texture"])
        return Backbone(network, preprocessing, origin, reading or "plain", texture)
    except Exception as error:  # timm checks few of its arguments
        raise ValueError(f"its backbone is no {family.name!r}: {gist(error)}") from error


class _Unfilled(TorchFunctionMode):
    """Skips the random start of parameters that are about to be loaded: most of a build's time."""

    FILLS = re.compile(r"(\w*(uniform|normal)|erfinv|mul|add|clamp)_")

    def __torch_function__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        kwargs = kwargs or {}
        target = args[0] if args else kwargs.get("tensor")
        is_spare = isinstance(target, nn.Parameter) or getattr(target, "is_meta", False)
        if is_spare and self.FILLS.fullmatch(getattr(func, "__name__", "")):
            return target
        return func(*args, **kwargs)


def _check_shapes(architecture: Architecture, image_size: int, weights: dict[str, Tensor]) -> None:
    made = itertools.count()

    def limit_layers(module: nn.Module, name: str, values: Tensor | None) -> None:
        if values is not None and values.is_meta and next(made) > 4 * len(weights) + 100:
            raise ValueError("it has too few tensors")

    with torch.device("meta"), register_module_parameter_registration_hook(limit_layers):
        network = architecture.build(image_size)
    expected, found = (
        {k: v.shape for k, v in it.items()} for it in (network.state_dict(), weights)
    )
    if wrong := expected.items() ^ found.items():
        raise ValueError(f"the tensor {min(wrong)[0]} does not fit")
    if sum(values.numel() for values in network.buffers()) > _MAX_DERIVED_VALUES:
        raise ValueError("its buffers are too large")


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
def _from_name(architecture: Architecture, image_size: int, seed: int | None) -> Backbone:
    """Random weights from ``seed``, or the published ones if it is None."""
    if seed is not None:
        return _wrap(_random_network(architecture, image_size, seed), image_size, architecture)
    try:
        if architecture.hub_name:  # anyone may publish there, so it is checked as a file is
            network = build_loaded(architecture, image_size, None)
        else:
            network = architecture.build(image_size, source={})
    except Exception as error:  # the hub, its HTTP client and timm each raise their own kinds
        _random_network(architecture, image_size)  # a bad size is reported as itself
        name, config = architecture.hub_name or architecture.name, architecture.config()
        repository = config.get("hf_hub_id")
        place = f"{repository} on the Hugging Face Hub" if repository else config.get("url")
        if not place:
            raise OSError(
                f"timm has no pretrained weights for {name!r}. Pass weights='path/to/file', or "
                "choose one of timm.list_pretrained()."
            ) from error
        raise OSError(
            f"The pretrained weights of {name!r} could not be loaded from {place}. Download them "
            "elsewhere and pass weights='path/to/file', or choose another backbone: "
            "RegionFeatures() and GlobalFeatures() default to DINOv2. "
            f"({type(error).__name__}: {gist(error)})"
        ) from error
    return _wrap(network, image_size, architecture)


@functools.lru_cache(maxsize=4)
def _from_file(architecture: Architecture, image_size: int, file: Path, content: str) -> Backbone:
    try:
        network = build_loaded(architecture, image_size, file)
    except Exception as error:
        _random_network(architecture, image_size)
        raise ValueError(
            f"{file} does not hold weights for {architecture.name!r}: {gist(error)}."
        ) from error
    return _wrap(network, image_size, architecture)


def _from_module(module: nn.Module, file: Path | None, image_size: int) -> Backbone:
    network = copy.deepcopy(module)
    if file:
        try:
            load_into_module(network, file)
        except Exception as error:
            raise ValueError(
                f"{file} does not hold this module's weights: {gist(error)}."
            ) from error
    return _wrap(network, image_size, None)


def _random_network(architecture: Architecture, image_size: int, seed: int = 0) -> nn.Module:
    try:
        return architecture.build(image_size, seed)
    except (ArithmeticError, AssertionError, RuntimeError, TypeError) as error:
        raise _size_error(architecture.name, architecture.config(), image_size, error) from error


def _wrap(network: nn.Module, image_size: int, origin: Architecture | None) -> Backbone:
    config = getattr(network, "pretrained_cfg", {})
    known = {key: config[key] for key in ("mean", "std", "interpolation") if key in config}
    try:
        return Backbone(network, Preprocessing(image_size, **known), origin)
    except (RuntimeError, AssertionError) as error:
        name = origin.name if origin else type(network).__name__
        raise _size_error(name, config, image_size, error) from error


def _size_error(name: str, config: dict[str, Any], size: int, error: Exception) -> ValueError:
    usual = config.get("input_size", [size])[-1]
    hint = f" Try image_size={usual}." if usual != size else ""
    return ValueError(
        f"The backbone {name!r} cannot take RGB images of image_size={size}.{hint} ({gist(error)})"
    )
