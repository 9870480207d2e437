"""Collaborative representation as a differentiable torch module."""

from typing import Self

import torch
from torch import Tensor, nn

from crckit.base.checks import check_number, check_option
from crckit.collaborative.dictionary import Dictionary, atom_scales, class_order
from crckit.collaborative.rules import class_scores
from crckit.collaborative.solvers import Solver, solve


class CollaborativeLayer(nn.Module):
    """CRC or ProCRC under a metric, differentiable through the closed form.

    Gradients reach the queries, and the atoms if they require them; never the metric. Rows are
    used as they are given, so scale them to unit length first. The solve ignores autocast.

    Parameters
    ----------
    alpha : float, default=0.1
    gamma : float, default=0.0
        ProCRC's γ; 0 is CRC.
    rule : "residual", "regularized" or "probabilistic", default="residual"
        CRC's two scores, or ProCRC's.

    Examples
    --------
    >>> rows = torch.nn.functional.normalize(torch.rand(12, 5)).requires_grad_()
    >>> targets = torch.arange(12) % 3
    >>> layer = CollaborativeLayer().bind(rows, targets)
    >>> scores = layer(rows, leave_out=torch.arange(12))
    >>> torch.nn.functional.cross_entropy(-10 * scores, targets).backward()
    >>> rows.grad.shape
    torch.Size([12, 5])
    """

    def __init__(self, alpha: float = 0.1, gamma: float = 0.0, rule: str = "residual") -> None:
        super().__init__()
        check_number("alpha", alpha)
        check_number("gamma", gamma, zero=True)
        check_option("rule", rule, "residual", "regularized", "probabilistic")
        self.alpha, self.gamma, self.rule = alpha, gamma, rule
        self._solver: Solver | None = None

    def bind(
        self,
        atoms: Tensor,
        targets: Tensor,
        metric: Tensor | None = None,
        class_weights: Tensor | None = None,
        sample_weight: Tensor | None = None,
    ) -> Self:
        """Factorise (n_atoms, n_features) ``atoms`` of classes 0 to K − 1, under Σ = ``metric``."""
        if len(atoms) != len(targets) or not targets.bincount().all():
            raise ValueError("targets must number each atom's class from 0, with no class unused.")
        order = class_order(targets)
        self._positions = order.argsort()
        with torch.autocast(atoms.device.type, enabled=False):
            self._factor = None if metric is None else torch.linalg.cholesky(metric.detach())
            scales = torch.ones(int(targets.max()) + 1) if class_weights is None else class_weights
            rows = self._whitened(atoms[order].to(torch.promote_types(atoms.dtype, torch.float32)))
            scales, targets = scales.to(rows).sqrt(), targets[order]
            weights = None if sample_weight is None else sample_weight[order]
            rows = rows * atom_scales(scales, targets, weights)[:, None]
            dictionary = Dictionary(rows, targets, scales, sample_weight=weights)
            self._solver = solve(dictionary, self.alpha, self.gamma)
        return self

    def forward(self, queries: Tensor, leave_out: Tensor | None = None) -> Tensor:
        """Give (n_queries, n_classes) scores, least best, each without atom ``leave_out[i]``."""
        return self._scores(queries, leave_out, self.rule)

    def cost(self, queries: Tensor, leave_out: Tensor | None = None) -> Tensor:
        """Give each query's J at its best code: ``rᵀΣ⁻¹r + λ‖a‖²``, plus ProCRC's term."""
        return self._scores(queries, leave_out, "cost")[:, 0]

    def _scores(self, queries: Tensor, leave_out: Tensor | None, rule: str) -> Tensor:
        if self._solver is None:
            raise ValueError("Call bind(atoms, targets) before scoring queries.")
        dtype = self._solver.dictionary.atoms.dtype
        left_out = None if leave_out is None else self._positions[leave_out, None]
        with torch.autocast(queries.device.type, enabled=False):
            whitened = self._whitened(queries.to(dtype))
            return class_scores(self._solver, whitened, (rule,), left_out)[0].to(dtype)

    def _whitened(self, rows: Tensor) -> Tensor:
        if self._factor is None:
            return rows
        return torch.linalg.solve_triangular(self._factor.to(rows).T, rows, upper=True, left=False)
