import csv
import io
import json
import os
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
from click.testing import CliRunner
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

import crckit
from crckit.cli import demo, options, predictions
from crckit.cli.commands import main
from extractors.reading import decoding
from tests import tiny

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


def test_a_failed_save_keeps_the_checkpoint(folder, tmp_path, monkeypatch):
    def no_space(model, path):
        raise OSError("No space left on device")

    command = "fit", folder, "-o", tmp_path / "m", *TINY, "--head", "linear", "--epochs", 1
    command += "--checkpoint", tmp_path / "kept"
    with monkeypatch.context() as patch:
        patch.setattr(crckit, "save", no_space)
        assert run(*command).exit_code == 1
    monkeypatch.delattr("crckit.training.step.Step.__call__")

    assert run(*command).exit_code == 0
    assert crckit.load(tmp_path / "m")[-1].fine_tuned_ and not list((tmp_path / "kept").iterdir())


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
    assert run("predict", model, folder / "007/0.jpg").stdout.splitlines()[1].split()[1] == "007"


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
    page = report.read_text("utf-8")
    assert re.findall(r'<img src="?([^ ]{,23})', page) == ["data:image/jpeg;base64,"]
    assert not re.search("<script|<link", page) and "007/&lt;script&gt;.jpg" in page
    assert sum(map(int, re.findall(r">(\d+)</td>", page.partition("Confusion matrix")[2]))) == 30


def test_compare_gives_a_row_for_each_head(folder):
    result = run("compare", folder, *TINY, "--head", "crc", "--head", "linear", "--cv", 2)
    assert [line.split()[0] for line in result.stdout.splitlines()] == ["head", "crc", "linear"]


def test_compare_freezes_heads_unless_it_is_told_to_tune():
    for arguments, expected in [
        ([], False),
        (["--fine-tune"], True),
        (["--set=fine_tune=true"], True),
    ]:
        settings = main.commands["compare"].make_context("compare", [".", *arguments]).params
        _, (head, _) = options.build_several(["linear", "crc"], freeze=True, **settings)
        assert head.fine_tune is expected


def test_bad_files_cost_a_prediction_run_only_their_own_rows(
    model, folder, tmp_path, counts, monkeypatch
):
    shutil.copytree(folder / "007", tmp_path / "new")
    (tmp_path / "new/3.jpg").write_bytes(b"")
    (tmp_path / "new/link.jpg").symlink_to(tmp_path / "gone.jpg")
    monkeypatch.setattr(predictions, "_IMAGES_AT_ONCE", 5)
    opened, read = [], decoding._read_file
    monkeypatch.setattr(decoding, "_read_file", lambda *given: opened.append(1) or read(*given))

    result = run("predict", model, tmp_path / "new", "-o", tmp_path / "out.json")

    assert (result.exit_code, len(opened), counts["encoded"]) == (1, 11, 9)
    assert re.search(r"2 image.*3\.jpg.*link\.jpg", result.stderr)
    rows = json.loads((tmp_path / "out.json").read_text())
    assert [row["label"] for row in rows] == [*["007"] * 3, None, *["007"] * 6, None]
    good = [row for row in rows if row["label"]]
    expected = crckit.load(model).predict_proba([row["path"] for row in good]).max(1)
    np.testing.assert_allclose([row["probability"] for row in good], expected, atol=1e-6)


def write_table(path, images, labels):
    rows = [f"{image},{label},north,test" for image, label in zip(images, labels, strict=True)]
    path.write_text("\n".join(["photo,kind,site,part", *rows, "gone.jpg,0,south,train"]))
    return [path, "--label-column", "kind", "--split", "test"]


@pytest.mark.parametrize(
    ("kind", "spelling"), [(float, int), (np.float32, int), (int, float), (bool, int), (bool, bool)]
)
def test_classes_that_are_numbers_match_a_table_by_value(photos, tmp_path, kind, spelling):
    images, numbers = photos[0][:20], np.repeat([0, 1], 10)
    model = make_pipeline(tiny.whole(), crckit.CRCClassifier()).fit(images, numbers.astype(kind))
    crckit.save(model, tmp_path / "m")
    table = write_table(tmp_path / "t.csv", images, [*numbers[1:].astype(spelling), "crow"])

    result = run("evaluate", tmp_path / "m", *table, "--format", "json")

    assert json.loads(result.stdout)[0]["accuracy"] == pytest.approx(18 / 20)
    assert "does not know 'crow';" in result.stderr


def test_a_head_from_another_package_needs_no_device(photos, tmp_path, monkeypatch):
    model = make_pipeline(tiny.whole(), LogisticRegression()).fit(*photos)
    monkeypatch.setattr(crckit, "load", lambda path: model)
    table = write_table(tmp_path / "t.csv", *photos)

    result = run("evaluate", table[0], *table, "--device", "cpu", "--format", "json")

    assert json.loads(result.stdout)[0]["accuracy"] == model.score(*photos)


@pytest.mark.parametrize("style", ["table", "csv", "json"])
def test_control_characters_never_reach_the_terminal(photos, tmp_path, style):
    labels = np.char.add(photos[1], "\x1b[2J\r\x9b\x7f\u202e می\u200cر")
    crckit.save(
        make_pipeline(tiny.whole(), crckit.CRCClassifier()).fit(photos[0], labels), tmp_path / "m"
    )

    text = run("predict", tmp_path / "m", photos[0][0], "--format", style).stdout_bytes.decode()

    assert not set(text) & set("\x1b\r\x9b\x7f\u202e")
    if style == "json":
        assert json.loads(text)[0]["label"] == labels[0]
    else:
        assert r"blue jay\x1b[2J\r\x9b\x7f\u202e" + " می\u200cر" in text


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_a_folder_name_that_is_not_utf_8(photo_folder, tmp_path):
    root, report = tmp_path / os.fsdecode(b"v\xf6gel"), tmp_path / "r.html"
    shutil.copytree(photo_folder, root)
    (root / "cardinal").rename(root / os.fsdecode(b"m\xe9sange\x1b"))

    run("fit", root, "-o", tmp_path / "m", *TINY, "--head", "crc")
    predicted = run("predict", tmp_path / "m", root, "--format", "csv")
    evaluated = run("evaluate", tmp_path / "m", root, "--report", report)
    compared = run("compare", root, *TINY, "--head", "crc", "--cv", 2)

    assert [result.exit_code for result in (predicted, evaluated, compared)] == [0, 0, 0]
    assert b"v\xf6gel/blue jay/0.jpg" in predicted.stdout_bytes
    assert r"m\udce9sange\x1b" in report.read_text("utf-8")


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
        ("fit FOLDER -o m --backbone a --backbone b", "--backbone takes one value"),
        ("fit FOLDER -o m --output=n", "-o/--output takes one value"),
        ("fit FOLDER -o m --fine-tune --frozen", "--fine-tune/--frozen takes one value"),
        ("fit FOLDER -o m --epochs 2 --set max_epochs=3", "both 2 and 3"),
        ("compare FOLDER --set cache=a --set cache=b", "both 'a' and 'b'"),
        ("compare FOLDER --frozen --set fine_tune=true", "both False and True"),
        ("predict MODEL FOLDER -k 1 -k 2", "--top-k takes one value"),
        ("predict notes.txt FOLDER -o p.XLSX --format csv", "does not write .XLSX"),
        ("compare FOLDER --backbone nope -o p.tsv", "does not write .tsv"),
        ("evaluate notes.txt FOLDER -o p.html", "does not write .html"),
        ("evaluate notes.txt FOLDER --report r.md", "Name it .html"),
        ("predict notes.txt FOLDER", "not a crckit model"),
        ("predict MODEL notes.txt", "notes.txt"),
        ("predict MODEL FOLDER -o MODEL", "one of the inputs"),
        ("fit FOLDER --weights notes.txt -o notes.txt", "one of the inputs"),
        ("evaluate MODEL FOLDER --report m -o m", "its own file"),
        ("predict MODEL FOLDER --classes 007,crow", "lists 'crow', which"),
        ("predict MODEL FOLDER --coverage 90", "--coverage"),
        ("fit FOLDER -o m TINY --validation FOLDER", "All the validation photos are training"),
        ("fit FOLDER -o m TINY --validation PLAIN", "such as ['blue jay'"),
        ("compare FOLDER --groups", "needs subfolders"),
        ("compare FOLDER --groups site", "no column 'site'"),
        ("compare FOLDER --backbone a --backbone b --weights notes.txt", "several backbones"),
        ("compare FOLDER --extractor vgg19 --backbone a", "not a parameter of VGG19Features"),
        ("compare FOLDER TINY --backbone nope", "'nope' is not in timm"),
        ("add MODEL PLAIN -o m", "HierGATClassifier, which cannot take more photos"),
        ("info notes.txt", "not a crckit model"),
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


def test_a_quick_exit_keeps_the_output_the_status_and_the_exit_handlers(model, folder, tmp_path):
    (tmp_path / "bad.jpg").touch()
    arguments = ["predict", model, folder / "007/0.jpg", tmp_path / "bad.jpg", "--format", "json"]
    script = tmp_path / "crckit"
    script.write_text(
        "import atexit, sys; from crckit.cli.commands import main\n"
        "heavy = {'jinja2', 'matplotlib', 'sklearn.model_selection'}\n"
        "atexit.register(lambda: print('handled', *heavy & set(sys.modules))); main()"
    )

    result = subprocess.run(
        [sys.executable, script, *arguments], capture_output=True, text=True, check=False
    )

    assert (result.returncode, result.stdout) == (1, run(*arguments).stdout + "handled\n")
    assert "Cannot read 1 image" in result.stderr.splitlines()[-1]


def test_a_file_that_hides_the_extractors_package_is_named(tmp_path):
    (tmp_path / "extractors.py").touch()
    command = [sys.executable, "-c", "import crckit"]
    result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, check=False)

    assert "extractors.py hides" in result.stderr
