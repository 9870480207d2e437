import base64
import io
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image, ImageEnhance
from sklearn.decomposition import PCA

from crckit import audit, load_images
from tests import tiny

COLUMNS = ["path", "label", "suggested", "problem", "score", "group"]


def draw(counts, spread=1.5, width=96):
    """Classes about a shared offset, as a backbone's are."""
    rng, y = np.random.default_rng(0), np.repeat(np.arange(len(counts)), counts)
    means = 2 + rng.normal(size=(len(counts), width))
    return means[y] + spread * rng.normal(size=(len(y), width)), y


def flagged(found):
    return found["problem"][found["problem"] != ""].to_dict()


@pytest.mark.parametrize("counts", [[20] * 10, [60, 60], [150, 40, 8, 4, 2, 1, 1]])
def test_swapped_labels_come_first_with_their_true_class(counts):
    X, y = draw(counts)
    rows, labels = [0, 7, counts[0], counts[0] + 1], y.copy()
    labels[rows] = 1 - y[rows]

    found = audit(X, labels)

    assert list(found) == COLUMNS and found["score"].is_monotonic_decreasing
    assert flagged(found) == dict.fromkeys(rows, "wrong label")
    assert found["suggested"][rows].tolist() == y[rows].tolist()
    assert found["label"].sort_index().tolist() == labels.tolist() and found["group"].is_unique


@pytest.mark.parametrize(
    "counts", [[20] * 10, [5, 5], [100, 3], [30, 30, 4, 2, 1, 1], [2] * 30, [1] * 30, [40], [1]]
)
def test_right_labels_are_left_alone(counts):
    assert flagged(audit(*draw(counts))) == {}


@pytest.mark.parametrize("counts", [[30] * 10, [100, 100]])
def test_classes_that_overlap_are_not_called_mislabelled(counts):
    X, y = draw(counts, spread=4.5)

    found = audit(X, y)

    assert (found["suggested"] != found["label"]).sum() > 2 * len(flagged(found))


def test_copies_cannot_vouch_for_a_wrong_label():
    X, y = draw([30] * 4)
    burst = X[0] + np.random.default_rng(1).normal(0, 0.05, (6, 96))

    found = audit(np.r_[X[1:], burst], np.r_[y[1:], [3] * 6])

    assert flagged(found) == dict.fromkeys(range(119, 125), "wrong label")
    assert found["group"].head(6).nunique() == 1 and set(found["suggested"].head(6)) == {0}


def test_a_stray_is_an_outlier_and_an_odd_class_is_not():
    X, y = draw([30] * 5, spread=0.7)
    rng = np.random.default_rng(1)
    X[y == 4] += rng.normal(0, 3, (30, 96))
    X[5] = rng.normal(size=96)

    assert flagged(audit(X, y)) == {5: "outlier"}


def test_the_units_and_containers_of_features_do_not_matter():
    X, y = draw([20] * 3, spread=4)
    names = pd.Series(np.array(["007", "NA", "é"])[y], index=np.arange(60)[::-1])

    plain, other = audit(X, y).sort_index(), audit(pd.DataFrame(1e20 * X), names).sort_index()

    np.testing.assert_allclose(plain["score"], other["score"], atol=1e-3)
    assert other["label"].tolist() == names.tolist() and set(other["path"]) == {None}


def test_equal_rows_under_two_labels_all_conflict():
    found = audit(np.ones((200, 80)), [0, 1] * 100)

    assert set(found["problem"]) == {"conflicting copy"} and found["score"].between(0, 1).all()


@pytest.fixture(scope="module")
def messy(photo_folder, tmp_path_factory):
    root = shutil.copytree(photo_folder, tmp_path_factory.mktemp("messy") / "birds")
    jays, cardinals, finches = sorted(root.iterdir())
    shutil.copy(jays / "1.jpg", jays / "exact.jpg")
    shutil.copy(jays / "2.jpg", finches / "exact.jpg")
    Image.open(jays / "3.jpg").resize((168, 144)).save(jays / "large.png")
    Image.open(jays / "4.jpg").resize((42, 36)).save(finches / "small.jpg", quality=70)
    ImageEnhance.Brightness(Image.open(jays / "5.jpg")).enhance(0.9).save(jays / "dark.webp")
    (jays / "0.jpg").rename(cardinals / "moved.jpg")
    (finches / "empty.jpg").touch()
    (finches / "cut.jpg").write_bytes((finches / "0.jpg").read_bytes()[:800])
    images, labels = load_images(root)
    labels = np.where(labels == "cardinal", "<script>", labels)
    before = [Path(image).read_bytes() for image in images]

    found = audit(images, labels, tiny.whole(), report=root.parent / "page.html")

    assert [Path(image).read_bytes() for image in load_images(root)[0]] == before
    found.index = [Path(path).relative_to(root).as_posix() for path in found["path"]]
    return found, (root.parent / "page.html").read_text("utf-8")


def test_every_kind_of_problem_is_found_in_a_folder(messy):
    found, _ = messy
    pairs = {
        ("blue jay/1.jpg", "blue jay/exact.jpg"): "near-copy",
        ("blue jay/3.jpg", "blue jay/large.png"): "near-copy",
        ("blue jay/5.jpg", "blue jay/dark.webp"): "near-copy",
        ("blue jay/2.jpg", "greenfinch/exact.jpg"): "conflicting copy",
        ("blue jay/4.jpg", "greenfinch/small.jpg"): "conflicting copy",
    }

    assert flagged(found) == {name: kind for pair, kind in pairs.items() for name in pair} | {
        "cardinal/moved.jpg": "wrong label",
        "greenfinch/empty.jpg": "unreadable",
        "greenfinch/cut.jpg": "unreadable",
    }
    assert all(found["group"][one] == found["group"][other] for one, other in pairs)
    assert found["group"].nunique() == len(found) - len(pairs)
    assert found["score"]["greenfinch/small.jpg"] > found["score"]["blue jay/4.jpg"]
    assert set(found["suggested"][["cardinal/moved.jpg", "greenfinch/small.jpg"]]) == {"blue jay"}


def test_the_page_sets_a_doubtful_photo_beside_its_witnesses(messy):
    _, page = messy
    (case,) = re.findall(r'<article class="case">.*?</article>', page, re.DOTALL)

    folders = re.findall(r'alt="(.*?)/', case)

    assert folders == ["cardinal", *["blue jay"] * 3, *["cardinal"] * 2]
    for picture in re.findall(r"base64,(.*?)\"", case):
        assert Image.open(io.BytesIO(base64.b64decode(picture))).width >= 42
    assert "&lt;script&gt;" in page and "<script" not in page and "truncated" in page


def test_shrunk_copies_of_jpegs_of_any_size_are_found(tmp_path):
    rng = np.random.default_rng(0)
    for number in range(12):
        picture = Image.fromarray(rng.integers(256, size=(24, 24, 3), dtype=np.uint8))
        picture.resize((201, 193)).save(tmp_path / f"{number:02}.jpg")
        picture.resize((96, 96)).save(tmp_path / f"{number:02}.small.jpg", quality=60)

    found = audit(sorted(tmp_path.iterdir()), ["a", "b"] * 12, tiny.whole()).sort_index()

    assert found["group"].tolist() == np.arange(12).repeat(2).tolist()
    assert set(found["problem"]) == {"conflicting copy"}


def test_a_clean_folder_has_no_problem(photos):
    assert flagged(audit(*photos, tiny.whole())) == {}


@pytest.mark.parametrize("n_readable", [0, 1, 12])
def test_any_number_of_files_may_be_unreadable(photos, n_readable, tmp_path):
    broken = [tmp_path / f"{number}.jpg" for number in range(600)]
    for file in broken:
        file.write_text("404")
    images, labels = (part[:n_readable].tolist() for part in photos)

    found = audit(broken + images, ["x"] * 600 + labels, tiny.whole(), report=tmp_path / "page")

    assert flagged(found) == dict.fromkeys(range(600), "unreadable")
    assert "the first 500 of 600 files" in (tmp_path / "page").read_text("utf-8")


def test_blank_pictures_match_only_their_own_colour():
    pictures = [Image.new("RGB", (40, 40), colour) for colour in ["red", "blue", "navy"] * 70]

    found = audit(pictures, ["a", "b", "b"] * 70, tiny.whole()).sort_index()

    assert found["group"].tolist() == found["group"].head(3).tolist() * 70
    assert found["group"].nunique() == 3


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"labels": [0, 1]}, ValueError, "4 images for 2 labels"),
        ({"labels": [0, 1, None, 1]}, ValueError, "row 2 is None"),
        ({"images": np.full((4, 8), np.nan)}, ValueError, "NaN"),
        ({"report": "page.html"}, ValueError, "not an array of features"),
        ({"extractor": PCA()}, TypeError, "pass its output"),
    ],
)
def test_bad_input_is_named(arguments, error, message):
    with pytest.raises(error, match=message):
        audit(**{"images": np.eye(4, 8), "labels": [0, 0, 1, 1]} | arguments)
