"""A Mahalanobis metric from the labels: short where classes differ, long where they do not.

With W and B the scatters within and between classes, and bars for mean eigenvalues,

    A = (W / W̄ + I)^(−1/2),   C = A B A,   Σ⁻¹ = A (C / C̄ + 0.1 I)^(1/4) A.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from crckit.collaborative.metric import Metric, in_own_span
from crckit.collaborative.products import gram

_SHRINKAGE = 1.0
_LEAST_CONTRAST, _CONTRAST_POWER = 0.1, 0.25
_ROWS_AT_ONCE = 2**14
_NO_SPREAD = 1e-10  # of unit rows: this much is rounding


def discriminant(rows: Tensor, targets: Tensor, sample_weight: Tensor | None = None) -> Metric:
    """Learn Σ from unit ``rows``."""
    n_features = rows.shape[1]
    rows, span = in_own_span(rows)
    _, targets, sizes = targets.unique(return_inverse=True, return_counts=True)
    weights = torch.ones_like(rows[:, 0]) if sample_weight is None else sample_weight.to(rows)
    weights, order = weights / weights.sum(), targets.argsort(stable=True)
    sums, masses = (
        F.embedding_bag(
            order, values, sizes.cumsum(0) - sizes, mode="sum", per_sample_weights=weights[order]
        )
        for values in (rows, torch.ones_like(rows[:, :1]))
    )
    means = sums / masses.clamp(min=torch.finfo(rows.dtype).tiny)
    pieces = zip(*(part.split(_ROWS_AT_ONCE) for part in (rows, targets, weights)), strict=True)
    within = torch.stack([_scatter(some - means[own], w) for some, own, w in pieces]).sum(0)
    between = _scatter(means - sums.sum(0), masses[:, 0])

    def relative_power(scatter: Tensor, shift: float, exponent: float) -> Tensor:
        spectrum, basis = torch.linalg.eigh(scatter)
        mean = spectrum.sum().clamp(min=_NO_SPREAD) / n_features
        return basis * (spectrum.clamp(min=0) / mean + shift) ** exponent @ basis.T

    damping = relative_power(within, _SHRINKAGE, -0.5)
    contrast = relative_power(damping @ between @ damping, _LEAST_CONTRAST, _CONTRAST_POWER)
    precisions, basis = torch.linalg.eigh(damping @ contrast @ damping)
    basis = basis.T.to(rows) if span is None else basis.T.to(rows) @ span.T
    unseen = _SHRINKAGE / _LEAST_CONTRAST**_CONTRAST_POWER  # where both scatters are zero
    return Metric(basis.cpu(), (1 / precisions).to(rows.dtype).cpu(), unseen)


def _scatter(offsets: Tensor, weights: Tensor) -> Tensor:
    return gram((offsets * weights.sqrt()[:, None]).T).double()
