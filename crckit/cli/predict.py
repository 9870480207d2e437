"""``crckit predict``: classify photos."""

from pathlib import Path

import click

from crckit.cli import options
from crckit.cli.output import check_output, emit, note, style_for
lazy from crckit.cli.predictions import Answers, predict_files
lazy from crckit.cli.saved import load_pipeline
lazy from extractors.reading.datasets import find_images
lazy from extractors.reading.images import unreadable_error


@click.command(cls=options.Command)
@options.saved_model_options
@click.argument("paths", nargs=-1, required=True, type=options.EXISTING)
@click.option("-k", "--top-k", type=click.IntRange(1), default=1, help="Classes for each image.")
@click.option(
    "--coverage",
    type=click.FloatRange(0, 1, min_open=True, max_open=True),
    help="Add a set of classes that holds the true one this often, such as 0.9.",
)
@click.option(
    "--classes",
    multiple=True,
    metavar="LIST",
    help="Choose among these alone: names between commas, or a file with one on each line.",
)
@options.output_options
def predict(
    model: Path,
    device: str,
    paths: list[Path],
    top_k: int,
    coverage: float | None,
    classes: list[str],
    style: str | None,
    output: Path | None,
) -> None:
    """Classify PATHS: images, or folders of them. Photos unlike any class are marked."""
    images = find_images(paths)
    check_output(output, [model, *images, *classes])
    style = style or style_for(output)
    answers = Answers(load_pipeline(model, device), top_k, coverage, classes)
    rows, failures = predict_files(answers, images)
    if style == "table" and "unfamiliar" in answers.columns:  # a word stands out; True does not
        rows = [row | {"unfamiliar": "unfamiliar" if row["unfamiliar"] else None} for row in rows]
    if len(failures) < len(set(images)):
        emit(rows, style, output)
        if failures:
            note("The rows of images that cannot be read are blank. The others are complete.")
    if failures:
        raise unreadable_error(failures.items())
