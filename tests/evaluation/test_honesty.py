"""Intervals, scores by class, the warning of training photos, and the estimate after a fit."""

import shutil
import warnings

import numpy as np
import pytest
from PIL import Image
from scipy import stats
from sklearn.dummy import DummyClassifier
from sklearn.metrics import precision_recall_fscore_support
from sklearn.pipeline import make_pipeline

import crckit
from crckit.evaluation.estimate import fit_and_estimate, interval
from crckit.evaluation.scores import Evaluation
from tests import tiny
from tests.collaborative.formulas import classes


def guesses(n_rows):
    rng = np.random.default_rng(0)
    return rng.integers(3, size=n_rows), np.arange(3), rng.dirichlet(np.ones(3), n_rows)


def test_intervals_and_scores_by_class_equal_the_libraries():
    result = Evaluation(*guesses(50))
    table, first = result.per_class(), result.is_right[result.labels == 0]

    def wilson(is_right):
        return stats.binomtest(is_right.sum(), len(is_right)).proportion_ci(method="wilson")

    precision, recall, _, counts = precision_recall_fscore_support(
        result.labels, result.predicted, average=None
    )
    np.testing.assert_allclose(
        table[["precision", "recall", "images"]].T, [precision, recall, counts]
    )
    assert result.intervals()["accuracy"] == pytest.approx(wilson(result.is_right))
    assert (table["recall_low"][0], table["recall_high"][0]) == pytest.approx(wilson(first))
    assert result.most_confused(None)["images"].sum() == (~result.is_right).sum()


@pytest.mark.parametrize("top_k", [1, 2, 4, 9])
def test_top_k_accuracy_equals_a_stable_sort_through_ties_and_unknown_labels(top_k):
    rng = np.random.default_rng(0)
    labels, scores = rng.integers(6, size=200), rng.integers(3, size=(200, 5)) / 10
    best = np.argsort(-scores, axis=1, kind="stable")[:, :top_k]

    found = Evaluation(labels, np.arange(5), scores).top_k_accuracy(top_k)

    assert found == (best == labels[:, None]).any(1).mean()


def test_bad_labels_are_refused_before_any_photo_is_read(photos, counts):
    model = make_pipeline(tiny.whole(cache=None), crckit.CRCClassifier()).fit(*photos)
    counts.clear()

    with pytest.raises(ValueError, match="30 images and 29 labels"):
        crckit.evaluate(model, photos[0], photos[1][1:])
    with pytest.raises(ValueError, match="none of these labels, such as \\['crow'\\]"):
        crckit.evaluate(model, photos[0], ["crow"] * 30)
    assert not counts


def test_a_report_never_replaces_a_photo(photos, tmp_path):
    photo = shutil.copy(photos[0][0], tmp_path / "a.jpg")
    before = photo.read_bytes()

    with pytest.raises(ValueError, match="is one of the photos"):
        crckit.write_report(Evaluation(*guesses(1)), [photo], photo)
    assert photo.read_bytes() == before


def test_the_interval_of_balanced_accuracy_follows_the_small_class():
    rng, labels = np.random.default_rng(0), np.repeat([0, 1], [300, 12])
    hits = 0
    for _ in range(200):
        is_right = rng.random(312) < np.where(labels, 0.7, 0.9)
        result = Evaluation(labels, np.arange(2), np.eye(2)[np.where(is_right, labels, 1 - labels)])
        low, high = result.intervals()["balanced_accuracy"]
        hits += low < 0.8 < high
    assert hits >= 186


def test_copies_and_groups_do_not_narrow_an_interval(photos):
    images, labels = photos
    model = make_pipeline(tiny.whole(), crckit.CRCClassifier()).fit(images[::2], labels[::2])
    images, labels = images[1::2], labels[1::2]

    once = crckit.evaluate(model, images, labels).intervals()["accuracy"]
    thrice = crckit.evaluate(model, images.repeat(3), labels.repeat(3)).intervals()["accuracy"]
    grouped = crckit.evaluate(model, images, labels, groups=labels).intervals()["accuracy"]

    assert thrice == pytest.approx(once) and grouped[0] < once[0] - 0.2


def test_training_photos_are_known_under_any_name_after_loading(photos, tmp_path):
    images, labels = photos
    model = make_pipeline(tiny.whole(), crckit.CRCClassifier()).fit(images[::3], labels[::3])
    model[-1].partial_fit(model[0].transform(images[1::3]), labels[1::3])
    crckit.save(model, tmp_path / "m")
    renamed = [shutil.copy(image, tmp_path / f"x{row}.jpg") for row, image in enumerate(images)]

    with pytest.warns(UserWarning, match="20 of these 30 photos trained.* other 10"):
        result = crckit.evaluate(crckit.load(tmp_path / "m"), iter(renamed), labels)
    with warnings.catch_warnings(action="error"):
        crckit.evaluate(model, images[2::3], labels[2::3])

    assert result.trained_on.tolist() == [True, True, False] * 10
    crckit.write_report(result, renamed, tmp_path / "report.html")
    assert "20 of these 30 photos trained" in (tmp_path / "report.html").read_text("utf-8")


@pytest.mark.parametrize(
    ("name", "parameters"),
    [("crc", {}), ("probe", {}), ("linear", {"validation_fraction": 0.5, "max_epochs": 1})],
)
def test_bursts_do_not_raise_the_estimate(photos, name, parameters):
    """The labels are random, so only a leak could beat chance."""
    pictures = [Image.open(image) for image in photos[0]]
    bursts = [picture.resize((side, side)) for picture in pictures for side in (60, 64, 90)]
    labels = np.random.default_rng(0).permutation(photos[1]).repeat(3)
    head = tiny.head(name, **parameters)

    held_out = fit_and_estimate(head, tiny.whole().fit_transform(bursts), labels)

    low, high = interval(held_out)
    assert low < 1 / 3 < high and head.held_out_ is held_out
    assert (len(head.photo_hashes_), len(held_out.targets)) == (
        (45, 15) if parameters else (90, 30)
    )


def test_compare_says_which_differences_are_noise():
    X, y = classes([30, 30, 30], 6, spread=1)
    heads = {"a": crckit.CRCClassifier(alpha=1), "b": crckit.CRCClassifier(alpha=1.5)}

    table = crckit.compare(heads | {"chance": DummyClassifier()}, X, y, extractor="passthrough")

    assert table["within_noise"].tolist() == [True, True, False]


def test_several_extractors_get_the_same_folds(photos):
    extractors = {"small": tiny.whole(image_size=32), "large": tiny.whole()}

    table = crckit.compare(["crc", "probe"], *photos, extractor=extractors, cv=2)

    alone = crckit.compare(["crc", "probe"], *photos, extractor=tiny.whole(), cv=2)
    assert table.loc["large", "log_loss"].tolist() == alone["log_loss"].tolist()
    assert table.loc["small", "log_loss"].tolist() != alone["log_loss"].tolist()
