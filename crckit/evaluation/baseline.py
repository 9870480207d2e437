"""The linear probe that every head is measured against."""

from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import Normalizer, StandardScaler
from sklearn.utils.validation import check_is_fitted, validate_data
from threadpoolctl import threadpool_limits

from crckit.base.inputs import require_same_extractor
from crckit.base.labels import as_labels, many_classes_allowed
from crckit.training.probe import DEFAULT_STRENGTH, STRENGTHS
from extractors.features.lazy_array import ImageFeatures

_MAX_FOLDS = 3


def whole_image_vectors(X: Any) -> Any:
    """Give an extractor's output as one vector for each image, and anything else as it is."""
    return X.view("whole").numpy() if isinstance(X, ImageFeatures) else X


class ProbeClassifier(ClassifierMixin, BaseEstimator):
    """scikit-learn's logistic regression on frozen whole-image vectors.

    The vectors are scaled to unit length, centred and scaled again. Three-fold cross-validation
    chooses ``C`` from 1, 10, 100 and 1000.
    """

    def fit(self, X: Any, y: Any) -> Self:
        fingerprint = X.encoder.fingerprint if isinstance(X, ImageFeatures) else None
        X, y = validate_data(self, whole_image_vectors(X), as_labels(y))
        regression = LogisticRegression(C=DEFAULT_STRENGTH, max_iter=1000)
        n_folds = min(_MAX_FOLDS, np.unique(y, return_counts=True)[1].min())
        if n_folds > 1:  # a tie goes to the first, and a small C gives timid probabilities
            grid = {"C": STRENGTHS[::-1]}
            regression = GridSearchCV(regression, grid, cv=n_folds, error_score="raise")
        steps = Normalizer(), StandardScaler(with_std=False), Normalizer(), regression
        # NumPy's and SciPy's threads would fight, tenfold slower.
        with threadpool_limits(1, "blas"), many_classes_allowed():
            self.pipeline_ = make_pipeline(*steps).fit(X, y)
        self.classes_, self.extractor_fingerprint_ = self.pipeline_.classes_, fingerprint
        return self

    def predict(self, X: Any) -> np.ndarray:
        return self._ask("predict", X)

    def predict_proba(self, X: Any) -> np.ndarray:
        return self._ask("predict_proba", X)

    def decision_function(self, X: Any) -> np.ndarray:
        return self._ask("decision_function", X)

    def _ask(self, method: str, X: Any) -> np.ndarray:
        check_is_fitted(self)
        require_same_extractor(self, X)
        vectors = validate_data(self, whole_image_vectors(X), reset=False)
        return getattr(self.pipeline_, method)(vectors)
