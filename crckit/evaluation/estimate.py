"""Fit a head, and estimate its accuracy on new photos from ones that it did not learn from."""

import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
from sklearn.base import clone
from sklearn.utils.validation import has_fit_parameter

from crckit.base.folds import find_copies
from crckit.base.head import Head
from crckit.base.held_out import HeldOut
from crckit.base.labels import hold_out, known_targets, shuffled_ranks
from crckit.collaborative.dml import MetricLearningHead
from crckit.evaluation.intervals import Interval, effective_count, wilson
from crckit.evaluation.scores import probabilities_of
from crckit.training.head import TrainableHead
from crckit.training.tuning import will_fine_tune
from extractors.features.lazy_array import ImageFeatures
from extractors.runtime.progress import progress_bar

_FOLDS = 5
_ENOUGH_PHOTOS = 200  # trial fits stop once they have tested this many
_LEAST_HELD, _MOST_HELD_SHARE = 10, 1 / 3  # fewer photos cannot calibrate sets at 90%
_LEAST_INDEPENDENT = 0.95  # with more copies than this allows, a head's own scores are not trusted
_HOW = {
    "leave-one-out": "by leave-one-out: each was predicted without itself or its near-copies",
    "cross-validation": "by cross-validation: each was predicted by a trial fit without it or its "
    "near-copies",
    "trial fit": "held out of a trial fit with their near-copies; the model then learned from all",
    "held-out photos": "held out: the model never learned from them or their near-copies",
    "held-out rows": "held out: the head set them and their near-copies aside while it trained",
    "validation set": "the validation set: the model never learned from them",
}


def describe(held_out: HeldOut) -> str:
    """Say how accurate a model is likely to be, and how that is known."""
    low, high = interval(held_out)
    return (
        f"{held_out.accuracy:.1%} (95% interval {low:.1%} to {high:.1%}), from "
        f"{len(held_out.targets):,} photo(s), {_HOW.get(held_out.method, held_out.method)}."
    )


def interval(held_out: HeldOut) -> Interval:
    count = effective_count(held_out.weights, np.arange(len(held_out.targets)))
    return wilson(held_out.accuracy, count)


def fit_and_estimate(
    head: Any, features: ImageFeatures, labels: np.ndarray, may_hold_out: bool = True
) -> HeldOut | None:
    """Fit ``head``, and give it held-out scores, in which a burst is one photo.

    A frozen head learns from every photo. One that fine-tunes loses the photos that are held out,
    unless it has few. None means that no photo could be spared.
    """
    copies = find_copies(features, labels, None, None, head.view)
    is_clean = effective_count(np.ones(len(copies)), copies) >= _LEAST_INDEPENDENT * len(copies)
    tunes = isinstance(head, TrainableHead) and will_fine_tune(head, features)
    if tunes and may_hold_out and not (is_clean and isinstance(head, MetricLearningHead)):
        return _tune(head, features, labels, copies)
    head.fit(features, labels)
    if is_clean and (held_out := getattr(head, "held_out_", None)) is not None:
        return held_out
    may_try = may_hold_out and not tunes
    return _keep(head, _cross_validate(head, features, labels, copies) if may_try else None)


def fit_and_validate(
    head: Any, features: ImageFeatures, labels: np.ndarray, own_labels: np.ndarray
) -> HeldOut:
    """Fit ``head`` to the first photos of ``features``, and score it on the rest.

    ``labels`` are those of the first, and ``own_labels`` those of the rest.
    """
    known_targets("--validation", own_labels, np.unique(labels), len(own_labels))
    copies = find_copies(features, np.concatenate([labels, own_labels]), None, None, head.view)
    copies, own_copies = np.split(copies, [len(labels)])
    is_new = ~np.isin(own_copies, copies)
    problem = "validation photos are training photos, or near-copies of them"
    if not is_new.any():
        raise ValueError(f"All the {problem}. Give other photos.")
    if not is_new.all():
        warnings.warn(f"{(~is_new).sum():,} {problem}, so they are left out.", stacklevel=2)
    rows = np.intersect1d(_firsts(own_copies), np.flatnonzero(is_new))
    testing = features[len(labels) + rows], own_labels[rows]
    return _fit_and_test(head, features[: len(labels)], labels, testing, "validation set")


def _tune(
    head: TrainableHead, features: ImageFeatures, labels: np.ndarray, copies: np.ndarray
) -> HeldOut | None:
    targets = np.unique(labels, return_inverse=True)[1]
    own = targets[_firsts(copies)]
    fraction = max(head.validation_fraction, min(_LEAST_HELD / len(own), _MOST_HELD_SHARE))
    kept, tested = _split(copies, targets, hold_out(own, fraction, seed=0)[1])
    if not len(tested):
        return _keep(head.fit(features, labels), None)
    parts = features[kept], labels[kept], (features[tested], labels[tested])
    if fraction == head.validation_fraction:
        return _fit_and_test(head, *parts, "held-out photos")
    # A small folder cannot lose so large a share, and its second fit is quick.
    held_out = _fit_and_test(clone(head), *parts, "trial fit")
    return _keep(head.fit(features, labels), held_out)


def _fit_and_test(
    head: Any, features: ImageFeatures, labels: np.ndarray, testing: tuple, method: str
) -> HeldOut:
    if isinstance(head, TrainableHead) and has_fit_parameter(head, "X_val"):
        head.fit(features, labels, X_val=testing[0], y_val=testing[1])
        assert head.held_out_ is not None
        head.held_out_.method = method
        return head.held_out_
    probabilities = probabilities_of(head.fit(features, labels), testing[0])
    return _keep(head, HeldOut(probabilities, head.classes_.searchsorted(testing[1]), method))


def _cross_validate(
    head: Any, features: ImageFeatures, labels: np.ndarray, copies: np.ndarray
) -> HeldOut | None:
    targets = np.unique(labels, return_inverse=True)[1]
    folds, probabilities = list(_folds(copies, targets)), []
    with progress_bar("auto", len(folds), "Estimating accuracy", "fit") as bar:
        for kept, tested in folds:
            try:
                trial = clone(head).fit(features[kept], labels[kept])
            except ValueError as error:  # too few photos for this head, whose own fit stands
                warnings.warn(f"A trial fit on fewer photos failed: {error}", stacklevel=3)
                return None
            probabilities.append(probabilities_of(trial, features[tested]))
            bar.update()
    if not folds:
        return None
    rows = np.concatenate([tested for _, tested in folds])
    return HeldOut(np.vstack(probabilities), targets[rows], "cross-validation")


def _folds(copies: np.ndarray, targets: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Deal the bursts into stratified folds, and yield only as many as are needed."""
    own = targets[_firsts(copies)]
    order, n_tested = np.lexsort([shuffled_ranks(own, seed=0), own]), 0
    for fold in range(_FOLDS):
        kept, tested = _split(copies, targets, order[fold::_FOLDS])
        if len(tested) and n_tested < _ENOUGH_PHOTOS:
            yield kept, tested
            n_tested += len(tested)


def _split(
    copies: np.ndarray, targets: np.ndarray, chosen: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Give the rows outside the ``chosen`` bursts, and one row of each. No class is emptied."""
    is_held = np.isin(copies, chosen)
    is_held &= ~np.isin(copies, copies[~np.isin(targets, targets[~is_held])])
    firsts = _firsts(copies)
    return np.flatnonzero(~is_held), firsts[is_held[firsts]]


def _firsts(copies: np.ndarray) -> np.ndarray:
    return np.unique(copies, return_index=True)[1]


def _keep[T: HeldOut | None](head: Any, held_out: T) -> T:
    if isinstance(head, Head):
        head.held_out_ = held_out
    return held_out
