"""The linear probe that every head is measured against."""

from typing import Any

import numpy as np
import torch
from sklearn.model_selection import StratifiedKFold
from torch import Tensor

from crckit.base.familiarity import Familiarity
from crckit.base.head import Head
from crckit.base.inputs import Features
from crckit.base.labels import many_classes_allowed
from crckit.base.state import restore_module
from crckit.training.probe import DEFAULT_STRENGTH, STRENGTHS, Probe, probe_logits, solve_probe
from extractors.features.lazy_array import ImageFeatures
from extractors.runtime.devices import placed
from extractors.runtime.parameters import documented
from extractors.runtime.repeatable import seeded, single_threaded

_MAX_FOLDS = 3
_STOP = {"max_iter": 1000, "tolerance_grad": 1e-4}  # scikit-learn's, which regularises too
_SOFTNESS = 1e-12  # exact unit lengths, but for a vector of zeros


def whole_image_vectors(X: Any) -> Any:
    """Give an extractor's output as one vector for each image, and anything else as it is."""
    return X.view("whole").numpy() if isinstance(X, ImageFeatures) else X


@documented
class ProbeClassifier(Head):
    """Logistic regression on frozen whole-image vectors, with scikit-learn's objective.

    The vectors are scaled to unit length, centred and scaled again.

    Attributes
    ----------
    C_ : float
        The most accurate of 1, 10, 100 and 1000 over three folds.
    """

    takes_sample_weight = True

    def learn(self, features: Features, targets: np.ndarray, device: torch.device) -> None:
        n_folds = min(_MAX_FOLDS, int(np.bincount(targets).min()))
        with many_classes_allowed():
            folds = list(StratifiedKFold(n_folds).split(targets, targets)) if n_folds > 1 else []
        with seeded(0):
            probe = self._new_probe().to(device)
        vectors = features.view("whole")
        self.familiarity_ = Familiarity.of(vectors, targets)
        vectors = vectors.to(device, torch.float32)
        weights = np.ones(len(targets)) if self.sample_weight_ is None else self.sample_weight_
        labels = torch.as_tensor(targets, device=device), vectors.new_tensor(weights)
        with single_threaded():
            self.C_ = _fit_by_folds(probe, vectors, *labels, folds)
        self.module_ = probe.cpu().eval().requires_grad_(False)

    def logits(self, features: Tensor) -> Tensor:
        return placed(self.module_, features.device, features.dtype)(features)

    def get_state(self) -> dict[str, Any]:
        return super().get_state() | {"module": self.module_.state_dict(), "C": self.C_}

    def set_state(self, state: dict[str, Any]) -> None:
        super().set_state(state)
        self.module_, self.C_ = restore_module(self._new_probe, state["module"]), state["C"]

    def _new_probe(self) -> Probe:
        return Probe(self.n_features_in_, len(self.classes_), _SOFTNESS)


@torch.no_grad()
def _fit_by_folds(
    probe: Probe, vectors: Tensor, targets: Tensor, weights: Tensor, folds: list[Any]
) -> float:
    """Solve at the strength that is most accurate over (train, test) ``folds``; give it."""
    rows, n_classes = probe.normalized(vectors), probe.linear.out_features
    share = 0.5 if n_classes == 2 else 1  # scikit-learn gives two classes one vector
    start = rows.new_zeros(n_classes, rows.shape[1] + 1)

    def solve(some: Any, strength: float) -> Tensor:
        return solve_probe(rows[some], targets[some], weights[some], share * strength, start, _STOP)

    def accuracy(strength: float, train: np.ndarray, test: np.ndarray) -> float:
        is_right = probe_logits(rows[test], solve(train, strength)).argmax(1) == targets[test]
        return float(weights[test][is_right].double().sum() / weights[test].double().sum())

    # A tie goes to the larger, since a small one gives timid probabilities.
    candidates = STRENGTHS[::-1] if folds else (DEFAULT_STRENGTH,)
    best = max(candidates, key=lambda strength: sum(accuracy(strength, *fold) for fold in folds))
    probe.keep(solve(slice(None), best))
    return best
