"""The files in version_1 are never written again: they stand for every user's saved model."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.base import clone

import crckit
from tests.collaborative.formulas import classes

FOLDER = Path(__file__).parent / "version_1"
EXPECTED = json.loads((FOLDER / "expected.json").read_text())
RAMPS = (np.arange(6 * 40 * 40 * 3).reshape(6, 40, 40, 3) ** 2 // 997 % 256).astype(np.uint8)


def inputs(name):
    if name == "head-alone":  # it knows its extractor by a fingerprint and nothing else
        options = {"regions": 3, "n_layers": 1, "image_size": 32, "precision": "float32"}
        return crckit.RegionFeatures(torch.nn.AvgPool2d(8), **options).transform(RAMPS)
    return RAMPS if name == "pipeline" else RAMPS[:, 5, :4].reshape(6, 12)


@pytest.mark.parametrize("name", EXPECTED)
def test_an_old_file_gives_its_old_probabilities_and_saves_again(tmp_path, name):
    model = crckit.load(FOLDER / f"{name}.crckit")
    crckit.save(model, tmp_path / "again")

    for opened in (model, crckit.load(tmp_path / "again")):
        np.testing.assert_allclose(opened.predict_proba(inputs(name)), EXPECTED[name], atol=1e-3)


def test_an_old_head_with_a_number_for_alpha_refits_as_it_did():
    X, y = classes([20, 4, 9], 5)
    published = crckit.ProCRCClassifier.paper(alpha=0.1, robust=True).fit(X, y)

    refitted = clone(crckit.load(FOLDER / "procrc-robust.crckit")).fit(X, y)

    np.testing.assert_array_equal(refitted.predict_proba(X), published.predict_proba(X))


def test_an_old_pipeline_reads_colours_as_it_did(tmp_path):
    nearly_black = np.arange(1600, dtype=np.uint16).reshape(40, 40) // 100
    Image.fromarray(257 * nearly_black).save(tmp_path / "cells.png")  # twelve bits of sixteen
    model = crckit.load(FOLDER / "pipeline.crckit")

    found, expected = model.predict_proba([tmp_path / "cells.png", nearly_black.astype(np.uint8)])

    np.testing.assert_allclose(found, expected, atol=1e-3)
