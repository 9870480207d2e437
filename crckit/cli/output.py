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
lazy from crckit.evaluation.pages import check_page_name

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


def check_outputs(output: Path | None, report: Path | None, inputs: list[Any]) -> None:
    """As :func:`check_output`, for a command that may write a page too."""
    if report and output and report.resolve() == output.resolve():
        raise ValueError(f"--report and --output are both {output}. Give each its own file.")
    check_output(report, inputs)
    check_output(output, inputs)
    if report:
        check_page_name(report)


def style_for(output: Path | None) -> str:
    """Choose a format by the file's suffix, before any work."""
    suffix = output.suffix.lower() if output else ""
    if suffix not in _STYLES:
        raise ValueError(
            f"crckit does not write {suffix} files. Name the output .csv, .json or .txt."
        )
    return _STYLES[suffix]


def emit(rows: Rows, style: str, output: Path | None, columns: Iterable[str] = ()) -> None:
    """Write ``rows``. ``columns`` are the header if there are none."""
    if style == "json":
        write(json.dumps(_finite(rows), indent=2) + "\n", output)
    elif style == "csv":  # without the byte-order mark, Excel misreads accents
        write(_as_csv(rows, columns), output, "utf-8-sig")
    else:
        write(as_table(rows, columns), output)


def write(text: str, output: Path | None, file_encoding: str = "utf-8") -> None:
    if output is None:
        sys.stdout.buffer.write(text.encode("utf-8", "surrogateescape"))
        sys.stdout.buffer.flush()  # so that it comes before any closing note
        return
    with replacing(writable_path(output)) as partial:
        partial.write_bytes(text.encode(file_encoding, "surrogateescape"))


def as_table(rows: Rows, columns: Iterable[str] = ()) -> str:
    header = list(rows[0] if rows else columns)
    cells = [header, *([_table_cell(_flat(v)) for v in row.values()] for row in _finite(rows))]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "".join(
        "  ".join(map(str.ljust, line, widths, strict=False)).rstrip() + "\n" for line in cells
    )


def _table_cell(value: Any) -> str:
    return f"{value:.4f}" if isinstance(value, float) else printable("" if value is None else value)


def _as_csv(rows: Rows, columns: Iterable[str]) -> str:
    text = io.StringIO()
    # Quotes keep a name whole in a spreadsheet that splits on semicolons.
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerow(rows[0] if rows else columns)
    writer.writerows((_csv_cell(_flat(value)) for value in row.values()) for row in rows)
    return text.getvalue()


def _flat(value: Any) -> Any:
    return " | ".join(map(str, value)) if isinstance(value, list) else value


def _finite(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_finite, value))
    if isinstance(value, dict):
        return {name: _finite(item) for name, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _csv_cell(value: Any) -> Any:
    """Keep a name from acting on a spreadsheet or a terminal."""
    if not isinstance(value, str):
        return value
    text = printable(value, keep_bytes=True)
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text
