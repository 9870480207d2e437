"""The base class of every crckit classifier."""

import copy
import math
from abc import ABCMeta, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor

from crckit.base.familiarity import Familiarity
from crckit.base.held_out import HeldOut
from crckit.base.inputs import ArrayFeatures, Features, chunks, resolve_layer_sizes
from crckit.base.labels import as_labels, as_weights, many_classes_allowed
from crckit.base.seen import hashes_after
from extractors.features.lazy_array import ImageFeatures
from extractors.networks.encoder import View
from extractors.reading.images import is_one_image
from extractors.runtime.devices import (
    DEVICE_NAMES,
    Device,
    device_after_loading,
    resolve_device,
    solver_device,
)
from extractors.runtime.memory import explain_out_of_memory
from extractors.runtime.parameters import estimator, parameter
from extractors.runtime.settings import standard_torch

CLASS_WEIGHT = (
    '"auto", "balanced", dict or None',
    'How much each row of a class of n rows counts: 1 / n under "balanced", so that all classes '
    'count equally, and 1 + 100 / n under "auto", so that only the small ones do.',
)
LAYER_SIZES = (
    "sequence of int or None",
    "How many consecutive regions each layer has. None follows the extractor; a plain array is "
    "then one region.",
)
_FLOATS = (np.float64, np.float32)


@estimator
class Head(ClassifierMixin, BaseEstimator, metaclass=ABCMeta):
    """A classifier that takes plain arrays or :class:`ImageFeatures`.

    A subclass names the ``view`` that it reads, ``"whole"`` or ``"regions"``, and writes
    :meth:`learn` and :meth:`logits`. Its dataclass fields are its parameters. It may extend
    :meth:`get_state` and :meth:`set_state` to choose what a model file holds. One that sets
    ``takes_sample_weight`` finds ``sample_weight_`` during :meth:`learn`: None, or positive weights
    that average one.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
    n_features_in_ : int
        The width of the head's view, flattened.
    layer_sizes_ : tuple of int
        How many consecutive regions each layer has.
    extractor_fingerprint_ : str or None
        Names the extractor that the head was fitted behind; it refuses features from any other.
    photo_hashes_ : ndarray of int64, or None
        A short hash of each training photo's content, by which ``evaluate`` knows it again.
    training_rows_ : ndarray or None
        The rows of ``X`` that the head learned from, if some had a weight of zero.
    held_out_ : HeldOut or None
        Its ``probabilities`` for rows that did not shape it, their ``targets`` and the ``method``.
    familiar_threshold_ : float or None
        About 5% of new rows of known classes have a :meth:`score_samples` below this.
    """

    view: ClassVar[View] = "whole"
    takes_sample_weight: ClassVar[bool] = False

    device: Device = parameter(
        DEVICE_NAMES,
        'Where the head computes. "auto" follows the extractor, or else takes a GPU if there is '
        'one. Under "mps" only a backbone runs there, and the rest on the CPU. The fitted state '
        "is kept on the CPU.",
        default="auto",
    )

    @abstractmethod
    def learn(self, features: Features, targets: np.ndarray, device: torch.device) -> None:
        """Set the fitted attributes. ``targets`` are indices into ``classes_``."""

    @abstractmethod
    def logits(self, features: Tensor) -> Tensor:
        """Map a batch of the head's view, on its device, to (n, n_classes) logits."""

    def summarise(self, features: Tensor) -> Tensor:
        """Map a batch of the head's view to one vector for each row, using no labels."""
        return features.mean(1) if self.view == "regions" else features

    def widen(self, features: ImageFeatures) -> ImageFeatures:
        """Ask to be fitted on more than the plain view, as by ``features.with_texture()``."""
        return features

    def familiarity(self, features: Tensor) -> Tensor:
        """Give :meth:`score_samples` for a batch of the head's view."""
        if self.familiarity_ is None:
            raise ValueError(
                f"This {type(self).__name__} comes from an older model file, which holds nothing "
                "to judge familiarity by. Fit it again."
            )
        return self.familiarity_(self.summarise(features))

    def check_parameters(self) -> None:
        """Raise a ValueError for a bad parameter, before any work is done."""
        if self.device != "auto":
            resolve_device(self.device)

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit to ``X``, a 2-D array or an extractor's output, and to labels of any type.

        Only the ratios of ``sample_weight`` matter, and a row of weight zero is left out.
        """
        return self._all_or_nothing(lambda head: head._fit(X, y, sample_weight), start_afresh=True)

    def predict(self, X: Any) -> np.ndarray:
        """Give the most probable class of each row."""
        best = self.map_batches(X, self._best_classes)
        return self.classes_[best]

    def predict_proba(self, X: Any) -> np.ndarray:
        """Give (n, n_classes) probabilities, in the order of ``classes_``."""
        return self.map_batches(X, self._probabilities)

    def decision_function(self, X: Any) -> np.ndarray:
        """Give (n, n_classes) scores, highest for the prediction; for two classes, the log odds."""
        check_is_fitted(self)
        if len(self.classes_) == 2:
            return self.map_batches(X, lambda batch: self.logits(batch).double().diff(dim=1)[:, 0])
        return self.map_batches(X, lambda batch: self._class_scores(batch).double())

    def score_samples(self, X: Any) -> np.ndarray:
        """Give each row's familiarity: low for a row of no known class."""
        return self.map_batches(X, self.familiarity)

    def predict_with_familiarity(self, X: Any) -> tuple[np.ndarray, np.ndarray]:
        """Give :meth:`predict_proba` and :meth:`score_samples` from one pass of the backbone."""

        def both(batch: Tensor) -> Tensor:
            return torch.column_stack([self._probabilities(batch), self.familiarity(batch)])

        values = self.map_batches(X, both)
        return values[:, :-1], values[:, -1]

    @property
    def familiar_threshold_(self) -> float | None:
        check_is_fitted(self)
        return None if self.familiarity_ is None else self.familiarity_.limits["threshold"]

    def get_state(self) -> dict[str, Any]:
        """Give what a model file holds of the fit: plain values, arrays and tensors, by name."""
        check_is_fitted(self)
        return {
            "classes": self.classes_,
            "n_features": self.n_features_in_,
            "feature_names": getattr(self, "feature_names_in_", None),
            "layer_sizes": self.layer_sizes_,
            "extractor_fingerprint": self.extractor_fingerprint_,
            "photo_hashes": self.photo_hashes_,
            "training_rows": self.training_rows_,
            "held_out": self.held_out_ and vars(self.held_out_),
            "familiarity": self.familiarity_ and self.familiarity_.state(),
        }

    def set_state(self, state: dict[str, Any]) -> None:
        """Become the fitted head whose :meth:`get_state` gave ``state``."""
        self.classes_: np.ndarray = state["classes"]
        self.n_features_in_: int = state["n_features"]
        self.layer_sizes_: tuple[int, ...] = state["layer_sizes"]
        self.extractor_fingerprint_: str | None = state["extractor_fingerprint"]
        self.photo_hashes_: np.ndarray | None = state.get("photo_hashes")
        self.training_rows_: np.ndarray | None = state.get("training_rows")
        held_out, familiarity = state.get("held_out"), state.get("familiarity")
        self.held_out_ = HeldOut(**held_out) if held_out else None
        self.familiarity_ = Familiarity.restore(**familiarity) if familiarity else None
        if state["feature_names"] is not None:
            self.feature_names_in_ = state["feature_names"]

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if hasattr(self, "classes_"):
            self.device = device_after_loading(self.device)

    def _probabilities(self, features: Tensor) -> Tensor:
        return self.logits(features).double().softmax(1)

    def _best_classes(self, features: Tensor) -> Tensor:
        return self._class_scores(features).argmax(1)

    def _class_scores(self, features: Tensor) -> Tensor:
        return self.logits(features)

    @standard_torch()
    def _all_or_nothing(self, change: Callable[[Self], None], start_afresh: bool) -> Self:
        """Work on a copy, so that an error or Ctrl-C leaves the earlier fit whole."""
        self.check_parameters()
        draft = copy.copy(self)
        for name in [name for name in vars(draft) if start_afresh and name.endswith("_")]:
            delattr(draft, name)
        change(draft)
        self.__dict__ = draft.__dict__
        return self

    def _fit(self, X: Any, y: Any, sample_weight: Any = None) -> None:
        self._learn(*self._take_rows(X, y, sample_weight), self._device_for(X))

    def _learn(self, features: Features, targets: np.ndarray, device: torch.device) -> None:
        self.learn(features, targets, device)
        del self.sample_weight_
        if self.familiarity_ is None:
            self.familiarity_ = Familiarity.of(self._summaries(features), targets)

    def _take_rows(self, X: Any, y: Any, sample_weight: Any) -> tuple[Features, np.ndarray]:
        """Check the training input, note what it is like, and give what :meth:`learn` takes."""
        if isinstance(X, ImageFeatures):
            self.n_features_in_ = math.prod(X.view_shape(self.view))
            X = self.widen(X)
            self.extractor_fingerprint_ = X.encoder.fingerprint(self.view)
        else:
            self.extractor_fingerprint_ = None
            X = self._checked_array(X, reset=True)
        y = self._checked_labels(y, len(X))
        self.training_rows_, self.sample_weight_ = self._checked_weights(sample_weight, y)
        if self.training_rows_ is not None:
            X, y = X[self.training_rows_], y[self.training_rows_]
        self.classes_, targets = np.unique(y, return_inverse=True)
        if len(self.classes_) < 2:
            raise ValueError(
                f"{type(self).__name__} needs two classes or more, but y has 1 class: "
                f"{self.classes_.tolist()}."
            )
        self.layer_sizes_ = resolve_layer_sizes(getattr(self, "layer_sizes", None), X)
        self.photo_hashes_, self.held_out_, self.familiarity_ = hashes_after(X), None, None
        return X if isinstance(X, ImageFeatures) else ArrayFeatures(X, self.layer_sizes_), targets

    def _as_seen(self, features: Features) -> Features:
        """Give ``features`` as the fitted head sees them, such as through a tuned backbone."""
        return features

    def _summaries(self, features: Features) -> Tensor:
        return torch.cat(list(map(self.summarise, chunks(self._as_seen(features), self.view))))

    def _checked_weights(
        self, sample_weight: Any, y: np.ndarray
    ) -> tuple[np.ndarray | None, np.ndarray | None]:
        if sample_weight is None:
            return None, None
        if not self.takes_sample_weight:
            raise ValueError(
                f"{type(self).__name__} does not use sample_weight. Leave it out, and drop the "
                "rows that should not count."
            )
        return as_weights(sample_weight, y)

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

    def _device_for(self, X: Any = None) -> torch.device:
        """Where the head's own arithmetic runs, which may need float64."""
        return solver_device(self._backbone_device(X))

    def _backbone_device(self, X: Any) -> torch.device:
        follows = isinstance(X, ImageFeatures) and self.device == "auto"
        return X.runtime.device if follows else resolve_device(self.device)

    def _checked_features(self, X: Any) -> Features:
        """Check new input against what the head was fitted on."""
        check_is_fitted(self)
        if not isinstance(X, ImageFeatures) or self.extractor_fingerprint_ is None:
            return ArrayFeatures(self._checked_array(X, reset=False), self.layer_sizes_)
        # Every head in a file of format 1 was fitted on plain means.
        for variant in (lambda: X), X.with_texture, X.with_plain_means:
            features = variant()
            if features.encoder.fingerprint(self.view) == self.extractor_fingerprint_:
                return self._as_seen(features)
        raise ValueError(
            f"This {type(self).__name__} was fitted behind a different extractor: the weights, "
            "image size or regions have changed. Use the extractor that it was fitted with, or "
            "fit it again."
        )

    @standard_torch()
    def map_batches(
        self, X: Any, function: Callable[[Tensor], Tensor], most_rows: int = 2**31
    ) -> np.ndarray:
        """Apply ``function`` to batches of the head's view of ``X``, and join the results."""
        return self._map(self._checked_features(X), self._device_for(X), function, most_rows)

    def _map(
        self,
        features: Features,
        device: torch.device,
        function: Callable[[Tensor], Tensor],
        most_rows: int = 2**31,
    ) -> np.ndarray:
        result, done = np.empty(0), 0
        with torch.no_grad(), explain_out_of_memory("Set the head's device to 'cpu'."):
            for chunk in chunks(features, self.view):
                for batch in chunk.split(min(most_rows, self._rows_at_once())):
                    values = function(batch.to(device)).cpu().numpy()
                    if not done:
                        result = np.empty((len(features), *values.shape[1:]), values.dtype)
                    result[done : done + len(batch)] = values
                    done += len(batch)
        return result

    def _view_shape(self) -> tuple[int, ...]:
        n_regions = sum(self.layer_sizes_)
        width = self.n_features_in_
        return (n_regions, width // n_regions) if self.view == "regions" else (width,)

    def _rows_at_once(self) -> int:
        return max(1, 2**13 // sum(self.layer_sizes_)) if self.view == "regions" else 2**12
