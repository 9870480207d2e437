import argparse
import runpy
import sys
import tomllib
from pathlib import Path
from pkgutil import resolve_name

import numpy as np
import pytest
import scipy.stats
from sklearn.dummy import DummyClassifier
from sklearn.pipeline import make_pipeline

from tests import tiny

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("graph_ablations.py", ["Aggregation", "GFLOPs", "+ zoom"]),
        ("metric_table.py", ["DML-ProCRC", "error"]),
    ],
)
def test_an_example_prints_its_tables(photo_folder, monkeypatch, capsys, script, expected):
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setattr(sys, "argv", [script, str(photo_folder), "--quick"])

    runpy.run_path(str(EXAMPLES / script), run_name="__main__")

    output = capsys.readouterr().out
    assert all(word in output for word in expected) and "NaN" not in output


def test_a_table_pairs_its_candidates_photo_by_photo(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    labels = np.array(["a"] * 6 + ["b"] * 4)
    arguments = argparse.Namespace(folds=2, seeds=2)
    experiment = resolve_name("tables:Experiment")(np.zeros((10, 1)), labels, arguments)
    a, b = (make_pipeline(DummyClassifier(strategy="constant", constant=k)) for k in (0, 1))

    row = experiment.row(a, b)

    assert (row["accuracy"], row["gain"]) == pytest.approx((60, 20))
    assert row["error"] == pytest.approx(scipy.stats.sem([100] * 6 + [-100] * 4))


def test_the_plug_ins_entry_points_fine_tune(photos, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES / "plug_in")
    groups = tomllib.loads((EXAMPLES / "plug_in/pyproject.toml").read_text())["project"][
        "entry-points"
    ]
    extractor = resolve_name(groups["crckit.extractors"]["quarters"])().set_params(**tiny.BACKBONE)
    head = resolve_name(groups["crckit.heads"]["max-pool"])(batch_size=8, learning_rate=0.01)

    assert make_pipeline(extractor, head).fit(*photos).score(*photos) > 0.9
    assert head.fine_tuned_
