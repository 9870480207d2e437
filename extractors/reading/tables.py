"""Decide which columns of a table hold the paths, the labels and the split, and read them."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from extractors.reading.locating import Pictures
from extractors.reading.messages import abridge
from extractors.reading.sheets import (
    ID_NAME,
    LABEL_NAME,
    PATH_NAME,
    SAMPLE_ROWS,
    Row,
    Sheet,
    broken_cell_error,
    plain_name,
    read_sheet,
)
from extractors.reading.splits import is_split, split_of

type Column = str | int

_SPLIT_NAME = re.compile(
    r"(data(set)?|traintest)?(split|partition)(name|id|\d+)?"
    r"|is(train|test|val)(ing|id|idation)?(image|img|set)?"
)
_MARKS: dict[str | float, bool] = {"": False, 0: False, "false": False, 1: True, "true": True}


def read_table(
    table: Path,
    root: Path,
    path_column: Column | None,
    label_columns: Sequence[Column],
    split_column: Column | None,
    splits: Sequence[str],
) -> list[tuple[Path, str]]:
    """Read (absolute path, label) pairs in the order of the rows. See `load_images`."""
    pictures = Pictures(root)
    given = [path_column, *label_columns, split_column]
    names = [name for name in given if isinstance(name, str) and not name.isdecimal()]
    try:
        sheet = read_sheet(table, pictures, names)
        path = _path_column(sheet) if path_column is None else _column(sheet, path_column)
        labels = [_column(sheet, column) for column in label_columns]
        if split_column is None:
            parts = _split_columns(sheet, [path, *(labels or sheet.header.named(LABEL_NAME))])
        else:
            parts = [_column(sheet, split_column)]
        if path in labels:
            raise ValueError(f"column {_titles(sheet, [path])} holds the paths, not the labels")
        labels = labels or _label_columns(sheet, path, parts)
        parts = [column for column in parts or _split_flags(sheet) if column not in labels]
        rows = _rows_of_split(sheet, parts, splits)
        cells = _cells(rows, path, "path")
        if len(labels) > 1:
            classes = _marked_classes(sheet.header, rows, labels)
        else:
            classes = _cells(rows, labels[0], "label")
        paths = pictures.locate(cells, split_of(splits[0] if len(splits) == 1 else table.stem))
    except ValueError as error:
        raise ValueError(f"Cannot read the label table {table}: {error}.") from error
    # A doubled or non-breaking space cannot be seen in a cell, so it must not make a class.
    return [(path, " ".join(name.split())) for path, name in zip(paths, classes, strict=True)]


def _column(sheet: Sheet, name: Column) -> int:
    """Find a column by its name, or else by its number from 1."""
    header, width = sheet.header, len(sheet.header.cells or sheet.rows[0].cells)
    found = []
    if isinstance(name, str):
        found = header.where(name.__eq__) or header.where(
            lambda cell: cell and plain_name(cell) == plain_name(name)
        )
    if not found and str(name).isdecimal() and 1 <= int(name) <= width:
        found = [int(name) - 1]
    if len(found) != 1:
        raise ValueError(
            f"{name!r} is not the name or the number of one of its columns: "
            f"{_titles(sheet, found or range(width))}"
        )
    return found[0]


def _path_column(sheet: Sheet) -> int:
    header, sample = sheet.header, sheet.rows[:SAMPLE_ROWS]
    found = {(column, row.at(column)) for row in sample for column in row.where(sheet.is_image)}
    counts = Counter(column for column, _ in found)
    # Class numbers can match the names of a few pictures too.
    holding = sorted(column for column in counts if counts[column] > max(counts.values()) / 2)
    by_name = header.named(PATH_NAME), header.named(ID_NAME)
    named = ([column for column in columns if column in counts] for columns in by_name)
    others = [*by_name, holding] if sheet.has_ids else [holding, *by_name]
    return _only(sheet, next(filter(None, [*named, *others]), []), "path")


def _label_columns(sheet: Sheet, path: int, splits: list[int]) -> list[int]:
    """Give the one column of labels, or the one-hot columns."""
    header = sheet.header
    if named := [column for column in header.named(LABEL_NAME) if column != path]:
        return [_only(sheet, named, "label")]
    others = {column for row in sheet.rows for column in row.filled()} - {path}
    if header.cells:
        others &= set(header.filled())  # not a row index or a note in the margin
    # With nothing else to be the labels, "train" and "test" are classes.
    columns = sorted(others - set(splits) or others - set(header.named(_SPLIT_NAME)))
    classes = sorted(set(columns) - set(header.named(ID_NAME)))
    if header.cells and len(classes) > 1 and all(_holds_marks(sheet, c) for c in classes):
        return classes
    return [_only(sheet, columns, "label")]


def _split_columns(sheet: Sheet, taken: list[int]) -> list[int]:
    """Find the columns that are named like a split, or that hold the names of splits."""
    named, found = sheet.header.named(_SPLIT_NAME), []
    for column in range(len(sheet.header.cells or sheet.rows[0].cells)):
        values = set() if column in taken else {row.at(column) for row in sheet.rows}
        words = set(filter(is_split, values)) if len(values) <= 20 else set()
        if values and (column in named or len(words) > 1 or (words and words == values - {""})):
            found.append(column)
    return found


def _split_flags(sheet: Sheet) -> list[int]:
    """Find columns such as ``train`` that hold 0 or 1."""
    return [column for column in sheet.header.where(is_split) if _holds_marks(sheet, column)]


def _rows_of_split(sheet: Sheet, columns: list[int], splits: Sequence[str]) -> list[Row]:
    values = {
        column: {_folded(row.at(column)): row.at(column) for row in sheet.rows}
        for column in columns
    }
    varied = [column for column in columns if len(values[column]) > 1]
    if not splits and not varied:
        return sheet.rows
    column, wanted = _only(sheet, varied or columns[:1], "split"), set(map(_folded, splits))
    if not splits or not wanted <= values[column].keys():
        raise ValueError(
            f"column {_titles(sheet, [column])} divides it into "
            f"{abridge(map(repr, values[column].values()))}; choose one or more of these with "
            "split= (--split)" + (f", not {abridge(map(repr, splits))}" if splits else "")
        )
    return [row for row in sheet.rows if _folded(row.at(column)) in wanted]


def _folded(split: str) -> str:
    return unicodedata.normalize("NFKC", split).casefold().rstrip(".")


def _cells(rows: list[Row], column: int, role: str) -> list[str]:
    if lines := [row.line for row in rows if "\n" in row.at(column)]:
        raise broken_cell_error(lines[0])
    if lines := [row.line for row in rows if not row.at(column)]:
        raise ValueError(
            f"the {role} is missing on line(s) {abridge(lines)}; fill it in or delete the row"
        )
    return [row.at(column) for row in rows]


def _marked_classes(header: Row, rows: list[Row], columns: list[int]) -> list[str]:
    names = [header.at(column) or str(column + 1) for column in columns]
    if len(set(names)) < len(names):
        raise ValueError(f"its one-hot columns need different names, not {abridge(names)}")
    classes, lines = [], []
    for row in rows:
        marks = [_mark(row.at(column)) for column in columns]
        if None in marks or marks.count(True) != 1:
            lines.append(row.line)
        else:
            classes.append(names[marks.index(True)])
    if lines:
        raise ValueError(
            f"its one-hot columns need a single 1 among 0s, which line(s) {abridge(lines)} lack; "
            "give each picture one class, or name one column with label_column= (--label-column)"
        )
    return classes


def _holds_marks(sheet: Sheet, column: int) -> bool:
    return all(_mark(cell) is not None for cell in {row.at(column) for row in sheet.rows})


@lru_cache  # a one-hot table repeats a few cells millions of times
def _mark(cell: str) -> bool | None:
    with suppress(ValueError):
        return _MARKS.get(float(cell.replace(",", ".")))
    return _MARKS.get(cell.lower())


def _only(sheet: Sheet, columns: list[int], role: str) -> int:
    way_out = f"{role}_column= (--{role}-column)"
    if not columns:
        first = sheet.header if sheet.header.cells else sheet.rows[0]
        raise ValueError(
            f"it has no {role} column (line {first.line} is {first.cells!r:.200}); separate the "
            f"cells by commas, semicolons or tabs, or name the column with {way_out}"
        )
    if len(columns) > 1:
        raise ValueError(
            f"the {role} could be in any of the columns {_titles(sheet, columns)}; "
            f"choose with {way_out}"
            + (", which takes several if one-hot" if role == "label" else "")
        )
    return columns[0]


def _titles(sheet: Sheet, columns: Sequence[int]) -> str:
    first = sheet.header if sheet.header.cells else sheet.rows[0]
    return abridge(f"{column + 1} ({first.at(column)!r:.40})" for column in columns)
