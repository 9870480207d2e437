"""``crckit evaluate``: score a model on labelled photos."""

from itertools import starmap
from pathlib import Path
from typing import Any

import click
lazy import numpy as np

import crckit
from crckit.cli import options
from crckit.cli.output import Rows, as_table, check_outputs, emit, note, style_for, write
from extractors.reading.messages import abridge
lazy from crckit.cli.groups import read_groups
lazy from crckit.cli.saved import class_names, load_pipeline, spelt_as_classes
lazy from crckit.evaluation.report import worst_first
lazy from crckit.evaluation.scores import Evaluation, evaluate_as

_ROWS_SHOWN = 10


@click.command(cls=options.Command)
@options.saved_model_options
@click.argument("folder", type=options.EXISTING)
@click.option("--report", type=options.NEW_FILE, help="Also write an HTML page.")
@click.option("-k", "--top-k", type=click.IntRange(1), default=5, show_default=True)
@click.option(
    "--only",
    type=click.Choice(["scores", "classes", "confused"]),
    help="Give one of the three tables, in full.  [default: all; in CSV, scores]",
)
@options.groups_option
@options.output_options
@options.table_options
def evaluate(
    model: Path,
    device: str,
    folder: Path,
    report: Path | None,
    top_k: int,
    only: str | None,
    groups: str | None,
    style: str | None,
    output: Path | None,
    table: dict[str, Any],
) -> None:
    """Score MODEL on the labelled images in FOLDER."""
    images, labels = crckit.load_images(folder, **table)
    numbers = None if groups is None else read_groups(folder, images, groups, table)
    check_outputs(output, report, [model, folder, *images])
    style = style or style_for(output)
    pipeline = load_pipeline(model, device)
    spelt = np.array(spelt_as_classes(pipeline, labels.tolist()))
    result = evaluate_as(np.array(class_names(pipeline)), pipeline, images, spelt, numbers)
    if result.unknown_labels:
        unknown = abridge(map(repr, result.unknown_labels))
        note(f"Warning: the model does not know {unknown}; they count as mistakes.")
    _show(result, top_k, only, style, output)
    if report:
        crckit.write_report(result, images, report, f"{model.name} on {folder.resolve().name}")
        note(f"Wrote {report}.")


def _show(result: Evaluation, top_k: int, only: str | None, style: str, file: Path | None) -> None:
    scores = {"images": len(result.labels), **result.scores(top_k)}
    intervals = result.intervals(top_k)
    row: dict[str, Any] = dict(scores)
    for name, (low, high) in intervals.items():
        row |= {f"{name}_low": low, f"{name}_high": high}
    row["training_photos"] = None if result.trained_on is None else int(result.trained_on.sum())
    confused = result.most_confused(None)
    details = {"classes": worst_first(result), "confused": confused.to_dict("records")}
    if only in details:
        emit(details[only], style, file, list(confused))
    elif only or style == "csv":
        emit([row], style, file)
    elif style == "json":
        emit([row | details], style, file)
    else:
        ranges = [
            {"95% interval": k, "low": low, "high": high} for k, (low, high) in intervals.items()
        ]
        parts = [as_table([scores]), as_table(ranges), *starmap(_first_rows, details.items())]
        write("\n".join(filter(None, parts)), file)


def _first_rows(name: str, rows: Rows) -> str:
    if not rows:
        return ""
    title = {"classes": "Classes, from the lowest recall", "confused": "Most confused pairs"}[name]
    rest = f" ({_ROWS_SHOWN} of {len(rows):,}; --only {name} gives all)" * (len(rows) > _ROWS_SHOWN)
    return f"{title}{rest}\n{as_table(rows[:_ROWS_SHOWN])}"
