"""Region layouts, and the matrix that averages a feature map over them."""

import functools
import math
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

type Box = tuple[float, float, float, float]  # left, top, right, bottom, from 0 to 1

GRID = 42  # the paper upsamples its 7×7 map to this side, then crops
MAX_REGIONS = 1024
_MAX_GRID = 4096

_PAPER_OFFSETS = {14: (0, 7, 14, 21), 21: (0, 10, 20), 31: (0, 10), 42: (0,)}
_PAPER_SHAPES = (  # width and height, by layer
    ((14, 14), (21, 21)),
    ((31, 21), (21, 31), (31, 31), (42, 21), (21, 42)),
    ((42, 31), (31, 42), (42, 42)),
)
_WHOLE_IMAGE: Box = (0.0, 0.0, 1.0, 1.0)


class Zoom(NamedTuple):
    """How a second look frames the salient cells of the first."""

    deviations: float = 2.2  # of their positions, to each side of their centre
    least_side: float = 0.36  # of the picture's
    most_side: float = 0.7  # or a subject that fills the picture would be seen twice alike


@dataclass(frozen=True)
class Layout:
    """Boxes on an image, in order of layer.

    Attributes
    ----------
    boxes : tuple of (left, top, right, bottom)
        As fractions of the side of the picture that the backbone sees.
    layer_sizes : tuple of int
        How many consecutive boxes each layer has.
    grid : int
        The side that the feature map is upsampled to.
    pooling : str
        "mean", or "salient" to weigh each cell by its saliency.
    zoom : Zoom or None
        With one, every layer but the last lies on a second, closer look.
    has_texture : bool
        Whether a head may read the whole picture's texture too. A user's boxes may hide a part.
    """

    boxes: tuple[Box, ...]
    layer_sizes: tuple[int, ...]
    grid: int = GRID
    pooling: str = "mean"
    zoom: Zoom | None = None
    has_texture: bool = False

    def __post_init__(self) -> None:
        if len(self.boxes) > MAX_REGIONS:
            raise ValueError(f"regions holds more than {MAX_REGIONS} boxes; use fewer.")
        if not 1 <= self.grid <= _MAX_GRID:
            raise ValueError(f"grid must be from 1 to {_MAX_GRID}, got {self.grid!r}.")

    @classmethod
    def restore(cls, zoom: Any, **fields: Any) -> Layout:
        return cls(**fields, zoom=zoom and Zoom(*zoom))

    @classmethod
    def from_layers(cls, layers: list[list[Box]]) -> Layout:
        return cls(tuple(box for layer in layers for box in layer), tuple(map(len, layers)))


def make_layout(regions: Any, n_layers: int, pooling: str = "mean", zoom: Any = False) -> Layout:
    """Build the layout that an extractor's parameters describe."""
    if pooling not in ("auto", "salient", "mean"):
        raise ValueError(f"pooling must be 'auto', 'salient' or 'mean', got {pooling!r}.")
    if zoom not in ("auto", True, False):
        raise ValueError(f"zoom must be 'auto', True or False, got {zoom!r}.")
    layout, is_ours = _boxes(regions, n_layers), isinstance(regions, Integral)
    if pooling == "auto":
        pooling = "salient" if is_ours else "mean"
    if zoom == "auto":
        zoom = is_ours and n_layers > 1
    if zoom and len(layout.layer_sizes) == 1:
        raise ValueError("zoom=True needs two layers of regions or more: the last is not zoomed.")
    return replace(layout, pooling=pooling, zoom=Zoom() if zoom else None, has_texture=is_ours)


def _boxes(regions: Any, n_layers: int) -> Layout:
    if not isinstance(regions, Integral):
        return _user_layout(regions)
    if not isinstance(n_layers, Integral) or n_layers < 1:
        raise ValueError(f"n_layers must be a positive integer, got {n_layers!r}.")
    if not n_layers <= int(regions) <= MAX_REGIONS:
        raise ValueError(
            f"regions must be between n_layers ({n_layers}) and {MAX_REGIONS}, got {regions}."
        )
    if (regions, n_layers) == (52, 3):
        return _paper_layout()
    return _generated_layout(int(regions), int(n_layers))


@functools.lru_cache(maxsize=64)
def pooling_matrix(layout: Layout, height: int, width: int) -> Tensor:
    """Upsample bilinearly, crop and average, as one (n_regions, height * width) matrix."""
    left, top, right, bottom = torch.tensor(layout.boxes, dtype=torch.float64).T
    rows = _axis_weights(top, bottom, height, layout.grid)
    columns = _axis_weights(left, right, width, layout.grid)
    return (rows[:, :, None] * columns[:, None, :]).flatten(1).float()


def _axis_weights(starts: Tensor, stops: Tensor, n_cells: int, grid: int) -> Tensor:
    """The share of each of ``n_cells`` in the mean over each interval of the upsampled axis."""
    side = grid * math.ceil(n_cells / grid)  # never below the map's own resolution
    upsample = F.interpolate(torch.eye(n_cells, dtype=torch.float64)[None], side, mode="linear")[0]
    edges = torch.arange(side + 1, dtype=torch.float64) / side
    overlap = stops[:, None].minimum(edges[1:]) - starts[:, None].maximum(edges[:-1])
    return F.normalize(overlap.clamp(min=0), p=1) @ upsample.T


def _paper_layout() -> Layout:
    return Layout.from_layers(
        [
            [
                (left / GRID, top / GRID, (left + width) / GRID, (top + height) / GRID)
                for width, height in shapes
                for top in _PAPER_OFFSETS[height]
                for left in _PAPER_OFFSETS[width]
            ]
            for shapes in _PAPER_SHAPES
        ]
    )


def _generated_layout(n_regions: int, n_layers: int) -> Layout:
    """Equal areas within a layer, as squares, w×h and h×w; the last box is the whole image."""
    sides = np.linspace(0.4, 0.8, n_layers) if n_layers > 1 else np.array([0.55])
    # Small boxes have more places to go. Every layer gets one box before the rest are shared out.
    shares = np.cumsum([0, *(1 - sides)]) / np.sum(1 - sides)
    counts = 1 + np.diff(np.round(shares * (n_regions - n_layers))).astype(int)
    counts[-1] -= 1
    layers = []
    for side, count in zip(sides.tolist(), counts.tolist(), strict=True):
        long, short = side * 1.2, side / 1.2
        shapes = [(side, side), (long, short), (short, long)]
        layers.append(
            [box for i, shape in enumerate(shapes) for box in _spread(*shape, (count + 2 - i) // 3)]
        )
    layers[-1].append(_WHOLE_IMAGE)
    return Layout.from_layers(layers)


def _spread(width: float, height: float, count: int) -> list[Box]:
    """Place ``count`` boxes of one shape evenly, in rows."""

    def starts(extent: float, n: int) -> list[float]:
        return np.linspace(0, 1 - extent, n).tolist() if n != 1 else [(1 - extent) / 2]

    n_rows = round(math.sqrt(count))
    return [
        (left, top, min(left + width, 1.0), min(top + height, 1.0))
        for row, top in enumerate(starts(height, n_rows))
        for left in starts(width, (count + row) // n_rows)
    ]


def _user_layout(regions: Any) -> Layout:
    expected = (
        "regions must be a number of regions, a list of (left, top, right, bottom) boxes with "
        "0 <= left < right <= 1 and 0 <= top < bottom <= 1, or a list of such lists, one per layer"
    )
    try:
        nested = regions if np.ndim(regions[0]) == 2 else [regions]
        layers = [np.asarray(layer, dtype=float) for layer in nested]
    except (TypeError, ValueError, LookupError) as error:
        raise ValueError(f"{expected}; got {regions!r}.") from error
    for layer in layers:
        if layer.ndim != 2 or layer.shape[1] != 4 or not len(layer):
            raise ValueError(f"{expected}; got {regions!r}.")
        for left, top, right, bottom in layer.tolist():
            if not (0 <= left < right <= 1 and 0 <= top < bottom <= 1):
                raise ValueError(f"{expected}; got the box {(left, top, right, bottom)}.")
    return Layout.from_layers([list(map(tuple, layer.tolist())) for layer in layers])
