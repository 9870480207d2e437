"""From a solver's sums to each class's score. The least score wins."""

from collections.abc import Callable

import torch
from torch import Tensor

from crckit.collaborative.solvers import CACHED_VALUES, ClassSums, Solver

TINY = 1e-30  # scores and code norms stay above it, so that ratios and logarithms are finite
_MIN_CHUNK, _MAX_CHUNK_VALUES = 512, 2**25


def class_scores(
    solver: Solver, queries: Tensor, rules: tuple[str, ...], left_out: Tensor | None = None
) -> Tensor:
    """Score the classes under each of ``rules``: (n_rules, n_queries, n_classes), in float64."""
    pieces = []
    for rows in _slices(queries, chunk_size(solver)):
        chunk = queries[rows].to(solver.dtype)
        sums = solver.sums(chunk, None if left_out is None else left_out[rows])
        sums = ClassSums(*(part.double() for part in sums))
        lengths = solver.dictionary.self_similarities(chunk.double())
        pieces.append(torch.stack([rule_scores(rule, sums, lengths, solver).T for rule in rules]))
    return torch.cat(pieces, dim=1).clamp(min=TINY)


def chunk_size(solver: Solver) -> int:
    """How many queries to score at once."""
    size = min(_MIN_CHUNK, _MAX_CHUNK_VALUES // solver.values_per_query)
    return max(1, size, CACHED_VALUES // solver.values_per_query)


def _slices(queries: Tensor, size: int) -> list[slice]:
    if torch.compiler.is_exporting():  # the number of queries stays free
        return [slice(None)]
    return [slice(start, start + size) for start in range(0, len(queries), size)]


def rule_scores(rule: str, sums: ClassSums, lengths: Tensor, solver: Solver) -> Tensor:
    """Give the (n_classes, n_queries) scores of queries with these squared ``lengths``."""
    match, energy, code_norm = sums
    if rule == "probabilistic":  # ProCRC's ‖ŷ − ŷₖ‖²; class k's own equations give ŷ·ŷₖ
        agreement = (match - solver.gamma * energy - solver.alpha * code_norm) / solver.coupling
        return agreement.sum(0) - 2 * agreement + energy
    if rule == "cost":  # the objective at its least, ‖y‖² − y·ŷ, in a single row
        return lengths - match.sum(0, keepdim=True)
    residual = lengths - 2 * match + energy
    return residual / code_norm.clamp(min=TINY) if rule == "regularized" else residual


def robust_stiffness(solver: Solver) -> Tensor:
    """C, for which ŷ = Cu when the penalties alone balance a weighted residual u."""
    atoms = solver.dictionary.atoms
    identity = torch.eye(atoms.shape[1], dtype=torch.float64, device=atoms.device)
    hat = torch.cat(
        [solver.rebuild(rows.to(solver.dtype)) for rows in identity.split(256)]
    ).double()
    return torch.linalg.solve(identity - hat, hat)


def robust_queries(queries: Tensor, stiffness: Tensor, n_steps: int, floor: float) -> Tensor:
    """Give the queries whose plain codes are the ℓ₁ codes of ``queries``."""

    def forces(chunk: Tensor, slack: Tensor) -> Tensor:
        factor = torch.linalg.cholesky(stiffness + slack.diag_embed())
        return torch.cholesky_solve(chunk[:, :, None], factor)[:, :, 0]

    chunks = queries.double().split(max(1, CACHED_VALUES // stiffness.numel()))
    return torch.cat([reweighted(chunk, forces, n_steps, floor) for chunk in chunks])


def reweighted(
    queries: Tensor, forces: Callable[[Tensor, Tensor], Tensor], n_steps: int, floor: float
) -> Tensor:
    """Give ``ŷ + u``, whose plain code is that of the last reweighting step.

    In each step ``forces(y, V⁻¹)`` solves ``(V⁻¹ + C)u = y``, with ``V⁻¹ = 2 max(|y − ŷ|, floor)``.
    """
    slack = torch.ones_like(queries)
    for _ in range(1 + n_steps):
        force = forces(queries, slack)
        residual = slack * force
        slack = 2 * residual.abs().clamp(min=floor)
    return queries - residual + force
