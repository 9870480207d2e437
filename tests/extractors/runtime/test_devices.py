import pickle

import pytest
import torch
from joblib.externals.loky import ProcessPoolExecutor
from sklearn.base import clone
from sklearn.pipeline import make_pipeline

from extractors.features import pixels
from extractors.runtime.devices import resolve_device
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
