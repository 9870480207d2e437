import csv
import io
import json
import shutil

import pytest
from click.testing import CliRunner

from crckit.cli.commands import main

TINY = ["--backbone", "test_resnet", "--weights", "none", "--image-size", "64"]


def run(*arguments):
    return CliRunner().invoke(main, ["audit", *TINY, *map(str, arguments)], catch_exceptions=False)


@pytest.fixture(scope="module")
def messy(photo_folder, tmp_path_factory):
    root = shutil.copytree(photo_folder, tmp_path_factory.mktemp("messy") / "birds")
    (root / "cardinal").rename(root / "=1+1")
    (root / "blue jay/0.jpg").rename(root / "=1+1/moved.jpg")
    (root / "greenfinch/empty.jpg").touch()
    return root


def test_the_terminal_gets_the_problems_alone(messy):
    result = run(messy)

    header, unreadable, moved = result.stdout.splitlines()
    assert result.exit_code == 0
    assert header.split() == ["path", "label", "suggested", "problem", "score", "group"]
    assert "empty.jpg" in unreadable and "unreadable" in unreadable
    assert all(part in moved for part in ("moved.jpg", "blue jay", "wrong label"))
    assert "empty.jpg: empty, damaged" in result.stderr
    assert "Problems in 31 images: unreadable 1, wrong label 1." in result.stderr


def test_files_list_every_photo_and_keep_labels_as_text(messy, tmp_path):
    run(messy, "-o", tmp_path / "found.csv", "--report", tmp_path / "found.html")
    exact = json.loads(run(messy, "--format", "json").stdout)

    rows = list(csv.DictReader(io.StringIO((tmp_path / "found.csv").read_text("utf-8-sig"))))
    assert len(rows) == len(exact) == 31
    assert (rows[1]["label"], exact[1]["label"], exact[0]["suggested"]) == ("'=1+1", "=1+1", None)
    assert "<h1>Audit of birds</h1>" in (tmp_path / "found.html").read_text("utf-8")


def test_a_clean_table_of_labels_has_nothing_to_list(photos, tmp_path):
    lines = ["file,kind", *map(",".join, zip(*photos, strict=True))]
    (tmp_path / "labels.csv").write_text("\n".join(lines))

    result = run(tmp_path / "labels.csv", "--label-column", "kind")

    assert (result.exit_code, result.stdout) == (0, "")
    assert result.stderr == "Problems in 30 images: none.\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-o", "greenfinch/1.jpg", "--format", "csv"], "one of the inputs"),
        (["--report", "greenfinch/1.jpg"], "one of the inputs"),
        (["--report", "page.pdf"], "does not write .pdf"),
        (["--report", "page.csv"], "Name it .html"),
        (["--report", "same", "-o", "same"], "its own file"),
        (["--epochs", "3"], "No such option"),
    ],
)
def test_mistakes_are_refused_before_any_work(messy, arguments, message, counts, monkeypatch):
    monkeypatch.chdir(messy)

    result = run(messy, *arguments)

    assert result.exit_code and message in result.stderr
    assert not counts
