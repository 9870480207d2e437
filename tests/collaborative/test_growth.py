from pathlib import Path

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.pipeline import make_pipeline

import crckit
from crckit import (
    CRCClassifier,
    DMLCRCClassifier,
    DMLProCRCClassifier,
    PCRCClassifier,
    ProCRCClassifier,
)
from tests import tiny
from tests.collaborative.formulas import classes

OLD_FILES = Path(__file__).parents[1] / "saving" / "version_1"


def reloaded(model, folder):
    crckit.save(model, folder / "model.crckit")
    return crckit.load(folder / "model.crckit")


def settings(head):
    chosen = {"alpha": head.alpha_, "rule": head.rule_, "fit_intercept": head.fit_intercept_}
    return {name: value for name, value in chosen.items() if name in head.get_params()}


@pytest.mark.parametrize(
    "start",
    [
        CRCClassifier(),
        CRCClassifier(kernel="rbf"),
        CRCClassifier(fit_intercept=True),
        ProCRCClassifier(),
        ProCRCClassifier(robust=True),
        PCRCClassifier(layer_sizes=[2, 1]),
        PCRCClassifier(layer_sizes=[3], voting="hard", fit_intercept=True),
        DMLCRCClassifier(fine_tune=False, metric_share=0),
    ],
    ids=repr,
)
def test_samples_and_classes_are_added_as_a_full_fit_would(start, tmp_path):
    X, y = classes([20, 12, 16, 9], 15, spread=2)
    first = np.flatnonzero(y > 0)[:14]
    rest = np.setdiff1d(np.arange(len(y)), first)
    head = reloaded(clone(start).partial_fit(X[first], y[first]), tmp_path)
    chosen = settings(head)

    head.partial_fit(X[rest[:1]], y[rest[:1]]).partial_fit(X[rest[1:]], y[rest[1:]])

    order = np.r_[first, rest]
    full = clone(start).set_params(**chosen).fit(X[order], y[order])
    assert settings(head) == chosen
    assert head.loo_score_ == pytest.approx(full.loo_score_)
    np.testing.assert_allclose(head.predict_proba(X), full.predict_proba(X), atol=1e-5)
    np.testing.assert_array_equal(head.explain(X)[0], full.explain(X)[0])


@pytest.mark.parametrize("metric", ["discriminant", "residual"])
@pytest.mark.parametrize("fit_intercept", [False, True])
def test_new_rows_join_under_the_old_metric(metric, fit_intercept, tmp_path):
    X, y = classes([20, 12, 16, 9], 15, spread=2)
    X, y = X[np.argsort(y == 0, stable=True)], y[np.argsort(y == 0, stable=True)]
    options = {"metric": metric, "metric_share": 1, "fit_intercept": fit_intercept}
    head = reloaded(DMLProCRCClassifier(fine_tune=False, **options).fit(X[:30], y[:30]), tmp_path)
    sigma = head.metric_

    head.partial_fit(X[30:], y[30:])

    white = head.transform(X) * np.linalg.norm(X, axis=1, keepdims=True)
    base = ProCRCClassifier(class_weight=head.class_weight, **settings(head))
    expected = base.fit(white, y).decision_function(white)
    np.testing.assert_array_equal(head.metric_, sigma)
    np.testing.assert_allclose(head.decision_function(X), expected, rtol=1e-6)


def test_a_loaded_head_without_a_kernel_gains_none(monkeypatch, tmp_path):
    monkeypatch.setattr("crckit.collaborative.dml.MAX_KERNEL_ROWS", 10)
    X, y = classes([15, 15], 6)
    head = reloaded(DMLCRCClassifier(fine_tune=False).fit(X[:20], y[:20]), tmp_path)
    assert not head.partial_fit(X[20:], y[20:]).classifier_.coders_[0].kernel_gamma


def test_the_labels_that_shaped_the_metric_do_not_flatter_a_grown_head():
    X, y = np.random.default_rng(0).normal(size=(306, 300)), np.arange(306) % 3
    head = DMLCRCClassifier(fine_tune=False, metric_share=1).fit(X[:300], y[:300])

    assert head.partial_fit(X[300:], y[300:]).loo_score_ < 0.5
    assert head.partial_fit(X, y).loo_score_ < 0.5  # the same rows again are not new


def test_a_tuned_head_learns_a_class_and_is_tried_on_unseen_photos_alone(photos, tmp_path):
    images, labels = photos
    is_new = labels == "blue jay"
    head = tiny.head("dml-crc", metric_share=0, validation_fraction=0.2)
    model = make_pipeline(tiny.whole(), head).fit(images[~is_new], labels[~is_new])
    extractor, head = reloaded(model, tmp_path)
    before, n_held = head.transform(extractor.transform(images)), len(head.held_rows_)

    head.partial_fit(extractor.transform(images[is_new]), labels[is_new])

    assert head.score(extractor.transform(images), labels) == 1
    np.testing.assert_array_equal(head.transform(extractor.transform(images)), before)
    assert head.held_rows_[n_held:].tolist() == list(range(20, 30)) and 0 < n_held < 10
    assert head.validation_score_ > 0.7 and not hasattr(head, "loo_score_")
    assert len(head.held_out_.targets) <= n_held + 10 and len(head.photo_hashes_) == 30


def test_a_tuned_head_that_forgot_its_held_rows_keeps_its_temperature_and_claims_no_score(photos):
    images, labels = photos
    extractor, head = make_pipeline(tiny.whole(), tiny.head("dml-crc")).fit(images[3:], labels[3:])
    head.set_state({key: part for key, part in head.get_state().items() if key != "held_rows"})
    sharpness = head.classifier_.coders_[0].sharpness

    head.partial_fit(extractor.transform(images[:3]), labels[:3])

    assert np.isnan(head.validation_score_) and head.held_out_ is None
    assert head.classifier_.coders_[0].sharpness == sharpness


@pytest.mark.parametrize("name", ["crc-rbf", "procrc", "pcrc", "dml-crc", "dml-procrc"])
def test_a_file_of_format_1_learns_a_class(name):
    head = crckit.load(OLD_FILES / f"{name}.crckit")
    X = np.tile([5.0, -5], 6) + np.random.default_rng(0).normal(size=(12, 12))
    label = "new" if isinstance(head.classes_[0], str) else 99

    assert (head.partial_fit(X[:8], [label] * 8).predict(X[8:]) == label).all()


@pytest.mark.parametrize("start", [CRCClassifier(), DMLCRCClassifier(fine_tune=False)], ids=repr)
def test_a_refused_addition_loses_nothing(start):
    X, y = classes([9, 9], 5)
    head = clone(start).partial_fit(X, y)
    before = head.predict_proba(X)

    with pytest.raises(ValueError, match="string and number"):
        head.partial_fit(X[:1], ["new"])
    with pytest.raises(ValueError, match="alpha"):
        head.set_params(alpha=-1).partial_fit(X[:1], [2])

    np.testing.assert_array_equal(head.predict_proba(X), before)
    np.testing.assert_array_equal(head.training_labels(), y)


@pytest.mark.parametrize("name", ["crc", "procrc", "pcrc", "dml-crc"])
@pytest.mark.filterwarnings("ignore:.*cannot fine-tune")
def test_a_new_class_becomes_familiar_and_is_among_the_held_out_rows(name):
    X, y = classes([30, 90, 30], 80, spread=0.5)
    queries = classes([50, 0, 0], 80, seed=1, spread=0.5)[0]
    head = tiny.head(name).fit(X[y > 0], y[y > 0])
    assert np.mean(head.score_samples(queries) < head.familiar_threshold_) > 0.9

    held_out = head.partial_fit(X[y == 0], y[y == 0]).held_out_

    assert np.mean(head.score_samples(queries) < head.familiar_threshold_) < 0.3
    np.testing.assert_allclose(np.bincount(held_out.targets, held_out.weights), [0.2, 0.6, 0.2])
    assert held_out.accuracy == pytest.approx(1)
