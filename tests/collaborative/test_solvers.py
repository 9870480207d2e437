import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from crckit.collaborative.dictionary import Dictionary, class_order
from crckit.collaborative.rules import class_scores
from crckit.collaborative.solvers import FeatureSolver, SampleSolver, ScatterSolver
from tests.collaborative import formulas

SOLVERS = [SampleSolver, FeatureSolver, ScatterSolver]
RULES = ("residual", "regularized", "probabilistic")
class_sizes = st.lists(st.integers(1, 9), min_size=2, max_size=5)


def sorted_problem(sizes, n_features, seed):
    X, y = formulas.classes(sizes, n_features, seed)
    order = class_order(torch.tensor(y)).numpy()
    X, y = formulas.unit(X)[order], y[order]
    return X, y, Dictionary(torch.tensor(X), torch.tensor(y), torch.ones(len(sizes)))


@pytest.mark.parametrize("kind", SOLVERS)
@given(class_sizes, st.integers(2, 30), st.floats(-4, 3), st.sampled_from([0, 1e-3, 0.5]))
def test_every_form_gives_the_published_scores(kind, sizes, n_features, exponent, gamma):
    X, y, dictionary = sorted_problem(sizes, n_features, seed=0)
    queries = formulas.unit(formulas.classes([2, 2], n_features, seed=1)[0])
    solver = kind(dictionary, 10**exponent, gamma)

    found = class_scores(solver, torch.tensor(queries), RULES)

    for rule, scores in zip(RULES, found, strict=True):
        expected = formulas.scores(X, y, queries, 10**exponent, rule, gamma)
        np.testing.assert_allclose(scores, expected, rtol=1e-4, atol=1e-9)
    codes = np.linalg.solve(formulas.system(X, y, 10**exponent, gamma, len(sizes)), X @ queries.T)
    np.testing.assert_allclose(solver.codes(torch.tensor(queries)), codes, atol=1e-7)
    np.testing.assert_allclose(solver.rebuild(torch.tensor(queries)), codes.T @ X, atol=1e-7)


@pytest.mark.parametrize("kind", SOLVERS)
@pytest.mark.parametrize("gamma", [0, 0.05])
@pytest.mark.parametrize("n_features", [5, 40])
@pytest.mark.parametrize("groups", [[[0], [4], [14]], [[4, 3], [9, 14], [1, 0]]])
@pytest.mark.parametrize("shift", [0, 0.05])  # the left-out row itself, then another query
def test_leaving_out_equals_refitting(kind, gamma, n_features, groups, shift):
    X, y, dictionary = sorted_problem([7, 3, 5], n_features, seed=0)
    left_out, Q = torch.tensor(groups), formulas.unit(X + shift)

    found = class_scores(
        kind(dictionary, 0.01, gamma), torch.tensor(Q)[left_out[:, 0]], RULES, left_out
    )

    for rule, scores in zip(RULES, found, strict=True):
        for group, row in zip(groups, scores, strict=True):
            kept = np.setdiff1d(np.arange(len(X)), group)
            expected = formulas.scores(X[kept], y[kept], Q[group[:1]], 0.01, rule, gamma, 3)
            np.testing.assert_allclose(row, expected[0], rtol=1e-7)


def test_scatters_give_the_same_scores_a_class_at_a_time(monkeypatch):
    X, _, dictionary = sorted_problem([7, 3, 5], 4, seed=0)
    solver, left_out = ScatterSolver(dictionary, 0.01, 0.05), torch.arange(15)[:, None]
    expected = class_scores(solver, torch.tensor(X), RULES, left_out)

    monkeypatch.setattr("crckit.collaborative.solvers.CACHED_VALUES", 1)

    torch.testing.assert_close(class_scores(solver, torch.tensor(X), RULES, left_out), expected)
