import pytest
import torch
from torch import nn

from extractors.networks.encoder import Encoder
from extractors.networks.regions import make_layout
from extractors.networks.weights import build_network, load_backbone, restore_backbone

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
    return tuple(Encoder(backbone, it).fingerprint[:16] for it in (None, make_layout(52, 3)))


@pytest.mark.parametrize("name", ["test_resnet", "test_vit"])
def test_fingerprints_are_the_released_ones(name, tmp_path):
    torch.save(counted(build_network(name, 64)).state_dict(), tmp_path / "weights.pt")
    backbone = load_backbone(name, tmp_path / "weights.pt", 64, 0)

    assert fingerprints(backbone) == RELEASED[name]
    assert fingerprints(restore_backbone(backbone.state())) == RELEASED[name]


def test_a_module_has_its_released_fingerprints_and_no_state():
    backbone = load_backbone(counted(nn.Conv2d(3, 4, 8, 8)), None, 64, 0)

    assert fingerprints(backbone) == RELEASED["module"]
    with pytest.raises(TypeError, match="joblib"):
        backbone.state()
