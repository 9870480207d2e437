"""A picture's texture: how the channels of a map vary together over its salient cells."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from extractors.networks.outputs import Outputs, Reading

_MOST_RANK, _MOST_STEPS = 512, 20
_TINY = 1e-20
_heard: ContextVar[list[Any] | None] = ContextVar("heard", default=None)


@dataclass(frozen=True)
class TextureSource:
    """What decides a texture. Model files hold these fields."""

    layer: str | None = None  # the module whose output is read; None for the final map
    rank: int = 128  # channels are projected to at most this many
    n_steps: int = 5  # of the square root

    def __post_init__(self) -> None:
        if not (1 <= self.rank <= _MOST_RANK and 1 <= self.n_steps <= _MOST_STEPS):
            raise ValueError(f"{self} is out of range.")

    @classmethod
    def of(cls, network: nn.Module) -> TextureSource:
        """Take the last stage but one, where timm names it: the last has dropped much detail."""
        with suppress(AttributeError, LookupError, TypeError):
            name = network.feature_info[-2]["module"]  # type: ignore[index]
            network.get_submodule(name)  # type: ignore[arg-type]
            return cls(name)  # type: ignore[arg-type]
        return cls()

    def attach(self, network: nn.Module) -> None:
        if self.layer is not None:
            network.get_submodule(self.layer).register_forward_hook(_tell)


def _tell(module: nn.Module, inputs: Any, output: Any) -> None:
    if (heard := _heard.get()) is not None:
        heard[:] = [output]


@contextmanager
def listening() -> Iterator[list[Any]]:
    """Collect the attached layer's output, from this thread's passes alone."""
    heard: list[Any] = []
    with _heard.set(heard):
        yield heard


def usable(
    source: TextureSource, heard: list[Any], outputs: Outputs, reading: Reading
) -> TextureSource:
    """Fall back to the final map, unless the layer's output is laid out as that is."""
    final = outputs[reading.cells or ""]
    if heard and isinstance(found := heard[0], Tensor) and found.ndim == final.ndim:
        sides = found.shape[2:] if reading.channels_first else found.shape[1:-1]
        if found.shape == final.shape or (found.ndim == 4 and sides[0] == sides[1]):
            return source
    return replace(source, layer=None)


class Texture(nn.Module):
    """Map (n, height, width, channels) to the upper triangle of their covariance's square root."""

    projection: Tensor
    triangle: Tensor

    def __init__(self, source: TextureSource, n_channels: int) -> None:
        super().__init__()
        self.source, rank = source, min(source.rank, n_channels)
        # Channels have no order, so cosines mix them as a random matrix would, with no seed.
        places = (torch.arange(n_channels, dtype=torch.float64) + 0.5) * math.pi / n_channels
        cosines = torch.outer(places, torch.arange(1, rank + 1)).cos().float()
        self.register_buffer("projection", cosines if rank < n_channels else torch.eye(rank), False)
        rows, columns = torch.triu_indices(rank, rank)
        self.register_buffer("triangle", rows * rank + columns, False)

    @property
    def size(self) -> int:
        return len(self.triangle)

    def forward(self, feature_map: Tensor, saliency: Tensor) -> Tensor:
        """``saliency`` is (n, rows, columns), on a grid of any size."""
        kind = feature_map.device.type
        has_autocast = torch.amp.is_autocast_available(kind)
        with torch.autocast(kind, enabled=False) if has_autocast else nullcontext():
            shares = F.interpolate(saliency[:, None], feature_map.shape[1:3], mode="bilinear")
            shares = F.normalize(shares.flatten(1), p=1)[:, :, None]
            cells = feature_map.flatten(1, 2).float() @ self.projection
            offsets = (cells - (shares * cells).sum(1, keepdim=True)) * shares.sqrt()
            offsets = offsets * (offsets.square().sum((1, 2), keepdim=True) + _TINY).rsqrt()
            root = _square_root(offsets.mT @ offsets, self.source.n_steps)
            return root.flatten(1).index_select(1, self.triangle)


def _square_root(matrices: Tensor, n_steps: int) -> Tensor:
    """Newton–Schulz steps, for a trace of one. They are products alone, and so export."""
    three_halves = 1.5 * torch.eye(matrices.shape[1], device=matrices.device)
    inverse = three_halves - matrices / 2
    root = matrices @ inverse
    for left in reversed(range(n_steps - 1)):
        step = torch.baddbmm(three_halves, inverse, root, alpha=-0.5)
        root, inverse = root @ step, step @ inverse if left else inverse
    return root
