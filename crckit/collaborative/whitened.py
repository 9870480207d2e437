"""Predict, explain and save with a collaborative classifier of rows that a metric has whitened."""

import copy
from abc import abstractmethod
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from crckit.collaborative.dictionary import unit_rows
from crckit.collaborative.growth import GrowingHead
from crckit.collaborative.head import CollaborativeHead
from crckit.collaborative.metric import Metric
from crckit.collaborative.metric_search import cross_fitted_classes
from crckit.collaborative.selection import Outcome
from crckit.training.head import TrainableHead
from extractors.runtime.devices import Device
from extractors.runtime.settings import standard_torch

# The classifier sees a plain array, and leaves these to the head.
_PLAIN_INPUT = dict.fromkeys(["extractor_fingerprint", "feature_names", "held_out", "familiarity"])


class WhitenedHead(TrainableHead, GrowingHead):
    """Holds Σ as ``sigma_``, and a ``classifier_`` of rows times ``Σ^(−metric_share_ / 2)``.

    A subclass learns them.
    """

    @abstractmethod
    def _new_classifier(self, n_rows: int = 0) -> CollaborativeHead:
        """Make the unfitted base method, for ``n_rows`` training rows."""

    @property
    def metric_(self) -> np.ndarray:
        check_is_fitted(self)
        identity = torch.eye(self.n_features_in_, dtype=torch.float64, device="cpu")
        matrix = self.sigma_.power(identity, 1)
        return ((matrix + matrix.T) / 2).numpy()

    def logits(self, features: Tensor) -> Tensor:
        return self.classifier_.logits(self._whitened(features))

    def embed(self, features: Tensor) -> Tensor:
        return self.sigma_.power(unit_rows(features, features.dtype), -0.5)

    def familiarity(self, features: Tensor) -> Tensor:
        if self.familiarity_ is not None:
            return super().familiarity(features)
        return self.classifier_.familiarity(self._whitened(features))

    def explain(self, X: Any, n_samples: int = 5) -> tuple[np.ndarray, np.ndarray]:
        """As :meth:`CollaborativeHead.explain`, under the metric."""
        rows = self.map_batches(X, self._whitened)
        return self._classifier_on(self._device_for(X)).explain(rows, n_samples)

    @standard_torch()
    def loo_predict(self) -> np.ndarray:
        """Predict each training row from all the others, if the backbone was frozen."""
        check_is_fitted(self)
        if self.fine_tuned_:
            raise ValueError(
                "The backbone has learned the training labels, wrong ones too, so leave-one-out "
                "cannot check them. Use fine_tune=False."
            )
        base, share = self.classifier_, self.metric_share_
        if not self._metric_holds_labels():
            return self._classifier_on(self.device).loo_predict()
        device = self._device_for()
        best = cross_fitted_classes(base.coders_[0], self.sigma_, share, device, self.verbose)
        return self._by_row(best.numpy()[base.atom_rows_.argsort()])

    def get_state(self) -> dict[str, Any]:
        own = super().get_state()
        own |= {"metric": asdict(self.sigma_), "metric_kind": self.metric_kind_}
        own |= {"metric_share": self.metric_share_, "costs": self.objective_history_}
        return self.classifier_.get_state() | own | {"held_rows": self.held_rows_}

    def set_state(self, state: dict[str, Any]) -> None:
        super().set_state(state)
        self.classifier_ = self._new_classifier()
        self.classifier_.set_state(state | _PLAIN_INPUT)
        self.sigma_, self.metric_share_ = Metric(**state["metric"]), state["metric_share"]
        self.metric_kind_, self.objective_history_ = state["metric_kind"], state["costs"]
        self.held_rows_ = state.get("held_rows")
        self._show_results()

    def _whitened(self, rows: Tensor) -> Tensor:
        return self.sigma_.whiten(rows, self.metric_share_)

    def _best_classes(self, features: Tensor) -> Tensor:
        return self.classifier_._best_classes(self._whitened(features))

    def _class_scores(self, features: Tensor) -> Tensor:
        return self.classifier_._class_scores(self._whitened(features))

    def _targets(self) -> np.ndarray:
        return self.classifier_._targets()

    def _metric_holds_labels(self) -> bool:
        return bool(self.metric_share_) and self.metric_kind_ == "discriminant"

    def _classifier_on(self, device: Device) -> CollaborativeHead:
        return copy.copy(self.classifier_).set_params(device=device, verbose=self.verbose)

    def _keep(self, outcome: Outcome) -> None:
        saw_labels = self.fine_tuned_ or self._metric_holds_labels()
        self.classifier_.keep(outcome, "held-out rows" if saw_labels else "leave-one-out")
        self.held_out_ = self.classifier_.held_out_
        self._show_results()

    def _start_classifier(self, n_rows: int = 0) -> None:
        """Give the base method this head's classes and rows, to be fitted to."""
        self.classifier_ = self._new_classifier(n_rows)
        GrowingHead.set_state(self.classifier_, GrowingHead.get_state(self) | _PLAIN_INPUT)

    def _show_results(self) -> None:
        base = self.classifier_
        self.alpha_, self.rule_, self.fit_intercept_ = base.alpha_, base.rule_, base.fit_intercept_
        self.n_iter_ = len(self.objective_history_) or 1
        setattr(self, "validation_score_" if self.fine_tuned_ else "loo_score_", base.loo_score_)
