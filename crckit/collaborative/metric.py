"""The Mahalanobis metric of Chakraborti, McCane, Mills and Pal (arXiv 1905.01168).

J = Σ (rᵀΣ⁻¹r + λ‖a‖²) + penalty·‖Σ‖², summed over training queries that are coded without
themselves. For fixed Σ the codes are CRC's after whitening. For fixed codes,
∂J/∂Σ = −Σ⁻¹RΣ⁻¹ + 2·penalty·Σ = 0 gives Σ = (R / 2·penalty)^(1/3), with R the residuals' scatter.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from crckit.collaborative.dictionary import Dictionary, class_order
from crckit.collaborative.products import gram, inner
from crckit.collaborative.solvers import CodeSolver, FeatureSolver, SampleSolver
from crckit.collaborative.trials import make_trials, pick_rows

MAX_ROWS = 8192  # more rows sharpen Σ too little to pay for
FLOOR = 0.1  # of the mean eigenvalue
_LEAST_FLOOR = 1e-6  # Σ's scale multiplies λ, which must not vanish
_ROUNDING = 1e-12  # of the largest eigenvalue; copies of a row add such directions to the span
_QUERIES_AT_ONCE = 1024


@dataclass(eq=False, repr=False)
class Metric:
    """Σ, with eigenvalue ``floor`` in every direction that ``basis`` leaves out."""

    basis: Tensor  # (rank, n_features), orthonormal rows
    values: Tensor  # (rank,)
    floor: float

    @classmethod
    def identity(cls, like: Tensor) -> Metric:
        return cls(like.new_empty(0, like.shape[1]), like.new_empty(0), 1.0)

    def power(self, rows: Tensor, exponent: float) -> Tensor:
        """Give ``rows @ Σ^exponent``."""
        basis, rest = self.basis.to(rows), self.floor**exponent
        gains = (self.values**exponent - rest).to(rows)
        return rest * rows + inner(inner(rows, basis) * gains, basis.T)

    def whiten(self, rows: Tensor, share: float) -> Tensor:
        return self.power(rows.to(self.basis.dtype), -share / 2) if share else rows

    def squared_norm(self) -> float:
        n_floored = self.basis.shape[1] - len(self.values)
        return float(self.values.double().square().sum()) + n_floored * self.floor**2


def in_own_span(rows: Tensor) -> tuple[Tensor, Tensor | None]:
    """If rows are fewer than features, give their coordinates in their span, and its basis."""
    if len(rows) >= rows.shape[1]:
        return rows, None
    span, triangle = torch.linalg.qr(rows.T)
    return triangle.T.contiguous(), span


def settle(
    rows: Tensor,
    targets: Tensor,
    sample_weight: Tensor | None,
    is_query: Tensor,
    alpha: float,
    gamma: float,
    penalty: float,
    max_iter: int,
    tol: float,
) -> tuple[Metric, list[float]]:
    """Alternate the codes and Σ until Σ changes by less than ``tol``. Give Σ, and J for each Σ."""
    n_classes, n_features = int(targets.max()) + 1, rows.shape[1]
    chosen = pick_rows(targets, max(MAX_ROWS, n_classes))
    chosen = chosen[class_order(targets[chosen])]
    rows, targets, scales = rows[chosen], targets[chosen], rows.new_ones(n_classes)
    positions = is_query[chosen].nonzero()[:, 0]
    groups = make_trials(Dictionary(rows, targets, scales), positions, every_row=True).groups
    if sample_weight is not None:  # as an atom and as a query, such a row counts as its copies do
        rows = rows * sample_weight.to(rows)[chosen, None].sqrt()
    rows, span = in_own_span(rows)  # every residual lies there

    def scatter_and_cost(metric: Metric) -> tuple[Tensor, float]:
        whitened = Dictionary(metric.power(rows, -0.5), targets, scales)
        kind = SampleSolver if len(rows) <= n_features else FeatureSolver
        scatter, code_norm = _residual_scatter(kind(whitened, alpha, gamma), rows, groups)
        outside = (n_features - rows.shape[1]) * metric.floor**2
        penalties = alpha * code_norm + penalty * (metric.squared_norm() + outside)
        return scatter, float(metric.power(scatter, -1).trace()) + penalties

    metric, costs = Metric.identity(rows), list[float]()
    scatter, _ = scatter_and_cost(metric)
    identity = torch.eye(rows.shape[1], dtype=rows.dtype, device=rows.device)
    matrix = identity
    for _ in range(max_iter):
        spectrum, basis = torch.linalg.eigh(scatter)
        values = (spectrum.clamp(min=0) / (2 * penalty)) ** (1 / 3)
        floor = max(
            FLOOR * float(values[spectrum >= _ROUNDING * spectrum[-1]].mean()), _LEAST_FLOOR
        )
        floor = min(floor, metric.floor) if costs else floor  # were it to rise, J could too
        metric = Metric(basis.T[values > floor], values[values > floor], floor)
        scatter, cost = scatter_and_cost(metric)
        costs.append(cost)
        previous, matrix = matrix, metric.power(identity, 1)
        if torch.linalg.norm(matrix - previous) <= tol * torch.linalg.norm(matrix):
            break
    basis = metric.basis if span is None else metric.basis @ span.T
    return Metric(basis.cpu(), metric.values.cpu(), metric.floor), costs


def _residual_scatter(
    solver: CodeSolver, rows: Tensor, groups: list[Tensor]
) -> tuple[Tensor, float]:
    """Give R in the unwhitened space of ``rows``, and the codes' total squared norm.

    ProCRC's term is under Σ too, so R gains γ Σₖ (ŷ − ŷₖ)(ŷ − ŷₖ)ᵀ = γ(K − 2) ŷŷᵀ + γ Σₖ ŷₖŷₖᵀ.
    """
    dictionary, atoms = solver.dictionary, rows.to(solver.dtype)
    scatter, code_norm = atoms.new_zeros(rows.shape[1], rows.shape[1]), 0.0
    code_grams = [atoms.new_zeros(count, size, size) for count, size in dictionary.buckets]
    for left_out in (chunk for group in groups for chunk in group.split(_QUERIES_AT_ONCE)):
        codes = solver.codes_without(dictionary.atoms_as(solver.dtype)[left_out[:, 0]], left_out)
        rebuilt = atoms.T @ codes  # (n_features, n_queries)
        scatter += gram(atoms[left_out[:, 0]].T - rebuilt)
        code_norm += float(codes.square().sum())
        if solver.gamma:
            scatter += (solver.coupling - 1) * gram(rebuilt)
            for total, block in zip(code_grams, dictionary.by_class(codes), strict=True):
                total += block @ block.mT
    if solver.gamma:
        pairs = zip(code_grams, dictionary.by_class(atoms), strict=True)
        mixed = torch.cat([(total @ block).flatten(0, 1) for total, block in pairs])
        scatter += solver.gamma * atoms.T @ mixed
    return scatter.to(rows.dtype), code_norm
