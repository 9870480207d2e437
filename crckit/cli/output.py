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

from extractors.runtime.files import replacing, writable_path

type Rows = list[dict[str, Any]]

_FORMULA_STARTS = ("=", "+", "-", "@", "＝", "＋", "－", "＠")


def note(message: str) -> None:
    """Tell the user something, on one line of stderr."""
    click.echo(_printable(" ".join(message.split())), err=True)


def check_output(output: Path | None, inputs: Iterable[Any]) -> None:
    """Refuse, before any work, an output that cannot be written or would replace an input."""
    if output is None or not writable_path(output).exists():
        return
    if any(path and Path(path).exists() and output.samefile(path) for path in inputs):
        raise ValueError(f"{output} is one of the inputs. Write to another file.")


def emit(rows: Rows, style: str | None, output: Path | None) -> None:
    suffix = output.suffix.lower() if output else ""
    style = style or {".csv": "csv", ".json": "json"}.get(suffix, "table")
    text = {"table": _as_table, "csv": _as_csv, "json": _as_json}[style](rows)
    if output is None:
        sys.stdout.buffer.write(text.encode("utf-8", "surrogateescape"))
        return
    with replacing(writable_path(output)) as partial:
        # Without the byte-order mark, Excel misreads accents.
        encoding = "utf-8-sig" if style == "csv" else "utf-8"
        partial.write_bytes(text.encode(encoding, "surrogateescape"))


def _as_table(rows: Rows) -> str:
    cells = [list(rows[0])]
    cells += [
        [f"{v:.4f}" if isinstance(v, float) else _printable(str(v)) for v in row.values()]
        for row in rows
    ]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "".join(
        "  ".join(map(str.ljust, line, widths, strict=False)).rstrip() + "\n" for line in cells
    )


def _as_csv(rows: Rows) -> str:
    text = io.StringIO()
    # Quotes keep a name whole in a spreadsheet that splits on semicolons.
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerow(rows[0])
    writer.writerows(map(_never_a_formula, row.values()) for row in rows)
    return text.getvalue()


def _as_json(rows: Rows) -> str:
    finite = [
        {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in row.items()}
        for row in rows
    ]
    return json.dumps(finite, indent=2) + "\n"


def _never_a_formula(value: Any) -> Any:
    is_formula = isinstance(value, str) and value.lstrip().startswith(_FORMULA_STARTS)
    return f"'{value}" if is_formula else value


def _printable(text: str) -> str:
    """Escape control characters, which a terminal would obey."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
