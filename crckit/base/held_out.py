"""A head's predictions for rows that did not shape it: the evidence for trusting new ones."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np

from crckit.base.labels import pick_evenly
from crckit.base.seen import photo_hashes
from extractors.features.lazy_array import ImageFeatures

_MOST_VALUES, _LEAST_ROWS = 2**21, 2048  # 8 MB of probabilities, but for thousands of classes


@dataclass(eq=False)
class HeldOut:
    """Probabilities for rows that did not shape the model. Too many are thinned, class by class.

    Attributes
    ----------
    probabilities : ndarray of shape (n_rows, n_classes)
    targets : ndarray of shape (n_rows,)
        Indices into ``classes_``.
    method : str
        How they were got, such as "leave-one-out".
    weights : ndarray of shape (n_rows,)
        Each row's share of new photos. They sum to one; None at first means equal shares.
    """

    probabilities: np.ndarray
    targets: np.ndarray
    method: str
    weights: Any = None

    def __post_init__(self) -> None:
        probabilities, targets = np.asarray(self.probabilities), np.asarray(self.targets)
        weights = np.ones(len(targets)) if self.weights is None else np.asarray(self.weights, float)
        most = max(_LEAST_ROWS, _MOST_VALUES // probabilities.shape[1])
        if len(targets) > most:
            rows, totals = pick_evenly(targets, most), np.bincount(targets, weights)
            probabilities, targets, weights = probabilities[rows], targets[rows], weights[rows]
            weights = weights * totals[targets] / np.bincount(targets, weights)[targets]
        self.probabilities, self.targets = probabilities.astype(np.float32), targets
        self.weights = weights if np.isclose(weights.sum(), 1) else weights / weights.sum()

    @property
    def accuracy(self) -> float:
        return float(self.weights @ (self.probabilities.argmax(1) == self.targets))


def fresh_rows(name: str, X: Any, trained_on: np.ndarray | None, n_rows: int) -> np.ndarray:
    """Give the rows of the argument ``name`` whose photos' hashes are not in ``trained_on``."""
    if not isinstance(X, ImageFeatures) or trained_on is None:
        return np.arange(n_rows)
    is_seen = np.isin(photo_hashes(X.images), trained_on)
    if is_seen.any():
        warnings.warn(
            f"{is_seen.sum()} of the {n_rows} photos in {name} are training photos too, so they "
            "do not count as held out.",
            stacklevel=2,
        )
    return np.flatnonzero(~is_seen)
