"""``crckit add``: give a collaborative model more photos or classes, without training."""

import shutil
from itertools import count
from pathlib import Path
from typing import Any

import click
lazy import numpy as np

import crckit
from crckit.cli import options
from crckit.cli.output import check_output, note
from extractors.reading.messages import abridge
from extractors.runtime.files import replacing
lazy from crckit.base.pipelines import input_of
lazy from crckit.base.seen import photo_hashes
lazy from crckit.cli.saved import as_pipeline, value_of


@click.command(cls=options.Command)
@options.saved_model_options
@click.argument("folder", type=options.EXISTING)
@click.option("-o", "--output", type=options.NEW_FILE, required=True, help="The model to write.")
@options.table_options
def add(model: Path, device: str, folder: Path, output: Path, table: dict[str, Any]) -> None:
    """Add the photos in FOLDER, of old classes or new, to a collaborative MODEL.

    If the output is MODEL itself, the old model is kept beside it.
    """
    images, names = crckit.load_images(folder, **table)
    check_output(output, [folder, *images])
    loaded = crckit.load(model)
    pipeline = as_pipeline(loaded, model, device)
    head = pipeline[-1]
    if not hasattr(head, "partial_fit"):
        raise ValueError(
            f"{model} holds a {type(head).__name__}, which cannot take more photos. Fit it again "
            "on all of them, or with a collaborative head, such as --head dml-crc, which can."
        )
    labels, earlier = _as_classes(names, head.classes_), set(head.classes_.tolist())
    is_new = _unseen(head, images)
    head.partial_fit(input_of(head, pipeline, images[is_new]), labels[is_new])
    if output.exists() and output.samefile(model):
        note(f"Kept the old model as {_back_up(output)}.")
    crckit.save(loaded, output)
    new = [name for name in head.classes_.tolist() if name not in earlier]
    note(
        f"Wrote {output}, with {is_new.sum():,} more photo(s) and "
        + (f"{len(new):,} new class(es): {abridge(map(repr, new))}." if new else "no new class.")
    )


def _as_classes(names: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Turn labels that are text into the kind of value that the model's classes are."""
    if isinstance(classes[0], str):
        return names
    values = {name: value_of(name) for name in names.tolist()}
    is_boolean = classes.dtype == bool

    def fits(value: Any) -> bool:
        return value in (0, 1) if is_boolean else not isinstance(value, str) and value % 1 == 0

    if bad := [name for name, value in values.items() if not fits(value)]:
        raise ValueError(
            f"The model's classes are {'true and false' if is_boolean else 'whole numbers'}, so "
            f"it cannot take {abridge(map(repr, bad))}. Rename those."
        )
    return np.array([(bool if is_boolean else int)(values[name]) for name in names.tolist()])


def _unseen(head: Any, images: np.ndarray) -> np.ndarray:
    """Mark the photos that the model lacks, since one that is added twice would count twice."""
    known = getattr(head, "photo_hashes_", None)
    is_new = ~np.isin(photo_hashes(map(Path, images)), [] if known is None else known)
    remedy = "To change a photo's label, fit the model again."
    if not is_new.any():
        raise ValueError(f"The model already has all of these photos. {remedy}")
    if not is_new.all():
        note(f"Skipping {(~is_new).sum():,} photo(s) that the model already has. {remedy}")
    return is_new


def _back_up(file: Path) -> Path:
    names = (file.with_stem(f"{file.stem}.old{number}") for number in count(1))
    copy = next(name for name in names if not name.exists(follow_symlinks=False))
    with replacing(copy) as partial:
        shutil.copy(file, partial)
    return copy
