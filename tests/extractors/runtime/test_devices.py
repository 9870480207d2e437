import pickle

import numpy as np
import pytest
import torch
from joblib.externals.loky import ProcessPoolExecutor
from sklearn.base import clone
from sklearn.pipeline import make_pipeline

from extractors.features import pixels
from extractors.runtime.devices import device_after_loading, resolve_device, resolve_precision
from extractors.runtime.memory import explain_out_of_memory
from tests import tiny


def device_with_many_gpus():
    torch.cuda.is_available, torch.cuda.device_count = lambda: True, lambda: 64
    torch.cuda.get_device_capability, torch.cuda.get_arch_list = lambda _: (9, 0), lambda: ["sm_90"]
    return resolve_device("auto")


def test_parallel_workers_take_different_gpus():
    with ProcessPoolExecutor(1) as first, ProcessPoolExecutor(1) as second:
        jobs = [pool.submit(device_with_many_gpus) for pool in (first, second, first)]
        one, other, again = (job.result() for job in jobs)

    assert one == again != other


@pytest.mark.parametrize(
    ("capabilities", "builds", "expected"),
    [
        ([(6, 1)], "sm_75 sm_90 compute_90", "cpu"),
        ([(12, 0)], "sm_80 sm_90", "cpu"),
        ([(12, 0)], "sm_80 compute_90", "cuda:0"),
        ([(8, 9)], "sm_86 sm_100", "cuda:0"),
        ([(9, 4)], "gfx942", "cuda:0"),
        ([(5, 2), (10, 0)], "sm_86 sm_100", "cuda:1"),
    ],
)
def test_auto_takes_only_a_gpu_that_torch_can_run(
    monkeypatch, recwarn, capabilities, builds, expected
):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", capabilities.__len__)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "get_device_capability", capabilities.__getitem__)
    monkeypatch.setattr(torch.cuda, "get_arch_list", builds.split)

    assert str(resolve_device("auto")) == expected
    assert bool(recwarn) == (expected != "cuda:0")


@pytest.fixture
def mac(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(torch.mps, "device_count", lambda: 1)


def test_auto_takes_apples_gpu_in_float16(mac):
    assert resolve_device("auto") == resolve_device("mps") == torch.device("mps:0")
    assert resolve_precision("auto", resolve_device("auto")) == torch.float16


@pytest.mark.parametrize("name", tiny.HEADS)
def test_heads_solve_on_the_cpu_beside_apples_gpu(mac, name):
    X, y = (
        np.eye(3).repeat(4, 0) + np.random.default_rng(0).normal(0, 0.1, (12, 3)),
        np.arange(12) // 4,
    )
    frozen = {"fine_tune": False} if name in tiny.TRAINABLE else {}
    on_cpu, on_mps = (tiny.head(name, device=d, **frozen).fit(X, y) for d in ("cpu", "mps"))

    np.testing.assert_array_equal(on_mps.predict_proba(X), on_cpu.predict_proba(X))
    if hasattr(on_cpu, "loo_predict"):
        np.testing.assert_array_equal(on_mps.loo_predict(), on_cpu.loo_predict())


def test_a_machine_without_apples_gpu_says_so(monkeypatch):
    monkeypatch.setattr(torch.mps, "device_count", lambda: 0)

    with pytest.raises(ValueError, match="sees 0 MPS devices"):
        resolve_device("mps")
    with pytest.warns(UserWarning, match="no mps device"):
        assert device_after_loading("mps") == "auto"


@pytest.mark.parametrize(
    ("message", "expected"), [("MPS backend out of memory (8 GB)", "Use less"), ("other", "other")]
)
def test_only_a_lack_of_memory_gets_the_remedy(message, expected):
    with pytest.raises(RuntimeError, match=expected), explain_out_of_memory("Use less."):
        raise RuntimeError(message)


@pytest.mark.parametrize(
    ("capability", "expected"),
    [((6, 1), torch.float32), ((7, 5), torch.float16), ((8, 0), torch.bfloat16)],
)
def test_auto_precision_follows_the_tensor_cores(monkeypatch, capability, expected):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)

    assert resolve_precision("auto", torch.device("cuda:0")) == expected


@pytest.mark.parametrize("backbone", ["test_resnet", "test_vit"])
def test_float16_features_are_close_to_float32s(photos, backbone):
    exact, rounded = (
        np.asarray(tiny.regions(backbone=backbone, precision=name).transform(photos[0][:4]))
        for name in ("float32", "float16")
    )

    assert 0 < np.linalg.norm(rounded - exact) < 0.01 * np.linalg.norm(exact)


def test_a_clone_carries_no_weights_to_a_worker(photos):
    model = make_pipeline(tiny.regions(), tiny.head("hiergat")).fit(*photos)
    assert len(pickle.dumps(clone(model))) < 5000


def test_a_gpu_that_is_not_there_is_named(photos):
    with pytest.raises(ValueError, match="cuda:63"):
        make_pipeline(tiny.whole(), tiny.head("crc", device="cuda:63")).fit(*photos)


def test_photos_that_do_not_fit_in_memory_train_the_same(photos, monkeypatch):
    model = make_pipeline(tiny.whole(image_size=112), tiny.head("linear"))
    expected = model.fit(*photos).predict_proba(photos[0])
    monkeypatch.setattr(pixels, "free_memory", lambda device: 0)

    assert not model[0].transform(photos[0]).pixels()[0].untyped_storage().resizable()
    assert (model.fit(*photos).predict_proba(photos[0]) == expected).all()
