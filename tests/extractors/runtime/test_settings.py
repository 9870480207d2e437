from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import numpy as np
import pytest
import torch
from sklearn.pipeline import make_pipeline

import crckit
from extractors.runtime.settings import standard_torch
from tests import tiny


@contextmanager
def changed(read, write, value):
    before = read()
    write(value)
    try:
        yield
        assert read() == value
    finally:
        write(before)


def precision_of(operation, value):
    read, write = (partial(access, operation, "fp32_precision") for access in (getattr, setattr))
    return changed(read, write, value)


SETTINGS = {
    "float64": lambda: changed(torch.get_default_dtype, torch.set_default_dtype, torch.float64),
    "fast products": lambda: changed(
        torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, "medium"
    ),
    "device": lambda: torch.device("meta"),
    "no_grad": torch.no_grad,
    "inference_mode": torch.inference_mode,
    "autocast": lambda: torch.autocast("cpu"),
}


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("name", ["hiergat", "dml-crc"])
def test_a_programs_own_settings_change_nothing(photos, tmp_path, name, setting):
    def probabilities():
        # A size of its own, so that the network is not one that an earlier test has built.
        extractor = tiny.regions(image_size=33 + list(SETTINGS).index(setting), cache=None)
        model = make_pipeline(extractor, tiny.head(name, max_epochs=1, device="cpu"))
        crckit.save(model.fit(photos[0][::2], photos[1][::2]), tmp_path / "model")
        return crckit.load(tmp_path / "model").predict_proba(photos[0][:4])

    with SETTINGS[setting]():
        found = probabilities()

    np.testing.assert_allclose(found, probabilities(), atol=1e-6)


@pytest.mark.parametrize("setting", ["float64", "device"])
def test_compare_under_a_programs_own_settings(photos, setting):
    with SETTINGS[setting]():
        table = crckit.compare(["crc"], *photos, extractor=tiny.whole(), cv=2)
    assert table["accuracy"].item() > 0.9


def test_tf32_that_was_asked_for_in_the_newer_way_is_off_too():
    matmul = torch.backends.cuda.matmul
    with precision_of(matmul, "tf32"), standard_torch():
        assert matmul.fp32_precision == "ieee"


def test_export_can_read_the_older_setting_after_the_newer_turned_tf32_off():
    cudnn = torch.backends.cudnn
    with precision_of(cudnn.conv, "ieee"), precision_of(cudnn.rnn, "ieee"), standard_torch():
        assert not cudnn.allow_tf32


def test_settings_hold_until_the_last_of_overlapping_threads_leaves():
    first, second = standard_torch(), standard_torch()
    with SETTINGS["float64"](), ThreadPoolExecutor(1) as other:
        first.__enter__()
        other.submit(second.__enter__).result()
        first.__exit__(None, None, None)
        inside = torch.get_default_dtype(), torch.backends.cudnn.allow_tf32
        other.submit(second.__exit__, None, None, None).result()

    assert inside == (torch.float32, False) and torch.backends.cudnn.allow_tf32


def test_tf32_is_off_inside_and_as_it_was_afterwards():
    operations = torch.backends.cuda.matmul, torch.backends.cudnn.conv
    with SETTINGS["fast products"]():
        with standard_torch():
            assert {operation.fp32_precision for operation in operations} <= {"ieee", "none"}
            assert not (torch.backends.cudnn.allow_tf32 or torch.backends.cuda.matmul.allow_tf32)
        assert [operation.fp32_precision for operation in operations] == ["tf32"] * 2
        assert torch.backends.cudnn.allow_tf32
