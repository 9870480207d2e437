"""The base class of every crckit classifier."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor

from crckit.base.inputs import (
    ArrayFeatures,
    Features,
    chunks,
    require_same_extractor,
    resolve_layer_sizes,
)
from crckit.base.labels import as_labels, many_classes_allowed
from extractors.features.lazy_array import ImageFeatures
from extractors.networks.encoder import View
from extractors.reading.images import is_one_image
from extractors.runtime.devices import (
    Device,
    device_after_loading,
    exact_float32,
    explain_out_of_memory,
    resolve_device,
)

_FLOATS = (np.float64, np.float32)


@dataclass(kw_only=True, eq=False, repr=False)
class Head(ClassifierMixin, BaseEstimator, ABC):
    """A classifier that takes plain arrays or :class:`ImageFeatures`.

    A subclass names the ``view`` that it reads, ``"whole"`` or ``"regions"``, and writes
    :meth:`learn` and :meth:`logits`. Its dataclass fields are its parameters.

    Parameters
    ----------
    device : "auto", "cpu", "cuda" or "cuda:N", default="auto"
        Where the head computes. ``"auto"`` follows the extractor, or else takes a GPU if there
        is one. The fitted state is kept on the CPU.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
    n_features_in_ : int
        The width of the head's view, flattened.
    layer_sizes_ : tuple of int
        How many consecutive regions each layer has.
    extractor_fingerprint_ : str or None
        Names the extractor that the head was fitted behind; it refuses features from any other.
    """

    view: ClassVar[View] = "whole"

    device: Device = "auto"

    @abstractmethod
    def learn(self, features: Features, targets: np.ndarray, device: torch.device) -> None:
        """Set the fitted attributes. ``targets`` are indices into ``classes_``."""

    @abstractmethod
    def logits(self, features: Tensor) -> Tensor:
        """Map a batch of the head's view, on its device, to (n, n_classes) logits."""

    def check_parameters(self) -> None:
        """Raise a ValueError for a bad parameter, before any work is done."""
        if self.device != "auto":
            resolve_device(self.device)

    def fit(self, X: Any, y: Any) -> Self:
        """Fit to ``X``, a 2-D array or an extractor's output, and to labels of any type."""
        return self._all_or_nothing(lambda head: head._fit(X, y), start_afresh=True)

    def predict(self, X: Any) -> np.ndarray:
        """Give the most probable class of each row."""
        best = self.map_batches(X, lambda batch: self._class_scores(batch).argmax(1))
        return self.classes_[best]

    def predict_proba(self, X: Any) -> np.ndarray:
        """Give (n, n_classes) probabilities, in the order of ``classes_``."""
        return self.map_batches(X, lambda batch: self.logits(batch).double().softmax(1))

    def decision_function(self, X: Any) -> np.ndarray:
        """Give (n, n_classes) scores, highest for the prediction; for two classes, the log odds."""
        check_is_fitted(self)
        if len(self.classes_) == 2:
            return self.map_batches(X, lambda batch: self.logits(batch).double().diff(dim=1)[:, 0])
        return self.map_batches(X, lambda batch: self._class_scores(batch).double())

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if hasattr(self, "classes_"):
            self.device = device_after_loading(self.device)

    def _class_scores(self, features: Tensor) -> Tensor:
        return self.logits(features)

    def _all_or_nothing(self, change: Callable[[Self], None], start_afresh: bool) -> Self:
        """Work on a copy, so that an error or Ctrl-C leaves the earlier fit whole."""
        self.check_parameters()
        draft = copy.copy(self)
        for name in [name for name in vars(draft) if start_afresh and name.endswith("_")]:
            delattr(draft, name)
        change(draft)
        self.__dict__ = draft.__dict__
        return self

    def _fit(self, X: Any, y: Any) -> None:
        device = self._device_for(X)
        if isinstance(X, ImageFeatures):
            self.n_features_in_ = math.prod(X.view_shape(self.view))
            self.extractor_fingerprint_: str | None = X.encoder.fingerprint
        else:
            self.extractor_fingerprint_ = None
            X = self._checked_array(X, reset=True)
        y = self._checked_labels(y, len(X))
        self.classes_, targets = np.unique(y, return_inverse=True)
        if len(self.classes_) < 2:
            raise ValueError(
                f"{type(self).__name__} needs two classes or more, but y has 1 class: "
                f"{self.classes_.tolist()}."
            )
        self.layer_sizes_ = resolve_layer_sizes(getattr(self, "layer_sizes", None), X)
        features = X if isinstance(X, ImageFeatures) else ArrayFeatures(X, self.layer_sizes_)
        with exact_float32():
            self.learn(features, targets, device)

    def _checked_labels(self, y: Any, n_rows: int) -> np.ndarray:
        if y is None:
            raise ValueError(
                f"{type(self).__name__} requires y to be passed, but the target y is None."
            )
        y = as_labels(y)
        if len(y) != n_rows:
            raise ValueError(f"X has {n_rows} samples, but y has {len(y)} labels.")
        with many_classes_allowed():
            check_classification_targets(y)
        return y

    def _checked_array(self, X: Any, reset: bool) -> np.ndarray:
        first = next(iter(X), None) if isinstance(X, list | tuple | np.ndarray) else None
        if is_one_image(first):
            raise ValueError(
                f"{type(self).__name__} takes features, not images. Put an extractor first: "
                f"make_pipeline(RegionFeatures(), {type(self).__name__}())."
            )
        return validate_data(self, X, dtype=_FLOATS, reset=reset)

    def _device_for(self, X: Any) -> torch.device:
        follows = isinstance(X, ImageFeatures) and self.device == "auto"
        return X.runtime.device if follows else resolve_device(self.device)

    def _checked_features(self, X: Any) -> Features:
        """Check new input against what the head was fitted on."""
        check_is_fitted(self)
        if not isinstance(X, ImageFeatures) or self.extractor_fingerprint_ is None:
            return ArrayFeatures(self._checked_array(X, reset=False), self.layer_sizes_)
        require_same_extractor(self, X)
        return X

    def map_batches(
        self, X: Any, function: Callable[[Tensor], Tensor], most_rows: int = 2**31
    ) -> np.ndarray:
        """Apply ``function`` to batches of the head's view of ``X``, and join the results."""
        features, device = self._checked_features(X), self._device_for(X)
        result, done = np.empty(0), 0
        with (
            torch.no_grad(),
            exact_float32(),
            explain_out_of_memory("Set the head's device to 'cpu'."),
        ):
            for chunk in chunks(features, self.view):
                for batch in chunk.split(min(most_rows, self._rows_at_once())):
                    values = function(batch.to(device)).cpu().numpy()
                    if not done:
                        result = np.empty((len(features), *values.shape[1:]), values.dtype)
                    result[done : done + len(batch)] = values
                    done += len(batch)
        return result

    def _rows_at_once(self) -> int:
        return max(1, 2**13 // sum(self.layer_sizes_)) if self.view == "regions" else 2**12
