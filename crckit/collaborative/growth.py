"""Keep count of a head's training rows and their weights, so that more can join them."""

from abc import abstractmethod
from typing import Any, Self

import numpy as np
import torch
from sklearn.utils.multiclass import unique_labels
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from crckit.base.head import Head
from crckit.base.seen import hashes_after

_WEIGHT_RANGE = 1e9  # either side of 1; the solve squares its numbers, perhaps in float32


class GrowingHead(Head):
    """A head whose model is its training rows, so that more of them need only another solve.

    Attributes
    ----------
    n_samples_seen_ : int
        Rows of weight zero included.
    row_weights_ : ndarray or None
        The other rows' ``sample_weight``, as given: a weight of k acts as k copies.
    """

    takes_sample_weight = True

    @abstractmethod
    def _targets(self) -> np.ndarray:
        """Give the class of each row that the head holds, as an index into ``classes_``."""

    @abstractmethod
    def _grow(self, new_rows: Tensor, targets: np.ndarray, device: torch.device) -> None:
        """Solve again. ``targets`` are those of the old rows, then the new ones."""

    def training_labels(self) -> np.ndarray:
        """Give the label of each training row, masked where its weight was zero."""
        check_is_fitted(self)
        return self._by_row(self._targets())

    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """Add samples, of known classes or new ones.

        The first call is :meth:`fit`. Later calls keep its ``alpha_``, ``rule_`` and
        ``fit_intercept_``, and any tuned backbone or metric, and solve again over all the rows.
        ``classes`` is only checked: ``classes_`` holds the classes seen so far.
        """
        if classes is not None and len(unknown := np.setdiff1d(unique_labels(y), classes)):
            raise ValueError(f"y holds {unknown.tolist()}, which classes does not list.")
        if not hasattr(self, "classes_"):
            return self.fit(X, y, sample_weight)
        return self._all_or_nothing(lambda head: head._add(X, y, sample_weight), start_afresh=False)

    def get_state(self) -> dict[str, Any]:
        own = super().get_state()
        return own | {"n_samples_seen": self.n_samples_seen_, "row_weights": self.row_weights_}

    def set_state(self, state: dict[str, Any]) -> None:
        super().set_state(state)
        self.n_samples_seen_: int = state.get("n_samples_seen") or len(state["atom_rows"])
        self.row_weights_: np.ndarray | None = state.get("row_weights")

    def _checked_weights(
        self, sample_weight: Any, y: np.ndarray
    ) -> tuple[np.ndarray | None, np.ndarray | None]:
        rows, ratios = super()._checked_weights(sample_weight, y)
        given = np.broadcast_to(np.asarray(1 if sample_weight is None else sample_weight), len(y))
        weights = given[given > 0 if rows is None else rows].astype(float)
        if not 1 / _WEIGHT_RANGE <= weights.max() <= _WEIGHT_RANGE:
            raise ValueError(
                f"sample_weight counts copies of a row, so its largest must be from "
                f"{1 / _WEIGHT_RANGE:g} to {_WEIGHT_RANGE:g}; got {weights.max():g}. Rescale it."
            )
        self.n_samples_seen_, self.row_weights_ = len(y), _unless_ones(weights)
        return rows, ratios

    def _add(self, X: Any, y: Any, sample_weight: Any) -> None:
        features = self._checked_features(X)
        y = self._checked_labels(y, len(features))
        unique_labels(self.classes_, y)  # refuses text beside numbers
        old_classes, old_targets = self.classes_, self._targets()
        rows = self._count_in(sample_weight, y)
        features, y = (features, y) if len(rows) == len(y) else (features[rows], y[rows])
        self.classes_, targets = np.unique(
            np.hstack([old_classes[old_targets], y]), return_inverse=True
        )
        new_rows = features.view(self.view)
        self._grow(new_rows, targets, self._device_for(X))
        if self.photo_hashes_ is not None:  # a list of the new photos alone would pass for all
            self.photo_hashes_ = hashes_after(features, self.photo_hashes_)
        if self.familiarity_ is not None:
            self.familiarity_ = self.familiarity_.extended(
                self.summarise(new_rows),
                targets[-len(y) :],
                self.classes_.searchsorted(old_classes),
            )

    def _count_in(self, sample_weight: Any, y: np.ndarray) -> np.ndarray:
        """Number and weigh new rows after the old ones, and give those that count."""
        n_old, old_rows, old_weights = self.n_samples_seen_, self._row_numbers(), self.row_weights_
        kept, _ = self._checked_weights(sample_weight, y)
        kept = np.arange(len(y)) if kept is None else kept
        parts = (old_weights, old_rows), (self.row_weights_, kept)
        weights = np.hstack([np.ones(len(rows)) if w is None else w for w, rows in parts])
        self.n_samples_seen_, self.row_weights_ = n_old + len(y), _unless_ones(weights)
        if len(weights) < self.n_samples_seen_:
            self.training_rows_ = np.r_[old_rows, n_old + kept]
        return kept

    def _row_numbers(self) -> np.ndarray:
        """Where the rows that the head holds lie among those that it was given."""
        rows = self.training_rows_
        return np.arange(self.n_samples_seen_) if rows is None else rows

    def _by_row(self, targets: np.ndarray) -> np.ndarray:
        if self.training_rows_ is None:
            return self.classes_[targets]
        labels = np.ma.array(self.classes_[:1].repeat(self.n_samples_seen_), mask=True)
        labels[self.training_rows_] = self.classes_[targets]
        return labels


def _unless_ones(weights: np.ndarray) -> np.ndarray | None:
    return None if (weights == 1).all() else weights
