"""Rebuild a torch module from weights that come from an untrusted file."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from extractors.runtime.repeatable import seeded


def fits(build: Callable[[], nn.Module], weights: dict[str, Tensor]) -> bool:
    """Whether ``build`` makes a module of the shapes of ``weights``, without allocating it."""
    with seeded(0):
        try:
            with torch.device("meta"):
                module = build()
        except (RuntimeError, TypeError) as error:
            if "meta" not in str(error).lower():
                raise
            module = build()  # a plug-in's constructor may read its tensors' values
    expected = module.state_dict(keep_vars=True)
    return expected.keys() == weights.keys() and all(
        is_lazy(values) or values.shape == weights[name].shape for name, values in expected.items()
    )


def restore_module[M: nn.Module](build: Callable[[], M], weights: dict[str, Tensor]) -> M:
    if not fits(build, weights):
        raise ValueError("its declared sizes are not those of its weights")
    with seeded(0):
        module = build()
    module.load_state_dict(weights)
    return module.eval().requires_grad_(False)
