import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.datasets import load_breast_cancer, load_digits, load_wine, make_blobs
from sklearn.model_selection import LeaveOneGroupOut, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import scale

from crckit import CRCClassifier, HierGAT
from crckit.base.copies import MAX_GROUP, copy_groups, hold_out_with_copies
from crckit.base.labels import hold_out
from tests import tiny
from tests.collaborative import formulas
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


def partition(numbers):
    return pd.factorize(numbers)[0].tolist()


def sub_clusters():
    X, y = make_blobs(240, 30, centers=6, random_state=0)
    return X, y % 2


TABLES = {
    "wine": lambda: load_wine(return_X_y=True),
    "cancer": lambda: load_breast_cancer(return_X_y=True),
    "digits": lambda: load_digits(n_class=3, return_X_y=True),
    "plane": lambda: make_blobs(200, 2, random_state=0),
    "unequal": lambda: make_blobs(150, 10, cluster_std=[0.05, 1, 10], random_state=0),
    "sub-clusters": sub_clusters,
}


@pytest.mark.parametrize("name", TABLES)
@pytest.mark.parametrize("change", [np.asarray, scale])
def test_a_table_of_distinct_rows_gives_up_the_share_asked_of_each_class(name, change):
    X, y = TABLES[name]()
    X = change(X)
    X[0] *= 10

    _, held = hold_out_with_copies(torch.tensor(X), y, 0.2, 0)

    np.testing.assert_allclose(np.bincount(y[held]), 0.2 * np.bincount(y), atol=1.5)
    for across_classes in (False, True):
        assert len(set(copy_groups(torch.tensor(X), y, across_classes))) >= len(y) - 1


@pytest.mark.parametrize("name", TABLES)
def test_leave_one_out_on_a_table_equals_refitting(name):
    X, y = TABLES[name]()
    X, y = X[:180], y[:180]
    rows, expected = formulas.unit(X), []
    for row in range(len(y)):
        rest = np.arange(len(y)) != row
        expected.append(
            formulas.scores(rows[rest], y[rest], rows[[row]], 1e-3, "residual").argmin()
        )

    head = CRCClassifier(alpha=1e-3, rule="residual", class_weight=None, fit_intercept=False)

    np.testing.assert_array_equal(head.fit(X, y).loo_predict(), expected)


@given(st.integers(2, 4), st.integers(2, 5), st.integers(2, 12), st.booleans(), st.integers(0, 99))
def test_classes_of_a_few_bursts_give_those_bursts(n_classes, n_bursts, length, across, seed):
    X, y, sources = bursts(*classes([n_bursts] * n_classes, 128, seed), length)

    assert partition(copy_groups(torch.tensor(X), y, across)) == partition(sources)


def test_bursts_leave_together_when_a_class_has_only_two():
    X, y, sources = bursts(*classes([2, 2, 2, 2], 64, spread=5), 5)
    head = CRCClassifier(alpha=0.1, rule="residual", class_weight=None, fit_intercept=False)

    expected = cross_val_predict(head, X, y, groups=sources, cv=LeaveOneGroupOut())

    np.testing.assert_array_equal(head.fit(X, y).loo_predict(), expected)
    assert head.loo_score_ == pytest.approx(np.mean(expected == y)) and head.loo_score_ < 0.8


def test_bursts_are_found_in_a_table_whose_columns_have_unlike_units():
    X, y = load_wine(return_X_y=True)
    sources = np.arange(len(y)).repeat(2)
    X = X[sources] + 0.01 * X.std(0) * np.random.default_rng(0).normal(size=(len(sources), 13))

    assert partition(copy_groups(torch.tensor(X), y[sources])) == partition(sources)


def test_a_burst_longer_than_a_trials_group_is_one_group():
    X, y = classes([150, 150], 384)
    sources = np.r_[np.arange(300), np.zeros(3 * MAX_GROUP, int)]
    X = X[sources] + 0.02 * np.random.default_rng(0).normal(size=(len(sources), 384))

    assert partition(copy_groups(torch.tensor(X), y[sources])) == partition(sources)


def test_a_slow_drift_does_not_chain_a_class():
    X = np.random.default_rng(0).normal(size=(2, 60, 256)).cumsum(1).reshape(120, 256)

    groups = copy_groups(torch.tensor(X), np.arange(120) // 60, across_classes=True)

    assert np.bincount(groups).max() <= 6


@pytest.mark.parametrize("factor", [1e-20, 1, 1e20])
def test_copies_under_other_labels_are_found_only_across_classes(factor):
    X, y = classes([10, 10], 32)
    X, y = torch.tensor(factor * np.r_[X, X[:1]]).float(), np.r_[y, 1 - y[0]]

    assert copy_groups(X, y).tolist() == [*range(21)]
    assert copy_groups(X, y, across_classes=True).tolist() == [*range(20), 0]


def test_copies_far_apart_in_a_large_class_are_found():
    X, y, sources = bursts(*classes([2000, 3], 64), 2)

    groups = copy_groups(torch.tensor(X), y)

    assert (pd.Series(sources).groupby(groups).nunique() == 1).all() and groups.max() < 2003 + 20


def test_groups_do_not_depend_on_the_thread_count():
    X, y, _ = bursts(*classes([5, 40, 600], 48, spread=0.15), 2)  # bursts at the limit
    X, before, found = torch.tensor(X).float(), torch.get_num_threads(), []
    try:
        for n_threads in (1, 3):
            torch.set_num_threads(n_threads)
            found.append(copy_groups(X, y))
    finally:
        torch.set_num_threads(before)

    np.testing.assert_array_equal(*found)


def test_more_classes_need_no_more_reads_from_the_device(monkeypatch):
    reads = []
    for name in ("cpu", "tolist", "item", "__bool__", "__int__", "__float__"):
        read = getattr(torch.Tensor, name)
        monkeypatch.setattr(torch.Tensor, name, lambda t, read=read: reads.append(1) or read(t))

    def count(n_classes):
        X, y, _ = bursts(*classes(3 + np.arange(n_classes) % 9, 64), 2)
        reads.clear()
        copy_groups(torch.tensor(X), y)
        return len(reads)

    assert 0 < count(100) == count(3) < 10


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
