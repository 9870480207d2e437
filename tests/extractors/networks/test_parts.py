import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax
from sklearn.linear_model import RidgeClassifier
from sklearn.preprocessing import normalize

from extractors.networks.parts import Parts


def pictures(seed, n_images=6, n_channels=10):
    """Cells, their saliency, and textures."""
    torch.manual_seed(seed)
    saliency = torch.randn(n_images, 2, 9).softmax(2)
    return torch.randn(n_images, 2, 9, n_channels), saliency, torch.randn(n_images, 5)


@given(st.integers(0, 1000), st.integers(1, 5), st.sampled_from([3, 140]))
def test_it_follows_the_formula(seed, n_parts, n_channels):
    cells, saliency, textures = pictures(seed, n_channels=n_channels)
    parts = Parts.fit(cells, saliency, textures, n_parts)
    nodes = normalize((cells[0].flatten(0, 1) - parts.mean).double() @ parts.projection.double())
    offsets = nodes[:, None] - parts.centres.numpy()  # (n_nodes, n_parts, rank)
    shares = softmax(-20 * np.square(offsets).sum(2), axis=1) * saliency[0].numpy().reshape(-1, 1)
    sums = np.einsum("nk,nkr->kr", shares, offsets)
    expected = sums / (np.square(sums).sum(1, keepdims=True) + 1e-12) ** 0.375

    found = parts(cells, saliency)

    assert found.shape == (6, n_parts * min(n_channels, 128))
    np.testing.assert_allclose(
        found[0] / parts.length, normalize(expected.reshape(1, -1))[0], atol=1e-3
    )
    assert float(found.var(0).sum()) == pytest.approx(float(textures.var(0).sum()), rel=1e-3)


@pytest.mark.parametrize(("n_parts", "least", "most"), [(1, 0, 0.7), (2, 0.95, 1)])
def test_pooling_tells_which_part_bears_a_mark(n_parts, least, most):
    """Both classes have a head, a tail and one red mark, so their mean cells are alike."""
    torch.manual_seed(0)
    targets, is_head = torch.arange(200) % 2, torch.arange(20) < 10
    cells = 0.1 * torch.randn(200, 1, 20, 8)
    cells[..., 0] += torch.where(is_head, 3, -3)
    cells[:, 0, :, 1] += 0.2 * torch.where(is_head == targets[:, None], 1, -1)
    saliency = torch.full((200, 1, 20), 0.05)

    rows = Parts.fit(cells, saliency, torch.randn(200, 5), n_parts)(cells, saliency)

    score = RidgeClassifier().fit(rows[:100], targets[:100]).score(rows[100:], targets[100:])
    assert least <= score <= most


def test_a_cell_without_saliency_changes_nothing():
    cells, saliency, textures = pictures(0)
    saliency[:, :, 0] = 0
    changed = cells.clone()
    changed[:, :, 0] = 100

    first, second = (Parts.fit(it, saliency, textures, 3)(it, saliency) for it in (cells, changed))

    torch.testing.assert_close(first, second)


def test_blank_pictures_give_zeros_and_finite_gradients():
    cells, saliency = torch.ones(3, 1, 4, 6), torch.full((3, 1, 4), 0.25)
    parts = Parts.fit(cells, saliency, torch.ones(3, 5), 64)

    found = parts(cells.requires_grad_(), saliency)
    found.sum().backward()

    assert not found.any() and cells.grad.isfinite().all()


def test_a_state_whose_sizes_disagree_is_refused():
    state = Parts.fit(*pictures(0), 3).state()

    with pytest.raises(ValueError, match="do not agree"):
        Parts(**state | {"mean": torch.zeros(4)})
