"""Exact codes for CRC and ProCRC, with exact leave-out, in the cheapest of three forms.

With atoms X, G = XXᵀ and B its class blocks, the code of a query y is

    a = (cG + γB + λI)⁻¹ X y,   c = 1 + γ(K − 2),

and γ = 0 is CRC. If P is that inverse, leaving out the atoms S turns a into
``a − P[:, S] P[S, S]⁻¹ a[S]``. With D = γB + λI, Z = D⁻¹X and W = (I + cXᵀZ)⁻¹, Woodbury's identity
gives ``a = Z W y`` and ``P = D⁻¹ − c Z W Zᵀ``, so no N×N matrix is needed.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from crckit.collaborative.dictionary import Dictionary
from crckit.collaborative.products import inner
from extractors.runtime.memory import free_memory

# Temporaries up to this size stay in the processor's cache, and need no fresh pages of memory.
CACHED_VALUES = 2**21
_MAX_FLOAT32_CONDITION = 1e5  # past it, float32 would change labels
_CLASSES_AT_ONCE = 8  # that a CPU rebuilds a full chunk of queries from
_GPU_VALUES = 2**26  # a GPU is quicker on a few large pieces


class ClassSums(NamedTuple):
    """All that the rules need, as (n_classes, n_queries). Class k rebuilds ``ŷₖ = Xₖᵀaₖ``."""

    match: Tensor  # y·ŷₖ
    energy: Tensor  # ‖ŷₖ‖²
    code_norm: Tensor  # ‖aₖ‖²


class _NeedsFloat64(Exception):
    pass


class Solver(ABC):
    """The factorised system of one dictionary at one ``alpha`` (λ) and ``gamma`` (γ)."""

    def __init__(self, dictionary: Dictionary, alpha: float, gamma: float) -> None:
        self.dictionary, self.alpha, self.gamma = dictionary, alpha, gamma
        self.coupling = 1 + gamma * (dictionary.n_classes - 2)  # c
        self.dtype = dictionary.atoms.dtype
        try:
            self._factorise(self.dtype)
        except _NeedsFloat64:
            self.dtype = torch.float64
            self._factorise(self.dtype)

    @abstractmethod
    def _factorise(self, dtype: torch.dtype) -> None: ...

    @abstractmethod
    def codes(self, queries: Tensor) -> Tensor:
        """Give the (n_atoms, n_queries) codes."""

    @abstractmethod
    def rebuild(self, queries: Tensor) -> Tensor:
        """Give ŷ = Xᵀa for each query."""

    @abstractmethod
    def sums(self, queries: Tensor, left_out: Tensor | None = None) -> ClassSums:
        """Code each query without its (n_queries, group_size) ``left_out`` atoms, of one class."""

    @property
    def values_per_query(self) -> int:
        return len(self.dictionary.atoms)

    def _invert(self, system: Tensor, is_damped: bool = False) -> Tensor:
        """Invert ``system + λI``, which ``is_damped`` if D⁻¹ went into it."""
        system = system.clone()
        system.diagonal().add_(self.alpha)
        inverse = self._cholesky_inverse(system)
        if system.dtype == torch.float32:
            condition = _spectral_norm(inverse) * _spectral_norm(system)
            if is_damped:  # D's own condition; ‖Gₖₖ‖ is at most the class's weight
                heaviest = float(self.dictionary.class_weights().max())
                condition *= 1 + self.gamma / self.alpha * heaviest
            if not condition < _MAX_FLOAT32_CONDITION:
                raise _NeedsFloat64
        return inverse

    def _damped_inverse(self, blocks: Tensor) -> Tensor:
        """λ(γ·block + λI)⁻¹ for a batch of square blocks."""
        identity = torch.eye(blocks.shape[1], dtype=torch.float64, device=blocks.device)
        # Not `linalg.inv`: MKL's batched LU breaks on large blocks once a thread count is set.
        system = self.gamma / self.alpha * blocks.double() + identity
        return self._cholesky_inverse(system).to(blocks)

    def _cholesky_inverse(self, system: Tensor) -> Tensor:
        factor, failed = torch.linalg.cholesky_ex(system.mT)  # as LAPACK lays it out
        if not failed.any():
            return torch.cholesky_inverse(factor).mT  # symmetric; this way round it is contiguous
        if self.dtype == torch.float32:
            raise _NeedsFloat64
        raise ValueError(f"alpha={self.alpha:g} is too small to solve with these samples.")


class CodeSolver(Solver):
    """Sum up explicit codes, without rebuilding the query: ‖ŷₖ‖² = aₖᵀGₖₖaₖ."""

    class_grams: list[Tensor]

    @abstractmethod
    def codes_without(self, queries: Tensor, left_out: Tensor) -> Tensor:
        """Give the (n_atoms, n_queries) codes with each query's ``left_out`` atoms removed."""

    def rebuild(self, queries: Tensor) -> Tensor:
        return self.codes(queries).T @ self.dictionary.atoms_as(self.dtype)

    def sums(self, queries: Tensor, left_out: Tensor | None = None) -> ClassSums:
        similarities = self.dictionary.similarities(queries)
        if left_out is None:
            codes = self._codes_from(queries, similarities)
        else:
            codes = self.codes_without(queries, left_out)
        return ClassSums(self.matches(codes, similarities), *self.code_sums(codes))

    def matches(self, codes: Tensor, similarities: Tensor) -> Tensor:
        return self._class_dots(codes, self.dictionary.by_class(similarities))

    def code_sums(self, codes: Tensor) -> tuple[Tensor, Tensor]:
        """Give the two of :class:`ClassSums` that need no more than the codes."""
        blocks = self.dictionary.by_class(codes)
        mixed = (grams @ a for grams, a in zip(self.class_grams, blocks, strict=True))
        return self._class_dots(codes, mixed), self._class_dots(codes, blocks)

    def _class_dots(self, codes: Tensor, blocks: Iterable[Tensor]) -> Tensor:
        pairs = zip(self.dictionary.by_class(codes), blocks, strict=True)
        return torch.cat([(a * block).sum(1) for a, block in pairs])[self.dictionary.places]

    def _codes_from(self, queries: Tensor, similarities: Tensor) -> Tensor:
        return self.codes(queries)


class SampleSolver(CodeSolver):
    """Invert the N×N system: for kernels, and for fewer samples than features."""

    def _factorise(self, dtype: torch.dtype) -> None:
        dictionary = self.dictionary
        system = dictionary.gram(dtype)
        if self.gamma:
            same_class = dictionary.targets[:, None] == dictionary.targets
            system = system * (self.coupling + self.gamma * same_class.to(dtype))
        self.inverse = self._invert(system)
        self.class_grams = dictionary.class_grams(dtype)

    def codes(self, queries: Tensor) -> Tensor:
        return self._codes_from(queries, self.dictionary.similarities(queries))

    def codes_without(self, queries: Tensor, left_out: Tensor) -> Tensor:
        own = left_out[:, :1]
        if self.gamma or not self._are_rows(queries, own[:, 0]):
            codes = self.codes(queries).T  # (n_queries, n_atoms)
        else:
            # Atom i's code is eᵢ − λP[:, i], and leaving i out cancels the second term.
            codes = queries.new_zeros(len(own), len(self.inverse))
            codes.scatter_(1, own, 1 / self.dictionary.atom_scales[own].to(codes))
        block = self.inverse[left_out[:, :, None], left_out[:, None]]
        shift = _solve_each(block, codes.gather(1, left_out))
        for atom, amount in zip(left_out.T, shift.T, strict=True):
            codes = codes - amount[:, None] * self.inverse[atom]
        return codes.scatter(1, left_out, 0).T.contiguous()

    def _are_rows(self, queries: Tensor, positions: Tensor) -> bool:
        """Whether ``queries`` are these training rows, and no gradient tells the two apart."""
        rows = self.dictionary.rows(positions).to(queries)
        return not (queries.requires_grad or rows.requires_grad) and torch.equal(queries, rows)

    def _codes_from(self, queries: Tensor, similarities: Tensor) -> Tensor:
        return inner(self.inverse, similarities.T)


class FeatureSolver(CodeSolver):
    """Invert the d×d system. It holds λZ, λD⁻¹ and W/λ, whose sizes do not grow as λ shrinks."""

    def _factorise(self, dtype: torch.dtype) -> None:
        dictionary = self.dictionary
        atoms, grams = dictionary.atoms_as(dtype), dictionary.class_grams(dtype)
        if self.gamma:
            damping = [self._damped_inverse(block) for block in grams]
            pairs = zip(damping, dictionary.by_class(atoms), strict=True)
            damped = torch.cat([(factor @ block).flatten(0, 1) for factor, block in pairs])
            system = (atoms.T @ damped).mul_(self.coupling)
        else:
            damping, damped, system = [], atoms, dictionary.scatter(dtype)
        self.projector = inner(damped, self._invert(system, is_damped=True))  # Z W
        self.damped, self.damping, self.class_grams = damped, damping, grams

    def codes(self, queries: Tensor) -> Tensor:
        return inner(self.projector, queries)

    def codes_without(self, queries: Tensor, left_out: Tensor) -> Tensor:
        damped, projector = self.damped[left_out], self.projector[left_out]  # (q, group, d)
        classmates, damping = self._damping_rows(left_out)
        own_block = damping @ (classmates[:, :, None] == left_out[:, None]).to(damping)
        block = own_block - self.coupling * damped @ projector.mT  # λ P[S, S]
        shift = _solve_each(block, (projector @ queries[:, :, None])[:, :, 0])[:, None]
        codes = self.codes(queries + self.coupling * (shift @ damped)[:, 0])
        codes.scatter_add_(0, classmates.T, -(shift @ damping)[:, 0].T)
        return codes.scatter_(0, left_out.T, 0)

    def _damping_rows(self, left_out: Tensor) -> tuple[Tensor, Tensor]:
        """The (q, n) atoms on which the left-out rows of λD⁻¹ can be non-zero, and those rows."""
        if not self.gamma:
            identity = torch.eye(left_out.shape[1], dtype=self.dtype, device=left_out.device)
            return left_out, identity.expand(len(left_out), -1, -1)
        dictionary = self.dictionary
        place = dictionary.places[dictionary.targets[left_out[:, :1]]]
        start, size, areas = dictionary.starts[place], dictionary.sizes[place], dictionary.sizes**2
        steps = torch.arange(int(size.max()), device=left_out.device)
        column = steps.minimum(size - 1)  # smaller classes are padded with zeros
        row_start = (areas.cumsum(0) - areas)[place] + (left_out - start) * size
        entries = torch.cat([block.flatten() for block in self.damping])
        rows = entries[row_start[:, :, None] + column[:, None]] * (steps < size)[:, None]
        return start + column, rows


class ScatterSolver(Solver):
    """Rebuild each class's share with one d×d matrix, so that cost stops growing with N."""

    def _factorise(self, dtype: torch.dtype) -> None:
        scatters = self.dictionary.class_scatters(dtype)
        self.damping = self._damped_inverse(scatters) if self.gamma else None
        shares = scatters if self.damping is None else scatters @ self.damping  # λXₖᵀZₖ
        system = self.coupling * shares.sum(0)
        inverse = self._invert((system + system.T) / 2, is_damped=True)
        self.inverse = inverse.double()  # W/λ
        self.rebuilders = inner(shares.flatten(0, 1), inverse)  # XₖᵀZₖW, stacked

    @property
    def values_per_query(self) -> int:
        return min(len(self.rebuilders), _CLASSES_AT_ONCE * self.rebuilders.shape[1])

    def codes(self, queries: Tensor) -> Tensor:
        pulls = self.inverse @ queries.double().T
        blocks = [
            atoms.double() @ (pulls if self.damping is None else self.damping[k].double() @ pulls)
            for k, atoms in enumerate(self.dictionary.each_class())
        ]
        return torch.cat(blocks).to(self.dtype)

    def rebuild(self, queries: Tensor) -> Tensor:
        residuals = self.alpha * queries.double() @ self.inverse
        return ((queries - residuals) / self.coupling).to(self.dtype)

    def sums(self, queries: Tensor, left_out: Tensor | None = None) -> ClassSums:
        drivers = queries.double()
        if left_out is not None:
            place = self.dictionary.places[self.dictionary.targets[left_out[:, 0]]]
            own_share = self._left_out_share(drivers, left_out, place)
            drivers = drivers + self.coupling * own_share
        pulls = (drivers @ self.inverse).to(self.dtype)
        drivers, factors = drivers.to(self.dtype), torch.stack([queries, pulls], dim=1)
        budget = CACHED_VALUES if queries.is_cpu else _GPU_VALUES
        n_values = 1 if torch.compiler.is_exporting() else queries.numel()
        width, step = queries.shape[1], max(1, budget // n_values)
        pieces = []
        for first in range(0, self.dictionary.n_classes, step):
            rebuilders = self.rebuilders[first * width : (first + step) * width]
            rebuilt = inner(drivers, rebuilders).unflatten(1, (-1, width))  # (q, step, d)
            if left_out is not None:
                (rows,) = torch.where((first <= place) & (place < first + step))
                own = rows, place[rows] - first
                rebuilt = rebuilt.index_put(own, -own_share[rows].to(self.dtype), accumulate=True)
            energies = torch.linalg.vector_norm(rebuilt, dim=2).square()
            pieces.append(torch.cat([factors @ rebuilt.mT, energies[:, None]], dim=1))
        match, pull, energy = torch.cat(pieces, dim=2).permute(1, 2, 0)
        # Class k's own equations, (γGₖₖ + λI)aₖ = XₖWy, give the norm of its code.
        code_norm = pull - self.gamma / self.alpha * energy
        return ClassSums(*(part[self.dictionary.places] for part in (match, energy, code_norm)))

    def _left_out_share(self, queries: Tensor, left_out: Tensor, place: Tensor) -> Tensor:
        """Z[S]ᵀ P[S, S]⁻¹ a[S]: what leaves the own class, and is offered to all of them."""
        atoms = damped = self.dictionary.atoms[left_out].double()  # (q, group, d)
        if self.damping is not None:
            damped = torch.empty_like(atoms)
            for k in place.unique():
                damped[place == k] = atoms[place == k] @ self.damping[k].double()
        projector = damped @ self.inverse
        block = -(self.gamma / self.alpha * atoms + self.coupling * projector) @ damped.mT
        block = block + torch.eye(block.shape[1], dtype=block.dtype, device=block.device)
        shift = _solve_each(block, (projector @ queries[:, :, None])[:, :, 0])
        return (shift[:, None] @ damped)[:, 0]


def solve(dictionary: Dictionary, alpha: float, gamma: float) -> Solver:
    """Factorise in the form that scores a query most cheaply."""
    atoms = dictionary.atoms
    kind = cheapest_form(
        dictionary.sizes, atoms.shape[1], bool(dictionary.kernel_gamma), atoms.device
    )
    return kind(dictionary, alpha, gamma)


def cheapest_form(sizes: Tensor, width: int, kernel: bool, device: torch.device) -> type[Solver]:
    """Choose a solver for classes of these ``sizes``, and refuse one that memory cannot hold."""
    n_atoms, blocks, scatters = int(sizes.sum()), int(sizes.square().sum()), len(sizes) * width**2
    kind: type[Solver]
    if kernel or n_atoms <= width:
        kind, n_values = SampleSolver, 4 * n_atoms**2
    elif scatters < 2 * n_atoms * width + blocks:
        kind, n_values = ScatterSolver, 3 * scatters
    else:
        kind, n_values = FeatureSolver, 4 * width**2 + 2 * n_atoms * width + 2 * blocks
    if n_values > 2**25 and 8 * n_values > (free := free_memory(device)):
        remedy = (
            "kernel='linear', after Nystroem if need be" if kernel else "PCA to cut the features"
        )
        raise MemoryError(
            f"Solving for {n_atoms:,} samples of {width:,} features needs "
            f"{8e-9 * n_values:,.1f} GB, but {free / 1e9:,.1f} GB is free on the {device.type}. "
            f"Use {remedy}, or fewer samples."
        )
    return kind


def _solve_each(blocks: Tensor, values: Tensor) -> Tensor:
    return torch.linalg.solve(blocks.double(), values.double()).to(values.dtype)


def _spectral_norm(matrix: Tensor) -> float:
    """Estimate a symmetric matrix's largest eigenvalue, to within a small factor."""
    vector = torch.arange(len(matrix), dtype=matrix.dtype, device=matrix.device).square().cos()
    for _ in range(4):
        vector = matrix.detach() @ (vector / torch.linalg.vector_norm(vector))
    return float(torch.linalg.vector_norm(vector))
