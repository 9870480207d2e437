import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from crckit import CRCClassifier, ProbeClassifier, compare, evaluate
from crckit.base.labels import as_labels, class_weights, hold_out, pick_evenly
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


CONTAINERS = {
    "list": list,
    "tuple": tuple,
    "column": lambda values: pd.DataFrame({"label": values}, dtype=object),
    "objects": lambda values: np.array(values, dtype=object),
    "series": pd.Series,
    "categorical": pd.Categorical,
    "nullable": pd.array,
}
VALUES = [["b", "nan", "1"], [2**60 + 1, 2**60, -1], [True, False, True], [2.0, 0.0, 1.0]]


@pytest.mark.filterwarnings("ignore:A column-vector")
@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("values", VALUES)
def test_good_labels_come_back_from_any_container(container, values):
    y = CONTAINERS[container](values * 2)

    predicted = CRCClassifier().fit(np.tile(np.eye(3), (2, 1)), y).predict(np.eye(3))

    assert repr(predicted.tolist()) == repr(values)


@pytest.mark.parametrize(
    ("y", "expected"),
    [
        (np.array(["b", "a"], dtype=np.dtypes.StringDType()), ["b", "a"]),
        (list(torch.tensor([3, 1])), [3, 1]),
        (torch.tensor([3, 1]), [3, 1]),
        ([np.int8(3), 1.0], [3.0, 1.0]),
    ],
)
def test_labels_of_other_libraries_become_plain(y, expected):
    assert repr(CRCClassifier().fit(np.eye(2), y).predict(np.eye(2)).tolist()) == repr(expected)


@pytest.mark.parametrize(("values", "dtype"), [(["b", "a"], "string"), ([3, 1], "int64")])
def test_arrow_labels_work_unless_one_is_missing(values, dtype):
    pytest.importorskip("pyarrow")

    assert as_labels(pd.Series(values, dtype=f"{dtype}[pyarrow]")).tolist() == values
    with pytest.raises(ValueError, match="missing labels in 1 of 3 rows: row 2"):
        as_labels(pd.Series([*values, None], dtype=f"{dtype}[pyarrow]"))


@given(
    st.sampled_from(list(CONTAINERS)),
    st.sampled_from(VALUES),
    st.sampled_from([None, np.nan, pd.NA, pd.NaT]),
    st.integers(0, 3),
)
@pytest.mark.filterwarnings("ignore:A column-vector")
def test_a_missing_label_is_named(container, values, missing, row):
    y = CONTAINERS[container]([*values[:row], missing, *values[row:]])

    with pytest.raises(ValueError, match=f"missing labels in 1 of 4 rows: row {row} is"):
        as_labels(y)


@pytest.mark.parametrize(
    ("y", "cause"),
    [
        (["1", 1, "2"], "mixed types"),
        (pd.Series([1, "1", 2]), "mixed types"),
        ([1, True, 2], "mixed types"),
        (["a", b"a", "b"], "cannot be labels"),
        (["a", ["a", "b"], "b"], "cannot be labels"),
        ([1, 0.5, 2], "continuous"),
        ([1, np.inf, 2], "infinite"),
        ([1, 2**63 + 1, -1], "too large"),
        (np.ma.array([1, 2, 3], mask=[0, 1, 0]), "missing"),
        (np.array(["2020", "NaT", "2021"], dtype="datetime64[Y]"), "missing"),
        (np.array(["a", None, "b"], dtype=np.dtypes.StringDType(na_object=None)), "missing"),
    ],
)
def test_a_bad_label_is_named_with_its_cause(y, cause):
    with pytest.raises(ValueError, match=f"{cause}.* in 1 of 3 rows: row 1 is"):
        CRCClassifier().fit(np.eye(3), y)


def test_the_error_for_many_bad_labels_is_short():
    with pytest.raises(ValueError, match="5,000 of 10,000") as error:
        as_labels(["x" * 1000, 1] * 5000)

    assert len(str(error.value)) < 300


@pytest.mark.parametrize("container", ["list", "objects"])
def test_names_that_are_not_utf8_stay_apart(container):
    X, y = classes([8, 4, 6], 8, spread=0.1)
    names = CONTAINERS[container]([["caf\udce9", "caf\udce8", "tea"][k] for k in y])
    groups = CONTAINERS[container]([f"\udce9{row // 2}" for row in range(len(y))])

    result = evaluate(CRCClassifier().fit(X, names), X, names)
    table = compare("crc", X, names, extractor="passthrough", cv=2, groups=groups)

    assert result.targets.tolist() == np.array([1, 0, 2])[y].tolist()
    assert result.balanced_accuracy == table["balanced_accuracy"].item() == 1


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
