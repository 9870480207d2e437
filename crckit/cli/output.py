"""Rows of results as a table, CSV or JSON."""

import csv
import io
import json
import math
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import click

from extractors.reading.messages import printable
from extractors.runtime.files import replacing, writable_path

type Rows = list[dict[str, Any]]

_FORMULA_STARTS = ("=", "+", "-", "@", "＝", "＋", "－", "＠")
_STYLES = {"": "table", ".txt": "table", ".csv": "csv", ".json": "json"}
# Other programs would take a file of one of these names for a damaged one.
_FOREIGN_SUFFIXES = (
    *(".xlsx", ".xlsm", ".xls", ".ods", ".numbers", ".parquet", ".feather"),
    *(".docx", ".pdf", ".zip", ".gz", ".onnx"),
)


def note(message: str) -> None:
    """Tell the user something, on one line of stderr."""
    click.echo(printable(" ".join(message.split())), err=True)


def check_output(output: Path | None, inputs: Iterable[Any]) -> None:
    """Refuse, before any work, an output that cannot be written or would replace an input."""
    if output is None:
        return
    if output.suffix.lower() in _FOREIGN_SUFFIXES:
        raise ValueError(
            f"crckit does not write {output.suffix} files. Name results .csv, .json or .txt, a "
            "report .html, and a model .crckit."
        )
    if not writable_path(output).exists():
        return
    if any(path and Path(path).exists() and output.samefile(path) for path in inputs):
        raise ValueError(f"{output} is one of the inputs. Write to another file.")


def style_for(output: Path | None) -> str:
    """Choose a format by the file's suffix, before any work."""
    suffix = output.suffix.lower() if output else ""
    if suffix not in _STYLES:
        raise ValueError(
            f"crckit does not write {suffix} files. Name the output .csv, .json or .txt."
        )
    return _STYLES[suffix]


def emit(rows: Rows, style: str, output: Path | None) -> None:
    text = {"table": _as_table, "csv": _as_csv, "json": _as_json}[style](rows)
    if output is None:
        sys.stdout.buffer.write(text.encode("utf-8", "surrogateescape"))
        return
    with replacing(writable_path(output)) as partial:
        # Without the byte-order mark, Excel misreads accents.
        encoding = "utf-8-sig" if style == "csv" else "utf-8"
        partial.write_bytes(text.encode(encoding, "surrogateescape"))


def _as_table(rows: Rows) -> str:
    cells = [list(rows[0]), *([_table_cell(value) for value in row.values()] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "".join(
        "  ".join(map(str.ljust, line, widths, strict=False)).rstrip() + "\n" for line in cells
    )


def _table_cell(value: Any) -> str:
    return f"{value:.4f}" if isinstance(value, float) else printable("" if value is None else value)


def _as_csv(rows: Rows) -> str:
    text = io.StringIO()
    # Quotes keep a name whole in a spreadsheet that splits on semicolons.
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerow(rows[0])
    writer.writerows(map(_csv_cell, row.values()) for row in rows)
    return text.getvalue()


def _as_json(rows: Rows) -> str:
    finite = [
        {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in row.items()}
        for row in rows
    ]
    return json.dumps(finite, indent=2) + "\n"


def _csv_cell(value: Any) -> Any:
    """Keep a name from acting on a spreadsheet or a terminal."""
    if not isinstance(value, str):
        return value
    text = printable(value, keep_bytes=True)
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text
