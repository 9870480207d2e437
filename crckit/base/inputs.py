"""One interface over the two things that a head is given: plain arrays and ImageFeatures."""

import math
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from crckit.base.checks import check_count
from extractors.features.lazy_array import ImageFeatures
from extractors.networks.encoder import View

_CHUNK_VALUES = 2**26  # 256 MB of float32


class ArrayFeatures:
    """A validated 2-D array that offers the views of :class:`ImageFeatures`, without a copy."""

    def __init__(self, values: np.ndarray, layer_sizes: Sequence[int] = (1,)) -> None:
        self.values = values
        self.layer_sizes = tuple(layer_sizes)

    def view_shape(self, view: View) -> tuple[int, ...]:
        n_regions, width = sum(self.layer_sizes), self.values.shape[1]
        return (width,) if view == "whole" else (n_regions, width // n_regions)

    def view(self, view: View) -> Tensor:
        """Give the user's own memory: never write to it."""
        values = np.ascontiguousarray(self.values).reshape(len(self), *self.view_shape(view))
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # if it is read-only
            return torch.from_numpy(values)

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, rows: Any) -> ArrayFeatures:
        return ArrayFeatures(self.values[rows], self.layer_sizes)


type Features = ArrayFeatures | ImageFeatures


def chunks(features: Features, view: View) -> Iterator[Tensor]:
    """Yield ``view`` in consecutive pieces of bounded size."""
    size = max(1, _CHUNK_VALUES // math.prod(features.view_shape(view)))
    for start in range(0, len(features), size):
        yield features[start : start + size].view(view)


def resolve_layer_sizes(layer_sizes: Any, X: np.ndarray | ImageFeatures) -> tuple[int, ...]:
    """Check a head's ``layer_sizes`` against its input. A plain array without it is one region."""
    own = X.layer_sizes if isinstance(X, ImageFeatures) else (1,)
    if layer_sizes is None:
        return own
    if np.ndim(layer_sizes) != 1 or not len(layer_sizes):
        raise ValueError(f"layer_sizes must list each layer's regions; got {layer_sizes!r}.")
    for size in layer_sizes:
        check_count("Each of layer_sizes", size)
    n_regions = sum(layer_sizes)
    if isinstance(X, ImageFeatures) and n_regions != sum(own):
        raise ValueError(
            f"layer_sizes={layer_sizes!r} has {n_regions} regions, but the extractor gives "
            f"{sum(own)}. Leave it at None to follow the extractor."
        )
    if X.shape[1] % n_regions:
        raise ValueError(
            f"layer_sizes={layer_sizes!r} has {n_regions} regions, which do not divide the "
            f"{X.shape[1]} feature(s) of X."
        )
    return tuple(map(int, layer_sizes))
