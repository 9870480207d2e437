import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import Normalizer, StandardScaler

from crckit import ProbeClassifier
from tests.collaborative.formulas import classes


@pytest.mark.parametrize(("sizes", "spread"), [([40, 25], 3), ([30] * 8, 1.5), ([50, 9, 20], 4)])
def test_the_baseline_is_scikit_learns_logistic_regression(sizes, spread):
    X, y = classes(sizes, 48, spread=spread)
    queries = classes(sizes, 48, seed=1, spread=spread)[0]
    regression = LogisticRegression(tol=1e-8, max_iter=5000)
    search = GridSearchCV(regression, {"alpha": [1e-3, 1e-2, 0.1, 1]}, cv=3)
    theirs = make_pipeline(Normalizer(), StandardScaler(with_std=False), Normalizer(), search)

    ours = ProbeClassifier().fit(X, y)

    expected = theirs.fit(X, y).predict_proba(queries)
    assert 1 / search.best_params_["alpha"] == ours.C_
    np.testing.assert_allclose(ours.predict_proba(queries), expected, atol=0.02)
