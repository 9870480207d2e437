import numpy as np
import pytest
from sklearn.base import clone
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_sample_weight_equivalence_on_dense_data

from crckit import (
    CRCClassifier,
    DMLCRCClassifier,
    DMLProCRCClassifier,
    PCRCClassifier,
    ProCRCClassifier,
)
from tests import tiny
from tests.collaborative.formulas import classes
from tests.collaborative.test_growth import reloaded, settings

HEADS = [
    CRCClassifier(),
    CRCClassifier(kernel="rbf", fit_intercept=True),
    ProCRCClassifier(gamma=0.1, class_weight="auto"),
    ProCRCClassifier(robust=True),
    PCRCClassifier(layer_sizes=[2, 1]),
    DMLCRCClassifier(fine_tune=False),
    DMLProCRCClassifier(fine_tune=False),
    DMLCRCClassifier(fine_tune=False, metric="residual", metric_share=1),
]


def weighted(n_features):
    X, y = classes([14, 9, 11, 8], n_features, spread=2)
    return X, y, np.random.default_rng(0).integers(4, size=len(y))


@pytest.mark.parametrize("start", HEADS, ids=repr)
@pytest.mark.parametrize("n_features", [24, 90])
def test_a_weight_of_k_acts_as_k_copies(start, n_features, tmp_path):
    X, y, counts = weighted(n_features)

    head = reloaded(clone(start).fit(X, y, sample_weight=counts), tmp_path)

    copied = clone(start).fit(X.repeat(counts, 0), y.repeat(counts))
    np.testing.assert_allclose(head.decision_function(X), copied.decision_function(X), atol=1e-5)
    np.testing.assert_allclose(head.predict_proba(X), copied.predict_proba(X), atol=1e-5)
    assert head.loo_score_ == pytest.approx(copied.loo_score_)


@pytest.mark.parametrize("head", HEADS, ids=repr)
def test_scikit_learn_finds_weights_and_copies_alike(head):
    check_sample_weight_equivalence_on_dense_data(type(head).__name__, head)


@pytest.mark.parametrize("start", HEADS[:5], ids=repr)
@pytest.mark.parametrize("is_plain", [slice(0), slice(25), slice(25, None)])
def test_added_rows_and_old_ones_keep_their_weights_and_numbers(start, is_plain, tmp_path):
    X, y, counts = weighted(24)
    counts[is_plain] = 1
    first, second = (None if (part == 1).all() else part for part in np.split(counts, [25]))
    head = reloaded(clone(start).fit(X[:25], y[:25], sample_weight=first), tmp_path)

    head.partial_fit(X[25:], y[25:], sample_weight=second)

    full = clone(start).set_params(**settings(head)).fit(X, y, sample_weight=counts)
    np.testing.assert_allclose(head.predict_proba(X), full.predict_proba(X), atol=1e-5)
    np.testing.assert_array_equal(head.explain(X)[0], full.explain(X)[0])


@pytest.mark.parametrize("start", [HEADS[0], HEADS[5]], ids=repr)
def test_rows_keep_their_numbers_when_some_weigh_nothing(start):
    X, y = classes([14, 9, 11], 90, spread=0.3)
    counts = np.random.default_rng(0).integers(3, size=len(y))
    head = clone(start).set_params(alpha=0.01).fit(X, y, sample_weight=counts)

    assert head.explain(X[counts > 0], 1)[0].ravel().tolist() == np.flatnonzero(counts).tolist()
    for labels in (head.training_labels(), head.loo_predict()):
        assert labels.tolist() == np.where(counts, y, None).tolist()


@pytest.mark.parametrize("start", [HEADS[0], HEADS[2], HEADS[5]], ids=repr)
@pytest.mark.parametrize("unit", [1e-6, 1e6])
def test_the_search_follows_the_scale_of_the_weights(start, unit):
    X, y, counts = weighted(24)
    head = clone(start).set_params(class_weight="balanced")
    expected = head.fit(X, y, sample_weight=counts).predict_proba(X)

    found = head.fit(X, y, sample_weight=unit * counts).predict_proba(X)

    np.testing.assert_allclose(found, expected, atol=1e-3)


def test_weights_past_float32_are_refused():
    with pytest.raises(ValueError, match="Rescale"):
        CRCClassifier().fit(*classes([5, 5], 4), sample_weight=np.full(10, 1e30))


def test_a_tuned_head_hardly_hears_light_rows(photos):
    images, labels = photos
    is_wrong = np.arange(len(labels)) % 5 < 3
    given = np.where(is_wrong, np.roll(labels, 10), labels)
    model = make_pipeline(tiny.whole(), tiny.head("dml-crc", alpha=0.1, metric_share=0))

    model.fit(images, given, dmlcrcclassifier__sample_weight=np.where(is_wrong, 1e-4, 1))

    assert model.score(images, labels) > 0.9
