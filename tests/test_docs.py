"""Run the manual's Python, with a tiny network in place of each download."""

import re
import shutil
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

import crckit
from extractors import transformers
from extractors.networks import weights

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize(
    "page", [p for p in PAGES if "```python" in p.read_text("utf-8")], ids=lambda p: p.name
)
def test_a_pages_code_runs(page, photo_folder, tmp_path, monkeypatch):
    shutil.copytree(photo_folder, tmp_path / "photos")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        transformers, "load_backbone", lambda *_: weights.load_backbone("test_resnet", None, 64, 0)
    )
    names = {"__name__": __name__}

    for block in re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL):
        exec(compile(block, page.name, "exec"), names)

    plt.close("all")
    assert any(hasattr(value, "classes_") for value in names.values())


def test_every_link_and_public_name_is_there():
    for page in PAGES:
        for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text("utf-8")):
            assert (page.parent / link).exists(), f"{page.name} links to {link}"
    reference = (ROOT / "docs/api.md").read_text("utf-8")
    assert [name for name in crckit.__all__ if name not in reference] == []
