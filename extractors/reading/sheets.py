"""Split a text file into a header and rows, as spreadsheets save it and people type it."""

import codecs
import csv
import io
import re
import warnings
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from extractors.reading.images import IMAGE_SUFFIXES
from extractors.reading.locating import Pictures, is_image_name
from extractors.reading.splits import is_split

MAX_TABLE_BYTES = 100_000_000
SAMPLE_ROWS = 200
PATH_NAME = re.compile(r"(image|img|photo|picture)?(file)?(path|name)?s?")
ID_NAME = re.compile(r"(image|img|photo|picture|file)?id(code)?|index|unnamed0")
LABEL_NAME = re.compile(r"(class|label|category|species|breed|target)(name|label|s|es)?")

_SEPARATORS = "\t;|,"  # a tie goes to the one least likely to be part of a label
_PADDING = " \t\r\n\xa0\u3000\u200b\ufeff"
_PATH_LIKE = re.compile(r"\w[/\\]\w|_\d|^\w*\d{2}|^\d+$|\.[a-zA-Z]\w{1,3}$")  # a/1, IMG_1, 1.jgp
_IMAGE_MENTION = re.compile(rf"({'|'.join(map(re.escape, IMAGE_SUFFIXES))})\b", re.IGNORECASE)
_NUMBER = re.compile(r"-?\d+(\.\d+)?")

type _IsImage = Callable[[str], bool]


class Row(NamedTuple):
    line: int
    cells: list[str]

    def at(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""

    def filled(self) -> list[int]:
        return self.where(bool)

    def where(self, test: Callable[[str], object]) -> list[int]:
        return [column for column, cell in enumerate(self.cells) if test(cell)]

    def named(self, names: re.Pattern[str]) -> list[int]:
        """Find the columns with one of these names. A plain "path" or "label" beats the others."""
        words = list(map(plain_name, self.cells))
        matches = [i for i, word in enumerate(words) if word and names.fullmatch(word)]
        return [i for i in matches if words[i] in ("path", "label")] or matches


class Sheet(NamedTuple):
    header: Row  # without cells if the table has none
    rows: list[Row]
    is_image: _IsImage

    @property
    def has_ids(self) -> bool:
        return self.is_image is not _is_file_name


def read_sheet(table: Path, pictures: Pictures, column_names: list[str]) -> Sheet:
    """Read the rows that list pictures. `column_names` are ones that the header should hold."""
    text = _read_text(table)
    is_image: _IsImage = _is_file_name
    separator, count = _best_separator(text, is_image)
    # A table of bare ids can only be told from its title and header by the files that exist.
    if not count and (by_ids := _best_separator(text, pictures.has_id))[1]:
        separator, is_image = by_ids[0], pictures.has_id
    header, rows = _split_header(list(_rows(text, separator)), is_image, column_names)
    if separator == " " and len(header.cells) <= 2:
        rows = _rejoin_words(rows)
    _check_shape(header, rows, separator)
    return Sheet(header, rows, is_image)


def plain_name(cell: str) -> str:
    return re.sub(r"[\W_]", "", cell).lower()


def _is_file_name(cell: str) -> bool:
    return is_image_name(cell) and "://" not in cell


def _read_text(table: Path) -> str:
    if table.stat().st_size > MAX_TABLE_BYTES:
        raise ValueError(f"it is over the limit of {MAX_TABLE_BYTES:,} bytes; split it")
    content = table.read_bytes()
    is_utf_16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = content.decode("utf-16" if is_utf_16 else "utf-8-sig")
    except UnicodeDecodeError:  # the third of Excel's three exports
        text = content.decode("cp1252", "replace")
        if "\0" not in text and (word := re.search(r"\w*[^\0-\x7f]\w*", text)):
            warnings.warn(
                f"{table} does not state its encoding, so it was read as cp1252. "
                f'If {word[0]!r:.60} looks wrong, save it as "CSV UTF-8".',
                stacklevel=5,
            )
    if "\0" in text:
        raise ValueError('it is not text in a supported encoding; save it as "CSV UTF-8"')
    return text


def _rows(text: str, separator: str) -> Iterator[Row]:
    """Yield the rows that are not blank."""
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=separator, skipinitialspace=True)
    line = 1
    try:
        for cells in reader:
            cells = [cell.strip(_PADDING) for cell in cells]
            if any(cells):
                yield Row(line, list(filter(None, cells)) if separator == " " else cells)
            line = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"line {line} is not CSV ({error}); look for an unclosed quote") from error


def _best_separator(text: str, is_image: _IsImage) -> tuple[str, int]:
    """Give it with its count of rows. A space is the last resort, as names often hold one."""
    scores = {mark: _score(text[:1_000_000], mark, is_image) for mark in _SEPARATORS + " "}
    best = max(_SEPARATORS, key=scores.__getitem__)
    best = " " if scores[" "][0] and not scores[best][0] else best
    return best, scores[best][0]


def _score(text: str, separator: str, is_image: _IsImage) -> tuple[int, int]:
    """Count the rows that split around an image's name, then those that split at all."""
    try:
        rows = list(islice(_rows(text, separator), SAMPLE_ROWS))
    except ValueError:
        return (0, 0)
    split = [row for row in rows if len(row.cells) > 1]
    return sum(bool(row.where(is_image)) for row in split), len(split)


def _rejoin_words(rows: list[Row]) -> list[Row]:
    """Put back together the paths and the labels that hold the spaces that separate them."""
    joined = []
    for line, cells in rows:
        end = next((i + 1 for i, cell in enumerate(cells) if is_image_name(cell)), 1)
        if end == len(cells) > 1:  # the label comes first
            joined.append(Row(line, [cells[0], " ".join(cells[1:])]))
        else:
            joined.append(Row(line, [" ".join(cells[:end]), *cells[end:]]))
    words = [row.cells[1:] for row in joined]
    numbers = [[bool(_NUMBER.fullmatch(word)) for word in row] for row in words]
    is_regular = len(set(map(len, words))) == 1
    if all(map(all, numbers)) or (is_regular and any(map(all, zip(*numbers, strict=True)))):
        return joined  # a column of numbers is no part of a name
    has_split = all(len(row) > 1 and is_split(row[-1]) for row in words)
    return [
        Row(line, [first, " ".join(rest[:-1]), rest[-1]] if has_split else [first, " ".join(rest)])
        for line, (first, *rest) in joined
    ]


def _split_header(rows: list[Row], is_image: _IsImage, names: list[str]) -> tuple[Row, list[Row]]:
    """Separate the header, if there is one, from the data, and drop any title above them."""
    start = next((i for i, row in enumerate(rows) if row.where(is_image)), len(rows))
    above, header = rows[: min(start, SAMPLE_ROWS)], Row(0, [])
    known = [i for i, row in enumerate(above) if _is_known_header(row, names)]
    # With pictures named 0, 1 and so on, a header of class numbers can seem to list one.
    if start == 0 and rows[1:] and set(_path_names(rows[0])) & set(rows[1].where(is_image)):
        known = [0]
    if known:
        header, data = rows[known[-1]], rows[known[-1] + 1 :]
    elif start == len(rows):
        data = []
    else:
        # A first row with a mistyped path must not pass for a title or a header.
        values = {cell for row in rows[start:] for cell in row.cells if cell}
        column = rows[start].where(is_image)[0]
        start = next((i for i, row in enumerate(above) if _is_data(row, column, values)), start)
        data = rows[start:]
        if start > 0 and len(rows[start - 1].filled()) > 1:
            header = rows[start - 1]
    data = [row for row in data if row.cells != header.cells]  # tables joined end to end
    if not data:
        raise ValueError(
            "no row lists an image; it needs a column of paths, such as crow/1.jpg, and a column "
            "of labels. For ids without a suffix, give the pictures' folder as root= (--root)"
        )
    return header, data


def _is_known_header(row: Row, names: list[str]) -> bool:
    if names and set(map(plain_name, names)) <= set(map(plain_name, row.cells)):
        return True
    return bool(_path_names(row) and (row.named(LABEL_NAME) or len(row.filled()) > 2))


def _path_names(row: Row) -> list[int]:
    return row.named(PATH_NAME) or row.named(ID_NAME)


def _is_data(row: Row, path_column: int, values: set[str]) -> bool:
    return (
        (len(row.filled()) > 1 and bool(_PATH_LIKE.search(row.at(path_column))))
        or not values.isdisjoint(row.cells)
        or any(_IMAGE_MENTION.search(cell) for cell in row.cells)
    )


def _check_shape(header: Row, rows: list[Row], separator: str) -> None:
    for row in rows:
        # An unclosed quote swallows the rows below it, in whichever column it stands.
        for below in (cell.partition("\n")[2] for cell in row.cells if "\n" in cell):
            if _IMAGE_MENTION.search(below) or (
                not _IMAGE_MENTION.search(" ".join(row.cells))
                and below.count(separator) >= len(row.cells) - 1
            ):
                raise broken_cell_error(row.line)
        if header.cells and any(row.cells[len(header.cells) :]):
            raise ValueError(
                f"line {row.line} has more cells than the header ({row.cells!r:.200}); "
                "put quotes around a value that holds the separator"
            )


def broken_cell_error(line: int) -> ValueError:
    return ValueError(
        f"a cell on line {line} runs over several lines; close its quote or remove the line break"
    )
