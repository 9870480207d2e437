"""A transformer's attention as two plain products, where they outrun torch's fused kernel."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

_MAX_SCORES = 640**2  # for each head: unlike the fused kernel, this holds them all in memory
_NO_EFFECT = {"attn_mask": None, "dropout_p": 0.0, "is_causal": False}


class _PlainAttention(TorchFunctionMode):
    def __torch_function__(
        self, function: Callable, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function is F.scaled_dot_product_attention and _is_plain(args, kwargs):
            return _attend(*args)
        return function(*args, **kwargs)


def quick_attention(pixels: Tensor) -> AbstractContextManager:
    """Reroute this thread's attention if it is in bfloat16, on a CPU without AMX.

    There the fused kernel takes twice as long forwards, and three times as long with gradients.
    """
    is_reduced = pixels.is_cpu and torch.is_autocast_enabled("cpu")
    if is_reduced and not torch.cpu.get_capabilities().get("amx_bf16", False):
        return _PlainAttention()
    return nullcontext()


def _is_plain(args: tuple, kwargs: dict[str, Any]) -> bool:
    if len(args) != 3 or args[0].shape[-2] * args[1].shape[-2] > _MAX_SCORES:
        return False
    return all(
        name in _NO_EFFECT and not isinstance(value, Tensor) and value == _NO_EFFECT[name]
        for name, value in kwargs.items()
    )


def _attend(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    # Softmax ignores a shift of the keys, and centred ones give scores small enough for bfloat16.
    centred = keys - keys.detach().mean(-2, keepdim=True)
    return ((queries * queries.shape[-1] ** -0.5) @ centred.mT).softmax(-1) @ values
