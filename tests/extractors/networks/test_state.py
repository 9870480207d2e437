import pytest
import torch
from torch import nn

from extractors.networks.architectures import Architecture
from extractors.networks.encoder import Encoder
from extractors.networks.regions import make_layout
from extractors.networks.weights import load_backbone, restore_backbone

RELEASED = {  # the starts of the fingerprints that saved heads hold: without and with regions
    "test_resnet": ("0ecb8772c57f7b4c", "5978c3c23ac728c8"),
    "test_vit": ("5831d691ac403868", "1722dd4935d49387"),
    "pit_ti_224": ("60cd378e58d5d79f", "dccdab2a165c4a37"),
    "module": ("41db9dec23473719", "bfc2f2802059126e"),
}


def counted(network):
    """Fill in weights that depend on no random generator."""
    for values in network.state_dict().values():
        values.copy_((torch.arange(values.numel()) % 7 + 1).view(values.shape) / 64)
    return network


def fingerprints(backbone):
    return tuple(
        Encoder(backbone, it).fingerprint("regions")[:16] for it in (None, make_layout(52, 3))
    )


@pytest.mark.parametrize("name", ["test_resnet", "test_vit"])
def test_fingerprints_are_the_released_ones(name, tmp_path):
    torch.save(counted(Architecture(name).build(64)).state_dict(), tmp_path / "weights.pt")
    backbone = load_backbone(name, tmp_path / "weights.pt", 64, 0)

    assert fingerprints(backbone) == RELEASED[name]
    assert fingerprints(restore_backbone(backbone.state())) == RELEASED[name]


def test_a_module_has_its_released_fingerprints_and_no_state():
    backbone = load_backbone(counted(nn.Conv2d(3, 4, 8, 8)), None, 64, 0)

    assert fingerprints(backbone) == RELEASED["module"]
    with pytest.raises(TypeError, match="joblib"):
        backbone.state()


def test_corrected_regions_alone_get_a_new_fingerprint_and_old_files_keep_theirs(tmp_path):
    weights = counted(Architecture("pit_ti_224").build(64)).state_dict()
    torch.save(weights, tmp_path / "weights.pt")
    new = load_backbone("pit_ti_224", tmp_path / "weights.pt", 64, 0)

    old = restore_backbone(new.state() | {"reading": None})  # as a format 1 file is migrated

    assert (
        fingerprints(old) == fingerprints(restore_backbone(old.state())) == RELEASED["pit_ti_224"]
    )
    assert old.map_shape == (1, 1) and not old.has_class_token
    assert fingerprints(new)[0] == fingerprints(old)[0]
    assert fingerprints(new)[1] != fingerprints(old)[1]
    assert fingerprints(restore_backbone(new.state())) == fingerprints(new)


def test_colours_rename_the_cache_and_the_crop_renames_both():
    state = load_backbone("test_resnet", None, 64, 0).state()
    usual, unmanaged, uncropped = (
        restore_backbone(state | {"preprocessing": state["preprocessing"] | change})
        for change in ({}, {"managed_colours": False}, {"crop_fraction": 1.0})
    )

    assert usual.fingerprint == unmanaged.fingerprint != uncropped.fingerprint
    assert len({usual.cache_name, unmanaged.cache_name, uncropped.cache_name}) == 3
    assert uncropped.preprocessing.decoded_size == 64


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"architecture": "local-dir:folder"}, "timm has no"),
        ({"architecture": "vit_gigantic_patch14_224"}, "too few tensors"),
        ({"arguments": {"checkpoint_path": "file"}}, "checkpoint_path"),
        ({"arguments": {"device": "cpu"}}, "device"),
        ({"arguments": {"depth": 10**9}}, "depth"),
        ({"arguments": {"depth": 10**4}}, "too few tensors"),
        ({"arguments": {"embed_dim": 2**16}}, "does not fit"),
        ({"preprocessing": {"image_size": 64, "crop_fraction": 1e-4}}, "crop_fraction"),
        ({"reading": {"cells": "", "height": 10**6}}, "is no 'test_vit'"),
    ],
)
def test_a_state_is_not_trusted(change, message):
    with pytest.raises(ValueError, match=message):
        restore_backbone(load_backbone("test_vit", None, 64, 0).state() | change)
