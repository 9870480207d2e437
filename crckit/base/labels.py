"""Choosing and weighting rows by their class."""

import reprlib
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from sklearn.utils.validation import _check_sample_weight, column_or_1d
lazy import pandas as pd

from crckit.base.checks import check_number

_KINDS = {"U": 1, "i": 2, "u": 2, "f": 2, "b": 3, "M": 4, "m": 5}  # only numbers may be mixed
_IMAGINED_ROWS = 100  # "auto" counts each class as this much larger than it is
_WEIGHTINGS: dict[str | None, Callable[[np.ndarray], np.ndarray]] = {
    "auto": lambda counts: 1 + _IMAGINED_ROWS / counts,
    "balanced": lambda counts: 1 / counts,
    None: lambda counts: np.ones(len(counts)),
}


def as_labels(y: Any) -> np.ndarray:
    """Give a 1-D array of text or of whole numbers, or name the rows that are neither."""
    is_list = isinstance(y, list | tuple)
    if is_list or np.ma.is_masked(y):  # NumPy would turn NaN and 1 into "nan" and "1" beside text
        y = np.array(y if is_list else y.tolist(), dtype=object)
    y = np.asarray(y.to_numpy() if hasattr(y, "to_numpy") else y)
    y = column_or_1d(y.astype(object) if y.dtype.kind in "TS" else y, warn=True)
    if not len(y):
        raise ValueError("y holds no labels.")
    _refuse(y, pd.isna(y), "missing labels", "Label those rows, or drop them.")
    if y.dtype == object:
        y = _of_one_kind(y)
    if y.dtype.kind == "f":
        is_bad = np.isinf(y) | (y != y.round())
        _refuse(y, is_bad, "continuous or infinite values", "Use whole numbers or text.")
    return y.astype(str) if is_list and y.dtype == object else y


def known_targets(name: str, y: Any, classes: np.ndarray, n_rows: int) -> np.ndarray:
    """Give the index in ``classes`` of each of the ``n_rows`` labels of the argument ``name``."""
    labels = as_labels(y)
    if len(labels) != n_rows:
        raise ValueError(f"{name} has {len(labels)} labels for {n_rows} samples.")
    targets = pd.Index(classes).get_indexer(labels)
    if unknown := np.unique(labels[targets < 0]).tolist():
        raise ValueError(
            f"{name} has {len(unknown)} class(es) that the model is not trained on, such as "
            f"{unknown[:3]}. Leave those rows out."
        )
    return targets


def _of_one_kind(y: np.ndarray) -> np.ndarray:
    """Keep an object array of text, and give any other its own dtype."""
    if pd.api.types.infer_dtype(y) == "string":
        return y
    values = map(np.asarray, y)
    kinds = np.array([0 if v.ndim else _KINDS.get(v.dtype.kind, 0) for v in values])
    _refuse(y, kinds == 0, "values that cannot be labels", "Give each row one text or number.")
    is_odd = kinds != np.bincount(kinds).argmax()
    remedy = f"The others are like {reprlib.repr(y[is_odd.argmin()])}. Convert all to one type."
    _refuse(y, is_odd, "labels of mixed types", remedy)
    typed = np.array(y.tolist())
    if typed.dtype.kind == "f":
        is_rounded = np.isfinite(typed) & (abs(typed) >= 2**53)
        _refuse(y, is_rounded, "numbers too large to keep apart", "Convert all to text.")
    return typed


def _refuse(y: np.ndarray, is_bad: np.ndarray, cause: str, remedy: str) -> None:
    if len(rows := np.flatnonzero(is_bad)):
        shown = ", ".join(f"row {row} is {reprlib.repr(y.item(row))}" for row in rows[:3])
        raise ValueError(f"y has {cause} in {len(rows):,} of {len(y):,} rows: {shown}. {remedy}")


@contextmanager
def many_classes_allowed() -> Iterator[None]:
    """Silence scikit-learn's guess that many classes of few samples are a regression target."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The number of unique classes")
        yield


def class_weights(
    class_weight: Any,
    classes: np.ndarray,
    targets: np.ndarray,
    sample_weight: np.ndarray | None = None,
) -> np.ndarray:
    """Give each class's weight, scaled so that the rows' weights average one.

    A row counts towards its class's size by its ``sample_weight``, as in scikit-learn.
    """
    counts = np.bincount(targets, sample_weight, minlength=len(classes))
    if isinstance(class_weight, dict):
        weights = _named_weights(class_weight, classes.tolist())
    elif isinstance(class_weight, str | None) and class_weight in _WEIGHTINGS:
        weights = _WEIGHTINGS[class_weight](counts)
    else:
        raise ValueError(
            f"class_weight must be 'auto', 'balanced', a dict or None; got {class_weight!r}."
        )
    return weights / np.average(weights[targets], weights=sample_weight)


def as_weights(sample_weight: Any, y: np.ndarray) -> tuple[np.ndarray | None, np.ndarray | None]:
    """Give the rows whose weight is above zero, and their weights, scaled to average one.

    None stands for all the rows, and for equal weights.
    """
    weights = _check_sample_weight(sample_weight, y, dtype=np.float64, ensure_non_negative=True)
    if not np.isfinite(weights).all() or weights.max() <= 0:  # a single number is not checked
        raise ValueError(f"sample_weight must be finite and above zero; got {sample_weight!r}.")
    weights = weights / weights.max()
    rows = np.flatnonzero(weights)
    scaled = None if weights[rows].min() == 1 else weights[rows] / weights[rows].mean()
    return None if len(rows) == len(y) else rows, scaled


def _named_weights(by_name: dict[Any, Any], names: list[Any]) -> np.ndarray:
    unknown = [name for name in by_name if name not in names]
    if unknown and not all(name in by_name for name in names):  # a fold may lack some classes
        raise ValueError(f"class_weight names {unknown}, which are not among the labels.")
    weights = [by_name.get(name, 1) for name in names]
    for weight in weights:
        check_number("Each weight in class_weight", weight, zero=True)
    if not any(weights):
        raise ValueError(f"class_weight needs a weight above 0; got {by_name!r}.")
    return np.array(weights, dtype=float)


def shuffled_ranks(targets: np.ndarray, seed: int) -> np.ndarray:
    """Number the rows of each class from 0, in random order."""
    order = np.random.default_rng(seed).permutation(len(targets))
    order = order[np.argsort(targets[order], kind="stable")]
    counts = np.bincount(targets)
    ranks = np.empty(len(targets), dtype=int)
    ranks[order] = np.arange(len(targets)) - np.repeat(counts.cumsum() - counts, counts)
    return ranks


def pick_evenly(targets: np.ndarray, limit: int, among: np.ndarray | None = None) -> np.ndarray:
    """Choose up to ``limit`` rows, evenly from the classes, and the same on every run."""
    among = np.arange(len(targets)) if among is None else among
    turns = shuffled_ranks(targets[among], seed=0) + np.random.default_rng(0).random(len(among))
    return np.sort(among[np.argsort(turns)[:limit]])


def hold_out(targets: np.ndarray, fraction: float, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Split the rows into kept and held-out ones, class by class, keeping one of every class."""
    ranks, counts = shuffled_ranks(targets, seed), np.bincount(targets)[targets]
    # A row's place in its class, jittered so that small classes take turns to give one up.
    places = (ranks + np.random.default_rng(seed).random(len(targets))) / counts
    candidates = np.flatnonzero(ranks < counts - 1)
    held = candidates[np.argsort(places[candidates])][: int(np.ceil(fraction * len(targets)))]
    return np.setdiff1d(np.arange(len(targets)), held), np.sort(held)
