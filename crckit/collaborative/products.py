"""The two matrix products that the solvers spend their time in."""

import torch
from torch import Tensor
from torch.nn import functional as F

# Temporaries up to this size stay in the processor's cache, and need no fresh pages of memory.
CACHED_VALUES = 2**21
_MIN_CONVOLVED_SIDE = 64
_MIN_CONVOLVED_PRODUCTS = 2**26
_LEAST_GRAM_BLOCK, _GRAM_BLOCKS = 256, 8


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


def gram(rows: Tensor, others: Tensor | None = None) -> Tensor:
    """Give ``rows @ rows.T``, or a symmetric ``rows @ others.T``, from one triangle of blocks."""
    rows = rows.contiguous()
    others = rows if others is None else others.contiguous()
    size = max(_LEAST_GRAM_BLOCK, len(rows) // _GRAM_BLOCKS)
    if len(rows) < 2 * size:
        return inner(rows, others)
    result = rows.new_empty(len(rows), len(rows))
    for start in range(0, len(rows), size):
        stop = start + size
        block = inner(rows[start:], others[start:stop])
        result[start:, start:stop] = block
        result[start:stop, stop:] = block[size:].T
    return result
