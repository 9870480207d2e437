"""Every container gives the same pixels, or an error that names the cause."""

import os
import pickle
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image

import extractors.reading.images
from extractors.reading.decoding import decode
from extractors.reading.images import as_images, digest

PIXELS = np.random.default_rng(0).integers(0, 256, (2, 12, 10, 3), dtype=np.uint8)
FIRST = PIXELS.transpose(0, 3, 1, 2)


def decoded(X):
    return np.stack([decode(image, 8, "bicubic") for image in as_images(X)])


@pytest.fixture
def paths(tmp_path):
    files = [tmp_path / "a.png", tmp_path / "b.png"]
    for file, pixels in zip(files, PIXELS, strict=True):
        Image.fromarray(pixels).save(file)
    return files


@pytest.mark.parametrize("kind", [str, Path])
@pytest.mark.parametrize(
    "container",
    [
        list,
        tuple,
        iter,
        np.array,
        lambda items: np.array(items)[:, None],
        lambda items: [[item] for item in items],
        lambda items: pd.Series(items, index=[7, 3]),
        lambda items: pd.DataFrame({"file": items}),
    ],
)
def test_containers_of_paths(paths, container, kind):
    assert as_images(container([kind(path) for path in paths])) == paths


@pytest.mark.parametrize(
    "X",
    [
        PIXELS,
        FIRST,
        list(PIXELS),
        PIXELS.tolist(),
        PIXELS / 255,
        (PIXELS / 255).astype(np.float16),
        PIXELS.astype(np.uint16) * 257,
        np.concatenate([PIXELS, np.full((2, 12, 10, 1), 255, np.uint8)], axis=-1),
        torch.tensor(PIXELS),
        list(torch.tensor(FIRST)),
        torch.tensor(FIRST / 255, requires_grad=True),
        pd.Series([Image.fromarray(pixels) for pixels in PIXELS]),
    ],
)
def test_pixels_in_memory_equal_the_same_pixels_in_files(paths, X):
    np.testing.assert_array_equal(decoded(X), decoded(paths))


def test_arrow_columns_of_paths(paths):
    pyarrow = pytest.importorskip("pyarrow")
    table = pyarrow.table({"path": list(map(str, paths))})
    column = table["path"]

    for X in (table, column, column.chunk(0), column.dictionary_encode(), list(column)):
        assert as_images(X) == paths
    with pytest.raises(ValueError, match=r"X\[1\].*None"):
        as_images(pyarrow.array([str(paths[0]), None]))


def test_bfloat16_tensors():
    X = torch.tensor(FIRST / 255, dtype=torch.bfloat16)
    np.testing.assert_allclose(decoded(X).astype(int), decoded(PIXELS), atol=1)


def test_sizes_and_kinds_can_be_mixed(paths):
    X = [Image.new("RGB", (5, 90), "red"), Image.new("RGB", (70, 6), "red"), paths[0], PIXELS[0]]
    squares = decoded(X)
    assert (squares[:2] == (255, 0, 0)).all()
    np.testing.assert_array_equal(squares[2], squares[3])


@pytest.mark.parametrize("shape", [(2, 12, 10), (2, 12, 10, 1), (2, 1, 12, 10)])
def test_greyscale_fills_all_three_channels(shape):
    grey = PIXELS[..., :1]
    assert as_images(grey.reshape(shape)) == as_images(grey.repeat(3, axis=-1))


@settings(derandomize=True, max_examples=40, deadline=None, database=None)
@given(arrays(np.uint8, st.tuples(st.integers(5, 9), st.integers(5, 9), st.sampled_from([3, 4]))))
def test_layout_and_type_never_change_the_digest(pixels):
    forms = [pixels, pixels.transpose(2, 0, 1), pixels / 255, Image.fromarray(pixels)]
    assert len({digest(image) for image in as_images(forms)}) == 1


@pytest.mark.parametrize(
    ("X", "message"),
    [
        ("photos", "single path.*load_images"),
        ([Path()], "got folders.*load_images"),
        (Image.new("RGB", (5, 5)), "single PIL image"),
        ([], "empty"),
        (np.empty((0, 5)), "empty"),
        (None, "got NoneType"),
        ({"a.jpg"}, "order"),
        (np.zeros((5, 20)), "2-D feature matrix"),
        ([[0.5, 0.1]], "no labels or features"),
        ([("a.jpg", "crow")], "no labels or features"),
        (pd.DataFrame({"path": ["a.jpg"], "label": ["crow"]}), "one column"),
        (["a.jpg", None], r"X\[1\].*None"),
        (pd.Series(["a.jpg", np.nan]), r"X\[1\].*nan"),
        (pd.Series(["a.jpg", pd.NA], dtype="string"), r"X\[1\].*NA"),
        ([""], "path is empty"),
        (PIXELS[0], "ambiguous: a single image"),
        (FIRST[0], "ambiguous: a single image"),
        ([np.zeros((3, 8, 3))], "first or last"),
        ([np.zeros((8, 8, 7))], "1, 3 or 4 channels"),
        ([np.zeros((0, 8))], "no pixels"),
        ([np.broadcast_to(0.5, (20_000, 20_000))], "150,000,000 pixels"),
        (PIXELS.astype(float), "ambiguous range"),
        (PIXELS / 255 - 0.5, "ambiguous range"),
        (PIXELS.astype(np.uint16), "ambiguous range"),
        (PIXELS.astype(int) * 4, "ambiguous range"),
        ([np.full((8, 8), np.nan)], "NaN"),
    ],
)
def test_bad_input_names_the_cause(X, message):
    with pytest.raises(ValueError, match=message):
        as_images(X)


def test_missing_files_are_all_named(paths, tmp_path):
    with pytest.raises(FileNotFoundError, match=r"2 image.*gone\.jpg.*lost\.jpg"):
        as_images([tmp_path / "gone.jpg", *paths, tmp_path / "lost.jpg"])


def test_sources_outlive_edits_chdir_and_pickling(paths, tmp_path, monkeypatch):
    array, picture = PIXELS[0].copy(), Image.fromarray(PIXELS[0])
    monkeypatch.chdir(tmp_path)
    images = as_images(["a.png", array, picture])

    array[:] = 0
    picture.paste("black", (0, 0, 9, 9))
    monkeypatch.chdir(tmp_path.parent)

    assert (decoded(pickle.loads(pickle.dumps(images))) == decoded(paths[:1])).all()


def test_digest_follows_content_not_name(paths, tmp_path):
    copy = tmp_path / "copy.png"
    copy.write_bytes(paths[0].read_bytes())
    assert digest(copy) == digest(paths[0]) != digest(paths[1])


def test_digest_tells_shapes_apart():
    wide, tall = as_images([np.zeros((6, 8)), np.zeros((8, 6))])
    assert digest(wide) != digest(tall)


def test_digest_sees_a_rewrite_within_one_tick_of_the_file_clock(paths, monkeypatch):
    stat = paths[0].stat()
    monkeypatch.setattr(Path, "stat", lambda path, **_: stat)
    before = digest(paths[0])
    paths[0].write_bytes(b"other")
    assert digest(paths[0]) != before


def test_digest_reads_a_settled_file_once_until_it_changes(paths, monkeypatch):
    reads = []
    later = time.time_ns() + 60 * 10**9
    monkeypatch.setattr(time, "time_ns", lambda: later)
    monkeypatch.setattr(extractors.reading.images, "_hash_file", reads.append)

    digest(paths[0])
    digest(paths[0])
    assert len(reads) == 1
    os.utime(paths[0], (1, 1))
    digest(paths[0])
    assert len(reads) == 2
