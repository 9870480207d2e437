import csv
import io
import json
import shutil
import subprocess
import sys

import pytest
from bs4 import BeautifulSoup
from click.testing import CliRunner

import crckit
from crckit.cli import demo, options
from crckit.cli.commands import main

TINY = ["--backbone", "test_resnet", "--weights", "none", "--image-size", "64"]
ODD_NAMES = {"blue jay": "=1+1", "cardinal": "<img src=x onerror=alert(1)>", "greenfinch": "007"}


def run(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture(scope="module")
def folder(photo_folder, tmp_path_factory):
    root = tmp_path_factory.mktemp("odd")
    for old, new in ODD_NAMES.items():
        shutil.copytree(photo_folder / old, root / new)
    return root


@pytest.fixture(scope="module")
def model(folder, tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "birds.crckit"
    result = run("fit", folder, "-o", path, *TINY, "--epochs", 2, "--set", "head_dim=8")
    assert (result.exit_code, result.stdout) == (0, "")
    return path


def test_fit_tunes_with_the_options_given(model):
    head = crckit.load(model)[-1]
    assert (head.fine_tuned_, head.head_dim, len(head.history_)) == (True, 8, 2)


def test_without_options_the_estimators_keep_their_defaults():
    settings = main.commands["fit"].make_context("fit", [".", "-o", "m"]).params

    extractor, (head,) = options.build([settings["head"]], **settings)

    assert extractor.get_params() == crckit.RegionFeatures().get_params()
    assert head.get_params() == crckit.HierGATClassifier().get_params()


def test_predict_gives_the_librarys_answers(model, folder):
    rows = json.loads(run("predict", model, folder, "-k", 9, "--format", "json").stdout)
    expected = crckit.load(model).predict([row["path"] for row in rows])

    assert [row["label"] for row in rows] == expected.tolist() and len(rows) == 30
    assert all(row["probability"] >= row["probability_2"] >= row["probability_3"] for row in rows)
    assert run("predict", model, folder / "007/0.jpg").stdout.split()[-2] == "007"


def test_csv_holds_no_formulas(model, folder, tmp_path, monkeypatch):
    monkeypatch.chdir(folder)
    run("predict", model, "=1+1/0.jpg", "007/0.jpg", "-o", tmp_path / "out.csv")

    rows = list(csv.reader(io.StringIO((tmp_path / "out.csv").read_text("utf-8-sig"))))

    assert [row[:2] for row in rows[1:]] == [["'=1+1/0.jpg", "'=1+1"], ["007/0.jpg", "007"]]


def test_the_report_is_one_page_in_which_names_stay_text(model, folder, tmp_path):
    shutil.copytree(folder, tmp_path / "test")
    (tmp_path / "test" / ODD_NAMES["cardinal"] / "0.jpg").rename(tmp_path / "test/007/<script>.jpg")
    report = tmp_path / "report.html"

    result = run("evaluate", model, tmp_path / "test", "--report", report, "--format", "json")

    assert json.loads(result.stdout)[0]["accuracy"] == pytest.approx(29 / 30)
    page = BeautifulSoup(report.read_text("utf-8"), "html.parser")
    assert [image["src"][:23] for image in page("img")] == ["data:image/jpeg;base64,"]
    assert not page(["script", "link"]) and "007/<script>.jpg" in page.text
    assert sum(int(cell.text or 0) for cell in page.select(".matrix td")) == 30


def test_compare_gives_a_row_for_each_head(folder):
    result = run("compare", folder, *TINY, "--head", "crc", "--head", "linear", "--cv", 2)
    assert [line.split()[0] for line in result.stdout.splitlines()] == ["head", "crc", "linear"]


def test_the_demo_scores_a_folder(folder, monkeypatch):
    real = crckit.RegionFeatures
    monkeypatch.setattr(
        crckit, "RegionFeatures", lambda name: real(name, weights=None, image_size=32)
    )
    monkeypatch.setattr(demo, "BACKBONE", "test_resnet")

    *_, accuracy, _ = run("demo", folder).stdout.splitlines()[-1].split()

    assert float(accuracy) > 0.8


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("fit nowhere -o m", "does not exist"),
        ("fit FOLDER -o nowhere/m", "no folder"),
        ("fit FOLDER -o m --head nope", "hiergat"),
        ("fit FOLDER -o m --head crc --fine-tune", "not a parameter of CRCClassifier"),
        ("fit FOLDER -o m --set colour=red", "colour is not a parameter"),
        ("fit FOLDER -o m TINY --epochs 0", "max_epochs"),
        ("fit FOLDER -o m TINY --head probe", "ProbeClassifier"),
        ("predict notes.txt FOLDER", "not a crckit model"),
        ("predict MODEL notes.txt", "notes.txt"),
        ("predict MODEL FOLDER -o MODEL", "one of the inputs"),
        ("fit FOLDER --weights notes.txt -o notes.txt", "one of the inputs"),
        ("evaluate MODEL FOLDER --report m -o m", "its own file"),
        ("evaluate MODEL PLAIN", "knows none of these labels"),
    ],
)
def test_a_mistake_is_one_line(
    model, folder, photo_folder, tmp_path, monkeypatch, arguments, cause
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes.txt").write_text("not a photo")
    words = {"FOLDER": [folder], "PLAIN": [photo_folder], "MODEL": [model], "TINY": TINY}

    result = run(*(part for word in arguments.split() for part in words.get(word, [word])))

    last = result.stderr.splitlines()[-1]
    assert result.exit_code and last.startswith("Error: ") and cause in last
    assert not result.stdout and not (tmp_path / "m").exists()


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "crckit", "fit", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)

    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "--head" in result.stdout and not imported & {"torch", "numpy", "sklearn"}


def test_a_file_that_hides_the_extractors_package_is_named(tmp_path):
    (tmp_path / "extractors.py").touch()
    command = [sys.executable, "-c", "import crckit"]
    result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, check=False)

    assert "extractors.py hides" in result.stderr
