"""Mahalanobis distances to the nearest classes, and to all the classes taken as one."""

from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional as F

_LEAST_SPREAD = 1e-3  # of that between the classes, for classes of one row each
_TINY = 1e-200


class Gaussians(NamedTuple):
    """One Gaussian for each class, with a shared covariance, and one for all the rows."""

    centre: Tensor  # (d,)
    within: Tensor  # (d, d) whitens the differences from a class's mean
    overall: Tensor  # (d, d) whitens the differences from the centre
    means: Tensor  # (n_classes, d) centred and whitened

    @classmethod
    def fit(cls, means: Tensor, counts: Tensor, covariance: Tensor, shrinkage: float) -> Self:
        """Add ``shrinkage`` mean variances to the diagonal of ``covariance``, the shared one."""
        shares = counts / counts.sum()
        centre = shares @ means
        offsets = means - centre
        between = offsets.T * shares @ offsets
        spread = (covariance.diag().mean() + _LEAST_SPREAD * between.diag().mean()).clamp(min=_TINY)
        identity = torch.eye(len(centre), dtype=means.dtype)
        shrunk = covariance + shrinkage * spread * identity
        within, overall = (
            torch.linalg.solve_triangular(torch.linalg.cholesky(matrix).T, identity, upper=True)
            for matrix in (shrunk, shrunk + between)
        )
        return cls(centre, within, overall, offsets @ within)

    def distances(self, vectors: Tensor) -> Tensor:
        """Give (n, 3) distances: to the centre, to the nearest class and to the next."""
        centre, within, overall, means = (part.to(vectors.device) for part in self)
        offsets = vectors - centre
        whitened = offsets @ within
        squares = whitened.square().sum(1, keepdim=True) - 2 * whitened @ means.T
        nearest = (squares + means.square().sum(1)).topk(2, largest=False).values
        to_centre = (offsets @ overall).square().sum(1, keepdim=True)
        return torch.cat([to_centre, nearest.clamp(min=0)], dim=1).sqrt()


def class_sums(rows: Tensor, targets: Tensor, n_classes: int) -> tuple[Tensor, Tensor]:
    """Give each class's sum of rows, and their number, in float64."""
    counts = targets.bincount(minlength=n_classes)
    sums = F.embedding_bag(
        targets.argsort(stable=True), rows, counts.cumsum(0) - counts, mode="sum"
    )
    return sums.double(), counts.double()
