import os
import threading
from collections import Counter
from pathlib import Path

import matplotlib
import numpy as np
import pytest
import torch
from hypothesis import settings
from PIL import Image

from crckit import clear_cache, load_images
from extractors.features import lazy_array
from extractors.reading import decoding

os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # or each worker's idle threads slow the others
matplotlib.use("Agg")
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
    return load_images(photo_folder)


@pytest.fixture
def counts(monkeypatch):
    """How many images are decoded, and go through a frozen backbone, from an empty cache."""
    tally, decode, encode = Counter(), decoding.decode, lazy_array.encode

    def counted_decode(*arguments):
        with lock:
            tally["decoded"] += 1
        return decode(*arguments)

    def counted_encode(*arguments):
        for item in encode(*arguments):
            tally["encoded"] += 1
            yield item

    lock = threading.Lock()
    monkeypatch.setattr(decoding, "decode", counted_decode)
    monkeypatch.setattr(lazy_array, "encode", counted_encode)
    clear_cache()
    return tally


@pytest.fixture(scope="session")
def pets():
    if "CRCKIT_TEST_DATA" not in os.environ:
        pytest.skip("set CRCKIT_TEST_DATA to a folder that holds pets-small")
    return Path(os.environ["CRCKIT_TEST_DATA"]).absolute() / "pets-small"
