import numpy as np
import pytest
import torch
from torch.nn import functional as F

from extractors.networks import attention
from extractors.networks.attention import _PlainAttention
from tests import tiny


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


def test_keys_far_from_the_origin_survive_bfloat16(inputs):
    queries, keys, values = (inputs + torch.tensor([0, 40, 0]).view(3, 1, 1, 1, 1)).bfloat16()
    expected = F.scaled_dot_product_attention(queries.float(), keys.float(), values.float())

    with _PlainAttention():
        found = F.scaled_dot_product_attention(queries, keys, values)

    assert (found - expected).norm() < 0.01 * expected.norm()


@pytest.mark.parametrize("has_amx", [False, True])
def test_a_transformer_is_rerouted_without_amx_and_stays_close(photos, monkeypatch, has_amx):
    def features(precision):
        extractor = tiny.whole(backbone="test_vit", precision=precision, device="cpu", cache=None)
        return np.asarray(extractor.transform(photos[0][:4]))

    calls, attend = [], attention._attend
    monkeypatch.setattr(attention, "_attend", lambda *given: calls.append(1) or attend(*given))
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"amx_bf16": has_amx})

    exact, reduced = features("float32"), features("bfloat16")

    assert bool(calls) != has_amx
    assert np.linalg.norm(reduced - exact) < 0.03 * np.linalg.norm(exact)
