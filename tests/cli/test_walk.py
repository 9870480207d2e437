"""From fit through add, info and predict to evaluate and compare."""

import csv
import json
import re
import shutil

import numpy as np
import pytest
from PIL import Image
from sklearn.pipeline import make_pipeline

import crckit
from crckit.cli.groups import read_groups
from extractors.features.cache import open_store
from tests import tiny
from tests.cli.test_commands import TINY, run

NO_KEYWORDS = {"path_column": None, "root": None, "split": (), "split_column": None}


def as_json(*arguments):
    result = run(*arguments, "--format", "json")
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


def copy(photo_folder, target, names, numbers):
    """Copy some photos under new file names. ``names`` maps old classes to new ones."""
    for old, new in names.items():
        (target / new).mkdir(parents=True, exist_ok=True)
        for number in numbers:
            shutil.copy(photo_folder / old / f"{number}.jpg", target / new / f"copy-{number}.jpg")
    return target


TWO = {"blue jay": "blue jay", "cardinal": "cardinal"}
ALL = TWO | {"greenfinch": "greenfinch"}


@pytest.fixture(scope="module")
def model(photo_folder, tmp_path_factory):
    path = tmp_path_factory.mktemp("walk") / "birds.crckit"
    assert run("fit", photo_folder, "-o", path, *TINY, "--head", "crc").exit_code == 0
    return path


@pytest.mark.parametrize(
    "head", [["crc"], ["pcrc"], ["dml-crc", "--epochs", 1]], ids=lambda h: h[0]
)
def test_from_fit_through_add_to_evaluate(photo_folder, tmp_path, head):
    first, file = copy(photo_folder, tmp_path / "first", TWO, range(6)), tmp_path / "m.crckit"
    more = copy(photo_folder, tmp_path / "more", ALL, range(8))
    fitted = run("fit", first, "-o", file, *TINY, "--head", *head)
    before = file.read_bytes()

    added = run("add", file, more, "-o", file)

    assert re.search(r"accuracy on new photos: [\d.]+% \(95%", fitted.stderr.splitlines()[-1])
    assert "Skipping 12 photo" in added.stderr and "1 new class(es): 'greenfinch'" in added.stderr
    assert (tmp_path / "m.old1.crckit").read_bytes() == before
    (facts,) = as_json("info", file)
    assert (facts["classes"], facts["training_photos"]) == (list(ALL), 24)
    assert facts["fine_tuned"] == (len(head) > 1) and facts["backbone"] == "test_resnet"
    assert "24 of these 30 photos trained" in run("evaluate", file, photo_folder).stderr
    new = run("evaluate", file, copy(photo_folder, tmp_path / "new", ALL, [8, 9]), "--format=json")
    assert not new.stderr and json.loads(new.stdout)[0]["accuracy"] > 0.8
    assert "already has all" in run("add", file, more, "-o", tmp_path / "again").stderr


def test_commands_that_see_each_photo_once_keep_none_in_memory(photos, photo_folder, tmp_path):
    file, rows = tmp_path / "m", np.r_[:5, 10:15]
    model = make_pipeline(tiny.whole(), crckit.CRCClassifier())
    crckit.save(model.fit(photos[0][rows], photos[1][rows]), file)
    crckit.clear_cache()

    assert not run("evaluate", file, photo_folder).exit_code
    assert not run("audit", photo_folder, *TINY).exit_code
    assert not run("add", file, photo_folder, "-o", tmp_path / "n").exit_code

    assert open_store("memory", "pixels").size == open_store("memory", "cells").size == 0
    assert crckit.load(tmp_path / "n")[0].cache == "memory"


def test_add_matches_classes_that_are_numbers(photos, photo_folder, tmp_path):
    rows, file = np.r_[:5, 10:15], tmp_path / "m"
    model = make_pipeline(tiny.whole(), crckit.CRCClassifier())
    crckit.save(model.fit(photos[0][rows], np.repeat([2, 10], 5)), file)
    numbers = copy(photo_folder, tmp_path / "a", {"blue jay": "02.0", "greenfinch": "3"}, [7, 8])
    words = copy(photo_folder, tmp_path / "b", {"blue jay": "2.5", "greenfinch": "x"}, [9])

    run("add", file, numbers, "-o", tmp_path / "n")

    head = crckit.load(tmp_path / "n")[-1]
    assert head.training_labels()[10:].tolist() == [2, 2, 3, 3] and head.classes_.dtype.kind == "i"
    assert "cannot take '2.5', 'x'" in run("add", file, words, "-o", tmp_path / "o").stderr
    assert as_json("predict", file, photos[0][0], "--classes", "10.0")[0]["label"] == 10


def test_a_tuned_fit_says_what_it_held_out(photo_folder, tmp_path):
    def fit(folder, *options):
        result = run(
            "fit", folder, "-o", tmp_path / "m", *TINY, "--head=linear", "--epochs=1", *options
        )
        return result.stderr, crckit.load(tmp_path / "m")[-1]

    said, head = fit(photo_folder, "--set=validation_fraction=0.4")
    assert "18 of the 30" in said and len(head.photo_hashes_) == 18

    said, head = fit(photo_folder)
    assert "10 photo(s), held out of a trial fit" in said and len(head.photo_hashes_) == 30
    assert any(
        row["set"] for row in as_json("predict", tmp_path / "m", photo_folder, "--coverage=0.9")
    )

    said, head = fit(photo_folder, "--no-hold-out")
    assert "no estimate" in said and len(head.photo_hashes_) == 30
    assert "holds none" in run("predict", tmp_path / "m", photo_folder, "--coverage=0.9").stderr

    said, head = fit(
        copy(photo_folder, tmp_path / "a", ALL, range(6)), "--validation", photo_folder
    )
    assert "18 validation photos are training" in said and "12 photo(s), the validation" in said
    assert len(head.photo_hashes_) == 18

    said, head = fit(copy(photo_folder, tmp_path / "b", ALL, [0]))
    assert "too few" in said and head.fine_tuned_


def test_fit_validates_on_a_split_of_its_table(photos, tmp_path):
    rows = [
        f"{i},{label},{'val' if i[-5] > '7' else 'train'}" for i, label in zip(*photos, strict=True)
    ]
    (tmp_path / "t.csv").write_text("\n".join(["path,label,split", *rows]))
    splits = "--split=train", "--validation-split=val"

    result = run("fit", tmp_path / "t.csv", "-o", tmp_path / "m", *TINY, "--head=crc", *splits)

    assert "to 24 images" in result.stderr and "6 photo(s), the validation" in result.stderr


def test_predict_gives_the_librarys_sets_and_marks(model, photo_folder, tmp_path, counts):
    Image.new("RGB", (50, 50), "white").save(tmp_path / "blank.png")

    rows = as_json("predict", model, photo_folder, tmp_path / "blank.png", "--coverage", 0.8)

    assert counts["encoded"] == 31
    loaded, paths = crckit.load(model), [row["path"] for row in rows]
    sets = crckit.predict_sets(loaded, paths, 0.8)
    assert [sorted(row["set"]) for row in rows] == [loaded.classes_[s].tolist() for s in sets]
    is_low = loaded.score_samples(paths) < loaded[-1].familiar_threshold_
    assert [row["unfamiliar"] for row in rows] == is_low.tolist()
    assert is_low[-1] and is_low.sum() < 5
    assert run("predict", model, paths[-1]).stdout.splitlines()[1].endswith("unfamiliar")


def test_predict_leaves_nothing_in_the_cache(model, photos, counts):
    for _ in range(2):
        run("predict", model, *photos[0][:3])
    assert counts["encoded"] == 6


def test_predict_chooses_among_listed_classes(model, photos, tmp_path):
    (tmp_path / "list.txt").write_text("greenfinch \r\n\r\ncardinal\r\n", "utf-8-sig")
    loaded, jay_and_cardinal = crckit.load(model), photos[0][[0, 10]]
    listed = loaded.predict_proba(jay_and_cardinal)[0, 1:]

    for given in (["cardinal, greenfinch"], ["greenfinch", "cardinal"], [tmp_path / "list.txt"]):
        options = [f"--classes={value}" for value in given]
        row, other = as_json("predict", model, *jay_and_cardinal, "-k3", "--coverage=0.9", *options)

        assert row["probability"] == pytest.approx(listed.max() / listed.sum(), abs=1e-6)
        assert {row["label"], row["label_2"]} == {"cardinal", "greenfinch"}
        assert "label_3" not in row and (row["set"], other["set"]) == ([], ["cardinal"])


def test_evaluate_gives_classes_and_confusions(model, photo_folder, tmp_path):
    folder = copy(photo_folder, tmp_path, TWO, range(4))
    copy(photo_folder, tmp_path, {"greenfinch": "cardinal"}, [5])

    (scores,) = as_json("evaluate", model, folder)
    text = run("evaluate", model, folder, "--only=classes", "--format=csv").stdout

    assert scores["accuracy_low"] < scores["accuracy"] == 8 / 9 < scores["accuracy_high"]
    mistake = {"label": "cardinal", "taken_for": "greenfinch", "images": 1, "share": 0.2}
    assert (scores["confused"], scores["training_photos"]) == ([mistake], 9)
    assert [(row["precision"], row["recall"]) for row in scores["classes"]] == [
        (1, 0.8),
        (1, 1),
        (0, None),
    ]
    assert [row["label"] for row in csv.DictReader(text.splitlines())][:2] == [
        "cardinal",
        "blue jay",
    ]
    assert "cardinal  greenfinch  1" in run("evaluate", model, folder).stdout
    assert run("evaluate", model, photo_folder, "--only=confused").stdout.split() == list(mistake)


def test_compare_takes_backbones_and_groups(photo_folder, tmp_path, monkeypatch):
    for day, numbers in [("Monday", range(5)), ("tuesday", range(5, 10))]:
        copy(photo_folder, tmp_path, {name: f"{name}/{day}" for name in ALL}, numbers)
    (tmp_path / "cardinal/Monday").rename(tmp_path / "cardinal/monday")
    given, real = {}, crckit.compare
    monkeypatch.setattr(crckit, "compare", lambda *a, **k: given.update(k) or real(*a, **k))
    options = "--groups", *TINY, "--backbone=test_efficientnet", "--head=crc", "--cv=2"

    result = run("compare", tmp_path, *options, "--format=json")

    rows = json.loads(result.stdout)
    assert [row["extractor"] for row in rows] == ["test_resnet", "test_efficientnet"]
    assert given["groups"].tolist() == ([0] * 5 + [1] * 5) * 3
    assert "Within noise of it" in result.stderr


def test_groups_come_from_a_column(photos, tmp_path):
    def groups(sites):
        rows = [f"{i};crow;{site}" for i, site in zip(photos[0][[0, 1, 2, 0]], sites, strict=True)]
        (tmp_path / "t.csv").write_text("\n".join(["path;label;Site", *rows]))
        return read_groups(tmp_path / "t.csv", photos[0][:3], "site", NO_KEYWORDS).tolist()

    assert groups(["North", "NA", " north", "North"]) == [0, 1, 0]
    with pytest.raises(ValueError, match=r"group is missing on line\(s\) 3"):
        groups(["a", "", "b", "a"])
    with pytest.raises(ValueError, match="in two groups, 'a' and 'c'"):
        groups(["a", "b", "b", "c"])
