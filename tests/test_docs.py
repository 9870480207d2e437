"""Run the manual, with a tiny network in place of each download."""

import re
import shlex
import shutil
from pathlib import Path

import click
import matplotlib.pyplot as plt
import numpy as np
import pytest
from PIL import Image

import crckit
from crckit.cli.commands import main
from extractors import transformers
from extractors.networks import weights
from tests.cli.test_commands import run

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
WALKTHROUGH = ROOT / "docs/walkthrough.md"


def blocks(page, language=r"\w+"):
    return re.findall(rf"```({language})\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


@pytest.fixture
def folder(photo_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        transformers, "load_backbone", lambda *_: weights.load_backbone("test_resnet", None, 64, 0)
    )
    yield shutil.copytree(photo_folder, tmp_path / "photos")
    plt.close("all")


def make_a_mess(folder):
    """Lay out the walkthrough's folders, and give the problem of each file that has one."""
    for name in ("blue jay", "cardinal", "greenfinch"):
        Path("test_photos", name).mkdir(parents=True)
        (folder / name / "9.jpg").rename(Path("test_photos", name, "9.jpg"))
        for number in range(4):  # sets at 90% need more photos than the folder has
            Image.open(folder / name / f"{number}.jpg").rotate(180).save(
                folder / name / f"{number}.png"
            )
    shutil.copy(folder / "cardinal/5.jpg", "test_photos/cardinal")
    Path("new_photos").mkdir()
    shutil.copy("test_photos/cardinal/9.jpg", "new_photos/a.jpg")
    Image.new("RGB", (50, 50), "white").save("new_photos/c.jpg")

    (folder / "blue jay/0.jpg").rename(folder / "cardinal/moved.jpg")
    shutil.copy(folder / "cardinal/1.jpg", folder / "cardinal/again.jpg")
    shutil.copy(folder / "greenfinch/2.jpg", folder / "blue jay/twin.jpg")
    Image.new("RGB", (50, 50), "black").save(folder / "greenfinch/stray.jpg")
    (folder / "greenfinch/cut.jpg").write_bytes((folder / "greenfinch/0.jpg").read_bytes()[:900])
    return {
        "cardinal/moved.jpg": "wrong label",
        "cardinal/1.jpg": "near-copy",
        "cardinal/again.jpg": "near-copy",
        "greenfinch/2.jpg": "conflicting copy",
        "blue jay/twin.jpg": "conflicting copy",
        "greenfinch/stray.jpg": "outlier",
        "greenfinch/cut.jpg": "unreadable",
    }


def openings(output):
    """The first three words of each message and header, which hold nothing of the data."""
    lines = [line for line in output.splitlines() if re.match(r"[A-Za-z]+ ", line)]
    return {tuple(re.findall(r"[A-Za-z]+", line)[:3]) for line in lines}


def test_the_walkthrough_does_what_it_says(folder, counts):
    problems, names, said, encoded = make_a_mess(folder), {}, {}, {}

    for language, block in blocks(WALKTHROUGH):
        if language == "sh":
            _, command, *arguments = shlex.split(block)
            result = run(command, *arguments)
            assert result.exit_code == 0, result.stderr
            said[command], encoded[command] = result.output, counts["encoded"]
        elif language == "text":
            assert openings(block) and openings(block) <= openings(said[command])
        else:
            exec(compile(block, WALKTHROUGH.name, "exec"), names)

    flagged = names["found"].query("problem != ''").set_index("path")["problem"]
    assert flagged.to_dict() == {str(folder / file): name for file, name in problems.items()}
    assert encoded["audit"] == encoded["fit"] > 0  # the cache serves the steps between
    assert names["scores"].index.tolist() == ["probe", "crc", "dml-crc"]
    assert "to 37 images of 3 classes" in said["fit"]  # 39, less the moved one and the twin
    assert "1 of these 4 photos trained" in said["evaluate"]
    assert all(Path(file).stat().st_size for file in ("audit.html", "scores.png", "report.html"))
    _, known, blank = said["predict"].splitlines()
    assert known.split()[1] == known.split()[-1] == "cardinal" and blank.endswith("unfamiliar")
    model = crckit.load("cars.crckit")
    model[0].set_params(precision="float32")
    assert names["classes"] == model.classes_.tolist()
    np.testing.assert_allclose(
        names["probabilities"], model.predict_proba(["new_photos/a.jpg"])[0], atol=1e-3
    )


@pytest.mark.parametrize(
    "page", [p for p in PAGES if blocks(p, "python") and p != WALKTHROUGH], ids=lambda p: p.name
)
def test_a_pages_code_runs(page, folder):
    names = {"__name__": __name__}

    for _, block in blocks(page, "python"):
        exec(compile(block, page.name, "exec"), names)

    assert any(hasattr(value, "classes_") for value in names.values())


def test_every_commands_options_exist():
    scripts = "".join(block for page in PAGES for _, block in blocks(page, "sh"))
    lines = re.findall(r"^crckit (.*)", scripts, re.MULTILINE)

    assert lines
    for name, *arguments in (shlex.split(line, comments=True) for line in lines):
        command = main.commands[name]
        *_, extra, _ = command.make_parser(click.Context(command)).parse_args(arguments)
        assert extra == []


def test_every_link_and_public_name_is_there():
    for page in PAGES:
        for link, section in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", page.read_text("utf-8")):
            target = page.parent / (link or page.name)
            assert target.exists(), f"{page.name} links to {link}"
            if section:
                headings = re.findall(r"^#+ (.*)", target.read_text("utf-8").lower(), re.MULTILINE)
                sections = [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]
                assert section in sections, f"{page.name} links to {link}#{section}"
    reference = (ROOT / "docs/api.md").read_text("utf-8")
    assert [name for name in crckit.__all__ if name not in reference] == []
