"""Choosing and weighting rows by their class."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from sklearn.utils.validation import check_array, column_or_1d

from crckit.base.checks import check_number

_IMAGINED_ROWS = 100  # "auto" counts each class as this much larger than it is
_WEIGHTINGS: dict[str | None, Callable[[np.ndarray], np.ndarray]] = {
    "auto": lambda counts: 1 + _IMAGINED_ROWS / counts,
    "balanced": lambda counts: 1 / counts,
    None: lambda counts: np.ones(len(counts)),
}


def as_labels(y: Any) -> np.ndarray:
    """Give a 1-D array. scikit-learn alone would turn pandas' nullable integers into floats."""
    if hasattr(y, "to_numpy"):
        y = y.to_numpy()
    return column_or_1d(check_array(y, dtype=None, ensure_2d=False, input_name="y"), warn=True)


@contextmanager
def many_classes_allowed() -> Iterator[None]:
    """Silence scikit-learn's guess that many classes of few samples are a regression target."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The number of unique classes")
        yield


def class_weights(class_weight: Any, classes: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Give each class's weight, scaled so that the rows' weights average one."""
    counts = np.bincount(targets, minlength=len(classes))
    if isinstance(class_weight, dict):
        weights = _named_weights(class_weight, classes.tolist())
    elif isinstance(class_weight, str | None) and class_weight in _WEIGHTINGS:
        weights = _WEIGHTINGS[class_weight](counts)
    else:
        raise ValueError(
            f"class_weight must be 'auto', 'balanced', a dict or None; got {class_weight!r}."
        )
    return weights / weights[targets].mean()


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
