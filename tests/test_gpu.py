"""CUDA against the CPU."""

import pickle

import numpy as np
import pytest
import torch
from sklearn.pipeline import make_pipeline

import crckit
from crckit.training.loop import Loop
from tests import tiny
from tests.collaborative.formulas import classes

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:.*without a CUDA graph")]


@pytest.mark.parametrize("backbone", ["test_resnet", "test_vit"])
@pytest.mark.parametrize(
    ("precision", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.03), ("float16", 0.02)]
)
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


@pytest.mark.parametrize("name", tiny.TRAINABLE)
def test_heads_fine_tune_in_float16(photos, name):
    model = make_pipeline(tiny.regions(device="cuda", precision="float16"), tiny.head(name))

    assert model.fit(*photos).score(*photos) > 0.9


@pytest.mark.parametrize("optimizer", ["adamw", "sgd"])
def test_replayed_steps_train_as_the_cpus_do(photos, optimizer):
    def losses(device):
        head = tiny.head("linear", augment=False, max_epochs=4, optimizer=optimizer)
        make_pipeline(tiny.whole(device=device), head).fit(*photos)
        return [record["loss"] for record in head.history_]

    np.testing.assert_allclose(losses("cuda"), losses("cpu"), rtol=0.2, atol=1e-3)


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_replayed_steps_follow_the_batches_and_resume(photos, tmp_path, monkeypatch, precision):
    def fitted(**options):
        head = tiny.head(
            "hiergat", batch_statistics=True, texture_share=0.5, max_epochs=3, **options
        )
        return make_pipeline(tiny.regions(precision=precision), head).fit(*photos)

    expected = fitted().predict_proba(photos[0])
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Loop, "_has_stalled", lambda loop: not 1 / (2 - len(loop.history)))
        fitted(checkpoint=tmp_path)

    resumed = fitted(checkpoint=tmp_path)

    assert resumed.score(*photos) > 0.9
    np.testing.assert_allclose(resumed.predict_proba(photos[0]), expected, atol=0.1)


def test_gpu_memory_stays_flat_over_many_fits(photos):
    used = []
    for _ in range(20):
        make_pipeline(tiny.regions(device="cuda"), tiny.head("hiergat")).fit(*photos).score(*photos)
        used.append(torch.cuda.memory_allocated())

    assert max(used[10:]) <= max(used[:10])


@pytest.mark.parametrize("backbone", ["test_resnet", "test_vit"])
def test_features_do_not_depend_on_their_neighbours(photos, backbone):
    extractor = tiny.regions(backbone=backbone, precision="bfloat16", batch_size=4, cache=None)
    together = np.asarray(extractor.fit_transform(photos[0]))

    np.testing.assert_array_equal(extractor.transform(photos[0][::-1]), together[::-1])
    np.testing.assert_array_equal(extractor.transform(photos[0][[7]]), together[[7]])


def test_float32_stays_exact_in_a_program_that_allows_tf32(photos):
    def features(device):
        return np.asarray(
            tiny.whole(backbone="test_vit", device=device, cache=None).transform(photos[0])
        )

    expected = features("cpu")
    torch.set_float32_matmul_precision("high")
    try:
        found = features("cuda")
        assert torch.get_float32_matmul_precision() == "high"
    finally:
        torch.set_float32_matmul_precision("highest")

    assert np.linalg.norm(found - expected) < 2e-5 * np.linalg.norm(expected)


def test_a_fit_under_a_default_gpu_is_the_usual_one(photos):
    def probabilities():
        model = make_pipeline(tiny.regions(), tiny.head("hiergat")).fit(*photos)
        return model.predict_proba(photos[0])

    with torch.device("cuda"):
        found = probabilities()

    np.testing.assert_allclose(found, probabilities(), atol=0.02)
