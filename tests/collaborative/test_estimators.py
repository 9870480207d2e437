import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.datasets import load_digits, make_blobs
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score, roc_auc_score
from sklearn.metrics.pairwise import rbf_kernel

from crckit import CRCClassifier, PCRCClassifier, ProCRCClassifier
from tests import tiny
from tests.collaborative import formulas
from tests.collaborative.formulas import classes, unit

HEADS = [CRCClassifier, ProCRCClassifier, PCRCClassifier]


def fixed(rule, alpha, **parameters):
    if rule == "probabilistic":
        return ProCRCClassifier.paper(alpha=alpha, **parameters), 1e-3
    return CRCClassifier.paper(alpha=alpha, rule=rule, **parameters), 0


@pytest.mark.parametrize("rule", ["residual", "regularized", "probabilistic"])
@pytest.mark.parametrize("alpha", [1e-6, 1e-3, 1, 1e3])
@pytest.mark.parametrize("n_features", [4, 30, 100])
def test_fixed_values_give_the_published_scores(rule, alpha, n_features):
    X, y = classes([20, 1, 9, 14, 9], n_features)
    X[3], X[7] = X[2], 0  # a duplicate and a zero row
    queries = classes([3] * 5, n_features, seed=1)[0]
    head, gamma = fixed(rule, alpha)

    found = -head.fit(X, y).decision_function(queries)

    expected = formulas.scores(unit(X), y, unit(queries), alpha, rule, gamma)
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-12)


@pytest.mark.parametrize("rule", ["residual", "regularized", "probabilistic"])
@pytest.mark.parametrize("alpha", [1e-6, 1e-3, 0.02, 1.0])
@pytest.mark.parametrize(("n_rows", "side"), [(600, 32), (1200, 24)])
def test_large_ill_conditioned_pixels_keep_their_labels(rule, alpha, n_rows, side):
    from scipy.ndimage import zoom

    digits = load_digits()
    noise = np.random.default_rng(0).normal(0, 0.05, (len(digits.data), side * side))
    X = zoom(digits.images, (1, side / 8, side / 8)).reshape(len(noise), -1) + 8 + noise
    X, y = X.astype(np.float32), digits.target[:n_rows]
    head, gamma = fixed(rule, alpha)

    found = head.fit(X[:n_rows], y).predict(X[-400:])

    expected = formulas.scores(unit(X[:n_rows]), y, unit(X[-400:]), alpha, rule, gamma)
    # float32 may take either side of a tie, as the processor's order of sums decides.
    np.testing.assert_allclose(expected[np.arange(400), found], expected.min(1), rtol=1e-3)
    assert np.mean(found == expected.argmin(1)) > 0.99


def test_the_rbf_kernel_follows_the_formula():
    X, y = classes([8, 5, 6], 10)
    queries = classes([2] * 3, 10, seed=1)[0]
    head = CRCClassifier.paper(alpha=0.1, rule="residual", kernel="rbf", kernel_gamma=2.0).fit(X, y)

    G, k = rbf_kernel(unit(X), gamma=2), rbf_kernel(unit(queries), unit(X), gamma=2)
    codes = k @ np.linalg.inv(G + 0.1 * np.eye(len(X)))
    own = [codes * (y == label) for label in range(3)]
    expected = [1 - 2 * (a * k).sum(1) + (a @ G * a).sum(1) for a in own]
    np.testing.assert_allclose(-head.decision_function(queries).T, expected, rtol=1e-8)


@pytest.mark.parametrize("n_features", [8, 40])
def test_robust_procrc_is_the_reweighted_solution(n_features):
    X, y = classes([8, 5, 6], n_features)
    queries = unit(classes([1] * 3, n_features, seed=1)[0])
    head = ProCRCClassifier.paper(alpha=0.1, gamma=0.01, robust=True).fit(X, y)

    X = unit(X)
    penalties = formulas.system(X, y, 0.1, 0.01, 3) - X @ X.T
    codes = []
    for query in queries:
        weights = np.ones(n_features)
        for _ in range(11):
            code = np.linalg.solve(X * weights @ X.T + penalties, X @ (weights * query))
            weights = 1 / (2 * np.maximum(np.abs(query - code @ X), 1e-4))
        codes.append(code)
    expected = formulas.scores_of_codes(X, y, queries, np.array(codes), "probabilistic", 3)
    np.testing.assert_allclose(-head.decision_function(queries), expected, rtol=1e-6)


@pytest.mark.parametrize("rule", ["residual", "regularized", "probabilistic"])
@pytest.mark.parametrize("n_features", [6, 20, 60])
def test_leave_one_out_equals_real_refits(rule, n_features):
    X, y = classes([12, 7, 10], n_features, spread=2)
    head = fixed(rule, 0.05)[0].fit(X, y)

    refits = [
        fixed(rule, 0.05)[0].fit(np.delete(X, i, 0), np.delete(y, i)).predict(X[[i]])[0]
        for i in range(len(X))
    ]

    np.testing.assert_array_equal(head.loo_predict(), refits)
    assert head.loo_score_ == pytest.approx(np.mean(refits == y))


@pytest.mark.parametrize("kind", HEADS)
def test_leave_one_out_points_at_a_wrong_label(kind):
    X, y = classes([15] * 3, 40, spread=0.3)
    y[5] = (y[5] + 1) % 3
    assert np.flatnonzero(kind().fit(X, y).loo_predict() != y).tolist() == [5]


@pytest.mark.parametrize("kind", HEADS)
def test_probabilities_are_calibrated_and_agree_with_predict(kind):
    X, y = classes([300] * 10, 50, spread=2)
    head = kind().fit(X[:1000], y[:1000])

    probabilities, predicted = head.predict_proba(X[1000:]), head.predict(X[1000:])

    np.testing.assert_array_equal(probabilities.argmax(1), predicted)
    np.testing.assert_array_equal(head.decision_function(X[1000:]).argmax(1), predicted)
    assert probabilities.max(1).mean() == pytest.approx(np.mean(predicted == y[1000:]), abs=0.04)


@pytest.mark.parametrize("kind", [CRCClassifier, ProCRCClassifier])
def test_small_classes_are_not_drowned(kind):
    X, y = classes([100, 10] * 4, 64, spread=1.5)
    queries, truth = classes([100] * 8, 64, seed=1, spread=1.5)

    def score(model):
        return balanced_accuracy_score(truth, model.fit(X, y).predict(queries))

    assert score(kind()) > score(kind(class_weight=None)) + 0.05
    assert score(kind()) > score(LogisticRegression())


def test_opposite_classes_get_an_intercept_and_others_do_not():
    X, y = make_blobs(200, centers=[[-3, -3], [3, 3]], random_state=0)
    head = CRCClassifier().fit(X, y)

    assert head.fit_intercept_
    assert head.score(X, y) > 0.95
    assert CRCClassifier(alpha=0.1).fit(X, y).fit_intercept_
    assert not CRCClassifier.paper().fit(X, y).fit_intercept_
    assert not CRCClassifier().fit(*classes([20] * 5, 64)).fit_intercept_


@pytest.mark.parametrize("name", ["crc", "procrc", "pcrc", "dml-crc", "dml-procrc"])
@pytest.mark.filterwarnings("ignore:.*cannot fine-tune")
@pytest.mark.parametrize("problem", ["unequal", "centred"])
def test_the_chosen_alpha_gives_the_same_model_again(name, problem):
    X, y = classes([500, 100, 8] if problem == "unequal" else [30] * 3, 12, spread=1.5)
    X = X - X.mean(0) * (problem == "centred")
    automatic = tiny.head(name).fit(X, y)

    fixed = tiny.head(name, alpha=automatic.alpha_).fit(X, y)

    np.testing.assert_allclose(fixed.predict_proba(X), automatic.predict_proba(X), atol=1e-9)


@pytest.mark.parametrize("name", tiny.HEADS)
@pytest.mark.filterwarnings("ignore:.*cannot fine-tune")
def test_automatic_class_weights_mean_the_same_in_every_head(name):
    X, y = classes([50, 10, 4], 12)
    automatic, spelled_out = (
        tiny.head(name, class_weight=weights).fit(X, y).predict_proba(X)
        for weights in ("auto", {0: 3, 1: 11, 2: 26})
    )
    np.testing.assert_allclose(automatic, spelled_out, atol=1e-9)


@pytest.mark.parametrize("jitter", [0, 0.05])
def test_near_copies_do_not_inflate_leave_one_out(jitter):
    X, y = classes([30] * 6, 100, spread=3)
    copies = X + jitter * np.random.default_rng(1).normal(size=X.shape)

    once, twice = CRCClassifier().fit(X, y), CRCClassifier().fit(np.r_[X, copies], np.r_[y, y])

    assert twice.loo_score_ == pytest.approx(once.loo_score_, abs=0.03)
    assert twice.alpha_ >= once.alpha_


@pytest.mark.parametrize("kind", HEADS)
def test_one_sample_for_each_class_is_enough(kind):
    X, labels = np.eye(3) + 0.1, ["c", "a", "b"]
    head = kind().fit(pd.DataFrame(X), labels)

    assert head.predict(pd.DataFrame(X)).tolist() == labels
    assert np.isnan(head.loo_score_)


@pytest.mark.parametrize("n_features", [3, 20, 80])
def test_explain_gives_the_code_by_training_row(n_features):
    X, y = classes([15, 6, 11], n_features)
    queries = classes([1] * 3, n_features, seed=1)[0]

    indices, weights = CRCClassifier.paper(alpha=0.1).fit(X, y).explain(queries, n_samples=4)

    codes = np.linalg.solve(formulas.system(unit(X), y, 0.1, 0, 3), unit(X) @ unit(queries).T).T
    np.testing.assert_array_equal(indices, np.argsort(-np.abs(codes))[:, :4])
    np.testing.assert_allclose(weights, np.take_along_axis(codes, indices, 1))


@pytest.mark.parametrize("kind", HEADS)
def test_an_unknown_class_scores_low(kind):
    X, y = classes([40] * 6, 64, spread=0.5)
    known = y[:120] < 5
    scores = kind().fit(X[:120][known], y[:120][known]).score_samples(X[120:])
    assert roc_auc_score(y[120:] < 5, scores) > 0.95


@pytest.mark.parametrize("voting", ["soft", "hard"])
def test_pcrc_on_one_region_is_crc(voting):
    X, y = classes([12, 7, 10], 20, spread=2)
    pcrc, crc = PCRCClassifier(voting=voting).fit(X, y), CRCClassifier().fit(X, y)
    np.testing.assert_array_equal(pcrc.predict_proba(X), crc.predict_proba(X))


def test_hard_voting_is_the_majority_of_the_regions():
    X, y = classes([15] * 3, 5 * 12, spread=2)
    queries = classes([20] * 3, 5 * 12, seed=1, spread=2)[0]
    head = PCRCClassifier.paper(alpha=0.1, layer_sizes=[5]).fit(X, y)

    pairs = zip(np.split(X, 5, axis=1), np.split(queries, 5, axis=1), strict=True)
    votes = [formulas.scores(unit(a), y, unit(b), 0.1, "regularized").argmin(1) for a, b in pairs]
    counts = np.eye(3)[votes].sum(0)
    np.testing.assert_array_equal(counts[np.arange(60), head.predict(queries)], counts.max(1))


def test_many_weak_regions_add_up():
    (X, y), testing = (formulas.classes([n] * 30, 480, n, spread=3.5) for n in (15, 20))
    head = PCRCClassifier(layer_sizes=[12]).fit(X, y)
    pieces = zip(np.hsplit(X, 12), np.hsplit(testing[0], 12), strict=True)
    summed = sum(
        formulas.scores(formulas.unit(a), y, formulas.unit(b), head.alpha_, head.rule_)
        for a, b in pieces
    )

    assert head.score(*testing) > np.mean(summed.argmin(1) == testing[1]) - 0.03


def test_a_layer_of_noise_gets_little_weight():
    X, y = classes([30] * 4, 2 * 16)
    noise = np.random.default_rng(1).random((len(X), 3 * 16))

    weights = PCRCClassifier(layer_sizes=[3, 2]).fit(np.c_[noise, X], y).layer_weights_

    assert weights.sum() == pytest.approx(1)
    assert 0 <= weights[0] < 0.1


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_the_size_of_the_rows_does_not_matter(scale):
    X, y = classes([300] * 4, 500)
    X = X.astype(np.float32)
    head = CRCClassifier(alpha=1.0, rule="residual")
    expected = head.fit(X, y).decision_function(X[:9])
    found = head.fit(X * scale, y).decision_function(X[:9] * scale)
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_a_kernel_too_large_for_memory_is_refused():
    X = np.random.default_rng(0).random((400_000, 2))
    with pytest.raises(MemoryError, match="kernel='linear'"):
        CRCClassifier(kernel="rbf").fit(X, X[:, 0] > 0.5)


@pytest.mark.parametrize(("value", "name"), [(np.nan, "NaN"), (np.inf, "infinity")])
def test_values_that_are_not_finite_are_named(value, name):
    X, y = classes([5, 5], 4)
    X[2, 1] = value
    with pytest.raises(ValueError, match=name):
        CRCClassifier().fit(X, y)


def test_a_pickle_holds_the_samples_once():
    X, y = classes([100] * 10, 100)
    head = ProCRCClassifier().fit(X, y)
    content = pickle.dumps(head)

    assert len(content) - len(pickle.dumps(head.familiarity_)) < 1.15 * X.nbytes
    np.testing.assert_allclose(pickle.loads(content).predict_proba(X), head.predict_proba(X))


@pytest.mark.parametrize("n_features", [200, 600])
def test_large_classes_solve_after_the_thread_count_has_been_set(n_features):
    """MKL's batched LU then fails, or hangs, on blocks of more than about 150 rows."""
    torch.set_num_threads(torch.get_num_threads())
    X, y = formulas.classes([260] * 4, n_features)
    X[y == 0] = np.repeat(X[y == 0][:4], 65, axis=0)  # the largest groups that are left out
    expected = formulas.scores(
        formulas.unit(X), y, formulas.unit(X[:9]), 0.1, "probabilistic", 1e-3
    )

    found = ProCRCClassifier.paper(alpha=0.1).fit(X, y).decision_function(X[:9])

    np.testing.assert_allclose(-found, expected, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("size", [1, 20])
@pytest.mark.parametrize(
    "head", [CRCClassifier(), ProCRCClassifier(), ProCRCClassifier(robust=True)]
)
def test_between_two_classes_a_closer_call_is_less_sure(head, size):
    X, y = formulas.classes([size, size], 40, spread=0.3)
    first, second = X[y == 0].mean(0), X[y == 1].mean(0)
    path = np.linspace(first, second, 8)

    assert (np.diff(head.fit(X, y).decision_function(path)[1:-1]) > 0.01).all()
