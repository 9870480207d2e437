import runpy
import sys
import tomllib
from pathlib import Path
from pkgutil import resolve_name

import pytest
from sklearn.pipeline import make_pipeline

from tests import tiny

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("graph_ablations.py", ["Aggregation", "GFLOPs"]),
        ("metric_table.py", ["DMLProCRCClassifier"]),
    ],
)
def test_an_example_prints_its_tables(photo_folder, monkeypatch, capsys, script, expected):
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setattr(sys, "argv", [script, str(photo_folder), "--quick"])

    runpy.run_path(str(EXAMPLES / script), run_name="__main__")

    output = capsys.readouterr().out
    assert all(word in output for word in expected) and "NaN" not in output


def test_the_plug_ins_entry_points_fine_tune(photos, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES / "plug_in")
    groups = tomllib.loads((EXAMPLES / "plug_in/pyproject.toml").read_text())["project"][
        "entry-points"
    ]
    extractor = resolve_name(groups["crckit.extractors"]["quarters"])().set_params(**tiny.BACKBONE)
    head = resolve_name(groups["crckit.heads"]["max-pool"])(batch_size=8, learning_rate=0.01)

    assert make_pipeline(extractor, head).fit(*photos).score(*photos) > 0.9
    assert head.fine_tuned_
