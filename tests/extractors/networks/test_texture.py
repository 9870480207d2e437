from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.linalg
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from extractors.networks.texture import Texture, TextureSource
from tests import tiny


def random_map(seed, n_channels=6):
    generator = torch.Generator().manual_seed(seed)
    cells = torch.randn(2, 5, 5, n_channels, generator=generator)
    return cells, torch.rand(2, 5, 5, generator=generator) + 0.01


@given(st.integers(0, 1000))
def test_it_is_the_root_of_the_weighted_covariance(seed):
    cells, saliency = random_map(seed)
    covariance = np.cov(cells[0].flatten(0, 1).T, aweights=saliency[0].flatten())
    root = scipy.linalg.sqrtm(covariance / covariance.trace())

    found = Texture(TextureSource(n_steps=12), 6)(cells, saliency)

    np.testing.assert_allclose(found[0], root[np.triu_indices(6)], atol=1e-4)


@given(st.integers(0, 1000), st.floats(0.01, 100))
def test_the_scale_and_offset_of_a_map_do_not_matter(seed, scale):
    (cells, saliency), texture = random_map(seed, 20), Texture(TextureSource(rank=8), 20)

    found = texture((cells + 3) * scale, saliency)

    assert found.shape == (2, 36)
    np.testing.assert_allclose(found, texture(cells, saliency), atol=1e-4)


def test_a_blank_map_gives_zeros_and_finite_gradients():
    cells = torch.zeros(1, 3, 3, 4, requires_grad=True)

    found = Texture(TextureSource(), 4)(cells, torch.ones(1, 3, 3))
    found.sum().backward()

    assert not found.any()
    assert cells.grad.isfinite().all()


@pytest.mark.parametrize(
    ("backbone", "layer"),
    [("test_resnet", "layer3"), ("test_vit", "blocks.4"), (nn.Conv2d(3, 8, 8, 8), None)],
)
def test_it_is_read_from_the_last_stage_but_one_where_that_is_named(backbone, layer):
    assert tiny.regions(backbone=backbone).fit().backbone_.texture.source.layer == layer


def test_threads_hear_their_own_passes():
    backbone = tiny.regions().fit().backbone_
    pictures = 255 * torch.rand(16, 1, 64, 64, 3, generator=torch.Generator().manual_seed(0))

    with ThreadPoolExecutor(4) as pool:
        found = [it.texture for it in pool.map(backbone, pictures)]

    expected = [backbone(picture).texture for picture in pictures]
    np.testing.assert_allclose(torch.cat(found), torch.cat(expected), atol=1e-4)


def test_it_follows_the_regions_and_leaves_the_array_alone(photos):
    features = tiny.regions().fit_transform(photos[0][:3])

    textured = features.with_texture()

    assert textured.view("regions").shape[1] > 5
    np.testing.assert_array_equal(textured.view("regions")[:, :5], features.view("regions"))
    assert np.asarray(features).shape == (3, 5 * features.view_shape("regions")[1])


def test_own_boxes_have_none(photos):
    features = tiny.regions(regions=[(0, 0, 0.5, 1)]).fit_transform(photos[0][:3])

    assert features.with_texture().view("regions").shape[1] == 1
