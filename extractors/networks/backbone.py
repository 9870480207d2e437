"""A network with its preprocessing: pixels in, a feature map and a whole-image vector out."""

import hashlib
import math
from contextlib import nullcontext
from dataclasses import asdict, dataclass
from typing import Any, Literal, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from extractors.networks.architectures import Architecture
from extractors.networks.attention import Attention
from extractors.networks.layers import Operations, layers_to_exempt, set_training, stage_names
from extractors.networks.outputs import Outputs, Reading, find_reading, plain_reading, run
from extractors.networks.texture import Texture, TextureSource, listening, usable
from extractors.runtime.repeatable import seeded, single_threaded

CROP_FRACTION = 0.875  # the papers resize to 256 and crop 224
_LEAST_SALIENCY = 1e-9  # so that a map with nothing in it is weighed evenly


@dataclass(frozen=True)
class Preprocessing:
    """How pictures are prepared. The defaults are ImageNet's."""

    image_size: int
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    interpolation: str = "bicubic"
    crop_fraction: float = CROP_FRACTION
    managed_colours: bool = True  # whether colour profiles are applied

    def __post_init__(self) -> None:
        if not all(map(math.isfinite, [*self.mean, *self.std])) or min(self.std) <= 0:
            raise ValueError(f"mean={self.mean} must be finite, and std={self.std} positive.")
        if not 0.25 <= self.crop_fraction <= 1:
            raise ValueError(f"crop_fraction must be from 0.25 to 1, got {self.crop_fraction!r}.")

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
    saliency: Tensor  # (n_images, height * width) how much each cell stands out; sums to one
    texture: Tensor  # (n_images, texture.size), or of no columns without a map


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
    texture : Texture or None
        None if there is no map.
    has_class_token, is_transformer : bool
    shows_attention : bool
        Whether saliency is the class token's attention.
    fingerprint, map_fingerprint : str
        The first names the architecture, weights and preprocessing, on any machine. The second
        also names where the map is read from.
    """

    shift: Tensor
    scale: Tensor

    def __init__(
        self,
        network: nn.Module,
        preprocessing: Preprocessing,
        origin: Architecture | None,
        reading: Reading | Literal["find", "plain"] = "find",
        texture: TextureSource | None = None,
    ) -> None:
        super().__init__()
        self.network = network.to("cpu", torch.float32)
        self.preprocessing = preprocessing
        self.origin = origin
        self.architecture = origin.name if origin else None
        self.register_buffer("shift", 255 * torch.tensor(preprocessing.mean), persistent=False)
        self.register_buffer("scale", 1 / 255 / torch.tensor(preprocessing.std), persistent=False)
        for layer in network.modules():
            if isinstance(layer, nn.Conv2d):
                layer.weight.data = layer.weight.data.contiguous(memory_format=torch.channels_last)
        self.eval()
        source = texture or TextureSource.of(network)
        source.attach(network)
        with torch.no_grad(), single_threaded():
            images = self._normalise(self._pattern())
            with Operations() as operations, Attention() as attention, listening() as heard:
                outputs = run(network, images)
            if reading == "find":
                reading = find_reading(network, images, outputs)
            self._plain = plain_reading(network, outputs)
            self.reading = reading = reading if isinstance(reading, Reading) else self._plain
            if reading.cells is not None and reading.cells not in outputs:
                outputs = run(network, images, reading)
            whole, feature_map = reading.read(outputs)
        self.is_transformer = operations.show_a_transformer()
        self.has_class_token = reading.token is not None
        self.n_features: int = whole.shape[1]
        self.map_shape = None if feature_map is None else tuple(feature_map.shape[1:3])
        self.n_channels: int = 0 if feature_map is None else feature_map.shape[3]
        self.texture: Texture | None = None
        if feature_map is not None:
            source = usable(source, heard, outputs, reading)
            self.texture = Texture(source, self._fine_map(source, heard, feature_map).shape[3])
        self.shows_attention = self._attended(attention, outputs) is not None
        self._stage_names = stage_names(network)
        self._exempt: set[str] | None = None
        self.requires_grad_(False).zero_grad()
        self._take_fingerprints(whole)

    def forward(self, pixels: Tensor) -> Encoding:
        """Encode pixels from 0 to 255, of shape (n_images, image_size, image_size, 3)."""
        images, attention = self._normalise(pixels), Attention()
        with attention if self.is_transformer else nullcontext(), listening() as heard:
            outputs = run(self.network, images, self.reading)
        whole, feature_map = self.reading.read(outputs)
        cells = whole[:, None] if feature_map is None else feature_map.flatten(1, 2)
        saliency = self._attended(attention, outputs)
        if saliency is None:  # how strongly a cell shows what the whole picture shows
            values = cells.detach().float()
            saliency = (values * values.mean(1, keepdim=True)).sum(2).clamp(min=0)
        saliency = F.normalize(saliency + _LEAST_SALIENCY, p=1)
        if self.texture is None or feature_map is None:
            return Encoding(whole, cells, saliency, saliency[:, :0])
        fine = self._fine_map(self.texture.source, heard, feature_map)
        texture = self.texture(fine, saliency.unflatten(1, feature_map.shape[1:3]))
        return Encoding(whole, cells, saliency, texture)

    def crop_centre(self, pixels: Tensor) -> Tensor:
        size = self.preprocessing.image_size
        start = (self.preprocessing.decoded_size - size) // 2
        return pixels[:, start : start + size, start : start + size]

    def stages(self) -> list[list[nn.Parameter]]:
        """Group the parameters that may be tuned, from the stem to the last stage or block."""
        parameters = dict(self.network.named_parameters())
        return [[parameters[name] for name in stage] for stage in self._stage_names]

    def train(self, mode: bool = True) -> Self:
        """Turn dropout and its like on or off. Statistics and the output's form stay fixed."""
        super().train(mode)
        if mode:
            if self._exempt is None:
                with torch.no_grad(), seeded(0, self.shift.device):
                    self._exempt = layers_to_exempt(self.network, self._form)
            set_training(self.network, self._exempt)
        return self

    def freeze(self) -> None:
        """Make the weights final: on the CPU, without gradients, and fingerprinted."""
        self.network.train()  # empties what layers have cached from earlier weights
        self.cpu().eval().requires_grad_(False).zero_grad()
        with torch.no_grad(), single_threaded():
            self._take_fingerprints(self(self._pattern()).whole)

    def state(self) -> dict[str, Any]:
        """Whatever decides the output, as plain values and tensors, for ``restore_backbone``."""
        if self.origin is None:
            raise TypeError(
                "A backbone that is given as a module cannot be rebuilt from a model file. Give "
                "its timm name and weights=, or use joblib.dump and load only files that you trust."
            )
        return self.origin.state() | {
            "preprocessing": asdict(self.preprocessing),
            "reading": asdict(self.reading),
            "texture": self.texture and asdict(self.texture.source),
            "weights": dict(self.network.state_dict()),
        }

    def _take_fingerprints(self, whole: Tensor) -> None:
        # Saved heads hold these hashes, so a value is added only where it changes the output.
        label, arguments = self.origin.identity() if self.origin else ("", {})
        content = hashlib.sha256(f"({label!r}, {self.preprocessing.describe()})".encode())
        for name, values in self.network.state_dict().items():
            if isinstance(values, Tensor):
                content.update(name.encode())
                content.update(values.flatten().view(torch.uint8).numpy().data)
        if arguments:
            content.update(f"arguments={sorted(arguments.items())}".encode())
        if self.reading.whole_source != self._plain.whole_source:
            content.update(f"whole={self.reading.whole_source}".encode())
        self.fingerprint = content.hexdigest()
        if self.reading.map_source != self._plain.map_source:
            content.update(f"map={self.reading.map_source}".encode())
        self.map_fingerprint = content.hexdigest()
        # Equal weights under other code (a user's forward, another timm) must not share a cache.
        content.update(whole.numpy().tobytes())
        content.update(f"{self.map_shape} {self.preprocessing.managed_colours}".encode())
        content.update(f"{self.texture and self.texture.source}".encode())
        self.cache_name = content.hexdigest()

    def _attended(self, attention: Attention, outputs: Outputs) -> Tensor | None:
        """Give the class token's attention to each cell, in the last block."""
        reading = self.reading
        has_grid = self.is_transformer and self.map_shape and not reading.channels_first
        if reading.token is None or not has_grid:
            return None
        paid = attention.paid_by(reading.token, outputs[reading.cells or ""].shape[1])
        return None if paid is None else reading.arrange(paid).flatten(1)

    def _fine_map(self, source: TextureSource, heard: list[Tensor], final: Tensor) -> Tensor:
        """Give the (n, height, width, channels) map that the texture is of."""
        if source.layer is None:
            return final
        (values,), reading = heard, self.reading
        if values.ndim == 4:
            fine = values.permute(0, 2, 3, 1) if reading.channels_first else values
            fine = fine.transpose(1, 2) if reading.by_columns else fine
        else:
            fine = reading.arrange(values.mT if reading.channels_first else values)
        # A transformer's tokens differ widely in length before its last normalisation.
        return F.layer_norm(fine.float(), fine.shape[3:]) if self.is_transformer else fine

    def _normalise(self, pixels: Tensor) -> Tensor:
        return ((pixels - self.shift) * self.scale).permute(0, 3, 1, 2)

    def _pattern(self) -> Tensor:
        size = self.preprocessing.image_size
        values = torch.arange(size * size * 3, device=self.shift.device) * 7 % 251
        return values.view(1, size, size, 3)

    def _form(self) -> dict[str, torch.Size] | None:
        # Two images, since statistics of the batch need more than one.
        images = self._normalise(self._pattern().expand(2, -1, -1, -1))
        try:
            outputs = run(self.network, images, self.reading)
        except AssertionError, RuntimeError, TypeError, ValueError:
            return None
        return {place: values.shape for place, values in outputs.items()}
