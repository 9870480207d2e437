"""Find what is wrong with a set of labelled photos."""

from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.utils import check_array
from torch import Tensor
from torch.nn import functional as F

from crckit.base.labels import as_labels
from crckit.base.registry import create
from crckit.collaborative.dictionary import unit_rows
from crckit.evaluation.audit_copies import group_copies, read_thumbnails
from crckit.evaluation.audit_labels import DOUBTED, judge
from crckit.evaluation.audit_report import report_path, write_audit_report
from extractors.features.lazy_array import ImageFeatures
from extractors.reading.images import ImageSource
from extractors.runtime.settings import standard_torch
from extractors.transformers import Extractor

_MOST_FEATURES = 8192
_MOST_CACHED = 4096  # photos; the memory cache holds 0.4 MB for each


@standard_torch()
def audit(
    images: Any,
    labels: Any,
    extractor: Any = None,
    *,
    report: str | PathLike[str] | None = None,
    title: str = "Audit",
) -> pd.DataFrame:
    """Rank wrong labels, and find copies, strays and unreadable files. No photo is changed.

    Parameters
    ----------
    images, labels
    extractor : extractor, registered name, "passthrough" or None, default=None
        None is ``GlobalFeatures()``, unless ``images`` are features already: an extractor's
        output, or a 2-D array of numbers.
    report : str, path or None, default=None
        Also write this HTML page, with each doubtful photo beside those that argue against it.
    title : str, default="Audit"
        Of the page.

    Returns
    -------
    DataFrame
        A row for each photo, most doubtful first, whose index is its position in ``images``.
        ``path`` is None for what is not a file. ``suggested`` is the class that the photo looks
        most like, which is usually its ``label``. ``problem`` is ``""``, ``"unreadable"``,
        ``"conflicting copy"``, ``"outlier"``, ``"wrong label"`` or ``"near-copy"``: the first that
        applies. ``score`` is the doubt about the label, from 0 to 1. Photos of one ``group`` are
        copies or bursts of one another. ``attrs["unreadable"]`` has the reasons, by position.
    """
    labels, features = as_labels(labels), _features_of(images, extractor)
    if len(features) != len(labels):
        raise ValueError(f"Got {len(features):,} images for {len(labels):,} labels.")
    photos = list(features.images) if isinstance(features, ImageFeatures) else []
    file = None if report is None else report_path(report, photos)
    verbose = features.runtime.verbose if photos else "auto"
    thumbnails, reasons = read_thumbnails(photos, verbose) if photos else (None, {})
    table = _unread_table(photos, labels)
    readable, vectors = np.setdiff1d(table.index, list(reasons)), torch.empty(0, 0)
    if len(readable):
        vectors = features[readable].view("whole") if photos else torch.tensor(features)
        for name, values in _findings(vectors, labels[readable], thumbnails, verbose).items():
            table.loc[readable, name] = values
    table["group"] = pd.factorize(table["group"])[0]
    table = table.loc[[*reasons, *readable]].sort_values("score", ascending=False, kind="stable")
    if file:
        write_audit_report(table, reasons, photos, vectors, file, title)
    table.attrs["unreadable"] = reasons
    return table


def _features_of(images: Any, extractor: Any) -> Any:
    """Give checked numbers, or lazy features for which no file has been opened yet."""
    if extractor is None or extractor == "passthrough":
        if isinstance(images, ImageFeatures):
            return images
        if extractor or _is_matrix(images):
            return check_array(images, dtype=(np.float32, np.float64), order="C")
    if extractor is None or isinstance(extractor, str):
        extractor = create("extractors", extractor or "global")
    if not isinstance(extractor, Extractor):
        raise TypeError(
            f"extractor must be one such as GlobalFeatures(); got {extractor!r:.80}. To use "
            "another transformer, pass its output as the images."
        )
    features = extractor.transform(images)
    if len(features) > _MOST_CACHED and features.runtime.cache == "memory":
        features.runtime = replace(features.runtime, cache=None)
    return features


def _is_matrix(values: Any) -> bool:
    shape: tuple[int, ...] = getattr(values, "shape", ())
    return len(shape) == 2 and shape[1] > 1 and np.asarray(values[:1]).dtype.kind in "fiub"


def _unread_table(images: list[ImageSource], labels: np.ndarray) -> pd.DataFrame:
    """The result if no photo could be read. Objects hold any file name, as pandas' text cannot."""
    paths = [str(image) if isinstance(image, Path) else None for image in images or labels]
    return pd.DataFrame(
        {
            "path": pd.Series(paths, dtype=object),
            "label": pd.Series(labels, dtype=object if labels.dtype.kind in "OU" else None),
            "suggested": pd.Series([None] * len(labels), dtype=object),
            "problem": "unreadable",
            "score": 1.0,
            "group": -1 - np.arange(len(labels)),
        }
    )


def _findings(
    vectors: Tensor, labels: np.ndarray, thumbnails: Tensor | None, verbose: bool | int | str
) -> dict[str, np.ndarray]:
    """Give the columns that describe the readable photos."""
    if min(vectors.shape) > _MOST_FEATURES:
        raise ValueError(
            f"Got {vectors.shape[1]:,} features for each of {len(vectors):,} images, and an audit "
            f"takes {_MOST_FEATURES:,}. Use whole-image vectors, or cut them with PCA."
        )
    classes, targets = np.unique(labels, return_inverse=True)
    groups = group_copies(vectors, targets, thumbnails)
    # Copies under one label are one case, so that they cannot vouch for one another.
    keys, cases = np.unique(groups * len(classes) + targets, return_inverse=True)
    case_groups, case_targets = np.divmod(keys, len(classes))
    is_conflict = np.bincount(case_groups)[case_groups] > 1
    rows = torch.zeros(len(keys), vectors.shape[1])
    rows.index_add_(0, torch.as_tensor(cases), unit_rows(vectors, torch.float32))
    F.normalize(rows, out=rows)
    verdicts = judge(rows, torch.as_tensor(case_targets), torch.as_tensor(~is_conflict), verbose)
    doubt, best, is_stray = (values.numpy()[cases] for values in verdicts)
    problems = {
        "conflicting copy": is_conflict[cases],
        "outlier": is_stray,
        "wrong label": doubt > DOUBTED,
        "near-copy": np.bincount(groups)[groups] > 1,
    }
    return {
        "suggested": pd.Series(classes, dtype=object).to_numpy()[best],
        "problem": np.select(list(problems.values()), list(problems), ""),
        "score": np.where(is_conflict[cases] | is_stray, (1 + doubt) / 2, doubt),
        "group": groups,
    }
