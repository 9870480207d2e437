"""What the other rows say about each row's class, by exact leave-one-out in closed form.

Each measure takes unit rows, their targets and their weights, and gives a function from some
positions to (n_positions, n_classes) values. No row has a say about itself.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from crckit.base.labels import pick_evenly

type Measure = Callable[[Tensor], Tensor]

TINY = 1e-6
SHRINKAGE = 0.15  # of the mean variance within classes
ALPHA, INTERCEPT = 0.5, 0.3
KERNEL_GAMMA = 5.0
_MOST_NEIGHBOURS = 8192
_ROWS_AT_ONCE, _VALUES_AT_ONCE = 1024, 2**20


def in_pieces(positions: Tensor, n_classes: int) -> tuple[Tensor, ...]:
    """Cut the positions so that a measure's temporaries stay small."""
    return positions.split(min(_ROWS_AT_ONCE, 1 + _VALUES_AT_ONCE // n_classes))


def class_sums(rows: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
    sums = rows.new_zeros(int(targets.max()) + 1, rows.shape[1])
    return sums.index_add_(0, targets, weights[:, None] * rows)


def mean_cosines(rows: Tensor, targets: Tensor, weights: Tensor) -> Measure:
    """The cosine to each class's mean."""
    sums = class_sums(rows, targets, weights)
    directions = F.normalize(sums)

    def measure(at: Tensor) -> Tensor:
        others = F.normalize(sums[targets[at]] - weights[at, None] * rows[at], eps=TINY)
        own = (others * rows[at]).sum(1, keepdim=True)
        return (rows[at] @ directions.T).scatter_(1, targets[at, None], own)

    return measure


def mahalanobis(rows: Tensor, targets: Tensor, weights: Tensor) -> Measure:
    """The squared distance to each class's mean, under the shrunk scatter W within classes.

    A row of weight w lies r from the mean of a class of weight n. Without it, r grows by
    s = n / (n − w) and W loses w s r rᵀ, which Sherman and Morrison's formula inverts.
    """
    sizes = targets.bincount(weights)
    means = class_sums(rows, targets, weights) / sizes.clamp(min=TINY)[:, None]
    scatter = _scatter(rows - means[targets], weights)
    scatter.diagonal().add_(SHRINKAGE * scatter.diagonal().mean() + TINY)
    factor, identity = torch.linalg.cholesky(scatter.double()), torch.eye(len(scatter)).double()
    whitener = torch.linalg.solve_triangular(factor, identity, upper=False).T.to(rows)
    scale = weights.sum() / rows.shape[1]  # so that a usual distance is near one
    means, stretches = means @ whitener, sizes[targets] / (sizes[targets] - weights).clamp(min=TINY)

    def measure(at: Tensor) -> Tensor:
        points, stretch = rows[at] @ whitener, stretches[at, None]
        offsets, share = points - means[targets[at]], weights[at, None] * stretch
        leverage = offsets.square().sum(1, keepdim=True)
        slack = (1 - share * leverage).clamp(min=TINY)
        overlaps = (offsets * points).sum(1, keepdim=True) - offsets @ means.T
        distances = torch.cdist(points, means).square() + share / slack * overlaps.square()
        own = stretch.square() * leverage / slack
        return distances.scatter_(1, targets[at, None], own) * scale

    return measure


def code_shares(rows: Tensor, targets: Tensor, weights: Tensor) -> Measure:
    """Each class's total in the row's collaborative code: ridge regression on the labels."""
    rows = F.pad(rows, (0, 1), value=INTERCEPT)
    system = _scatter(rows, weights).double() + ALPHA * torch.eye(rows.shape[1])
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(system)).to(rows)
    sums = class_sums(rows, targets, weights)

    def measure(at: Tensor) -> Tensor:
        pulls = rows[at] @ inverse
        leverage = weights[at, None] * (pulls * rows[at]).sum(1, keepdim=True)
        return (pulls @ sums.T).scatter_add_(1, targets[at, None], -leverage) / (1 - leverage)

    return measure


def neighbour_votes(rows: Tensor, targets: Tensor, weights: Tensor) -> Measure:
    """Each class's sum of ``exp(−γ ‖x − y‖²)``, which suits a class of several looks."""
    chosen = pick_evenly(targets.numpy(), _MOST_NEIGHBOURS, np.flatnonzero(weights))
    voters = torch.as_tensor(chosen)
    points, n_classes = 2 * KERNEL_GAMMA * rows[voters], int(targets.max()) + 1
    offsets = weights[voters, None].log() - 2 * KERNEL_GAMMA

    def measure(at: Tensor) -> Tensor:
        votes = torch.addmm(offsets, points, rows[at].T).exp_()  # (n_voters, n_positions)
        _, own_voters, own_places = np.intersect1d(chosen, at, return_indices=True)
        votes[torch.as_tensor(own_voters), torch.as_tensor(own_places)] = 0
        return rows.new_zeros(n_classes, len(at)).index_add_(0, targets[voters], votes).T

    return measure


def _scatter(rows: Tensor, weights: Tensor) -> Tensor:
    return (rows.T * weights) @ rows
