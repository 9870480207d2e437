"""The matrix product that the solvers spend their time in."""

import torch
from torch import Tensor
from torch.nn import functional as F

_LEAST_SIDE, _LEAST_PRODUCTS = 64, 2**26  # below these, oneDNN's set-up costs more than it saves


def inner(left: Tensor, right: Tensor) -> Tensor:
    """Give ``left @ right.T``, by oneDNN in place of MKL, which leaves AMD's AVX-512 unused."""
    if torch.compiler.is_compiling() or not _suits_onednn(left, right):
        return left @ right.T
    # A dilation changes nothing in a 1×1 kernel, but without one a single thread stays with MKL.
    image = left[None, None].permute(0, 3, 1, 2)
    return F.conv2d(image, right[:, :, None, None], dilation=2).permute(0, 2, 3, 1)[0, 0]


def gram(rows: Tensor) -> Tensor:
    return inner(rows, rows)


def _suits_onednn(left: Tensor, right: Tensor) -> bool:
    return (
        torch.backends.mkl.is_available()
        and left.is_cpu
        and left.dtype == torch.float32
        and left.is_contiguous()  # a transposed copy would cost what is gained
        and min(*left.shape, len(right)) >= _LEAST_SIDE
        and left.numel() * len(right) >= _LEAST_PRODUCTS
    )
