import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from crckit import CRCClassifier, ProbeClassifier, evaluate
from crckit.base.labels import class_weights, hold_out, pick_evenly
from tests import tiny
from tests.collaborative.formulas import classes

SIZES = st.lists(st.integers(1, 12), min_size=2, max_size=6)


@pytest.mark.parametrize("kind", [CRCClassifier, ProbeClassifier])
@pytest.mark.parametrize(
    ("names", "dtype"),
    [([2**60, 2**60 + 1], "Int64"), ([False, True], "boolean"), (["007", "7"], "category")],
)
def test_pandas_labels_keep_their_values(kind, names, dtype):
    X, y = classes([6, 6], 8, spread=0.1)
    labels = pd.Series([names[k] for k in y], dtype=dtype)

    head = kind().fit(X, labels)

    assert list(map(repr, head.classes_.tolist())) == list(map(repr, names))
    assert evaluate(head, X, labels).accuracy == 1


def test_automatic_weights_even_out_small_classes_and_leave_large_ones():
    sizes = np.array([2, 20, 2000, 20000])

    masses = sizes * class_weights("auto", np.arange(4), np.arange(4).repeat(sizes))

    np.testing.assert_allclose(masses[1::2] / masses[::2], [120 / 102, 20100 / 2100])


@pytest.mark.parametrize("name", ["linear", "crc"])
@pytest.mark.parametrize("weight", ["even", [1, 2], {0: "a"}, {0: -1}, {0: 0, 1: 0}])
def test_a_bad_class_weight_is_named(name, weight):
    head = tiny.head(name, class_weight=weight, **{"fine_tune": False} if name == "linear" else {})

    with pytest.raises(ValueError, match=r"class_weight (must|needs)"):
        head.fit(*classes([5, 5], 4))


def test_class_weights_find_text_that_looks_like_a_number():
    names, targets = np.array(["007", "10"]), np.array([0, 1])

    np.testing.assert_allclose(class_weights({"007": 3}, names, targets), [1.5, 0.5])
    with pytest.raises(ValueError, match=r"names \[7\]"):
        class_weights({7: 3}, names, targets)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", [CRCClassifier, ProbeClassifier])
def test_two_samples_of_many_classes_raise_no_warning(kind):
    X, y = classes([2] * 30, 16, spread=0.1)

    assert kind().fit(X, y).score(X, y) > 0.9


def test_the_probe_refuses_another_extractors_features(photos):
    probe = ProbeClassifier().fit(tiny.whole().transform(photos[0]), photos[1])
    with pytest.raises(ValueError, match="different extractor"):
        probe.predict(tiny.whole(random_state=1).transform(photos[0]))


@given(SIZES, st.floats(0, 0.9), st.integers(0, 99))
def test_holding_out_parts_the_rows_and_keeps_every_class(sizes, fraction, seed):
    _, targets = classes(sizes, 1, seed)
    kept, held = hold_out(targets, fraction, seed)

    assert sorted([*kept, *held]) == list(range(len(targets)))
    assert set(targets[kept]) == set(targets)


@given(SIZES, st.integers(1, 40))
def test_an_even_pick_is_sorted_and_even(sizes, limit):
    _, targets = classes(sizes, 1)
    rows = pick_evenly(targets, limit, np.arange(len(targets))[::-1])
    counts = np.bincount(targets[rows], minlength=len(sizes))

    assert len(rows) == min(limit, len(targets)) and (np.diff(rows) > 0).all()
    assert ((counts >= counts.max() - 1) | (counts == sizes)).all()
