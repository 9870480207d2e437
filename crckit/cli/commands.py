"""The commands, each thin over the library."""

import functools
import os
import tempfile
import time
import warnings
from pathlib import Path
from typing import Any

import click
lazy import joblib
lazy from sklearn.pipeline import make_pipeline

import crckit
from crckit.base.registry import OURS
from crckit.cli import options
from crckit.cli.output import check_output, emit, note, style_for
from extractors.reading.messages import abridge
lazy from crckit.cli.demo import run_demo
lazy from crckit.cli.saved import evaluate_on_text, load_pipeline, predict_files
lazy from crckit.saving.file import check_can_save
lazy from crckit.training.checkpoint import keeping_checkpoints
lazy from extractors.reading.datasets import find_images
lazy from extractors.reading.images import unreadable_error

_NOT_MISTAKES = (BrokenPipeError, click.exceptions.Exit, click.Abort)


class OneLineErrors(click.Group):
    """Report a user's mistake as one line. ``CRCKIT_DEBUG=1`` shows the traceback."""

    command_class = options.Command

    def invoke(self, context: click.Context) -> Any:
        note_once = functools.cache(note)
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: note_once(f"Warning: {message}")
            try:
                return super().invoke(context)
            except _NOT_MISTAKES:
                raise
            except click.UsageError as error:
                note(f"Error: {error.format_message()}")
                context.exit(2)
            except (MemoryError, OSError, RuntimeError, TypeError, ValueError) as error:
                if os.environ.get("CRCKIT_DEBUG"):
                    raise
                note(f"Error: {error}")
                context.exit(1)


@click.group(cls=OneLineErrors, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(crckit.__version__)
def main() -> None:
    """Tell apart look-alike classes in photographs.

    A FOLDER has a subfolder for each class. A table of paths and labels works in its place.
    """


@main.command()
@click.argument("folder", type=options.EXISTING)
@click.option("-o", "--output", type=options.NEW_FILE, required=True, help="The model to write.")
@click.option("--head", default="hiergat", show_default=True, help=options.HEAD_NAMES + ".")
@click.option("--fine-tune/--frozen", default=None, help="[default: tune, if the head can]")
@click.option("--checkpoint", metavar="FOLDER", help="Save each epoch here, and resume from it.")
@options.model_options
@options.table_options
def fit(folder: Path, output: Path, head: str, table: dict[str, Any], **settings: Any) -> None:
    """Train on FOLDER and save the model."""
    images, labels = crckit.load_images(folder, **table)
    check_output(output, [folder, settings["weights"], *images])
    extractor, heads = options.build([head], **settings)
    model = make_pipeline(extractor.fit(), *heads)
    check_can_save(model)
    note(f"Fitting {head} to {len(images)} images of {len(set(labels))} classes.")
    start = time.perf_counter()
    with keeping_checkpoints():
        _save_or_rescue(model.fit(images, labels), output)
    note(f"Wrote {output} after {time.perf_counter() - start:.0f} s.")


def _save_or_rescue(model: Any, output: Path) -> None:
    try:
        crckit.save(model, output)
    except (AttributeError, TypeError) as error:  # a plug-in's state shows only after its fit
        descriptor, name = tempfile.mkstemp(".joblib", f"{output.stem}-", output.parent)
        with os.fdopen(descriptor, "wb") as file:
            joblib.dump(model, file)
        raise TypeError(f"{error} The fit is kept in {name}.") from error


@main.command()
@options.saved_model_options
@click.argument("paths", nargs=-1, required=True, type=options.EXISTING)
@click.option("-k", "--top-k", type=click.IntRange(1), default=1, help="Classes for each image.")
@options.output_options
def predict(
    model: Path, device: str, paths: list[Path], top_k: int, style: str | None, output: Path | None
) -> None:
    """Classify PATHS: images, or folders of them."""
    images = find_images(paths)
    check_output(output, [model, *images])
    style = style or style_for(output)
    rows, failures = predict_files(load_pipeline(model, device), images, top_k)
    if len(failures) < len(set(images)):
        emit(rows, style, output)
        if failures:
            note("The rows of images that cannot be read are blank. The others are complete.")
    if failures:
        raise unreadable_error(failures.items())


@main.command()
@options.saved_model_options
@click.argument("folder", type=options.EXISTING)
@click.option("--report", type=options.NEW_FILE, help="Also write an HTML page.")
@click.option("-k", "--top-k", type=click.IntRange(1), default=5, show_default=True)
@options.output_options
@options.table_options
def evaluate(
    model: Path,
    device: str,
    folder: Path,
    report: Path | None,
    top_k: int,
    style: str | None,
    output: Path | None,
    table: dict[str, Any],
) -> None:
    """Score MODEL on the labelled images in FOLDER."""
    images, labels = crckit.load_images(folder, **table)
    if report and output and report.resolve() == output.resolve():
        raise ValueError(f"--report and --output are both {output}. Give each its own file.")
    for file in (report, output):
        check_output(file, [model, folder, *images])
    if report and report.suffix.lower() not in ("", ".html", ".htm"):
        raise ValueError(f"The report is a web page, not {report.suffix}. Name it .html.")
    style = style or style_for(output)
    result = evaluate_on_text(load_pipeline(model, device), images, labels)
    if result.unknown_labels:
        unknown = abridge(map(repr, result.unknown_labels))
        note(f"Warning: the model does not know {unknown}; they count as mistakes.")
    emit([{"images": len(images), **result.scores(top_k)}], style, output)
    if report:
        crckit.write_report(result, images, report, f"{model.name} on {folder.resolve().name}")
        note(f"Wrote {report}.")


@main.command()
@click.argument("folder", type=options.EXISTING)
@click.option("--head", "heads", multiple=True, help=f"{options.HEAD_NAMES}. Repeatable.")
@click.option("--fine-tune/--frozen", default=None, help="[default: frozen]")
@click.option("--cv", type=click.IntRange(2), default=5, show_default=True, help="Folds.")
@options.model_options
@options.output_options
@options.table_options
def compare(
    folder: Path,
    heads: list[str],
    cv: int,
    style: str | None,
    output: Path | None,
    table: dict[str, Any],
    **settings: Any,
) -> None:
    """Cross-validate heads on FOLDER; all of them by default."""
    images, labels = crckit.load_images(folder, **table)
    check_output(output, [folder, settings["weights"], *images])
    style = style or style_for(output)
    names = heads or list(OURS["heads"])
    extractor, estimators = options.build(names, freeze=True, **settings)
    named = dict(zip(names, estimators, strict=True))
    scores = crckit.compare(named, images, labels, extractor=extractor, cv=cv)
    emit(scores.reset_index().to_dict("records"), style, output)


@main.command()
@click.argument("folder", type=options.EXISTING, required=False)
@options.table_options
def demo(folder: Path | None, table: dict[str, Any]) -> None:
    """Fine-tune and score the graph head, in about two minutes.

    It uses a sample of FOLDER, or else scikit-learn's handwritten digits.
    """
    emit(run_demo(folder, table), "table", None)
