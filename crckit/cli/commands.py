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
lazy import numpy as np
lazy from sklearn.pipeline import make_pipeline

import crckit
from crckit.base.registry import OURS
from crckit.cli import options
from crckit.cli.add import add
from crckit.cli.audit import audit
from crckit.cli.evaluate import evaluate
from crckit.cli.export import export
from crckit.cli.info import info
from crckit.cli.output import check_output, emit, note, style_for
from crckit.cli.quick_exit import quick_exit
from extractors.reading.messages import abridge
lazy from crckit.cli.demo import run_demo
lazy from crckit.cli.groups import read_groups
lazy from crckit.cli.predictions import Answers, predict_files
lazy from crckit.cli.saved import load_pipeline
lazy from crckit.evaluation.estimate import describe, fit_and_estimate, fit_and_validate
lazy from crckit.saving.file import check_can_save
lazy from crckit.training.checkpoint import keeping_checkpoints
lazy from extractors.reading.datasets import find_images
lazy from extractors.reading.images import unreadable_error

_NOT_MISTAKES = (BrokenPipeError, click.exceptions.Exit, click.Abort)


class OneLineErrors(click.Group):
    """Report a user's mistake as one line. ``CRCKIT_DEBUG=1`` shows the traceback."""

    command_class = options.Command

    def __call__(self, *arguments: Any, **settings: Any) -> Any:
        with quick_exit():
            return super().__call__(*arguments, **settings)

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
@click.option(
    "--validation", type=options.EXISTING, help="Estimate the accuracy on this folder or table."
)
@click.option("--validation-split", metavar="NAME", multiple=True, help="Or on a table's split.")
@click.option(
    "--hold-out/--no-hold-out",
    default=True,
    help="Whether photos may be held out to estimate the accuracy. A fine-tuned model loses a "
    "tenth of them, unless they are few.",
)
@options.model_options
@options.table_options
def fit(
    folder: Path,
    output: Path,
    head: str,
    validation: Path | None,
    validation_split: list[str],
    hold_out: bool,
    table: dict[str, Any],
    **settings: Any,
) -> None:
    """Train on FOLDER, save the model, and estimate its accuracy on new photos."""
    images, labels = crckit.load_images(folder, **table)
    own_labels = None
    if validation or validation_split:
        source = validation or folder
        keywords: dict[str, Any] = (table if source.is_file() else {}) | {"split": validation_split}
        own_images, own_labels = crckit.load_images(source, **keywords)
        images = np.concatenate([images, own_images])
    check_output(output, [folder, validation, settings["weights"], *images])
    extractor, (estimator,) = options.build([head], **settings)
    model = make_pipeline(extractor.fit(), estimator)
    check_can_save(model)
    if isinstance(estimator, crckit.Head):
        estimator.check_parameters()
    note(f"Fitting {head} to {len(labels)} images of {len(set(labels))} classes.")
    start, features = time.perf_counter(), extractor.transform(images)
    with keeping_checkpoints():
        if own_labels is None:
            held_out = fit_and_estimate(estimator, features, labels, hold_out)
        else:
            held_out = fit_and_validate(estimator, features, labels, own_labels)
        _save_or_rescue(model, output)
    note(f"Wrote {output} after {time.perf_counter() - start:.0f} s.")
    _tell_accuracy(estimator, held_out, len(labels), hold_out)


def _tell_accuracy(head: Any, held_out: Any, n_photos: int, may_hold_out: bool) -> None:
    if held_out is None:
        cause = (
            "there are too few distinct photos to spare any"
            if may_hold_out
            else "none was held out"
        )
        note(f"There is no estimate of accuracy on new photos, since {cause}. Try --validation.")
        return
    if held_out.method == "held-out photos":
        note(
            f"It learned from {len(head.photo_hashes_):,} of the {n_photos:,} photos, and the rest "
            "were held out to score it. --validation FOLDER or --no-hold-out trains on them all."
        )
    if (n_tested := len(set(held_out.targets))) < len(head.classes_):
        note(f"Only {n_tested:,} of the {len(head.classes_):,} classes had photos to score it on.")
    if getattr(head, "early_stopping", False) and held_out.method != "cross-validation":
        note("The photos that scored it also chose its epoch, so the estimate is a little high.")
    note(f"Estimated accuracy on new photos: {describe(held_out)}")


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


@main.command()
@click.argument("folder", type=options.EXISTING)
@click.option("--head", "heads", multiple=True, help=f"{options.HEAD_NAMES}. Repeatable.")
@click.option("--fine-tune/--frozen", default=None, help="[default: frozen]")
@click.option("--cv", type=click.IntRange(2), default=5, show_default=True, help="Folds.")
@options.groups_option
@options.compared_model_options
@options.output_options
@options.table_options
def compare(
    folder: Path,
    heads: list[str],
    cv: int,
    groups: str | None,
    style: str | None,
    output: Path | None,
    table: dict[str, Any],
    **settings: Any,
) -> None:
    """Cross-validate heads and backbones on FOLDER; every head by default."""
    images, labels = crckit.load_images(folder, **table)
    numbers = None if groups is None else read_groups(folder, images, groups, table)
    check_output(output, [folder, settings["weights"], *images])
    style = style or style_for(output)
    names = heads or list(OURS["heads"])
    extractors, estimators = options.build_several(names, freeze=True, **settings)
    named = dict(zip(names, estimators, strict=True))
    extractor = extractors if len(extractors) > 1 else next(iter(extractors.values()))
    scores = crckit.compare(named, images, labels, extractor=extractor, cv=cv, groups=numbers)
    emit(scores.reset_index().to_dict("records"), style, output)
    if len(scores) > 1:
        ranking = scores.sort_values("accuracy", ascending=False, kind="stable")
        close = ranking.index[ranking["within_noise"]]
        best, *others = (name if isinstance(name, str) else " with ".join(name) for name in close)
        note(f"The most accurate is {best}. Within noise of it: {abridge(others) or 'none'}.")


@main.command()
@click.argument("folder", type=options.EXISTING, required=False)
@options.table_options
def demo(folder: Path | None, table: dict[str, Any]) -> None:
    """Fine-tune and score the graph head, in a few minutes.

    It uses a sample of FOLDER, or else scikit-learn's handwritten digits.
    """
    emit(run_demo(folder, table), "table", None)


for command in (add, audit, evaluate, export, info):
    main.add_command(command)
