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
    regression = LogisticRegression(max_iter=1000)
    search = GridSearchCV(regression, {"alpha": [1e-3, 1e-2, 0.1, 1]}, cv=3)
    theirs = make_pipeline(Normalizer(), StandardScaler(with_std=False), Normalizer(), search)

    ours = ProbeClassifier().fit(X, y)

    scores = theirs.fit(X, y)[-1].cv_results_["mean_test_score"]
    assert scores[[1000, 100, 10, 1].index(ours.C_)] > scores.max() - 1.1 / len(y)
    search.set_params(param_grid={"alpha": [1 / ours.C_]})
    expected = theirs.fit(X, y).predict_proba(queries)
    # Both stop early, at the same size of gradient but not at the same point.
    assert np.abs(ours.predict_proba(queries) - expected).mean() < 0.015
