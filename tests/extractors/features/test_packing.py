import pytest
import torch
from torch import nn
from torch.nn.utils.parametrizations import weight_norm

from extractors.features.packing import PackedConvolutions


@pytest.mark.parametrize(
    "options",
    [
        {"kernel_size": 1},
        {"kernel_size": (3, 1), "stride": (2, 1), "padding": (1, 0), "bias": False},
        {"kernel_size": 3, "dilation": 2, "groups": 6},
        {"kernel_size": 3, "groups": 2, "padding": 1, "padding_mode": "reflect"},
        {"kernel_size": 3, "padding": "same"},
    ],
)
def test_packed_convolutions_give_torchs_own_values(options):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Conv2d(6, 12, **options), weight_norm(nn.Conv2d(12, 4, 3)))
    network.to(memory_format=torch.channels_last)
    packing = PackedConvolutions()

    for n_images in (4, 1, 4):
        images = torch.randn(n_images, 11, 13, 6).permute(0, 3, 1, 2)
        with torch.no_grad(), packing:
            found = network(images)

        torch.testing.assert_close(found, network(images))
