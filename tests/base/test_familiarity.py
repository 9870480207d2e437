import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline

import crckit
from crckit.base.familiarity import Familiarity
from tests import tiny


def draw(counts, width=80, seed=0):
    """Classes that differ in a few columns, beside wider noise that they all share."""
    means = np.zeros((len(counts), width))
    means[:, :20] = np.random.default_rng(0).normal(size=(len(counts), 20))
    y = np.repeat(np.arange(len(counts)), counts)
    noise = np.random.default_rng(seed + 1).normal(size=(len(y), width))
    return 1 + means[y] + noise * np.where(np.arange(width) < width - 10, 0.6, 3), y


def marked(head, X):
    return np.mean(head.score_samples(X) < head.familiar_threshold_)


class NearestMean(crckit.Head):
    def learn(self, features, targets, device):
        rows = features.view("whole")
        self.means_ = torch.stack([rows[targets == k].mean(0) for k in np.unique(targets)])

    def logits(self, features):
        return -torch.cdist(features, self.means_)


def test_the_score_is_its_formula():
    (X, y), (queries, _) = draw([9, 12, 20], 30), draw([3] * 5, 30, seed=1)
    head = NearestMean().fit(X, y)
    means = np.stack([X[y == k].mean(0) for k in range(3)])
    within, total = np.cov((X - means[y]).T, bias=True), np.cov(X.T, bias=True)
    ridge = 0.2 * np.trace(within + 1e-3 * (total - within)) / 30 * np.eye(30)

    def distance(mean, covariance):
        offsets = queries - mean
        return np.sqrt((offsets @ np.linalg.inv(covariance + ridge) * offsets).sum(1))

    d0, (d1, d2, _) = distance(X.mean(0), total), np.sort([distance(m, within) for m in means], 0)
    excess = np.maximum(0, d1 - head.familiarity_.limits["usual"])

    assert excess.any()
    np.testing.assert_allclose(
        head.score_samples(queries), d0 - d1 - 0.05 * (d0 - d2) - 0.1 * excess, atol=1e-9
    )


def test_each_fold_gives_what_a_fit_without_it_would():
    X, y = draw([2, 10], 30)  # ten folds, so that only the small class shares any
    X, y = torch.tensor(np.r_[X, -X[2:]]), np.r_[y, y[2:] + 1]
    found = Familiarity.of(X, y)._cross_validated()

    def without(rows):
        rest = np.setdiff1d(np.arange(len(y)), rows)
        return Familiarity.of(X[rest], y[rest]).gaussians.distances(X[rows])

    pairs = [without([one, other]) for one in range(2, 12) for other in range(12, 22)]
    assert len(found) == 22
    assert (torch.cdist(found, torch.cat(pairs)).amin(1) < 1e-6).sum() == 16  # eight folds of two


@pytest.mark.parametrize(("width", "burst"), [(40, 1), (80, 1), (80, 5)])
def test_a_twentieth_of_new_rows_are_marked(width, burst):
    X, y = draw([90, 30] * 5, width)
    jitter = np.random.default_rng(5).normal(0, 0.01, (burst * len(y), width))
    head = NearestMean().fit(X.repeat(burst, 0) + jitter, y.repeat(burst))

    assert marked(head, draw([600, 200] * 5, width, seed=1)[0]) == pytest.approx(0.05, abs=0.02)


@pytest.mark.parametrize("width", [80, 1500])
def test_unknown_classes_score_below_known_ones(width):
    (X, y), (queries, truth) = draw([60] * 6, width), draw([40] * 8, width, seed=1)
    familiarity = Familiarity.of(torch.tensor(X), y)
    familiarity.limits = {"usual": np.inf}  # finding it is slow at this width
    scores = familiarity(torch.tensor(queries))

    assert roc_auc_score(truth < 6, scores) > (0.95 if width == 80 else 0.75)


def test_another_subject_is_marked_though_it_leans_to_a_class():
    X, y = draw([100, 100])
    strays = draw([50, 50], seed=1)[0]
    strays[:, 20:70] += np.random.default_rng(0).normal(0, 2, (100, 50))

    assert marked(NearestMean().fit(X, y), strays) > 0.9


def test_extending_equals_gathering_at_once():
    X, y = draw([30] * 4)
    X, first = torch.tensor(X), (y % 2 == 1) & (np.arange(120) % 3 > 0)
    grown = Familiarity.of(X[first], y[first] // 2).extended(X[~first], y[~first], np.array([1, 3]))

    at_once = Familiarity.of(X, y)

    np.testing.assert_allclose(
        *(f.gaussians.distances(at_once.rows.double()) for f in (grown, at_once)), rtol=1e-5
    )


def test_the_state_is_bounded():
    X, y = torch.ones(5000, 1100), np.arange(5000) % 2
    familiarity = Familiarity.of(X, y)
    grown = familiarity.extended(X, y + 2, np.arange(2))

    assert familiarity.rows.shape == grown.rows.shape == (4096, 1024)
    assert (grown.targets > 1).sum() == 2048 and grown.counts.tolist() == [2500] * 4


def test_classes_of_one_row_mark_nothing(tmp_path):
    crckit.save(crckit.ProbeClassifier().fit(np.eye(3), [0, 1, 2]), tmp_path / "model")
    head = crckit.load(tmp_path / "model")

    scores = head.score_samples(np.r_[np.eye(3), -np.ones((1, 3))])

    assert scores.argmin() == 3 and (scores > head.familiar_threshold_).all()


@pytest.mark.parametrize("name", ["probe", "linear", "hiergat", "pcrc"])
def test_one_pass_gives_both_and_a_file_keeps_them(name, photos, counts, tmp_path):
    model = make_pipeline(tiny.regions(cache=None), tiny.head(name)).fit(*photos)
    expected = model.predict_proba(photos[0]), model.score_samples(photos[0])
    crckit.save(model, tmp_path / "model")
    extractor, head = crckit.load(tmp_path / "model")
    counts.clear()

    probabilities, scores = head.predict_with_familiarity(extractor.transform(photos[0]))

    assert counts["encoded"] == 30 and head.familiar_threshold_ == model[-1].familiar_threshold_
    np.testing.assert_allclose(probabilities, expected[0], atol=1e-6)
    np.testing.assert_allclose(scores, expected[1], atol=1e-6)
    np.testing.assert_allclose(model.score_samples(photos[0][:1]), scores[:1], atol=1e-6)


def test_an_old_file_says_what_it_lacks(request):
    model = crckit.load(request.config.rootpath / "tests/saving/version_1/linear.crckit")

    assert model.familiar_threshold_ is None and model.held_out_ is None
    with pytest.raises(ValueError, match="older model file"):
        model.score_samples(np.ones((1, model.n_features_in_)))
