import argparse
import datetime
import json
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import save_file
from torch import nn

from extractors.networks import architectures
from extractors.networks.weights import load_backbone, restore_backbone

PIXELS = torch.rand(2, 64, 64, 3, generator=torch.Generator().manual_seed(0)) * 255
OWN = {"mean": (0.1, 0.2, 0.3), "std": (0.4, 0.5, 0.6), "interpolation": "bilinear"}


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture
def load(tmp_path):
    def load(content, backbone="test_resnet"):
        torch.save(content, tmp_path / "checkpoint.pt")
        return load_backbone(backbone, tmp_path / "checkpoint.pt", 64, 0)

    return load


def under(prefix, weights):
    return {prefix + name: values for name, values in weights.items()}


def trained(name="test_resnet", **options):
    return timm.create_model(name, num_classes=3, **options).state_dict()


EXTRAS = {
    "model": "test_resnet",
    "score": np.float64(0.9),
    "history": np.arange(3),
    "notes": [datetime.datetime(2020, 1, 1), range(3), np.array(["a"], dtype=object)],
    "args": argparse.Namespace(output=Path("runs")),
    "optimizer": {"state": {0: {"exp_avg": torch.ones(3)}}},
}
LAYOUTS = {
    "among extras": lambda w, other: {"model_state_dict": w, **EXTRAS},
    "wrapped": lambda w, other: {"state_dict": under("model._orig_mod.module.", w)},
    "with a head": lambda w, other: under("backbone.", w) | {"head.weight": torch.ones(3, 96)},
    "timm's average": lambda w, other: {"state_dict": other, "state_dict_ema": w},
    "another average": lambda w, other: {"net": other, "ema": under("module.", w)},
    "equal twins": lambda w, other: {"best": w, "last": w},
}


@pytest.mark.parametrize("as_module", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_weights_are_found_in_a_checkpoint(load, layout, as_module):
    weights = trained()
    backbone = timm.create_model("test_resnet", num_classes=0) if as_module else "test_resnet"

    found = load(LAYOUTS[layout](weights, trained()), backbone).network.state_dict()

    torch.testing.assert_close(found, {name: weights[name] for name in found}, rtol=0, atol=0)


@pytest.mark.parametrize("as_module", [False, True])
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda w: {k: v for k, v in w.items() if k != "bn1.weight"}, "lacks 1 .* bn1.weight"),
        (lambda w: {k: v for k, v in w.items() if "running" not in k}, "lacks .*running_mean"),
        (lambda w: w | {"layer1.1.conv1.weight": torch.ones(1)}, "another network.*layer1.1"),
        (lambda w: {"student": w, "teacher": trained()}, "several networks"),
        (lambda w: nn.Linear(1, 1), r"state_dict\(\) alone"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused(load, make, message, as_module):
    backbone = timm.create_model("test_resnet", num_classes=0) if as_module else "test_resnet"
    with pytest.raises(ValueError, match=message):
        load(make(trained()), backbone)


def test_weights_for_another_image_size_are_resampled(load):
    assert load({"net": trained("test_vit")}, "test_vit").map_shape == (4, 4)


@pytest.fixture
def folder(tmp_path):
    """A model's folder, and the output of the network in it."""
    arguments = {"depth": 2, "global_pool": "avg", "img_size": 64}
    network = timm.create_model("test_vit", pretrained_cfg_overlay=OWN, **arguments)
    save_file(network.state_dict(), tmp_path / "model.safetensors")
    config = {"architecture": "test_vit", "model_args": arguments, "pretrained_cfg": OWN}
    (tmp_path / "config.json").write_text(json.dumps(config))
    return tmp_path, load_backbone(network, None, 64, 0)(PIXELS)


@pytest.mark.parametrize("route", ["file", "local-dir", "hf-hub"])
def test_a_config_is_followed_and_saved(folder, route, monkeypatch):
    path, expected = folder
    architectures._from_hub.cache_clear()
    monkeypatch.setattr(
        "timm.models._hub.hf_hub_download", lambda repo_id, filename, **_: str(path / filename)
    )
    name, weights = {
        "file": ("test_vit", path / "model.safetensors"),
        "local-dir": (f"local-dir:{path}", "pretrained"),
        "hf-hub": ("hf-hub:someone/birds", "pretrained"),
    }[route]

    backbone = load_backbone(name, weights, 64, 0)
    state = backbone.state()
    (path / "config.json").unlink()
    restored = restore_backbone(state)

    torch.testing.assert_close(backbone(PIXELS), expected)
    torch.testing.assert_close(restored(PIXELS), expected)
    assert restored.fingerprint == backbone.fingerprint
    assert path.name not in json.dumps(state | {"weights": None})


def test_local_weights_get_the_preprocessing_of_their_tag(tmp_path):
    family, tag = "mobilenetv4_conv_small", "e3600_r256_in1k"
    own = timm.get_pretrained_cfg(f"{family}.{tag}").mean
    assert own != timm.get_pretrained_cfg(family).mean
    plain, spelt = tmp_path / "weights.pt", tmp_path / f"{family}.{tag}.pt"
    for file in plain, spelt:
        torch.save(trained(family), file)

    assert load_backbone(f"{family}.{tag}", plain, 64, 0).preprocessing.mean == own
    assert load_backbone(family, spelt, 64, 0).preprocessing.mean == own
    with pytest.warns(UserWarning, match="name the tag"):
        load_backbone(family, plain, 64, 0)
