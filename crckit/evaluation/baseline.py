"""The linear probe that every head is measured against."""

from typing import Any

import numpy as np
import torch
from sklearn.model_selection import StratifiedKFold
from torch import Tensor

from crckit.base.head import Head
from crckit.base.inputs import Features
from crckit.base.labels import many_classes_allowed
from crckit.base.state import restore_module
from crckit.training.probe import Probe
from extractors.features.lazy_array import ImageFeatures
from extractors.runtime.devices import placed
from extractors.runtime.parameters import documented
from extractors.runtime.repeatable import seeded, single_threaded

_MAX_FOLDS = 3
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

    def learn(self, features: Features, targets: np.ndarray, device: torch.device) -> None:
        n_folds = min(_MAX_FOLDS, int(np.bincount(targets).min()))
        with many_classes_allowed():
            folds = list(StratifiedKFold(n_folds).split(targets, targets)) if n_folds > 1 else []
        with seeded(0):
            probe = self._new_probe().to(device)
        vectors = features.view("whole").to(device, torch.float32)
        with single_threaded():
            self.C_ = probe.fit_by_folds(vectors, torch.as_tensor(targets, device=device), folds)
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
