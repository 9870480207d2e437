"""A network with its preprocessing: pixels in, a feature map and a whole-image vector out."""

import hashlib
import itertools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
lazy from timm.models import group_parameters

from extractors.runtime.repeatable import single_threaded

CROP_FRACTION = 0.875  # the papers resize to 256 and crop 224


@dataclass(frozen=True)
class Preprocessing:
    """How pictures are prepared. The defaults are ImageNet's."""

    image_size: int
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    interpolation: str = "bicubic"

    @property
    def decoded_size(self) -> int:
        """The side that a picture is squashed to, before its centre or a random part is cropped."""
        return round(self.image_size / CROP_FRACTION)


class Encoding(NamedTuple):
    whole: Tensor  # (n_images, n_features)
    cells: Tensor  # (n_images, height * width, n_channels)


class Backbone(nn.Module):
    """A timm model or any module, behind one interface.

    Attributes
    ----------
    network : nn.Module
    architecture : str or None
        timm's name for the network; None for a user's module.
    map_shape : (height, width), or None if the network gives no feature map
    n_features, n_channels : int
        The widths of the whole-image vector and of the map.
    has_class_token : bool
    fingerprint : str
        Names the architecture, weights and preprocessing, on any machine.
    """

    shift: Tensor
    scale: Tensor

    def __init__(
        self, network: nn.Module, preprocessing: Preprocessing, architecture: str | None
    ) -> None:
        super().__init__()
        self.network = network.to("cpu", torch.float32)
        self.preprocessing = preprocessing
        self.architecture = architecture
        self.register_buffer("shift", 255 * torch.tensor(preprocessing.mean), persistent=False)
        self.register_buffer("scale", 1 / 255 / torch.tensor(preprocessing.std), persistent=False)
        for layer in network.modules():
            if isinstance(layer, nn.Conv2d):
                layer.weight.data = layer.weight.data.contiguous(memory_format=torch.channels_last)
        self.freeze()

    def freeze(self) -> None:
        """Make the weights final: on the CPU, without gradients, measured and fingerprinted."""
        self.cpu().eval().requires_grad_(False).zero_grad()
        size = self.preprocessing.image_size
        pattern = (torch.arange(size * size * 3) * 7 % 251).view(1, size, size, 3)
        with torch.no_grad(), single_threaded():
            whole, feature_map, self.has_class_token = self._run(pattern)
        self.n_features: int = whole.shape[1]
        self.map_shape = None if feature_map is None else tuple(feature_map.shape[1:3])
        self.n_channels: int = 0 if feature_map is None else feature_map.shape[3]

        family = (self.architecture or "").partition(".")[0]
        content = hashlib.sha256(repr((family, self.preprocessing)).encode())
        for name, values in self.network.state_dict().items():
            content.update(name.encode())
            content.update(values.flatten().view(torch.uint8).numpy().data)
        self.fingerprint = content.hexdigest()
        # Equal weights under other code (a user's forward, another timm) must not share a cache.
        content.update(whole.numpy().tobytes())
        self.cache_name = content.hexdigest()

    def forward(self, pixels: Tensor) -> Encoding:
        """Encode pixels from 0 to 255, of shape (n_images, image_size, image_size, 3)."""
        whole, feature_map, _ = self._run(pixels)
        return Encoding(whole, whole[:, None] if feature_map is None else feature_map.flatten(1, 2))

    def crop_centre(self, pixels: Tensor) -> Tensor:
        size = self.preprocessing.image_size
        start = (self.preprocessing.decoded_size - size) // 2
        return pixels[:, start : start + size, start : start + size]

    def stages(self) -> list[list[nn.Parameter]]:
        """Group the parameters from input to output: the stem, then each stage or block."""
        network: Any = self.network
        if not hasattr(network, "group_matcher"):
            return _top_level_groups(network)
        named = group_parameters(network, network.group_matcher(coarse=True), return_values=True)
        stages = list(named.values())
        if len(stages) > 1 and all(parameter.ndim < 2 for parameter in stages[-1]):
            stages[-2:] = [stages[-2] + stages[-1]]  # a final normalisation is no stage
        return stages

    def _run(self, pixels: Tensor) -> tuple[Tensor, Tensor | None, bool]:
        """Give the whole-image vector, the channels-last map, and whether a class token exists."""
        images = ((pixels - self.shift) * self.scale).permute(0, 3, 1, 2)
        network: Any = self.network
        whole = None
        if hasattr(network, "forward_features") and hasattr(network, "forward_head"):
            output = network.forward_features(images)
            whole = network.forward_head(output, pre_logits=True)
        else:
            output = network(images)
        if isinstance(output, list | tuple):  # a pyramid of maps, the deepest last
            output = output[-1]
        if not isinstance(output, Tensor) or output.ndim not in (2, 3, 4):
            raise ValueError(
                "backbone must return a tensor of maps (n, channels, height, width), tokens "
                f"(n, tokens, channels) or vectors (n, features), got {type(output).__name__} "
                f"{tuple(getattr(output, 'shape', ()))}."
            )
        if output.ndim == 2:
            return output, None, False
        has_class_token = False
        if output.ndim == 3:
            side = math.isqrt(output.shape[1])
            has_class_token = output.shape[1] > side * side
            feature_map = output[:, -side * side :].unflatten(1, (side, side))
        elif getattr(network, "output_fmt", None) == "NHWC":
            feature_map = output
        else:
            feature_map = output.permute(0, 2, 3, 1)
        if whole is None or whole.ndim != 2:
            whole = output[:, 0] if has_class_token else feature_map.mean((1, 2))
        return whole, feature_map, has_class_token


def _top_level_groups(network: nn.Module) -> list[list[nn.Parameter]]:
    """Group parameters by the first part of their names that is not common to all."""
    owners = {p: tuple(name.split(".")[:-1]) for name, p in network.named_parameters()}
    levels = zip(*owners.values(), strict=False)
    depth = 1 + len(list(itertools.takewhile(lambda parts: len(set(parts)) == 1, levels)))
    groups: dict[tuple[str, ...], list[nn.Parameter]] = {}
    for parameter, owner in owners.items():
        groups.setdefault(owner[:depth], []).append(parameter)
    return list(groups.values())
