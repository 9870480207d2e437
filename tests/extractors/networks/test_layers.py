import copy
import pickle

import pytest
import timm
import torch
from torch import nn
from torch.nn import functional as F

from extractors.networks.weights import load_backbone

PIXELS = torch.rand(4, 32, 32, 3, generator=torch.Generator().manual_seed(0)) * 255


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def wrap(network):
    return load_backbone(network, None, 32, 0)


def stage_names(backbone):
    names = {values: name for name, values in backbone.network.named_parameters()}
    return [[names[values] for values in stage] for stage in backbone.stages()]


def test_stages_leave_out_frozen_layers_and_list_tied_ones_once():
    network = nn.Sequential(*(nn.Conv2d(3, 3, 3) for _ in range(3)))
    network[0].requires_grad_(False)
    network[2].weight = network[1].weight
    backbone = wrap(network)
    backbone.freeze()

    for it in backbone, copy.deepcopy(backbone), pickle.loads(pickle.dumps(backbone)):
        assert stage_names(it) == [["1.weight", "1.bias"], ["2.bias"]]
    assert wrap(network.requires_grad_(False)).stages() == []


def test_stages_hold_parameters_that_timm_does_not_know():
    network = timm.create_model("test_vit", img_size=32, num_classes=0).requires_grad_(False)
    network.blocks[1].adapter = nn.Parameter(torch.zeros(2, 2))
    network.prompt = nn.Parameter(torch.zeros(2, 2))

    assert stage_names(wrap(network)) == [["blocks.1.adapter"], ["prompt"]]


def test_a_network_without_coarse_groups_has_stages():
    backbone = load_backbone("rdnet_tiny", None, 32, 0)

    assert len(backbone.stages()) > 4
    assert sum(map(len, backbone.stages())) == len(list(backbone.parameters()))


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("test_vit", {"img_size": 32, "class_token": False, "global_pool": "avg"}, True),
        ("swin_tiny_patch4_window7_224", {"img_size": 32, "depths": (1, 1)}, True),
        ("gmlp_ti16_224", {"img_size": 32}, True),
        ("test_convnext", {}, False),
        ("test_resnet", {}, False),
        ("skresnet18", {}, False),
    ],
)
def test_transformers_are_told_from_cnns(name, options, expected):
    assert wrap(timm.create_model(name, **options)).is_transformer == expected


class Dropping(nn.Module):
    def forward(self, maps):
        return F.dropout(maps, 0.5, self.training)


class Auxiliary(nn.Module):
    def forward(self, maps):
        return (maps, -maps) if self.training else maps


class Centring(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(()))

    def forward(self, maps):
        if self.training:
            self.centre = maps.mean()
        return maps - self.centre


def test_training_drops_values_but_keeps_statistics_and_form():
    backbone = wrap(
        nn.Sequential(nn.Conv2d(3, 8, 4, 4), nn.BatchNorm2d(8), Centring(), Dropping(), Auxiliary())
    )
    expected, fingerprint = backbone(PIXELS).cells, backbone.fingerprint

    found = backbone.train()(PIXELS).cells

    kept = found != 0
    assert 0.4 < kept.float().mean() < 0.6
    torch.testing.assert_close(found[kept], 2 * expected[kept])
    backbone.freeze()
    assert backbone.fingerprint == fingerprint
    assert torch.equal(backbone(PIXELS).cells, expected)


def test_training_drops_paths_but_not_patches():
    options = {"img_size": 32, "patch_size": 8, "drop_path_rate": 0.5, "patch_drop_rate": 0.5}
    backbone = wrap(timm.create_model("test_vit", **options))
    expected, random_state = backbone(PIXELS).cells, torch.get_rng_state()

    backbone.train()

    assert torch.equal(torch.get_rng_state(), random_state)
    found = backbone(PIXELS).cells
    assert found.shape == expected.shape and not torch.allclose(found, expected)
