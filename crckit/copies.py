"""Near-copies, such as burst photos: held out apart, they would make any model look perfect."""

import numpy as np
import torch
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from crckit.labels import hold_out

ROUNDING = 1e-6  # a squared distance between unit rows that rounding alone can make
_NEAR_COPY_SHARE = 0.25
_CHANCE_OF_FALSE_COPY = 1e-6
_ROWS_AT_ONCE = 1024


def near_copy_share(width: int) -> float:
    """The part of the mean squared distance between classmates within which rows are copies."""
    # In few dimensions unrelated rows fall close together, so a copy has to be closer still.
    return min(_NEAR_COPY_SHARE, _CHANCE_OF_FALSE_COPY ** (2 / width))


def hold_out_with_copies(
    vectors: Tensor, targets: np.ndarray, fraction: float, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """Split as :func:`hold_out` does, with each row on the same side as its near-copies."""
    originals, groups = np.unique(_first_copies(vectors, targets), return_inverse=True)
    is_held = np.isin(groups, hold_out(targets[originals], fraction, seed)[1])
    return np.flatnonzero(~is_held), np.flatnonzero(is_held)


def _first_copies(vectors: Tensor, targets: np.ndarray) -> np.ndarray:
    """Give each row the first of the classmates that a chain of near-copies joins it to."""
    sizes = np.unique(targets, return_counts=True)[1]
    classes = np.split(np.argsort(targets, kind="stable"), sizes.cumsum()[:-1])
    scatter = sum(len(r) * float(vectors[r].double().var(0, correction=0).sum()) for r in classes)
    typical = 2 * scatter / max(1, len(targets) - len(classes))
    limit = (max(near_copy_share(vectors.shape[1]), ROUNDING) * typical) ** 0.5
    firsts = np.arange(len(targets))
    for rows in classes:
        # A large class is compared in blocks, ordered so that copies mostly share one.
        rows = rows[vectors[rows].sum(1).argsort().numpy()]
        for block in map(np.sort, np.array_split(rows, -(-len(rows) // _ROWS_AT_ONCE))):
            centred = vectors[block] - vectors[block[0]]  # large values would round the distances
            is_near = (torch.cdist(centred, centred) <= limit).numpy()
            groups = connected_components(is_near, directed=False)[1]
            firsts[block] = block[np.unique(groups, return_index=True)[1][groups]]
    return firsts
