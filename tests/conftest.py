import os
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import settings
from PIL import Image

settings.register_profile("quick", max_examples=25, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")

COLOURS = {"blue jay": (40, 70, 200), "cardinal": (200, 40, 50), "greenfinch": (60, 190, 60)}


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def photo_folder(tmp_path_factory):
    """Three classes of ten pictures: a patch of the class's colour on noise."""
    root, rng = tmp_path_factory.mktemp("photos"), np.random.default_rng(0)
    for name, colour in COLOURS.items():
        (root / name).mkdir()
        for number in range(10):
            pixels = rng.integers(60, 190, (48, 56, 3), dtype=np.uint8)
            top, left = rng.integers(4, 16, 2)
            pixels[top : top + 28, left : left + 32] = colour + rng.integers(-30, 30, 3)
            Image.fromarray(pixels).save(root / name / f"{number}.jpg")
    return root


@pytest.fixture
def photos(photo_folder):
    from crckit import load_images

    return load_images(photo_folder)


@pytest.fixture(scope="session")
def pets():
    if "CRCKIT_TEST_DATA" not in os.environ:
        pytest.skip("set CRCKIT_TEST_DATA to a folder that holds pets-small")
    return Path(os.environ["CRCKIT_TEST_DATA"]).absolute() / "pets-small"
