"""The two matrix products that the solvers spend their time in."""

import torch
from torch import Tensor
from torch.nn import functional as F

_MIN_CONVOLVED_SIDE = 64
_MIN_CONVOLVED_PRODUCTS = 2**26
_GRAM_BLOCK = 512


def inner(left: Tensor, right: Tensor) -> Tensor:
    """Give ``left @ right.T``.

    On a CPU, a large float32 product runs as a 1×1 convolution. torch sends that to oneDNN, which
    is twice as fast as its BLAS on AMD processors.
    """
    (n_left, width), n_right = left.shape, len(right)
    is_large = n_left * width * n_right >= _MIN_CONVOLVED_PRODUCTS
    is_thick = min(n_left, width, n_right) >= _MIN_CONVOLVED_SIDE
    if not (is_large and is_thick and left.is_cpu and left.dtype == torch.float32):
        return left @ right.T
    image = left.contiguous().view(1, n_left, 1, width).permute(0, 3, 1, 2)
    output = F.conv2d(image, right.contiguous().view(n_right, width, 1, 1))
    return output.permute(0, 2, 3, 1).reshape(n_left, n_right)


def gram(rows: Tensor) -> Tensor:
    """Give ``rows @ rows.T``, computing only one triangle of blocks."""
    rows = rows.contiguous()
    if len(rows) < 2 * _GRAM_BLOCK:
        return inner(rows, rows)
    result = rows.new_empty(len(rows), len(rows))
    for start in range(0, len(rows), _GRAM_BLOCK):
        stop = start + _GRAM_BLOCK
        block = inner(rows[start:], rows[start:stop])
        result[start:, start:stop] = block
        result[start:stop, stop:] = block[_GRAM_BLOCK:].T
    return result
