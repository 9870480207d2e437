"""Find what is wrong with a set of labelled photos."""

from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.base import clone
from sklearn.utils import check_array
from torch import Tensor
from torch.nn import functional as F

from crckit.base.labels import as_labels
from crckit.base.registry import create
from crckit.collaborative.dictionary import unit_rows
from crckit.evaluation.audit_copies import group_copies, read_thumbnails
from crckit.evaluation.audit_labels import judge
from crckit.evaluation.audit_report import report_path, write_audit_report
from crckit.evaluation.baseline import whole_image_vectors
from extractors.features.lazy_array import ImageFeatures
from extractors.reading.images import ImageSource, as_images
from extractors.runtime.settings import standard_torch

_FLAGGED = 0.5  # the least score of a wrong label, a conflicting copy or an outlier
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
    labels = as_labels(labels)
    sources, extractor, features = _resolve(images, extractor)
    if (n_given := len(features if sources is None else sources)) != len(labels):
        raise ValueError(f"Got {n_given:,} images for {len(labels):,} labels.")
    file = None if report is None else report_path(report, sources)

    thumbnails, reasons = None, dict[int, str]()
    if sources is not None:
        settings = features.runtime if extractor is None else extractor
        thumbnails, reasons = read_thumbnails(sources, getattr(settings, "verbose", "auto"))
    readable = np.setdiff1d(np.arange(len(labels)), list(reasons))
    table = _unread_table(sources, labels)
    rows = torch.empty(0, 0)
    if len(readable):
        if extractor is not None:
            features = _extract(extractor, [sources[row] for row in readable], labels[readable])
        elif reasons:
            features = features[readable]
        rows = _centred(whole_image_vectors(features))
        for name, values in _findings(rows, labels[readable], thumbnails).items():
            table.loc[readable, name] = values
    table["group"] = pd.factorize(table["group"])[0]
    table = table.sort_values("score", ascending=False, kind="stable")
    table.attrs["unreadable"] = reasons
    if file:
        write_audit_report(table, sources, rows, file, title)
    return table


def _resolve(images: Any, extractor: Any) -> tuple[Any, Any, Any]:
    """Give the photos or None, and then either an extractor or the features."""
    if extractor is None or extractor == "passthrough":
        if isinstance(images, ImageFeatures):
            return list(images.images), None, images
        if extractor or _is_matrix(images):
            return None, None, images
    if extractor is None or isinstance(extractor, str):
        extractor = create("extractors", extractor or "global")
    if not hasattr(extractor, "transform"):
        raise TypeError(f"extractor must be one such as GlobalFeatures(); got {extractor!r:.80}.")
    return as_images(images), extractor, None


def _is_matrix(values: Any) -> bool:
    shape: tuple[int, ...] = getattr(values, "shape", ())
    return len(shape) == 2 and shape[1] > 1


def _extract(extractor: Any, images: list[ImageSource], labels: np.ndarray) -> Any:
    """Use a fitted extractor as it is, since one from a model file cannot be cloned."""
    if hasattr(extractor, "backbone_"):
        features = extractor.transform(images)
    else:
        features = clone(extractor).fit_transform(images, labels)
    is_large = isinstance(features, ImageFeatures) and len(features) > _MOST_CACHED
    if is_large and features.runtime.cache == "memory":
        features.runtime = replace(features.runtime, cache=None)
    return features


def _centred(features: Any) -> Tensor:
    """Give unit vectors about their mean."""
    values = check_array(features, dtype=(np.float32, np.float64), input_name="features")
    rows = unit_rows(torch.tensor(values), torch.float32)
    return F.normalize(rows.sub_(rows.mean(0)), eps=1e-5)


def _unread_table(images: list[ImageSource] | None, labels: np.ndarray) -> pd.DataFrame:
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


def _findings(rows: Tensor, labels: np.ndarray, thumbnails: Tensor | None) -> dict[str, np.ndarray]:
    classes, targets = np.unique(labels, return_inverse=True)
    groups = group_copies(rows, targets, thumbnails)
    # Copies under one label are one case, so that they cannot vouch for one another.
    keys, cases = np.unique(groups * len(classes) + targets, return_inverse=True)
    case_groups, case_targets = np.divmod(keys, len(classes))
    is_conflict = np.bincount(case_groups)[case_groups] > 1
    sums = rows.new_zeros(len(keys), rows.shape[1]).index_add_(0, torch.as_tensor(cases), rows)
    verdicts = judge(F.normalize(sums), *map(torch.as_tensor, (case_targets, ~is_conflict)))
    doubt, best, is_stray = (values.numpy()[cases] for values in verdicts)
    problems = {
        "conflicting copy": is_conflict[cases],
        "outlier": is_stray,
        "wrong label": doubt > _FLAGGED,
        "near-copy": np.bincount(groups)[groups] > 1,
    }
    return {
        "suggested": pd.Series(classes, dtype=object).to_numpy()[best],
        "problem": np.select(list(problems.values()), list(problems), ""),
        "score": np.where(is_conflict[cases] | is_stray, _FLAGGED + doubt / 2, doubt).astype(float),
        "group": groups,
    }
