import numpy as np
import pytest
from sklearn.calibration import CalibratedClassifierCV
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

import crckit
from crckit import predict_sets
from crckit.base.held_out import HeldOut
from crckit.evaluation.sets import set_rule
from tests import tiny
from tests.collaborative.formulas import classes

SIZES = np.array([200] * 5 + [8] * 10)


def draw(times, seed):
    return classes(times * SIZES, 16, seed=seed, spread=1.6)


def holds(sets, y):
    return sets[np.arange(len(y)), y]


@pytest.fixture(scope="module")
def probe():
    return crckit.ProbeClassifier().fit(*draw(1, 0))


@pytest.mark.parametrize("coverage", [0.7, 0.9, 0.97])
def test_sets_hold_the_true_class_at_the_asked_rate(probe, coverage):
    X, y = draw(10, 2)
    calibrated = predict_sets(probe, X, coverage, calibration=draw(10, 1))

    assert calibrated.dtype == bool and calibrated.shape == (len(y), 15)
    assert holds(calibrated, y).mean() == pytest.approx(coverage, abs=0.02)
    assert (holds(calibrated, probe.predict(X)) == calibrated.any(1)).all()


def test_leave_one_out_needs_no_calibration():
    X, y = draw(5, 2)
    sets = predict_sets(crckit.CRCClassifier().fit(*draw(2, 0)), X)

    assert holds(sets, y).mean() == pytest.approx(0.9, abs=0.02)


def test_rare_classes_are_not_dropped_to_save_room(probe):
    X, y = draw(6, 2)
    smallest, default, even = (
        holds(predict_sets(probe, X, calibration=draw(3, 1), **options), y)[y >= 5].mean()
        for options in ({"favour_rare": 0}, {}, {"favour_rare": 1})
    )

    assert smallest + 0.15 < default <= even and even > 0.85


@pytest.mark.parametrize(("coverage", "limit"), [(0.95, 0.05), (0.9, 0.1), (0.5, 0.5)])
def test_the_limit_is_the_conformal_rank(coverage, limit):
    def rows(values):
        return np.c_[values, np.subtract(1, values)]

    held_out = HeldOut(rows(np.arange(1, 20) / 20), np.zeros(19, int), "by hand")
    vars(estimator := LogisticRegression()).update(held_out_=held_out, classes_=np.arange(2))

    sets = set_rule(estimator, coverage)(rows([limit - 0.01, limit + 0.01]))

    assert sets[:, 0].tolist() == [False, True]


def test_thinned_rows_keep_each_class_s_share():
    targets = np.repeat([0, 1], [2900, 100])
    held_out = HeldOut(np.eye(2048, dtype=np.float32)[0 * targets], targets, "by hand")

    assert np.bincount(held_out.targets).tolist() == [1948, 100]
    assert held_out.accuracy == pytest.approx(2900 / 3000)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, r"need calibration=\(images, labels\)"),
        ({"coverage": 90}, "coverage must be.*below 1"),
        ({"favour_rare": 2}, "at most 1"),
        ({"calibration": np.ones((2, 16))}, "a pair"),
        ({"calibration": (np.ones((2, 16)), [0, 99])}, r"not trained on.*99"),
        ({"calibration": (np.ones((8, 16)), [0] * 8)}, "at least 9 held-out photos.*about 8"),
    ],
)
def test_what_cannot_give_honest_sets_is_refused(probe, options, message):
    with pytest.raises(ValueError, match=message):
        predict_sets(probe, np.ones((1, 16)), **options)


def test_training_photos_cannot_calibrate(photos):
    model = make_pipeline(tiny.whole(), crckit.ProbeClassifier()).fit(*photos)
    with pytest.warns(UserWarning), pytest.raises(ValueError, match="only training photos"):
        predict_sets(model, photos[0], calibration=photos)


@pytest.mark.parametrize("method", ["sigmoid", "temperature"])
@pytest.mark.parametrize("name", ["crc", "linear"])
def test_scikit_learn_calibrates_a_pipeline(photos, name, method):
    images, labels = photos
    model = make_pipeline(tiny.whole(), tiny.head(name))
    if method == "temperature":
        model = FrozenEstimator(model.fit(images[::2], labels[::2]))

    calibrated = CalibratedClassifierCV(model, method=method, cv=2).fit(images[1::2], labels[1::2])

    assert calibrated.score(*photos) > 0.8
    assert predict_sets(calibrated, images, calibration=photos).any(1).mean() >= 0.9


@pytest.mark.parametrize("name", ["crc", "linear", "hiergat", "dml-crc"])
def test_mapie_wraps_a_pipeline(photos, name):
    mapie = pytest.importorskip("mapie.classification")
    images, labels = photos
    model = make_pipeline(tiny.regions(), tiny.head(name)).fit(images[::2], labels[::2])
    wrapped = mapie.SplitConformalClassifier(model, confidence_level=0.8)

    predicted, sets = wrapped.conformalize(images[1::2], labels[1::2]).predict_set(images[1::2])

    assert list(predicted) == list(model.predict(images[1::2]))
    assert holds(sets[:, :, 0], model.classes_.searchsorted(labels[1::2])).mean() >= 0.8


def test_mapie_cross_validates_a_pipeline(photos):
    mapie = pytest.importorskip("mapie.classification")
    model = make_pipeline(tiny.whole(), crckit.CRCClassifier())
    wrapped = mapie.CrossConformalClassifier(model, confidence_level=0.8, cv=3)

    predicted, sets = wrapped.fit_conformalize(*photos).predict_set(photos[0])

    assert np.mean(predicted == photos[1]) > 0.9 and sets.shape == (30, 3, 1)
