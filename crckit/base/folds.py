"""Folds that keep related photos together, and a paired test over them."""

import operator
import reprlib
import warnings
from itertools import accumulate
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
import torch
from joblib import effective_n_jobs
from scipy import stats
from sklearn.base import clone
from sklearn.model_selection import StratifiedGroupKFold, StratifiedKFold, check_cv
from sklearn.utils import check_array, gen_even_slices
from sklearn.utils.parallel import Parallel, delayed
from torch import Tensor
from torch.nn import functional as F

from crckit.base.copies import copy_groups, merge_groups
from extractors.features.lazy_array import ImageFeatures
from extractors.networks.encoder import View
from extractors.reading.decoding import decode_all
from extractors.reading.images import ImageSource, digest
from extractors.runtime.repeatable import single_threaded
from extractors.runtime.settings import standard_torch

type Folds = list[tuple[np.ndarray, np.ndarray]]


_THUMBNAIL_SIDE, _IMAGES_AT_ONCE = 32, 2048
_FEATURE_GAP = 0.25  # stricter than usual, since thumbnails find the copies that this misses
_LEAST_FEATURES = 192  # fewer do not tell look-alike photos from copies


@standard_torch()
def find_copies(
    X: Any, labels: np.ndarray, extractor: Any, n_jobs: int | None, view: View = "whole"
) -> np.ndarray:
    """Number the photos or rows of ``X`` as :func:`copy_groups` does, across classes.

    Thumbnails match resized and re-encoded photos, which a backbone may tell apart. The features
    of ``extractor``, if there is one, match classmates that have moved further. The same pass
    leaves ``view`` in the cache.
    """
    targets = np.unique(labels, return_inverse=True)[1]
    if not isinstance(X, ImageFeatures) and not (
        isinstance(X, list) and isinstance(X[0], ImageSource)
    ):
        return _copied_rows(X, targets)
    # The workers that will need the features extract them, so that their caches fill.
    n_parts = max(effective_n_jobs(n_jobs), -(-len(X) // _IMAGES_AT_ONCE))
    parts = Parallel(n_jobs)(
        delayed(_describe)(X[rows], extractor, view) for rows in gen_even_slices(len(X), n_parts)
    )
    digests, thumbnails, vectors = zip(*parts, strict=True)
    found = [np.hstack(digests), copy_groups(torch.cat(thumbnails), targets, across_classes=True)]
    if vectors[0] is not None and vectors[0].shape[1] >= _LEAST_FEATURES:
        found.append(copy_groups(torch.cat(vectors), targets, gap=_FEATURE_GAP))
    return merge_groups(*found)


@standard_torch()
def _describe(X: Any, extractor: Any, view: View) -> tuple[list[str], Tensor, Tensor | None]:
    """Give each photo's digest, its thumbnail, and its vector if there is an extractor."""
    if extractor is not None:
        X = clone(extractor).fit_transform(X)
    if isinstance(X, ImageFeatures):
        X = X.decoded()
        X.prefetch(view)
        pixels, rows = X.pixels()
        images, pictures, vectors = X.images, (pixels[row] for row in rows), X.view("whole")
    else:
        images, vectors = X, None
        pictures = (torch.from_numpy(a) for a in decode_all(X, 2 * _THUMBNAIL_SIDE, "bicubic"))
    with single_threaded():
        thumbnails = torch.stack([_thumbnail(picture) for picture in pictures])
    return [digest(image) for image in images], thumbnails, vectors


def _thumbnail(pixels: Tensor) -> Tensor:
    """Grey values with nearly all of the exposure taken out, or dull photos would look alike."""
    grey = F.adaptive_avg_pool2d(pixels.float().mean(2)[None], _THUMBNAIL_SIDE).flatten()
    return (grey - 0.9 * grey.mean()) / (grey.std() + 50)  # plain pictures still differ


def _copied_rows(X: Any, targets: np.ndarray) -> np.ndarray:
    if isinstance(X, pd.DataFrame):
        X = X.select_dtypes(["number", "bool"]).astype(float)
    try:
        X = check_array(X, dtype=(np.float64, np.float32), ensure_all_finite=False, allow_nd=True)
    except TypeError, ValueError:  # sparse, or not numbers
        return np.arange(len(targets))
    X = np.nan_to_num(X.reshape(len(X), -1), posinf=0, neginf=0)
    # With fewer possible rows than there are rows, as in a few yes-or-no columns, some must repeat.
    n_possible = accumulate((len(np.unique(column)) for column in X.T), operator.mul)
    if all(count < len(X) for count in n_possible):
        return np.arange(len(targets))
    return copy_groups(torch.from_numpy(X), targets, across_classes=True)


def make_folds(X: Any, labels: np.ndarray, groups: Any, cv: Any, copies: np.ndarray) -> Folds:
    """Give (train, test) rows. ``copies`` numbers the rows as :func:`copy_groups` does.

    A number of folds never tests a row after training on its group or its copies.
    """
    if not isinstance(cv, Integral):
        folds = list(check_cv(cv, labels, classifier=True).split(X, labels, groups))
        if n_leaks := sum(np.isin(copies[test], copies[train]).sum() for train, test in folds):
            _warn(
                f"cv tests {n_leaks:,} samples after training on their near-copies, so the scores "
                "may be too high. Give cv a number to keep copies in one fold."
            )
        return folds
    own = None if groups is None else pd.factorize(np.ravel(groups), use_na_sentinel=False)[0]
    if own is None or own.max() + 1 == len(labels):
        return _split(labels, copies, int(cv), are_copies=True)
    both = merge_groups(own, copies)
    fair_size = max(float(np.bincount(own).max()), 2 * len(labels) / int(cv))
    if both.max() == own.max() or (both.max() + 1 >= cv and np.bincount(both).max() <= fair_size):
        return _split(labels, both, int(cv))
    folds = _split(labels, own, int(cv))
    rows = np.flatnonzero(pd.Series(own).groupby(copies).transform("nunique") > 1)
    problem = (
        f"{len(rows):,} samples have copies in other groups (rows {reprlib.repr(rows.tolist())}), "
        f"which joins the {own.max() + 1:,} groups into {both.max() + 1:,}: too few or too uneven "
        f"for cv={cv}."
    )
    folds = [(train[~np.isin(copies[train], copies[test])], test) for train, test in folds]
    if not all(len(train) for train, _ in folds):
        raise ValueError(f"{problem} Remove the copies, or correct the groups.")
    _warn(f"{problem} So the folds follow your groups, and none trains on copies of what it tests.")
    return folds


def _split(labels: np.ndarray, groups: np.ndarray, cv: int, are_copies: bool = False) -> Folds:
    """Make stratified folds of whole groups, and name the classes that are too small for them."""
    splitter = StratifiedKFold(cv)
    classes, targets, n_rows = np.unique(labels, return_inverse=True, return_counts=True)
    firsts = np.unique(groups, return_index=True)[1]
    counts = np.bincount(np.unique(groups * len(classes) + targets) % len(classes))
    if len(small := np.flatnonzero(counts < cv)):
        sizes = {classes.item(k): int(counts[k]) for k in small[counts[small].argsort()][:4]}
        unit = "near-copies count" if are_copies else "a group counts"
        problem = (
            f"{len(small):,} of {len(classes):,} classes have too few samples for cv={cv}"
            f"{f' when {unit} as one' * (len(firsts) < len(labels))}. The smallest are {sizes}."
        )
        if n_rows.max() < cv or len(firsts) < cv:
            raise ValueError(f"{problem} Lower cv, or add samples.")
        _warn(f"{problem} Some folds cannot test them, and a class of one is never right.")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The least populated class|The number of unique classes")
        # The grouped splitter is slow on many groups, and one copy would change all the folds.
        if not are_copies or np.bincount(targets[firsts]).max() < cv:
            return list(StratifiedGroupKFold(cv).split(targets, targets, groups))
        tests = [np.isin(groups, test) for _, test in splitter.split(firsts, targets[firsts])]
    return [(np.flatnonzero(~is_test), np.flatnonzero(is_test)) for is_test in tests]


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=4)


def corrected_p_value(differences: np.ndarray, test_share: float) -> float:
    """Test paired fold scores, allowing for the overlap of their training sets."""
    n_folds = len(differences)
    if np.allclose(differences, 0):
        return 1.0
    if n_folds < 2:
        return np.nan
    error = np.sqrt(differences.var(ddof=1) * (1 / n_folds + test_share))
    return float(2 * stats.t.sf(abs(differences.mean()) / max(error, 1e-300), n_folds - 1))
