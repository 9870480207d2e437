import numpy as np
import pytest
import torch
from sklearn.preprocessing import normalize

from crckit.evaluation import audit_evidence as evidence

RNG = np.random.default_rng(0)
X, Y, W = normalize(RNG.normal(size=(14, 6))), np.arange(14) % 3, RNG.uniform(0.1, 1, 14)


def means(X, y, w):
    return np.stack([np.average(X[y == k], 0, w[y == k]) for k in range(3)])


def scatter(X, y, w):
    offsets = X - means(X, y, w)[y]
    return offsets.T * w @ offsets


def mean_cosines(query, X, y, w):
    return normalize(means(X, y, w)) @ query


def mahalanobis(query, *others):
    ridge = evidence.SHRINKAGE * scatter(X, Y, W).diagonal().mean() + evidence.TINY
    offsets, inverse = query - means(*others), np.linalg.inv(scatter(*others) + ridge * np.eye(6))
    return (offsets @ inverse * offsets).sum(1) * W.sum() / 6


def code_shares(query, X, y, w):
    X = np.c_[X, [evidence.INTERCEPT] * len(X)]
    solved = np.linalg.solve(X.T * w @ X + evidence.ALPHA * np.eye(7), X.T * w @ np.eye(3)[y])
    return np.r_[query, evidence.INTERCEPT] @ solved


def neighbour_votes(query, X, y, w):
    return np.bincount(y, w * np.exp(-evidence.KERNEL_GAMMA * np.square(X - query).sum(1)))


@pytest.mark.parametrize("formula", [mean_cosines, mahalanobis, code_shares, neighbour_votes])
def test_a_measure_is_what_a_fit_without_the_row_gives(formula):
    rows = [9, 0, 4, 13]
    expected = [formula(X[row], *(np.delete(a, row, 0) for a in (X, Y, W))) for row in rows]

    measure = getattr(evidence, formula.__name__)(*map(torch.tensor, (X, Y, W)))

    np.testing.assert_allclose(measure(torch.tensor(rows)), expected, rtol=1e-7)
