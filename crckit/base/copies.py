"""Near-copies, such as burst photos: held out apart, they would make any model look perfect."""

import numpy as np
import torch
from torch import Tensor

from crckit.base.labels import hold_out
from crckit.base.normalizer import Normalizer
from extractors.runtime.repeatable import single_threaded

_NEAR_COPY_SHARE = 0.25  # of the mean squared distance between classmates
_CHANCE_OF_FALSE_COPY = 1e-6
_SAME = 1e-6  # a squared distance that rounding alone can make
_ROWS_AT_ONCE = 2048


def near_copy_limit(typical: float, dimensions: float) -> float:
    """The squared distance within which unit rows are copies; ``typical`` is classmates' mean."""
    # In few dimensions unrelated rows fall close together, so a copy has to be closer still.
    share = min(_NEAR_COPY_SHARE, _CHANCE_OF_FALSE_COPY ** (2 / dimensions))
    return max(share * typical, _SAME)


def hold_out_with_copies(
    vectors: Tensor, targets: np.ndarray, fraction: float, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """Split as :func:`hold_out` does, taking a row and its near-copies as one."""
    with single_threaded():
        originals, groups = np.unique(_originals(vectors, targets), return_inverse=True)
    is_held = np.isin(groups, hold_out(targets[originals], fraction, seed)[1])
    return np.flatnonzero(~is_held), np.flatnonzero(is_held)


def _originals(vectors: Tensor, targets: np.ndarray) -> np.ndarray:
    """Give each row the earlier classmate that it nearly copies, or else itself."""
    normalizer = Normalizer(vectors.shape[1])
    normalizer.fit(vectors)
    residuals = normalizer(vectors)
    sizes = np.unique(targets, return_counts=True)[1]
    classes = np.split(np.argsort(targets, kind="stable"), sizes.cumsum()[:-1])
    for rows in classes:
        residuals[rows] -= residuals[rows].mean(0)
    typical = 2 * float(residuals.square().sum()) / max(1, len(targets) - len(classes))
    radius = near_copy_limit(typical, _dimensions(residuals)) ** 0.5

    originals = np.arange(len(targets))
    for rows in classes:
        # A large class is searched in blocks, ordered so that copies mostly share one.
        rows = rows[residuals[rows].sum(1).argsort().numpy()]
        for block in map(np.sort, np.array_split(rows, -(-len(rows) // _ROWS_AT_ONCE))):
            is_copy = (torch.cdist(residuals[block], residuals[block]) <= radius).triu(1).numpy()
            for place in np.flatnonzero(is_copy.any(1)):
                if originals[block[place]] == block[place]:  # chains would swallow a whole class
                    originals[block[is_copy[place]]] = block[place]
    return originals


def _dimensions(residuals: Tensor) -> float:
    """How many directions the rows really spread over: their spectrum's participation ratio."""
    sample = residuals[:: -(-len(residuals) // _ROWS_AT_ONCE)]
    products = sample @ sample.T
    return max(1, float((products.trace().square() / products.square().sum()).nan_to_num()))
