"""One self-contained HTML page on which to review an audit."""

import functools
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn import functional as F

from crckit.evaluation.pages import check_page_name, file_name, page_path, thumbnail, write_page
from extractors.reading.images import ImageSource

MAX_DOUBTFUL, MAX_GROUPS, MAX_OUTLIERS, MAX_UNREADABLE = 60, 30, 20, 500
_MAX_IN_GROUP = 6
_N_RIVALS, _N_CLASSMATES = 3, 2


def report_path(path: str | PathLike[str], images: list[ImageSource]) -> Path:
    if not images:
        raise ValueError("A report shows the photos, so it needs them, not an array of features.")
    check_page_name(path)
    return page_path(path, images)


def write_audit_report(
    table: pd.DataFrame,
    reasons: dict[int, str],
    images: list[ImageSource],
    vectors: Tensor,
    file: Path,
    title: str,
) -> None:
    """Write the page for :func:`audit`'s ``table``. ``vectors`` are the readable photos'."""
    counts = table["problem"].value_counts().to_dict()
    readable = table[table["problem"] != "unreadable"].sort_index()
    is_trusted = readable["problem"].isin(["", "near-copy"]).to_numpy()
    labels, groups = readable["label"].to_numpy(), readable["group"].to_numpy()

    @functools.cache
    def photo(row: int) -> dict[str, Any]:
        shown = {"picture": thumbnail(images[row]), "name": file_name(images[row], row)}
        return shown | {name: table[name][row] for name in ("label", "suggested", "score")}

    def nearest(row: int, label: Any, count: int) -> list[dict[str, Any]]:
        """The photos of a class that are most like this one, and are no copies of one another."""
        own = readable.index.get_loc(row)
        among = np.flatnonzero((labels == label) & is_trusted & (groups != groups[own]))
        cosines = F.cosine_similarity(vectors[torch.as_tensor(among)], vectors[own])
        among = among[cosines.argsort(descending=True).numpy()]
        among = among[~pd.Index(groups[among]).duplicated()]
        return [photo(other) for other in readable.index[among[:count]]]

    def cases(problem: str, limit: int, n_rivals: int, n_classmates: int) -> list[dict[str, Any]]:
        found = table[table["problem"] == problem].head(limit)
        return [
            {
                "photo": photo(row),
                "rivals": nearest(row, suggested, n_rivals),
                "classmates": nearest(row, label, n_classmates),
            }
            for row, label, suggested in found[["label", "suggested"]].itertuples()
        ]

    def sets(is_conflict: bool) -> dict[str, Any]:
        found = copies[(copies["problem"] == "conflicting copy") == is_conflict]
        numbers = found["group"].unique()
        members = (found[found["group"] == number] for number in numbers[:MAX_GROUPS])
        shown = [
            # Each label comes once before any comes again, so that a long set shows its conflict.
            (some.groupby("label").cumcount().sort_values(kind="stable").index, len(some))
            for some in members
        ]
        return {
            "count": len(numbers),
            "shown": [(list(map(photo, rows[:_MAX_IN_GROUP])), size) for rows, size in shown],
        }

    copies = table[table["group"].duplicated(keep=False)]
    write_page(
        file,
        "audit.html",
        title=title,
        n_images=len(table),
        n_classes=len(set(table["label"])),
        counts=counts,
        doubtful=cases("wrong label", MAX_DOUBTFUL, _N_RIVALS, _N_CLASSMATES),
        outliers=cases("outlier", MAX_OUTLIERS, 0, _N_RIVALS + _N_CLASSMATES),
        conflicts=sets(is_conflict=True),
        copies=sets(is_conflict=False),
        unreadable=[
            (file_name(images[row], row), reasons[row]) for row in list(reasons)[:MAX_UNREADABLE]
        ],
    )
