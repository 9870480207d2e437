"""``crckit demo``: frozen baselines beside the fine-tuned graph head, on a small problem."""

import time
from pathlib import Path
from typing import Any

import click
lazy import numpy as np
lazy from sklearn.datasets import load_digits
lazy from sklearn.pipeline import make_pipeline

import crckit
from crckit.cli import options
from crckit.cli.output import emit, note
lazy from crckit.base.labels import hold_out, pick_evenly

BACKBONE = "resnet18.a1_in1k"
MAX_TRAINING_PHOTOS, MAX_TEST_PHOTOS = 600, 300
_TEST_FRACTION = 1 / 3
_DIGIT_SIZE = 96


@click.command(cls=options.Command)
@click.argument("folder", type=options.EXISTING, required=False)
@options.table_options
def demo(folder: Path | None, table: dict[str, Any]) -> None:
    """Fine-tune and score the graph head, in a few minutes.

    It uses a sample of FOLDER, or else scikit-learn's handwritten digits.
    """
    if folder is None:
        digits = load_digits()
        images, labels = (digits.images / 16)[..., None], digits.target
        extractor = crckit.RegionFeatures(BACKBONE, image_size=_DIGIT_SIZE)
    else:
        images, labels = crckit.load_images(folder, **table)
        extractor = crckit.RegionFeatures(BACKBONE)
    classes, targets = np.unique(labels, return_inverse=True)
    train, test = hold_out(targets, _TEST_FRACTION, seed=0)
    if not len(test):
        raise ValueError("The demo needs two photos or more of a class, so as to test on one.")
    train = pick_evenly(targets, max(MAX_TRAINING_PHOTOS, len(classes)), train)
    test = pick_evenly(targets, MAX_TEST_PHOTOS, test)
    note(
        f"Training on {len(train)} and testing on {len(test)} of {len(images)} images from "
        f"{folder or 'the handwritten digits'}, in {len(classes)} classes, with {BACKBONE}."
    )
    heads: dict[str, Any] = {
        "linear probe, frozen": crckit.ProbeClassifier(),
        "CRC, frozen": crckit.CRCClassifier(),
        "graph head, fine-tuned": crckit.HierGATClassifier(),
    }
    rows = []
    for name, head in heads.items():
        note(f"Fitting: {name}")
        start = time.perf_counter()
        model = make_pipeline(extractor, head).fit(images[train], labels[train])
        accuracy = float(model.score(images[test], labels[test]))
        seconds = round(time.perf_counter() - start)
        rows.append({"head": name, "test accuracy": accuracy, "seconds": seconds})
    emit(rows, "table", None)
