"""``crckit audit``: say what is wrong with a folder."""

from pathlib import Path
from typing import Any

import click

import crckit
from crckit.cli import options
from crckit.cli.output import check_outputs, emit, note, style_for
lazy from extractors.reading.images import unreadable_error


@click.command(cls=options.Command)
@click.argument("folder", type=options.EXISTING)
@click.option("--report", type=options.NEW_FILE, help="Also write an HTML page to review.")
@options.audit_options
@options.output_options
@options.table_options
def audit(
    folder: Path,
    report: Path | None,
    style: str | None,
    output: Path | None,
    table: dict[str, Any],
    **settings: Any,
) -> None:
    """Find wrong labels, copies, strays and unreadable files in FOLDER.

    It changes no file. The table on stdout lists the problems; any other output lists every photo.
    """
    images, labels = crckit.load_images(folder, **table)
    check_outputs(output, report, [folder, settings["weights"], *images])
    style = style or style_for(output)
    extractor, _ = options.build([], **settings)
    if getattr(extractor, "cache", None) == "memory":  # each photo is seen once
        extractor.cache = None
    title = f"Audit of {folder.resolve().name}"
    found = crckit.audit(images, labels, extractor, report=report, title=title)
    problems = found[found["problem"] != ""]
    shown = problems if style == "table" and output is None else found
    if len(shown):
        emit(shown.round({"score": 6}).to_dict("records"), style, output)
    if reasons := found.attrs["unreadable"]:
        note(f"Warning: {unreadable_error((images[row], why) for row, why in reasons.items())}")
    counts = ", ".join(f"{name} {n:,}" for name, n in problems["problem"].value_counts().items())
    note(f"Problems in {len(found):,} images: {counts or 'none'}.")
    if report:
        note(f"Wrote {report}.")
