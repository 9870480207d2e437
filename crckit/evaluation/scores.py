"""A model's predictions on labelled images, and the scores that follow from them."""

import warnings
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from crckit.base.checks import check_count
from crckit.base.copies import merge_groups
from crckit.base.folds import find_copies
from crckit.base.labels import as_labels
from crckit.base.pipelines import steps_of
from crckit.base.seen import photo_hashes
from crckit.evaluation.intervals import Interval, effective_count, wilson
from extractors.features.lazy_array import ImageFeatures
from extractors.reading.images import as_images
from extractors.transformers import Extractor

CALIBRATION_BINS = 15
_LEAST_PROBABILITY = 1e-15


@dataclass
class Evaluation:
    """What :func:`evaluate` gives.

    Attributes
    ----------
    labels : ndarray of shape (n_images,)
    classes : ndarray of shape (n_classes,)
        The model's classes. A label that is not among them always counts as a mistake.
    probabilities : ndarray of shape (n_images, n_classes)
    groups : ndarray of shape (n_images,), or None
        Numbers the images from 0. Those that share a number count as one in an interval.
    trained_on : ndarray of bool, shape (n_images,), or None
        Marks the photos that trained the model. None where that is not known.
    """

    labels: np.ndarray
    classes: np.ndarray
    probabilities: np.ndarray
    groups: np.ndarray | None = None
    trained_on: np.ndarray | None = None

    def __post_init__(self) -> None:
        self.labels = as_labels(self.labels)
        if len(self.labels) != len(self.probabilities):
            raise ValueError(f"Got {len(self.probabilities)} images and {len(self.labels)} labels.")
        # Not through pandas, whose strings cannot hold a file name that is not UTF-8.
        places = {name: place for place, name in enumerate(self.classes)}
        self.targets = np.array([places.get(label, -1) for label in self.labels])
        best = self.probabilities.argmax(1)
        self.predicted, self.is_right = self.classes[best], best == self.targets
        self.confidence = self.probabilities.max(1)

    @property
    def unknown_labels(self) -> list[Any]:
        return np.unique(self.labels[self.targets < 0]).tolist()

    @property
    def accuracy(self) -> float:
        return float(self.is_right.mean())

    @property
    def balanced_accuracy(self) -> float:
        return mean_over_classes(self.is_right, self.labels)

    @property
    def log_loss(self) -> float:
        own = self.probabilities[np.arange(len(self.targets)), self.targets] * (self.targets >= 0)
        return float(-np.log(own.clip(_LEAST_PROBABILITY)).mean())

    @property
    def calibration_error(self) -> float:
        """The expected gap between confidence and accuracy, over equal bins of confidence."""
        bins = (self.confidence * CALIBRATION_BINS).astype(int).clip(max=CALIBRATION_BINS - 1)
        return float(np.abs(np.bincount(bins, self.confidence - self.is_right)).sum() / len(bins))

    def top_k_accuracy(self, top_k: int) -> float:
        """The share of labels among the ``top_k`` likeliest. A tie goes to the earlier class."""
        check_count("top_k", top_k)
        values, targets = self.probabilities, self.targets[:, None]
        own, columns = np.take_along_axis(values, targets, 1), np.arange(len(self.classes))
        n_beaten = np.count_nonzero((values < own) | ((values == own) & (columns > targets)), 1)
        return float(((len(columns) - n_beaten <= top_k) & (self.targets >= 0)).mean())

    def scores(self, top_k: int = 5) -> dict[str, float]:
        return {
            "accuracy": self.accuracy,
            "balanced_accuracy": self.balanced_accuracy,
            f"top_{top_k}_accuracy": self.top_k_accuracy(top_k),
            "log_loss": self.log_loss,
            "calibration_error": self.calibration_error,
        }

    def intervals(self, top_k: int = 5) -> dict[str, Interval]:
        """Give the (low, high) ends of a 95% interval for each accuracy."""
        _, targets, counts = np.unique(self.labels, return_inverse=True, return_counts=True)
        count = self._count(np.ones(len(targets)))
        return {
            "accuracy": wilson(self.accuracy, count),
            "balanced_accuracy": wilson(self.balanced_accuracy, self._count(1 / counts[targets])),
            f"top_{top_k}_accuracy": wilson(self.top_k_accuracy(top_k), count),
        }

    def per_class(self) -> pd.DataFrame:
        """Give each class's ``images``, ``precision`` and ``recall``, with 95% intervals.

        Precision is NaN for a class that is never predicted, and recall for one with no image.
        """
        labels, predicted = (_rows_by_name(names) for names in zip(*self.pairs(), strict=True))
        table = {}
        for name in dict.fromkeys([*self.classes.tolist(), *self.unknown_labels]):
            row: dict[str, float] = {"images": len(labels.get(name, []))}
            for score, rows in [("precision", predicted.get(name)), ("recall", labels.get(name))]:
                share = low = high = np.nan
                if rows:
                    share = float(self.is_right[rows].mean())
                    low, high = wilson(share, self._count(np.ones(len(rows)), rows))
                row |= {score: share, f"{score}_low": low, f"{score}_high": high}
            table[name] = row
        return pd.DataFrame(list(table.values()), pd.Index(table, dtype=object, name="label"))

    def most_confused(self, count: int | None = 10) -> pd.DataFrame:
        """Give the commonest mistakes: ``label``, ``taken_for``, ``images``, and their ``share``.

        The share is of the label's images.
        """
        pairs = self.pairs()
        totals = Counter(label for label, _ in pairs)
        wrong = Counter(pairs[row] for row in np.flatnonzero(~self.is_right)).most_common(count)
        rows = [(*pair, n_images, n_images / totals[pair[0]]) for pair, n_images in wrong]
        # As objects, since pandas' strings cannot hold a file name that is not UTF-8.
        table = pd.DataFrame(rows, columns=["label", "taken_for", "images", "share"], dtype=object)
        return table.astype({"images": int, "share": float})

    def pairs(self) -> list[tuple[Any, Any]]:
        """Give each image's label and prediction. 10.0 is spelt as its class is, such as 10."""
        classes = self.classes.tolist()
        labels = zip(self.labels.tolist(), self.targets, strict=True)
        spelt = [label if target < 0 else classes[target] for label, target in labels]
        return list(zip(spelt, self.predicted.tolist(), strict=True))

    @property
    def training_warning(self) -> str | None:
        """What to say if some of the photos trained the model."""
        if self.trained_on is None or not self.trained_on.any():
            return None
        others = self.is_right[~self.trained_on]
        return (
            f"{self.trained_on.sum():,} of these {len(self.labels):,} photos trained the model, so "
            "the scores may be too high. "
        ) + (
            f"On the other {len(others):,}, its accuracy is {others.mean():.1%}."
            if len(others)
            else "Score it on other photos."
        )

    def worst_mistakes(self, count: int) -> np.ndarray:
        """Give the rows of the most confident wrong predictions."""
        wrong = np.flatnonzero(~self.is_right)
        return wrong[np.argsort(-self.confidence[wrong], kind="stable")[:count]]

    def _count(self, weights: np.ndarray, rows: Any = slice(None)) -> float:
        groups = np.arange(len(weights)) if self.groups is None else self.groups[rows]
        return effective_count(weights, groups)


def evaluate(model: Any, images: Any, labels: Any, *, groups: Any = None) -> Evaluation:
    """Predict ``images`` once, for any number of scores.

    In an interval, a photo and its near-copies count as one, and so do the images of one of
    ``groups``, such as an individual or an outing.

    Warns
    -----
    UserWarning
        If some of the photos trained the model, under whatever names.

    Examples
    --------
    >>> from sklearn.datasets import load_digits
    >>> from crckit import CRCClassifier
    >>> X, y = load_digits(return_X_y=True)
    >>> evaluate(CRCClassifier().fit(X[::2], y[::2]), X[1::2], y[1::2]).top_k_accuracy(5) > 0.95
    True
    """
    return evaluate_as(model.classes_, model, images, labels, groups)


def evaluate_as(classes: Any, model: Any, images: Any, labels: Any, groups: Any) -> Evaluation:
    """Do what :func:`evaluate` does, with the model's classes spelt as ``classes``."""
    steps, photos = steps_of(model), None
    if isinstance(images, ImageFeatures):
        photos = list(images.images)
    elif isinstance(steps[0], Extractor):
        images = photos = as_images(images)
    labels = as_labels(labels)
    if photos and len(photos) != len(labels):
        raise ValueError(f"Got {len(photos)} images and {len(labels)} labels.")
    if groups is not None and np.size(groups) != len(labels):
        raise ValueError(f"Got {np.size(groups)} groups for {len(labels)} labels.")
    if set(classes).isdisjoint(labels):
        raise ValueError(
            f"The model knows none of these labels, such as {np.unique(labels)[:3].tolist()}. Its "
            f"classes begin {classes[:3].tolist()}."
        )
    result = Evaluation(labels, classes, model.predict_proba(images))
    numberings = []
    if groups is not None:
        numberings.append(pd.factorize(np.ravel(groups), use_na_sentinel=False)[0])
    if photos:
        numberings.append(find_copies(photos, result.labels, None, None))
        held = [getattr(step, "photo_hashes_", None) for step in steps]
        if known := [hashes for hashes in held if hashes is not None]:
            result.trained_on = np.isin(photo_hashes(photos), np.concatenate(known))
    result.groups = merge_groups(*numberings) if numberings else None
    if warning := result.training_warning:
        warnings.warn(warning, stacklevel=3)
    return result


def can_rank(head: Any) -> bool:
    return hasattr(head, "predict_proba") or hasattr(head, "decision_function")


def probabilities_of(head: Any, X: Any) -> np.ndarray:
    """Give probabilities, or for a head without them, stand-ins in the right order."""
    if hasattr(head, "predict_proba"):
        return head.predict_proba(X)
    if not can_rank(head):
        return (head.predict(X)[:, None] == head.classes_).astype(float)
    scores = head.decision_function(X)
    return special.softmax(np.column_stack([-scores, scores]) if scores.ndim == 1 else scores, 1)


def _rows_by_name(names: Any) -> dict[Any, list[int]]:
    rows: dict[Any, list[int]] = {}
    for row, name in enumerate(names):
        rows.setdefault(name, []).append(row)
    return rows


def mean_over_classes(values: np.ndarray, labels: np.ndarray) -> float:
    _, targets, counts = np.unique(labels, return_inverse=True, return_counts=True)
    return float((np.bincount(targets, values) / counts).mean())
