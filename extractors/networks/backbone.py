"""A network with its preprocessing: pixels in, a feature map and a whole-image vector out."""

import hashlib
import math
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from extractors.networks.layers import Operations, reshaping_layers, set_training, stage_names
from extractors.runtime.repeatable import seeded, single_threaded

CROP_FRACTION = 0.875  # the papers resize to 256 and crop 224


@dataclass(frozen=True)
class Preprocessing:
    """How pictures are prepared. The defaults are ImageNet's."""

    image_size: int
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    interpolation: str = "bicubic"
    crop_fraction: float = CROP_FRACTION
    managed_colours: bool = True  # whether colour profiles are applied

    @property
    def decoded_size(self) -> int:
        """The side that a picture is squashed to, before its centre or a random part is cropped."""
        return round(self.image_size / self.crop_fraction)

    def describe(self) -> str:
        """The text that fingerprints hash. It may gain only values that differ from the usual."""
        names = ["image_size", "mean", "std", "interpolation"]
        if self.crop_fraction != CROP_FRACTION:
            names.append("crop_fraction")
        return f"Preprocessing({', '.join(f'{name}={getattr(self, name)!r}' for name in names)})"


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
    has_class_token, is_transformer : bool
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
        self._stage_names = stage_names(network)
        self._reshaping_layers: set[str] | None = None
        self.eval().requires_grad_(False)
        with torch.no_grad(), single_threaded(), Operations(network) as operations:
            whole, feature_map, self.has_class_token = self._run(self._pattern())
        self.is_transformer = operations.show_a_transformer()
        self.n_features: int = whole.shape[1]
        self.map_shape = None if feature_map is None else tuple(feature_map.shape[1:3])
        self.n_channels: int = 0 if feature_map is None else feature_map.shape[3]
        self._name(whole)

    def freeze(self) -> None:
        """Make the weights final: on the CPU, without gradients, and fingerprinted."""
        self.network.train()  # empties what layers have cached from earlier weights
        self.cpu().eval().requires_grad_(False).zero_grad()
        with torch.no_grad(), single_threaded():
            self._name(self(self._pattern()).whole)

    def _name(self, whole: Tensor) -> None:
        family = (self.architecture or "").partition(".")[0]
        content = hashlib.sha256(f"({family!r}, {self.preprocessing.describe()})".encode())
        for name, values in self.network.state_dict().items():
            content.update(name.encode())
            content.update(values.flatten().view(torch.uint8).numpy().data)
        self.fingerprint = content.hexdigest()
        # Equal weights under other code (a user's forward, another timm) must not share a cache.
        content.update(whole.numpy().tobytes())
        content.update(f"managed_colours={self.preprocessing.managed_colours}".encode())
        self.cache_name = content.hexdigest()

    def _pattern(self) -> Tensor:
        size = self.preprocessing.image_size
        values = torch.arange(size * size * 3, device=self.shift.device) * 7 % 251
        return values.view(1, size, size, 3)

    def state(self) -> dict[str, Any]:
        """Whatever decides the output, as plain values and tensors, for ``restore_backbone``."""
        if self.architecture is None or ":" in self.architecture:
            raise TypeError(
                "A backbone that is given as a module cannot be rebuilt from a model file. Give "
                "its timm name and weights=, or use joblib.dump and load only files that you trust."
            )
        return {
            "architecture": self.architecture,
            "preprocessing": asdict(self.preprocessing),
            "weights": dict(self.network.state_dict()),
        }

    def train(self, mode: bool = True) -> Self:
        """Turn dropout and its like on or off. Statistics and the output's form stay fixed."""
        super().train(mode)
        if mode:
            if self._reshaping_layers is None:
                with torch.no_grad(), seeded(0, self.shift.device):
                    self._reshaping_layers = reshaping_layers(self.network, self._form)
            set_training(self.network, self._reshaping_layers)
        return self

    def _form(self) -> Any:
        try:
            return [values.shape for values in self(self._pattern())]
        except RuntimeError, ValueError:
            return None

    def forward(self, pixels: Tensor) -> Encoding:
        """Encode pixels from 0 to 255, of shape (n_images, image_size, image_size, 3)."""
        whole, feature_map, _ = self._run(pixels)
        return Encoding(whole, whole[:, None] if feature_map is None else feature_map.flatten(1, 2))

    def crop_centre(self, pixels: Tensor) -> Tensor:
        size = self.preprocessing.image_size
        start = (self.preprocessing.decoded_size - size) // 2
        return pixels[:, start : start + size, start : start + size]

    def stages(self) -> list[list[nn.Parameter]]:
        """Group the parameters that may be tuned, from the stem to the last stage or block."""
        parameters = dict(self.network.named_parameters())
        return [[parameters[name] for name in stage] for stage in self._stage_names]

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
