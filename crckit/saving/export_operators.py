"""The two steps that torch cannot trace, written in ONNX's standard operators.

onnxscript compiles these functions from their source, so they hold only the Python that it knows.
"""

# mypy: disable-error-code="misc, operator"

from typing import Any

from onnxscript import BOOL, DOUBLE, FLOAT, INT64, UINT8, opset18, script
from onnxscript.values import Opset

from extractors.reading.decoding import REDUCING_GAP

op: Any = opset18  # its annotations refuse the plain numbers and lists that scripts allow
Bytes: Any = UINT8[...]  # of any shape; without the dots a type is a scalar
Floats: Any = FLOAT[...]
Doubles: Any = DOUBLE[...]

OPSET = op.version
_OURS = Opset("crckit", 1)
_TOLERANCE = 1e-12  # of the squared length: about what float32 can reach
_MAX_ITERATIONS = 2000
_TINY = 1e-30


@script(_OURS)
def _block_side(length: FLOAT, size: FLOAT) -> FLOAT:
    return op.Max(op.Floor(length / (size * REDUCING_GAP)), 1.0)


@script(_OURS)
def _block_lengths(length: FLOAT, side: FLOAT) -> Floats:
    """The last block is what is left."""
    return op.Min(length - op.Range(0.0, length, side), side)


@script(_OURS)
def _block_means(planes: Bytes, height: FLOAT, width: FLOAT, down: FLOAT, across: FLOAT) -> Floats:
    """Pillow's ``reduce`` of (n, 3, height, width) planes."""
    rows, columns = _block_lengths(height, down), _block_lengths(width, across)
    n_rows, n_columns = op.Shape(rows), op.Shape(columns)
    block_height = op.Reshape(op.Cast(down, to=INT64.dtype), [1])
    block_width = op.Reshape(op.Cast(across, to=INT64.dtype), [1])
    covered = op.Concat(n_rows * block_height, n_columns * block_width, axis=0)
    margins = op.Concat([0, 0, 0, 0, 0, 0], covered - op.Shape(planes, start=2), axis=0)
    padded = op.Pad(op.Cast(planes, to=FLOAT.dtype), margins)
    strips = op.Reshape(padded, op.Concat([0, 3], n_rows, block_height, [-1], axis=0))
    blocks = op.Concat([0, 3], n_rows, n_columns, block_width, axis=0)
    sums = op.ReduceSum(op.Reshape(op.ReduceSum(strips, [3]), blocks), [4], keepdims=0)
    counts = op.Unsqueeze(rows, [1]) * columns
    # Halves round up, but for Pillow's whole blocks of 3, 3×3 and 5×5: their reciprocal is cut.
    is_cut = (down * across == 3.0) | ((down == across) & ((down == 3.0) | (down == 5.0)))
    nudges = op.Floor(counts / 2.0) + op.Where(is_cut & (counts == down * across), -0.5, 0.5)
    return op.Max(op.Floor((sums + nudges) / counts), 0.0)


@script(_OURS)
def _resampled(planes: Floats, length: FLOAT, side: FLOAT, size: FLOAT, is_cubic: BOOL) -> Floats:
    """Filter the last axis, of blocks of this ``side``, to ``size`` whole levels. Then turn it."""
    # Positions are in units of 1 / (2 size) pixels, in which they are whole and so exact.
    sources = (2.0 * op.Range(0.0, length, side) + side) * size
    targets = (2.0 * op.Range(0.0, size, 1.0) + 1.0) * length
    x = op.Abs(op.Unsqueeze(sources, [1]) - targets) / (2.0 * op.Max(length, side * size))
    rest = op.Max(2.0 - x, 0.0)
    cubic = op.Where(x < 1.0, (1.5 * x - 2.5) * x * x + 1.0, 0.5 * (1.0 - x) * rest * rest)
    weights = op.Where(is_cubic, cubic, op.Max(1.0 - x, 0.0))
    # Pillow's weights are 22-bit integers. By halves of 11 bits, float32 sums them exactly.
    fixed = op.Round(weights / op.ReduceSum(weights, [0]) * 4194304.0)
    high = op.Floor(fixed / 2048.0)
    carried = op.Floor(planes @ (fixed - 2048.0 * high) / 2048.0)
    levels = op.Floor((planes @ high + carried) / 2048.0 + 0.5)
    return op.Transpose(op.Clip(levels, 0.0, 255.0), perm=[0, 1, 3, 2])


@script(_OURS)
def _turned_if(condition: BOOL, planes: Floats) -> Floats:
    """Swap the last two axes, without ``If``, whose output OpenVINO can lose."""
    turned = op.Transpose(planes, perm=[0, 1, 3, 2])
    values = op.Where(condition, op.Flatten(turned), op.Flatten(planes))
    sides = op.Where(condition, op.Shape(turned, start=2), op.Shape(planes, start=2))
    return op.Reshape(values, op.Concat([0, 3], sides, axis=0))


@script(_OURS)
def squash(image: Bytes, size: FLOAT, is_cubic: BOOL) -> Floats:
    """What ``decode`` does to (n, height, width, 3) pixels, with Pillow's steps and roundings."""
    sides = op.Cast(op.Shape(image), to=FLOAT.dtype)
    height, width = op.Gather(sides, 1), op.Gather(sides, 2)
    down, across = _block_side(height, size), _block_side(width, size)
    planes = _block_means(op.Transpose(image, perm=[0, 3, 1, 2]), height, width, down, across)
    n_rows, n_columns = op.Ceil(height / down), op.Ceil(width / across)
    # Pillow shortens a tall picture first, so such a one is filtered on its side.
    is_tall = n_rows - size > op.Max(2.0 * (n_columns - size), 0.0)
    planes = _turned_if(is_tall, planes)
    length, side = op.Where(is_tall, height, width), op.Where(is_tall, down, across)
    planes = _resampled(planes, length, side, size, is_cubic)
    length, side = op.Where(is_tall, width, height), op.Where(is_tall, across, down)
    planes = _resampled(planes, length, side, size, is_cubic)
    square = op.Where(is_tall, op.Transpose(planes, perm=[0, 1, 3, 2]), planes)
    return op.Transpose(square, perm=[0, 2, 3, 1])


@script(_OURS)
def conjugate_gradients(
    targets: Doubles, slack: Doubles, basis: Doubles, turned: Doubles, diagonal: Doubles
) -> Doubles:
    """Solve ``(diag(diagonal) + turned diag(slack) basis) z = target``, with turned = basisᵀ."""
    solution, residual, direction = targets * 0.0, op.Identity(targets), op.Identity(targets)
    error = op.ReduceSum(residual * residual, [1])
    allowed = error * _TOLERANCE
    for _ in range(_MAX_ITERATIONS):
        pushed = diagonal * direction + (slack * (direction @ turned)) @ basis
        # A row that has settled stays still, so that it does not depend on its batch.
        curvature = op.Max(op.ReduceSum(direction * pushed, [1]), _TINY)
        step = op.Where(error > allowed, error, 0.0) / curvature
        solution = solution + step * direction
        residual = residual - step * pushed
        previous = op.Max(error, _TINY)
        error = op.ReduceSum(residual * residual, [1])
        direction = residual + op.Where(error > allowed, error, 0.0) / previous * direction
        has_settled = op.ReduceMax(error - allowed, keepdims=0) <= 0.0
        if has_settled:
            break
    return solution


FUNCTIONS = (
    _block_side,
    _block_lengths,
    _block_means,
    _resampled,
    _turned_if,
    squash,
    conjugate_gradients,
)
