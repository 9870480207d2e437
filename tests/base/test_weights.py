import numpy as np
import pytest
import sklearn
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import normalize

import crckit
from tests import tiny
from tests.base.test_familiarity import NearestMean
from tests.collaborative.formulas import classes

NAMES = ["probe", "linear", "hiergat"]


def frozen(name):
    return tiny.head(name, **{} if name == "probe" else {"fine_tune": False})


@pytest.mark.parametrize("name", NAMES)
def test_rows_of_weight_zero_are_absent_and_only_ratios_matter(name):
    X, y = classes([15, 15, 15, 4], 8)
    weights = np.random.default_rng(0).integers(0, 4, len(y)) * (y < 3)
    rows = np.flatnonzero(weights)

    weighted = frozen(name).fit(X, y, sample_weight=weights)
    without = frozen(name).fit(X[rows], y[rows], sample_weight=8.0 * weights[rows])

    np.testing.assert_array_equal(weighted.training_rows_, rows)
    np.testing.assert_array_equal(weighted.predict_proba(X), without.predict_proba(X))
    np.testing.assert_array_equal(weighted.score_samples(X), without.score_samples(X))
    assert not hasattr(weighted, "sample_weight_")


@pytest.mark.parametrize("name", NAMES)
def test_heavy_rows_outvote_light_ones(name):
    X, y = classes([60, 60, 60], 8, spread=0.3)
    is_wrong = np.arange(180) % 3 > 0
    labels = np.where(is_wrong, (y + 1) % 3, y)

    plain, weighted = (
        frozen(name).fit(X, labels, sample_weight=weights).score(X, y)
        for weights in (None, np.where(is_wrong, 0.02, 1))
    )

    assert plain < 0.3 and weighted > 0.8


def test_the_probe_weighs_as_logistic_regression_does():
    X, y = classes([20, 20, 20], 8, spread=2)
    weights = np.random.default_rng(0).exponential(size=60)
    rows = normalize(normalize(X) - normalize(X).mean(0))

    probe = crckit.ProbeClassifier().fit(X, y, sample_weight=weights)

    peer = LogisticRegression(alpha=1 / probe.C_, tol=1e-8).fit(rows, y, weights / weights.mean())
    np.testing.assert_allclose(probe.predict_proba(X), peer.predict_proba(rows), atol=0.02)


@pytest.mark.parametrize("weights", [[1, 1, -1, 1], [1, np.nan, 1, 1], [1, 1], [0] * 4, np.inf, -1])
def test_bad_weights_are_refused(weights):
    with pytest.raises(ValueError, match=r"(?i)sample.weight"):
        crckit.ProbeClassifier().fit(np.eye(4), [0, 0, 1, 1], sample_weight=weights)


def test_a_head_that_would_ignore_weights_refuses_them():
    with pytest.raises(ValueError, match="NearestMean does not use sample_weight"):
        NearestMean().fit(np.eye(4), [0, 0, 1, 1], sample_weight=[1, 2, 3, 4])


def test_weights_are_routed_through_a_pipeline_and_its_folds(photos):
    with sklearn.config_context(enable_metadata_routing=True):
        head = frozen("linear").set_fit_request(sample_weight=True)
        model = make_pipeline(tiny.whole(), head.set_score_request(sample_weight=False))
        params = {"sample_weight": np.asarray(photos[1]) != "cardinal"}
        found = cross_validate(model, *photos, cv=2, params=params, return_estimator=True)

    assert [list(one.classes_) for one in found["estimator"]] == [["blue jay", "greenfinch"]] * 2
