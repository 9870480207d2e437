"""Quicker convolutions for a frozen network, in float32 on a CPU."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode


class PackedConvolutions(TorchFunctionMode):
    """Keeps weights in oneDNN's own layout, which torch would make again on every call.

    An instance must not outlive a change to the weights.
    """

    def __init__(self) -> None:
        super().__init__()
        self._packed: dict[tuple, Tensor] = {}

    def __torch_function__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        if func is not torch.conv2d or len(args) != 7 or not _can_pack(*args):
            return func(*args, **kwargs or {})
        images, weight, bias, stride, padding, dilation, groups = args
        onednn, options = torch.ops.mkldnn, (padding, stride, dilation, groups)
        if (key := (id(weight), images.shape, options)) not in self._packed:
            self._packed[key] = onednn._reorder_convolution_weight(weight, *options, images.shape)
        packed = self._packed[key]
        return onednn._convolution_pointwise(images, packed, bias, *options, "none", [], "")


def _can_pack(images: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> bool:
    return (
        isinstance(weight, nn.Parameter)  # and not computed on each call
        and images.is_contiguous(memory_format=torch.channels_last)
        and all(isinstance(it, tuple) and len(it) == 2 for it in options[:3])
    )
