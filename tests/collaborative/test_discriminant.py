import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from crckit import CRCClassifier, DMLCRCClassifier, DMLProCRCClassifier
from tests.collaborative.formulas import classes, power, unit

KINDS = [DMLCRCClassifier, DMLProCRCClassifier]


@given(st.lists(st.integers(2, 9), min_size=2, max_size=5), st.integers(2, 50), st.integers(0, 99))
def test_the_metric_is_the_formula_on_every_row(sizes, n_features, seed):
    X, y = classes(sizes, n_features, seed)
    rows, identity = unit(X), np.eye(n_features)
    means = np.array([rows[y == k].mean(0) for k in y])
    within, between = (offsets.T @ offsets for offsets in (rows - means, means - rows.mean(0)))
    A = power(within / within.diagonal().mean() + identity, -0.5)
    C = A @ between @ A
    expected = np.linalg.inv(A @ power(C / C.diagonal().mean() + 0.1 * identity, 0.25) @ A)

    head = DMLCRCClassifier(fine_tune=False).fit(X, y)

    np.testing.assert_allclose(head.metric_, expected, atol=1e-8)


def posed(size, seed):
    """Twelve classes that differ a little, under twenty strong directions of pose."""
    rng, y = np.random.default_rng(seed), np.arange(12 * size) % 12
    centres, poses = np.split(np.random.default_rng(99).normal(size=(32, 128)), [12])
    pose = rng.normal(size=(len(y), 20)) @ poses
    return 3 + 0.4 * centres[y] + 0.6 * pose + 0.7 * rng.normal(size=pose.shape), y


def test_the_metric_removes_errors_that_the_kernel_alone_leaves():
    def errors(head):
        return 1 - head.fit(*posed(10, 0)).score(*posed(100, 1))

    head = DMLCRCClassifier(fine_tune=False)

    assert errors(head) < 0.85 * errors(CRCClassifier(kernel="rbf"))
    assert head.metric_share_ == 1


@pytest.mark.parametrize("kind", KINDS)
def test_the_labels_that_shaped_the_metric_do_not_flatter_its_scores(kind):
    head, y, scores = kind(fine_tune=False, metric_share=1), np.arange(300) % 3, []
    for X in np.random.default_rng(0).normal(size=(4, 300, 300)):  # each holds out only 90 rows
        scores.append(head.fit(X, y).loo_score_)
    flattered = CRCClassifier().fit(head.transform(X), y).loo_score_

    assert max(np.mean(scores), np.mean(head.loo_predict() == y)) < 0.45 < 0.8 < flattered
    assert head.predict_proba(np.random.default_rng(1).normal(size=(99, 300))).max(1).mean() < 0.5


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("fit_intercept", [False, True])
def test_leave_one_out_points_at_a_wrong_label(kind, fit_intercept):
    X, y = classes([15, 22, 18], 40, spread=0.3)
    y[5] = (y[5] + 1) % 3

    head = kind(fine_tune=False, metric_share=1, fit_intercept=fit_intercept).fit(X, y)

    assert np.flatnonzero(head.loo_predict() != y).tolist() == [5]


@pytest.mark.parametrize(("limit", "has_kernel"), [(30, True), (29, False)])
def test_many_rows_get_no_kernel(monkeypatch, limit, has_kernel):
    monkeypatch.setattr("crckit.collaborative.dml.MAX_KERNEL_ROWS", limit)
    head = DMLCRCClassifier(fine_tune=False).fit(*classes([15, 15], 6))
    assert bool(head.classifier_.coders_[0].kernel_gamma) == has_kernel
