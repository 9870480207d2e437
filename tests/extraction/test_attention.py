import pytest
import torch
from torch.nn import functional as F

from extractors.attention import _PlainAttention


@pytest.fixture
def inputs():
    generator = torch.Generator().manual_seed(0)
    return torch.randn(3, 2, 4, 50, 16, generator=generator).requires_grad_()


@pytest.mark.parametrize(
    "options",
    [{}, {"attn_mask": None}, {"is_causal": True}, {"scale": 2.0}, {"attn_mask": torch.eye(50)}],
)
def test_values_and_gradients_are_the_fused_kernels(inputs, options):
    expected = F.scaled_dot_product_attention(*inputs, **options)
    with _PlainAttention():
        found = F.scaled_dot_product_attention(*inputs, **options)

    torch.testing.assert_close(found, expected)
    gradients = (torch.autograd.grad(y.square().sum(), inputs) for y in (found, expected))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


def test_large_scores_survive_bfloat16(inputs):
    queries, keys, values = (inputs + torch.tensor([0, 40, 0]).view(3, 1, 1, 1, 1)).bfloat16()
    expected = F.scaled_dot_product_attention(queries.float(), keys.float(), values.float())

    with _PlainAttention():
        found = F.scaled_dot_product_attention(queries, keys, values)

    assert (found - expected).norm() < 0.01 * expected.norm()
