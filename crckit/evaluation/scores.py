"""A model's predictions on labelled images, and the scores that follow from them."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from crckit.base.checks import check_count
from crckit.base.labels import as_labels

CALIBRATION_BINS = 15
_LEAST_PROBABILITY = 1e-15


def ranked(scores: np.ndarray, top_k: int) -> np.ndarray:
    """Give the columns of each row's ``top_k`` scores, the highest first."""
    check_count("top_k", top_k)
    return np.argsort(-scores, axis=1, kind="stable")[:, :top_k]


@dataclass
class Evaluation:
    """What :func:`evaluate` gives.

    Attributes
    ----------
    labels : ndarray of shape (n_images,)
    classes : ndarray of shape (n_classes,)
        The model's classes. A label that is not among them always counts as a mistake.
    probabilities : ndarray of shape (n_images, n_classes)
    """

    labels: np.ndarray
    classes: np.ndarray
    probabilities: np.ndarray

    def __post_init__(self) -> None:
        self.labels = as_labels(self.labels)
        if len(self.labels) != len(self.probabilities):
            raise ValueError(f"Got {len(self.probabilities)} images and {len(self.labels)} labels.")
        # Not through pandas, whose strings cannot hold a file name that is not UTF-8.
        places = {name: place for place, name in enumerate(self.classes)}
        self.targets = np.array([places.get(label, -1) for label in self.labels])
        self.predicted = self.classes[self.probabilities.argmax(1)]
        self.confidence = self.probabilities.max(1)
        self.is_right = self.probabilities.argmax(1) == self.targets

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
        return float((ranked(self.probabilities, top_k) == self.targets[:, None]).any(1).mean())

    def scores(self, top_k: int = 5) -> dict[str, float]:
        return {
            "accuracy": self.accuracy,
            "balanced_accuracy": self.balanced_accuracy,
            f"top_{top_k}_accuracy": self.top_k_accuracy(top_k),
            "log_loss": self.log_loss,
            "calibration_error": self.calibration_error,
        }

    def worst_mistakes(self, count: int) -> np.ndarray:
        """Give the rows of the most confident wrong predictions."""
        wrong = np.flatnonzero(~self.is_right)
        return wrong[np.argsort(-self.confidence[wrong], kind="stable")[:count]]


def evaluate(model: Any, images: Any, labels: Any) -> Evaluation:
    """Predict ``images`` once, for any number of scores.

    Examples
    --------
    >>> from sklearn.datasets import load_digits
    >>> from crckit import CRCClassifier
    >>> X, y = load_digits(return_X_y=True)
    >>> evaluate(CRCClassifier().fit(X[::2], y[::2]), X[1::2], y[1::2]).top_k_accuracy(5) > 0.95
    True
    """
    evaluation = Evaluation(labels, model.classes_, model.predict_proba(images))
    if (evaluation.targets < 0).all():
        raise ValueError(
            f"The model knows none of these labels, such as {evaluation.unknown_labels[:3]}. Its "
            f"classes begin {evaluation.classes[:3].tolist()}."
        )
    return evaluation


def mean_over_classes(values: np.ndarray, labels: np.ndarray) -> float:
    _, targets, counts = np.unique(labels, return_inverse=True, return_counts=True)
    return float((np.bincount(targets, values) / counts).mean())
