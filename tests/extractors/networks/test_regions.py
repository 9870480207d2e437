from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from extractors.networks.regions import make_layout, pooling_matrix
from tests import tiny


def literal_regions(maps, boxes):
    large = F.interpolate(maps, size=42, mode="bilinear")
    edges = np.round(np.array(boxes) * 42).astype(int)
    crops = [large[:, :, top:bottom, left:right] for left, top, right, bottom in edges]
    return torch.stack([crop.mean((2, 3)) for crop in crops], dim=1)


def test_the_default_boxes_are_the_papers():
    layout = make_layout(52, 3)
    shapes = Counter((round(42 * (r - x)), round(42 * (b - y))) for x, y, r, b in layout.boxes)

    assert layout.layer_sizes == (25, 22, 5)
    assert len(set(layout.boxes)) == 52
    assert shapes == {
        (14, 14): 16, (21, 21): 9,
        (31, 21): 6, (21, 31): 6, (31, 31): 4, (42, 21): 3, (21, 42): 3,
        (42, 31): 2, (31, 42): 2, (42, 42): 1,
    }  # fmt: skip


@pytest.mark.parametrize("shape", [(7, 7), (16, 16), (3, 5)])
def test_one_matrix_equals_upsample_crop_and_mean(shape):
    maps = torch.randn(2, 6, *shape, generator=torch.Generator().manual_seed(0))
    layout = make_layout(52, 3)

    pooled = pooling_matrix(layout, *shape) @ maps.flatten(2).mT

    torch.testing.assert_close(pooled, literal_regions(maps, layout.boxes))


def test_an_extractor_gives_the_literal_regions_of_its_network(photos):
    extractor = tiny.regions(
        regions=52, n_layers=3, image_size=224, pooling="mean", zoom=False
    ).fit()
    features, backbone = extractor.transform(photos[0][:2]), extractor.backbone_
    pixels = backbone.crop_centre(features.pixels()[0]).permute(0, 3, 1, 2) / 255
    mean, std = (torch.tensor(backbone.network.pretrained_cfg[k]) for k in ("mean", "std"))
    maps = backbone.network.forward_features((pixels - mean[:, None, None]) / std[:, None, None])

    expected = literal_regions(maps, extractor.layout_.boxes)

    torch.testing.assert_close(features.view("regions"), expected, rtol=1e-3, atol=1e-5)


@given(st.integers(1, 5), st.integers(5, 100))
def test_generated_layouts_have_what_was_asked_for(n_layers, n_regions):
    layout = make_layout(n_regions, n_layers)

    assert len(layout.boxes) == sum(layout.layer_sizes) == n_regions
    assert len(layout.layer_sizes) == n_layers and min(layout.layer_sizes) >= 1
    assert all(0 <= x < r <= 1 and 0 <= y < b <= 1 for x, y, r, b in layout.boxes)
    np.testing.assert_allclose(pooling_matrix(layout, 7, 7).sum(1), 1, rtol=1e-5)


def test_a_users_boxes_bring_their_own_layers():
    halves, everything = [(0, 0, 0.5, 1), (0.5, 0, 1, 1)], [(0, 0, 1, 1)]

    assert make_layout([halves, everything], 3).layer_sizes == (2, 1)
    assert make_layout(halves, 3).layer_sizes == (2,)


@pytest.mark.parametrize("regions", [[(0, 0, 14, 14)], [(0.5, 0, 0.5, 1)], [], "all", 2, 10**6])
def test_bad_regions_are_named(regions):
    with pytest.raises(ValueError, match="regions"):
        make_layout(regions, 3)
