"""Listen to a transformer's attention, and reroute it where plain products are quicker."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

_MAX_SCORES = 640**2  # for each head: unlike the fused kernel, plain products hold them all
_NO_EFFECT = {"attn_mask": None, "dropout_p": 0.0, "is_causal": False}


class Attention(TorchFunctionMode):
    """Keeps the queries and keys of the last attention inside a ``with`` block."""

    def __init__(self) -> None:
        super().__init__()
        self._last: tuple[Tensor, ...] = ()

    def __torch_function__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is F.scaled_dot_product_attention and len(args) == 3:
            self._last = args[:2]
            if _is_quicker_by_products(args[0], args[1], kwargs):
                return _attend(*args)
        return func(*args, **kwargs)

    def paid_by(self, token: int, n_tokens: int) -> Tensor | None:
        """Give the (n, n_tokens) attention of ``token``, or None if none of that size was seen."""
        if not self._last:
            return None
        queries, keys = (part.detach() for part in self._last)
        if keys.shape[2:3] != (n_tokens,) or queries.shape[1] != keys.shape[1]:
            return None
        scores = (queries[:, :, token, None].float() * keys.float()).sum(3)
        return (scores * keys.shape[3] ** -0.5).softmax(2).mean(1)


@functools.cache
def _has_amx() -> bool:
    return bool(torch.cpu.get_capabilities().get("amx_bf16"))


def _is_quicker_by_products(queries: Tensor, keys: Tensor, options: dict[str, Any]) -> bool:
    """In bfloat16 on a CPU without AMX, the fused kernel takes twice as long."""
    is_slow = queries.is_cpu and queries.dtype == torch.bfloat16 and not _has_amx()
    return (
        is_slow
        and queries.shape[-2] * keys.shape[-2] <= _MAX_SCORES
        and all(
            name in _NO_EFFECT and not isinstance(value, Tensor) and value == _NO_EFFECT[name]
            for name, value in options.items()
        )
    )


def _attend(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    # Softmax ignores a shift of the keys, and centred ones give scores small enough for bfloat16.
    centred = keys - keys.detach().mean(-2, keepdim=True)
    return ((queries * queries.shape[-1] ** -0.5) @ centred.mT).softmax(-1) @ values
