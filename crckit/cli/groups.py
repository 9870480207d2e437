"""Which photos belong together, from the subfolders of their classes or a table's column."""

import unicodedata
from pathlib import Path
from typing import Any

import numpy as np

from crckit.cli.options import SUBFOLDERS
from extractors.reading.tables import read_table


def read_groups(source: Path, images: np.ndarray, name: str, table: dict[str, Any]) -> np.ndarray:
    """Number the groups of the ``images`` that ``load_images(source, **table)`` gave.

    Names that differ only in case are one group: parting them could leak, and joining them cannot.
    """
    if source.is_dir():
        names = _subfolders(source.resolve(), images, name)
    else:
        names = _column(source.absolute(), images, name, table)
    numbers: dict[str, int] = {}
    folded = (unicodedata.normalize("NFKC", group).casefold() for group in names)
    return np.array([numbers.setdefault(group, len(numbers)) for group in folded])


def _subfolders(root: Path, images: np.ndarray, name: str) -> list[str]:
    if name != SUBFOLDERS:
        raise ValueError(
            f"{root} is a folder, so it has no column {name!r}. Give --groups alone to group by "
            "the subfolders of each class."
        )
    parts = [Path(image).relative_to(root).parts for image in images]
    if max(map(len, parts)) < 3:
        raise ValueError(
            f"--groups needs subfolders in the classes of {root}, such as crow/monday/1.jpg, or a "
            "table with a column of groups."
        )
    # No folder's name holds a slash, so a photo outside any subfolder is a group of its own.
    return [own[1] if len(own) > 2 else f"/{row}" for row, own in enumerate(parts)]


def _column(source: Path, images: np.ndarray, name: str, table: dict[str, Any]) -> list[str]:
    if name == SUBFOLDERS:
        raise ValueError(f"{source} is a table. Name its column of groups: --groups COLUMN.")
    root = Path(table["root"] or source.parent).expanduser().resolve()
    try:  # the column is read as if it held the labels
        pairs = read_table(
            source, root, table["path_column"], [name], table["split_column"], table["split"]
        )
    except ValueError as error:
        cause = str(error.__cause__).replace("the label", "the group")
        raise ValueError(f"Cannot read the groups in {source}: {cause}.") from error
    groups: dict[str, str] = {}
    for image, group in pairs:
        if (earlier := groups.setdefault(str(image), group)) != group:
            raise ValueError(f"{image} is in two groups, {earlier!r} and {group!r}. Keep one.")
    return [groups[image] for image in images.tolist()]
