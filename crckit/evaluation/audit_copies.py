"""Which photos can be read, and which are copies of one another.

``compare`` groups whatever might be a copy, since a false match costs it nothing. An audit tells
the user to delete a file, so a match of thumbnails has to be confirmed in their fine detail.
"""

from contextlib import closing

import numpy as np
import torch
from scipy.sparse.csgraph import connected_components
from torch import Tensor
from torch.nn import functional as F

from crckit.base.copies import copy_groups, merge_groups
from extractors.reading.decoding import decode_each
from extractors.reading.images import ImageSource
from extractors.runtime.progress import progress_bar

_SIDE = 32
_BLUR = 5  # pixels; what is finer than this is detail
_SAME_DETAIL = 0.95  # a cosine
_FEATURE_GAP = 0.25  # at the usual gap, two cars in one pose are a burst
_LEAST_FEATURES = 192  # fewer do not tell look-alike photos from copies
_AT_ONCE = 2048


def read_thumbnails(
    images: list[ImageSource], verbose: bool | int | str
) -> tuple[Tensor, dict[int, str]]:
    """Give the (n_readable, side, side, 3) thumbnails, and why each other row cannot be read."""
    thumbnails, n_read, reasons = np.empty((len(images), _SIDE, _SIDE, 3), np.uint8), 0, {}
    with (
        closing(decode_each(images, _SIDE, "bicubic")) as decoded,
        progress_bar(verbose, len(images), "Reading", "image") as bar,
    ):
        for row, result in enumerate(decoded):
            if isinstance(result, str):
                reasons[row] = result
            else:
                thumbnails[n_read] = result
                n_read += 1
            bar.update()
    return torch.from_numpy(thumbnails[:n_read]), reasons


def group_copies(vectors: Tensor, targets: np.ndarray, thumbnails: Tensor | None) -> np.ndarray:
    """Number the rows from 0, giving copies and the frames of a burst one number."""
    found = [] if thumbnails is None else [same_pictures(thumbnails, targets)]
    if thumbnails is None or vectors.shape[1] >= _LEAST_FEATURES:
        found.append(copy_groups(vectors, targets, across_classes=True, gap=_FEATURE_GAP))
    return merge_groups(*found)


def same_pictures(thumbnails: Tensor, targets: np.ndarray) -> np.ndarray:
    """Match pictures through resizing, re-encoding and changes of exposure."""
    coarse = [
        _detail(F.avg_pool2d(some.float().mean(3)[:, None], 2))
        for some in thumbnails.split(_AT_ONCE)
    ]
    candidates = copy_groups(torch.cat(coarse), targets, across_classes=True)
    groups = np.arange(len(targets))
    for number in np.flatnonzero(np.bincount(candidates) > 1):
        rows = np.flatnonzero(candidates == number)
        # Pictures of one colour have no detail, and match only if they are equal.
        distinct, places = thumbnails[rows].unique(dim=0, return_inverse=True)
        detail = _detail(distinct.permute(0, 3, 1, 2).float())
        parts = connected_components((detail @ detail.T >= _SAME_DETAIL).numpy())[1][places.numpy()]
        groups[rows] = rows[np.unique(parts, return_index=True)[1]][parts]
    return groups


def _detail(pictures: Tensor) -> Tensor:
    """Turn (n, channels, side, side) pictures into unit vectors of what a blur would remove."""
    blurred = F.avg_pool2d(pictures, _BLUR, 1, _BLUR // 2, count_include_pad=False)
    return F.normalize((pictures - blurred).flatten(1), eps=1.0)
