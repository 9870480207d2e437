"""Add samples and classes to a fitted head that holds its training rows."""

from abc import abstractmethod
from typing import Any, Self

import numpy as np
import torch
from sklearn.utils.multiclass import unique_labels
from torch import Tensor

from crckit.base.head import Head


class GrowingHead(Head):
    """A head whose model is its training rows, so that more of them need only another solve."""

    @abstractmethod
    def training_labels(self) -> np.ndarray:
        """Give the label of each training row, as :meth:`explain` numbers them."""

    @abstractmethod
    def _grow(self, new_rows: Tensor, targets: np.ndarray, device: torch.device) -> None:
        """Solve again. ``targets`` are those of the old rows, then the new ones."""

    def partial_fit(self, X: Any, y: Any, classes: Any = None) -> Self:
        """Add samples, of known classes or new ones.

        The first call is :meth:`fit`. Later calls keep its ``alpha_``, ``rule_`` and
        ``fit_intercept_``, and any tuned backbone or metric, and solve again over all the rows.
        ``classes`` is only checked: ``classes_`` holds the classes seen so far.
        """
        if classes is not None and len(unknown := np.setdiff1d(unique_labels(y), classes)):
            raise ValueError(f"y holds {unknown.tolist()}, which classes does not list.")
        if not hasattr(self, "classes_"):
            return self.fit(X, y)
        return self._all_or_nothing(lambda head: head._add(X, y), start_afresh=False)

    def _add(self, X: Any, y: Any) -> None:
        features = self._checked_features(X)
        y = self._checked_labels(y, len(features))
        unique_labels(self.classes_, y)  # refuses text beside numbers
        labels = np.concatenate([self.training_labels(), y])
        self.classes_, targets = np.unique(labels, return_inverse=True)
        self._grow(features.view(self.view), targets, self._device_for(X))
