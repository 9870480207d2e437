import sys
from pathlib import Path

import joblib
import numpy as np
import pytest
from click.testing import CliRunner
from sklearn.pipeline import make_pipeline

import crckit
from crckit.base.registry import create
from crckit.cli.commands import main
from tests import tiny

SOURCE = """
import torch
from crckit import Head, TrainableHead

class NearestMean(Head):
    def __init__(self, steps=1, memory=0):
        self.steps, self.memory, self._spread = steps, memory, 1.0

    def learn(self, features, targets, device):
        rows = features.view("whole")
        self.means_ = torch.stack([rows[targets == k].mean(0) for k in range(targets.max() + 1)])
        self._spread = float(rows.std())

    def logits(self, features):
        return -torch.cdist(features, self.means_.to(features)) / self._spread

class Centred(torch.nn.Sequential):
    def __init__(self, n_classes):
        super().__init__(torch.nn.LazyLinear(n_classes))
        self.register_buffer("gain", torch.ones(()), persistent=False)
        self.centre = 0

    def forward(self, rows):
        return super().forward((rows - self.centre) * self.gain)

class CentredHead(TrainableHead):
    def build_module(self, shape, n_classes):
        return Centred(n_classes)

    def initialize(self, module, features, targets, weights):
        module.centre, module.gain = float(features.mean()), 1 / features.std()
        module(features)

class Unsaveable(NearestMean):
    def learn(self, features, targets, device):
        super().learn(features, targets, device)
        self.layer_ = torch.nn.Identity()
"""
ENTRY_POINTS = """
[crckit.heads]
broken = no_such_module:Head
max-pool = max_pool_head:MaxPoolClassifier
nearest = nearest_mean:NearestMean
centred = nearest_mean:CentredHead
unsaveable = nearest_mean:Unsaveable
[crckit.extractors]
quarters = max_pool_head:quarters
"""


@pytest.fixture
def installed(tmp_path, monkeypatch):
    record = tmp_path / "plug_ins-1.0.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Name: plug-ins\nVersion: 1.0\n")
    (record / "entry_points.txt").write_text(ENTRY_POINTS)
    (tmp_path / "nearest_mean.py").write_text(SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples/plug_in")
    return tmp_path


@pytest.mark.parametrize("name", ["max-pool", "nearest", "centred"])
def test_a_plug_in_saves_and_loads_without_declaring_a_state(installed, photos, name):
    extractor = create("extractors", "quarters").set_params(**tiny.BACKBONE)
    model = make_pipeline(extractor, tiny.head(name)).fit(*photos)
    crckit.save(model, installed / "model")

    loaded = crckit.load(installed / "model")

    assert type(loaded[-1]) is type(model[-1])
    np.testing.assert_allclose(*(m.predict_proba(photos[0]) for m in (loaded, model)), atol=1e-6)


def test_a_plug_in_keeps_parameters_that_are_named_like_a_pipelines(installed):
    head = tiny.head("nearest", steps=4, memory=2).fit(np.eye(2), [0, 1])
    crckit.save(head, installed / "model")

    assert crckit.load(installed / "model").get_params() == {"steps": 4, "memory": 2}


@pytest.mark.parametrize("name", ["max-pool", "nearest", "probe"])
def test_the_command_fits_and_runs_a_plug_in(installed, photo_folder, name):
    model, options = installed / "model", "--backbone test_resnet --weights none --image-size 64"
    fit = ["fit", photo_folder, "-o", model, "--head", name, "--extractor", "quarters"]

    for command in ([*fit, *options.split()], ["predict", model, photo_folder / "cardinal"]):
        result = CliRunner().invoke(main, list(map(str, command)), catch_exceptions=False)
        assert result.exit_code == 0, result.output

    assert len(result.stdout.splitlines()) == 1 + 10


def test_the_command_keeps_a_fit_that_save_refuses(installed, photos, photo_folder):
    options = [
        "--head",
        "unsaveable",
        "--backbone",
        "test_resnet",
        "--weights",
        "none",
        "--image-size",
        "64",
    ]

    result = CliRunner().invoke(main, ["fit", str(photo_folder), "-o", f"{installed}/m", *options])

    (kept,) = installed.glob("m-*.joblib")
    assert result.exit_code == 1 and kept.name in result.stderr
    assert joblib.load(kept).score(*photos) > 0.9


def test_a_missing_plug_in_is_named(installed):
    crckit.save(create("heads", "nearest").fit(np.eye(3), [0, 1, 2]), installed / "model")
    sys.path.remove(str(installed))

    with pytest.raises(ValueError, match=r"'nearest' is not one of the heads.*Install"):
        crckit.load(installed / "model")
