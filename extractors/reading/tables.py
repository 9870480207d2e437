"""Read a table of image paths and labels, as spreadsheets save it and people type it."""

import csv
import io
import os
import re
import unicodedata
import warnings
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from bs4 import UnicodeDammit

from extractors.reading.images import IMAGE_SUFFIXES

MAX_TABLE_BYTES = 100_000_000

_SEPARATORS = "\t;|,"  # a tie goes to the one least likely to be part of a label
_SAMPLE_ROWS = 200
_PADDING = " \t\r\n\xa0\u3000\u200b\ufeff"
_PATH_NAME = re.compile(r"(image|img|photo|picture)?(file)?(path|name)?s?")
_LABEL_NAME = re.compile(r"(class|label|category|species|breed|target)(name|label|s|es)?")
_PATH_LIKE = re.compile(r"\w[/\\]\w|_\d|\.[a-zA-Z]\w{1,3}$")  # crow/1, IMG_1 or 1.jgp
_IMAGE_MENTION = re.compile(rf"({'|'.join(map(re.escape, IMAGE_SUFFIXES))})\b", re.IGNORECASE)


class _Row(NamedTuple):
    line: int
    cells: list[str]

    def at(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""

    def filled(self) -> list[int]:
        return [column for column, cell in enumerate(self.cells) if cell]

    def image_columns(self) -> list[int]:
        return [i for i, cell in enumerate(self.cells) if cell.lower().endswith(IMAGE_SUFFIXES)]


def read_table(table: Path) -> list[tuple[Path, str]]:
    """Read (absolute path, label) pairs from a CSV or TSV file, in the order of its rows."""
    try:
        text = _read_text(table)
        separator = max(_SEPARATORS, key=lambda separator: _separator_score(text, separator))
        header, rows = _split_header(list(_rows(text, separator)))
        path_column = _path_column(header, rows)
        label_column = _label_column(header, rows, path_column)
        folder = table.parent.resolve()
        _check_rows(header, rows, path_column, label_column)
        # A doubled or non-breaking space cannot be seen in a cell, so it must not make a class.
        return [
            (_locate(row.at(path_column), folder), " ".join(row.at(label_column).split()))
            for row in rows
        ]
    except ValueError as error:
        raise ValueError(f"Cannot read the label table {table}: {error}.") from error


def _read_text(table: Path) -> str:
    if table.stat().st_size > MAX_TABLE_BYTES:
        raise ValueError(f"it is over the limit of {MAX_TABLE_BYTES:,} bytes; split it")
    # Excel's three exports: UTF-16, which has a byte-order mark, and these two in this order.
    decoded = UnicodeDammit(table.read_bytes(), user_encodings=["utf-8", "cp1252"])
    text = decoded.unicode_markup
    if text is None or "\0" in text:
        raise ValueError('it is not text in a supported encoding; save it as "CSV UTF-8"')
    is_guess = not (decoded.original_encoding or "").startswith("utf")
    if is_guess and (word := re.search(r"\w*[^\0-\x7f]\w*", text)):
        warnings.warn(
            f"{table} does not state its encoding, so it was read as {decoded.original_encoding}. "
            f'If {word[0]!r} looks wrong, save it as "CSV UTF-8".',
            stacklevel=4,
        )
    return text


def _rows(text: str, separator: str) -> Iterator[_Row]:
    """Yield the rows that are not blank."""
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=separator, skipinitialspace=True)
    line = 1
    try:
        for cells in reader:
            row = _Row(line, [cell.strip(_PADDING) for cell in cells])
            if any(row.cells):
                yield row
            line = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"line {line} is not CSV ({error}); look for an unclosed quote") from error


def _separator_score(text: str, separator: str) -> tuple[int, int]:
    """Count the rows that split around an image's name, then those that split at all."""
    try:
        sample = list(islice(_rows(text[:1_000_000], separator), _SAMPLE_ROWS))
    except ValueError:
        return (0, 0)
    split = [row for row in sample if len(row.cells) > 1]
    return sum(bool(row.image_columns()) for row in split), len(split)


def _split_header(rows: list[_Row]) -> tuple[_Row | None, list[_Row]]:
    """Separate the header, if there is one, from the data, and drop any title above them."""
    start = next((i for i, row in enumerate(rows) if row.image_columns()), len(rows))
    above = rows[: min(start, _SAMPLE_ROWS)]
    named = [i for i, row in enumerate(above) if _is_known_header(row)]
    if named:
        header, data = rows[named[-1]], rows[named[-1] + 1 :]
    elif start == len(rows):
        header, data = None, []
    else:
        # A first row with a mistyped path must not pass for a title or a header.
        values = {cell for row in rows[start:] for cell in row.cells if cell}
        column = rows[start].image_columns()[0]
        start = next((i for i, row in enumerate(above) if _is_data(row, column, values)), start)
        has_header = start > 0 and len(rows[start - 1].filled()) > 1
        header, data = rows[start - 1] if has_header else None, rows[start:]
    if header:
        data = [row for row in data if row.cells != header.cells]  # tables joined end to end
    if not data:
        raise ValueError(
            "no row lists an image; it needs a column of paths, such as crow/1.jpg, "
            "and a column of labels"
        )
    return header, data


def _is_known_header(row: _Row) -> bool:
    return bool(_named(row, _PATH_NAME) and _named(row, _LABEL_NAME))


def _is_data(row: _Row, path_column: int, values: set[str]) -> bool:
    return (
        (len(row.filled()) > 1 and bool(_PATH_LIKE.search(row.at(path_column))))
        or not values.isdisjoint(row.cells)
        or any(_IMAGE_MENTION.search(cell) for cell in row.cells)
    )


def _named(header: _Row | None, names: re.Pattern[str]) -> list[int]:
    """Find the columns with one of these names. A plain "path" or "label" beats the others."""
    words = [re.sub(r"[\W_]", "", cell).lower() for cell in header.cells] if header else []
    matches = [i for i, word in enumerate(words) if word and names.fullmatch(word)]
    return [i for i in matches if words[i] in ("path", "label")] or matches


def _path_column(header: _Row | None, rows: list[_Row]) -> int:
    named = _named(header, _PATH_NAME)
    holding = sorted({column for row in rows[:_SAMPLE_ROWS] for column in row.image_columns()})
    candidates = [column for column in named if column in holding] or holding or named
    return _only(candidates, "path", header or rows[0])


def _label_column(header: _Row | None, rows: list[_Row], path_column: int) -> int:
    others = {column for row in rows for column in row.filled()} - {path_column}
    if header:
        others &= set(header.filled())  # not a row index or a note in the margin
    named = [column for column in _named(header, _LABEL_NAME) if column != path_column]
    return _only(named or sorted(others), "label", header or rows[0])


def _only(columns: list[int], role: str, first: _Row) -> int:
    if not columns:
        raise ValueError(
            f"it has no {role} column (line {first.line} is {first.cells!r:.200}); "
            "separate each path from its label by a comma, a semicolon or a tab"
        )
    if len(columns) > 1:
        choices = ", ".join(f"{column + 1} ({first.at(column)!r})" for column in columns[:20])
        raise ValueError(
            f"the {role} could be in any of the columns {choices}; "
            f"name one of them, and only one, {role!r} in a header row"
        )
    return columns[0]


def _check_rows(header: _Row | None, rows: list[_Row], path_column: int, label_column: int) -> None:
    for row in rows:
        # An unclosed quote swallows the rows below it, in whichever column it stands.
        if "\n" in row.at(path_column) + row.at(label_column) or any(
            _IMAGE_MENTION.search(cell.partition("\n")[2]) for cell in row.cells if "\n" in cell
        ):
            raise ValueError(
                f"a cell on line {row.line} runs over several lines; "
                "close its quote or remove the line break"
            )
        if header and any(row.cells[len(header.cells) :]):
            raise ValueError(
                f"line {row.line} has more cells than the header ({row.cells!r:.200}); "
                "put quotes around a value that holds the separator"
            )
    for role, column in (("path", path_column), ("label", label_column)):
        if lines := [str(row.line) for row in rows if not row.at(column)]:
            raise ValueError(
                f"the {role} is missing on line(s) {', '.join(lines)}; fill it in or delete the row"
            )


def _locate(cell: str, folder: Path) -> Path:
    if os.name != "nt" and re.match(r"[A-Za-z]:[\\/]|\\\\", cell):
        raise ValueError(
            f"{cell} is a path on a Windows drive, which this computer lacks; "
            "make the paths relative to the table"
        )
    typed = os.path.expanduser(cell.replace("\\", "/"))  # noqa: PTH111
    path = Path(os.path.normpath(folder / typed))
    if typed.isascii() or path.exists():
        return path
    # macOS stores an accent apart from its letter, where a keyboard gives the two as one.
    spellings = (folder / unicodedata.normalize(form, typed) for form in ("NFC", "NFD"))
    return next((spelling for spelling in spellings if spelling.exists()), path)
