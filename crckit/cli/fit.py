"""``crckit fit``: train a model, save it, and estimate its accuracy."""

import os
import tempfile
import time
from pathlib import Path
from typing import Any

import click
lazy import joblib
lazy import numpy as np
lazy from sklearn.pipeline import make_pipeline

import crckit
from crckit.cli import options
from crckit.cli.output import check_output, note
lazy from crckit.evaluation.estimate import describe, fit_and_estimate, fit_and_validate
lazy from crckit.saving.file import check_can_save
lazy from crckit.training.checkpoint import keeping_checkpoints


@click.command(cls=options.Command)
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
