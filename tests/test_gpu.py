"""CUDA against the CPU."""

import pickle

import numpy as np
import pytest
import torch
from sklearn.pipeline import make_pipeline

import crckit
from tests import tiny
from tests.collaborative.formulas import classes

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:.*without a CUDA graph")]


@pytest.mark.parametrize("backbone", ["test_resnet", "test_vit"])
@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.03)])
def test_features_match(photos, backbone, precision, tolerance):
    on_cpu = tiny.regions(backbone=backbone, device="cpu").transform(photos[0])
    on_gpu = tiny.regions(backbone=backbone, device="cuda", precision=precision).transform(
        photos[0]
    )

    assert np.linalg.norm(on_gpu - on_cpu) < tolerance * np.linalg.norm(on_cpu)


@pytest.mark.parametrize("n_features", [6, 60, 600])
@pytest.mark.parametrize("name", ["crc", "procrc", "pcrc", "dml-crc", "dml-procrc"])
def test_collaborative_scores_match(name, n_features):
    X, y = classes([40, 25, 60], n_features)
    options = (
        {"fine_tune": False} if "dml" in name else {"layer_sizes": [2, 1]} if name == "pcrc" else {}
    )
    on_cpu, on_gpu = (tiny.head(name, device=d, **options).fit(X, y) for d in ("cpu", "cuda"))

    np.testing.assert_allclose(on_gpu.predict_proba(X), on_cpu.predict_proba(X), atol=1e-3)


@pytest.mark.parametrize("name", tiny.HEADS)
def test_a_model_fitted_on_the_gpu_predicts_the_same_on_the_cpu(photos, tmp_path, name):
    model = make_pipeline(tiny.regions(device="cuda"), tiny.head(name)).fit(*photos)
    expected = model.predict_proba(photos[0])
    crckit.save(model, tmp_path / "model.crckit")

    assert model.score(*photos) > 0.9
    assert b"cuda:0" not in pickle.dumps(model)
    on_cpu = crckit.load(tmp_path / "model.crckit").set_params(regionfeatures__device="cpu")
    np.testing.assert_allclose(on_cpu.predict_proba(photos[0]), expected, atol=1e-3)


@pytest.mark.parametrize("optimizer", ["adamw", "sgd"])
def test_replayed_steps_train_as_the_cpus_do(photos, optimizer):
    def losses(device):
        head = tiny.head("linear", augment=False, max_epochs=4, optimizer=optimizer)
        make_pipeline(tiny.whole(device=device), head).fit(*photos)
        return [record["loss"] for record in head.history_]

    np.testing.assert_allclose(losses("cuda"), losses("cpu"), rtol=0.2, atol=1e-3)


def test_gpu_memory_stays_flat_over_many_fits(photos):
    used = []
    for _ in range(20):
        make_pipeline(tiny.regions(device="cuda"), tiny.head("hiergat")).fit(*photos).score(*photos)
        used.append(torch.cuda.memory_allocated())

    assert max(used[10:]) <= max(used[:10])
