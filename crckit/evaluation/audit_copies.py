"""Which photos can be read, and which are copies of one another.

``compare`` groups whatever might be a copy, since a false match costs it nothing. An audit tells
the user to delete a file, so a match has to stand out further from the next best.
"""

from contextlib import closing

import numpy as np
import pandas as pd
import torch
from PIL import Image
from scipy.sparse.csgraph import connected_components
from torch import Tensor
from torch.nn import functional as F

from crckit.base.copies import copy_groups, merge_groups
from extractors.reading.decoding import decode_each
from extractors.reading.images import ImageSource
from extractors.runtime.progress import progress_bar

_SIDE = 16
_DECODED_SIDE = 96  # a JPEG that is decoded smaller comes out shifted by its padding
_BLUR = 5  # pixels; what is finer than this is detail
_PICTURE_GAP, _FEATURE_GAP = 0.2, 0.25  # at the usual gap, two cars in one pose are a burst
_SAME_DETAIL = 0.85  # a cosine
_LEAST_FEATURES = 192  # fewer do not tell look-alike photos from copies
_AT_ONCE = 2048


def read_thumbnails(
    images: list[ImageSource], verbose: bool | int | str
) -> tuple[Tensor, dict[int, str]]:
    """Give the (n_readable, 3, side, side) thumbnails, and why each other row cannot be read."""
    thumbnails, n_read, reasons = np.empty((len(images), _SIDE, _SIDE, 3), np.uint8), 0, {}
    with (
        closing(decode_each(images, _DECODED_SIDE, "bicubic")) as decoded,
        progress_bar(verbose, len(images), "Reading", "image") as bar,
    ):
        for row, result in enumerate(decoded):
            if isinstance(result, str):
                reasons[row] = result
            else:
                thumbnails[n_read] = np.asarray(Image.fromarray(result).resize((_SIDE, _SIDE)))
                n_read += 1
            bar.update()
    return torch.from_numpy(thumbnails[:n_read]).permute(0, 3, 1, 2), reasons


def group_copies(vectors: Tensor, targets: np.ndarray, thumbnails: Tensor | None) -> np.ndarray:
    """Number the rows from 0, giving copies and the frames of a burst one number."""
    found = [] if thumbnails is None else [same_pictures(thumbnails)]
    if thumbnails is None or vectors.shape[1] >= _LEAST_FEATURES:
        found.append(copy_groups(vectors, targets, across_classes=True, gap=_FEATURE_GAP))
    return merge_groups(*found)


def same_pictures(thumbnails: Tensor) -> np.ndarray:
    """Match pictures through resizing, re-encoding and changes of exposure."""
    outlines = [_detail(some.float().mean(1, keepdim=True)) for some in thumbnails.split(_AT_ONCE)]
    groups = np.arange(len(thumbnails))
    candidates = pd.Series(
        copy_groups(torch.cat(outlines), 0 * groups, across_classes=True, gap=_PICTURE_GAP)
    )
    for _, members in candidates[candidates.duplicated(keep=False)].groupby(candidates):
        rows = members.index.to_numpy(copy=True)
        # Pictures of one colour have no detail, and match only if they are equal.
        distinct, places = thumbnails[rows].unique(dim=0, return_inverse=True)
        detail = _detail(distinct.float())
        parts = connected_components((detail @ detail.T >= _SAME_DETAIL).numpy())[1][places.numpy()]
        groups[rows] = rows[np.unique(parts, return_index=True)[1]][parts]
    return groups


def _detail(pictures: Tensor) -> Tensor:
    """Turn (n, channels, side, side) pictures into unit vectors of what a blur would remove."""
    blurred = F.avg_pool2d(pictures, _BLUR, 1, _BLUR // 2, count_include_pad=False)
    return F.normalize((pictures - blurred).flatten(1), eps=1.0)
