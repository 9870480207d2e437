import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.datasets import load_breast_cancer, load_digits, load_wine
from sklearn.pipeline import make_pipeline

from crckit import HierGAT
from crckit.base.copies import hold_out_with_copies
from crckit.base.labels import hold_out
from tests import tiny
from tests.collaborative.formulas import classes

SIZES = st.lists(st.integers(1, 12), min_size=2, max_size=6)


def bursts(X, y, length, seed=0):
    """Shuffled near-copies, and the row that each came from."""
    rng = np.random.default_rng(seed)
    sources = rng.permutation(np.arange(len(y)).repeat(length))
    return X[sources] + 0.02 * rng.normal(size=X[sources].shape), y[sources], sources


@given(SIZES, st.floats(0, 0.9), st.integers(0, 99))
def test_a_burst_stays_on_one_side(sizes, fraction, seed):
    X, y, sources = bursts(*classes([*sizes, 30], 64, seed), 3)

    kept, held = hold_out_with_copies(torch.tensor(X), y, fraction, seed)

    assert sorted([*kept, *held]) == list(range(len(y))) and set(y[kept]) == set(y)
    assert not set(sources[kept]) & set(sources[held])
    assert bool(len(held)) == bool(fraction)


@given(SIZES, st.integers(0, 99), st.sampled_from([0, 1000]))
def test_distinct_rows_split_as_usual(sizes, seed, offset):
    X, y = classes(sizes, 256, seed)

    _, held = hold_out_with_copies(torch.tensor(X + offset).float(), y, 0.3, seed)

    np.testing.assert_array_equal(held, hold_out(y, 0.3, seed)[1])


@pytest.mark.parametrize("load", [load_wine, load_breast_cancer, load_digits])
def test_correlated_features_give_up_about_the_share_asked_of_each_class(load):
    X, y = load(return_X_y=True)
    X[0] *= 100

    for seed in range(5):
        _, held = hold_out_with_copies(torch.tensor(X), y, 0.2, seed)

        np.testing.assert_allclose(np.bincount(y[held]) / np.bincount(y), 0.2, atol=0.15)


def test_copies_far_apart_in_a_large_class_are_found():
    X, y = (np.concatenate([part, part]) for part in classes([2000, 3], 16))

    kept, held = hold_out_with_copies(torch.tensor(X), y, 0.2, 0)

    assert len(held) > 700 and len(set(kept % 2003) & set(held % 2003)) <= 3  # one at each cut


def test_bursts_do_not_flatter_the_probe():
    X = np.random.default_rng(0).normal(size=(80, 128))
    X, y, _ = bursts(X, np.arange(80) % 8, 4)  # the labels say nothing
    torch.manual_seed(0)
    regions = torch.tensor(X).float()[:, None]

    odds = HierGAT(128, [1], 8, head_dim=2).initialize(regions, torch.tensor(y), torch.ones(320))

    assert odds < 1


def test_early_stopping_is_not_flattered_by_bursts():
    X = np.random.default_rng(0).normal(size=(200, 256))
    X, y, _ = bursts(X, np.arange(200) % 8, 4)

    head = tiny.head("linear", fine_tune=False, early_stopping=True).fit(X, y)

    assert head.history_[-1]["validation_accuracy"] < 0.5


def test_a_tuned_metric_head_holds_out_every_copy_of_a_photo(photos, monkeypatch):
    images, labels = (np.tile(part, 3) for part in photos)
    head, trained = tiny.head("dml-crc", max_epochs=1), []
    initialize = type(head).initialize
    monkeypatch.setattr(
        type(head), "initialize", lambda *given: trained.append(given[2]) or initialize(*given)
    )

    make_pipeline(tiny.whole(), head).fit(images, labels)

    counts = trained[0].unique(dim=0, return_counts=True)[1]
    assert len(counts) < 30 and set(counts.tolist()) == {3}


def test_early_stopping_refuses_classes_that_are_copies_of_one_row():
    X, y = np.eye(2).repeat(5, axis=0), np.arange(10) // 5

    with pytest.raises(ValueError, match="not copies"):
        tiny.head("linear", fine_tune=False, early_stopping=True).fit(X, y)
