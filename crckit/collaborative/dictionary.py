"""The training samples, arranged so that every class's sums are a few batched operations."""

import functools
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional as F

from crckit.collaborative.products import gram, inner

SMALL_PROBLEM = 2**28  # multiplications in a solve, below which float64 costs nothing one notices
_CHUNK_VALUES = 2**23


def class_order(targets: Tensor) -> Tensor:
    """Sort rows by the size of their class, then by class, as a :class:`Dictionary` needs."""
    sizes = targets.bincount()
    return (sizes[targets] * len(sizes) + targets).argsort(stable=True)


def working_dtype(n_rows: int, n_features: int) -> torch.dtype:
    is_small = n_rows * n_features * min(n_rows, n_features) <= SMALL_PROBLEM
    return torch.float64 if is_small else torch.float32


def unit_rows(rows: Tensor, dtype: torch.dtype, intercept: float = 0.0) -> Tensor:
    """Scale rows to unit length, after joining a constant column if ``intercept`` is not 0."""
    if dtype == torch.float64:
        rows = rows.double()
    if intercept:
        rows = F.pad(rows, (0, 1), value=intercept)
    tiny = torch.finfo(rows.dtype).tiny
    lengths = torch.linalg.vector_norm(rows, dim=1, keepdim=True)
    # The squares may have left the range. An exported graph cannot ask.
    if torch.compiler.is_exporting() or not ((lengths > 1e-12) & (lengths < 1e12)).all():
        rows = rows / rows.abs().amax(1, keepdim=True).clamp(min=tiny)
        lengths = torch.linalg.vector_norm(rows, dim=1, keepdim=True)
    return (rows / lengths.clamp(min=tiny)).to(dtype)


def atom_scales(scales: Tensor, targets: Tensor, sample_weight: Tensor | None) -> Tensor:
    """What each row is multiplied by. One atom of √k times a row acts as k copies of it."""
    return scales[targets] * (1 if sample_weight is None else sample_weight.sqrt().to(scales))


class Dictionary:
    """Atoms in :func:`class_order`, with the products that every penalty shares.

    Parameters
    ----------
    atoms : Tensor of shape (n_atoms, n_features)
        Each is a training row times its :func:`atom_scales`.
    targets : Tensor of shape (n_atoms,)
    scales : Tensor of shape (n_classes,)
    kernel_gamma : float
        Rows are compared by ``exp(−kernel_gamma ‖x − y‖²)``, or by ``x·y`` if it is 0.
    sample_weight : Tensor of shape (n_atoms,) or None
    """

    def __init__(
        self,
        atoms: Tensor,
        targets: Tensor,
        scales: Tensor,
        kernel_gamma: float = 0.0,
        sample_weight: Tensor | None = None,
    ) -> None:
        self.atoms, self.targets, self.kernel_gamma = atoms, targets, kernel_gamma
        self.scales, self.sample_weight = scales.to(atoms), sample_weight
        self.atom_scales = atom_scales(self.scales, targets, sample_weight)
        self.n_classes = len(scales)
        self.classes, self.sizes = targets.unique_consecutive(return_counts=True)  # as they lie
        self.places = self.classes.argsort()  # where each class lies
        self.starts = self.sizes.cumsum(0) - self.sizes
        sizes, counts = self.sizes.unique_consecutive(return_counts=True)
        self.buckets = list(zip(counts.tolist(), sizes.tolist(), strict=True))
        self._products: dict[tuple[str, torch.dtype], Tensor] = {}

    def by_class(self, values: Tensor) -> list[Tensor]:
        """Cut (n_atoms, ...) into a (n_classes, size, ...) block for each size of class."""
        pieces = values.split([count * size for count, size in self.buckets])
        return [p.unflatten(0, shape) for p, shape in zip(pieces, self.buckets, strict=True)]

    def class_weights(self) -> Tensor:
        """The total weight of each class's rows, in float64."""
        totals = [block.sum(1) for block in self.by_class(self.atom_scales.double().square())]
        return torch.cat(totals)[self.places]

    def each_class(self) -> Iterator[Tensor]:
        return iter(self.atoms.split(self.sizes.tolist()))

    def rows(self, positions: Tensor) -> Tensor:
        """The training rows at ``positions``, without their scales."""
        return self.atoms[positions] / self.atom_scales[positions, None]

    def similarities(self, queries: Tensor) -> Tensor:
        """Compare every atom with every query: (n_atoms, n_queries), in the queries' dtype."""
        products = inner(self.atoms_as(queries.dtype), queries)
        if not self.kernel_gamma:
            return products
        scales = self.atom_scales[:, None].to(queries.dtype)
        # In place, since fresh memory of this size costs more than the arithmetic.
        distances = products.mul_(-2 / scales).add_(self._squared_lengths.to(queries.dtype))
        distances = distances.add_(queries.square().sum(1)).clamp_(min=0)
        return distances.mul_(-self.kernel_gamma).exp_() * scales  # a gradient needs exp's result

    def self_similarities(self, queries: Tensor) -> Tensor:
        return torch.ones_like(queries[:, 0]) if self.kernel_gamma else queries.square().sum(1)

    def atoms_as(self, dtype: torch.dtype) -> Tensor:
        if ("atoms", dtype) not in self._products:
            self._products["atoms", dtype] = self.atoms.to(dtype)
        return self._products["atoms", dtype]

    def gram(self, dtype: torch.dtype) -> Tensor:
        """G: the (n_atoms, n_atoms) similarities between atoms."""
        if ("gram", dtype) not in self._products:
            if self.kernel_gamma:
                scales = self.atom_scales.to(dtype)
                result = self.similarities(self.atoms_as(dtype) / scales[:, None]).mul_(scales)
            else:
                result = gram(self.atoms_as(dtype))
            self._products["gram", dtype] = result
        return self._products["gram", dtype]

    def class_grams(self, dtype: torch.dtype) -> list[Tensor]:
        """G's diagonal blocks, as (n_classes, size, size) for each size of class."""
        if not self.kernel_gamma:
            return [block @ block.mT for block in self.by_class(self.atoms_as(dtype))]
        whole = self.gram(dtype)
        positions = self.by_class(torch.arange(len(whole), device=whole.device))
        return [whole[rows[:, :, None], rows[:, None]] for rows in positions]

    def scatter(self, dtype: torch.dtype) -> Tensor:
        """XᵀX: (n_features, n_features)."""
        if ("scatter", dtype) not in self._products:
            self._products["scatter", dtype] = _scatter(self.atoms, dtype)
        return self._products["scatter", dtype]

    def class_scatters(self, dtype: torch.dtype) -> Tensor:
        """Each class's XₖᵀXₖ, as they lie: (n_classes, n_features, n_features)."""
        if ("class scatters", dtype) not in self._products:
            scatters = [_scatter(atoms, dtype) for atoms in self.each_class()]
            self._products["class scatters", dtype] = torch.stack(scatters)
        return self._products["class scatters", dtype]

    def forget_products(self) -> None:
        """Free what only further solves would need."""
        self._products.clear()

    @functools.cached_property
    def _squared_lengths(self) -> Tensor:
        return (self.atoms.double().square().sum(1) / self.atom_scales**2)[:, None]


def _scatter(atoms: Tensor, dtype: torch.dtype) -> Tensor:
    width = atoms.shape[1]
    first, *others = atoms.split(max(2 * width, _CHUNK_VALUES // width))
    total = gram(first.T.to(dtype))
    for chunk in others:
        total = total.double() + gram(chunk.T.to(dtype))
    return total.to(dtype)
