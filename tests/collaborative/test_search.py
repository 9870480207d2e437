import numpy as np
import pytest
import torch

from crckit import CRCClassifier, PCRCClassifier, ProCRCClassifier
from crckit.collaborative.products import inner
from crckit.collaborative.selection import ALPHAS, golden_search
from tests.collaborative.formulas import classes


@pytest.mark.parametrize("n_places", [1, 3, len(ALPHAS)])
def test_five_attempts_find_any_peak(n_places):
    for peak in range(n_places):
        tried = []

        def judge(place, peak=peak, tried=tried):
            tried.append(place)
            return -abs(place - peak), place

        assert golden_search(judge, n_places) == peak
        assert len(tried) <= 5


def test_a_tie_goes_to_the_largest_penalty():
    assert golden_search(lambda place: (1.0, ALPHAS[place]), len(ALPHAS)) == 100


@pytest.mark.parametrize("kind", [CRCClassifier, ProCRCClassifier])
def test_the_search_is_as_accurate_as_the_best_of_every_penalty(kind):
    X, y = classes([100] * 20, 60, spread=2.5)
    heads = [kind(alpha=alpha, fit_intercept=False) for alpha in ("auto", *ALPHAS)]

    found, *scores = (head.fit(X[:200], y[:200]).score(X[200:], y[200:]) for head in heads)

    assert found > max(scores) - 0.01 > min(scores) + 0.02


@pytest.mark.parametrize(
    ("head", "n_rows"),
    [
        (CRCClassifier(), 2048),
        (CRCClassifier(alpha=1), 512),
        (PCRCClassifier(layer_sizes=[2]), 1024),
    ],
    ids=repr,
)
def test_more_rows_judge_a_search_than_make_it(head, n_rows):
    head.fit(*classes([700] * 3, 80, spread=3))

    assert len(head.held_out_.targets) == n_rows
    assert head.held_out_.accuracy == pytest.approx(head.loo_score_)


@pytest.mark.parametrize("verbose", [True, False, "auto"])
def test_progress_is_shown_when_asked_for(verbose, capsys):
    CRCClassifier(verbose=verbose).fit(*classes([9, 9], 5)).loo_predict()

    shown = capsys.readouterr().err

    assert ("Solving: 100%" in shown and "18/18" in shown) if verbose is True else not shown


def test_a_large_product_and_its_gradients_are_the_plain_ones():
    generator = torch.Generator().manual_seed(0)
    pair = [torch.randn(n, 300, generator=generator, requires_grad=True) for n in (1000, 250)]
    found, expected = inner(*pair), pair[0] @ pair[1].T

    gradients = [torch.autograd.grad(values.sin().sum(), pair) for values in (found, expected)]

    np.testing.assert_allclose(found.detach(), expected.detach(), atol=1e-3)
    torch.testing.assert_close(*gradients, atol=0.01, rtol=0)


@pytest.mark.parametrize("rule", ["residual", "regularized", "probabilistic"])
@pytest.mark.parametrize("spread", [0.2, 1, 8])  # no rival class, a few, and too many to pick out
def test_screening_finds_the_class_of_least_score(rule, spread):
    X, y = classes([9, 12, 15] * 20, 200, spread=spread)
    queries = classes([10] * 60, 200, seed=1, spread=spread)[0]
    head = (
        ProCRCClassifier(alpha=1) if rule == "probabilistic" else CRCClassifier(alpha=1, rule=rule)
    )

    found = head.fit(X, y).predict(queries)

    np.testing.assert_array_equal(found, head.decision_function(queries).argmax(1))
