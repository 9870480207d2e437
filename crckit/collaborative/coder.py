"""A fitted collaborative classifier for one region: its dictionary, settings and calibration."""

from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor

from crckit.collaborative import rules
from crckit.collaborative.confidence import transformed
from crckit.collaborative.dictionary import Dictionary, atom_scales, unit_rows
from crckit.collaborative.screening import best_classes
from crckit.collaborative.solvers import Solver, solve


@dataclass(eq=False, repr=False)
class Coder:
    """The fields are all that is pickled or saved; each device factorises them on first use."""

    atoms: Tensor
    targets: Tensor
    scales: Tensor
    kernel_gamma: float
    intercept: float
    alpha: float
    gamma: float
    rule: str
    robust: bool
    transform: str
    sharpness: float
    robust_steps: int = 10
    robust_floor: float = 1e-4  # ε: the least residual that a feature is weighted by
    sample_weight: Tensor | None = None

    def __post_init__(self) -> None:
        self.solvers: dict[torch.device, Solver] = {}
        self._stiffness: dict[torch.device, Tensor] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "solvers": {}, "_stiffness": {}}

    def state(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def has(self, n_rows: int, n_features: int, n_classes: int) -> bool:
        """Whether the tensors are those of a fit of this size."""
        shapes = self.atoms.shape, self.targets.shape, self.scales.shape
        expected = (n_rows, n_features + bool(self.intercept)), (n_rows,), (n_classes,)
        return shapes == expected and self.targets.unique().tolist() == list(range(n_classes))

    @property
    def atom_scales(self) -> Tensor:
        return atom_scales(self.scales, self.targets, self.sample_weight)

    def solver(self, device: torch.device) -> Solver:
        if device not in self.solvers:
            atoms, targets, scales = (t.to(device) for t in (self.atoms, self.targets, self.scales))
            dictionary = Dictionary(atoms, targets, scales, self.kernel_gamma, self.sample_weight)
            self.solvers[device] = solve(dictionary, self.alpha, self.gamma)
            dictionary.forget_products()
        return self.solvers[device]

    def scores(self, rows: Tensor) -> Tensor:
        """Give each class's score under the rule: (n_rows, n_classes), the least best."""
        return rules.class_scores(self.solver(rows.device), self._drivers(rows), (self.rule,))[0]

    def best_classes(self, rows: Tensor) -> Tensor:
        """Give the class of each row's least score, in as little as half the time."""
        return best_classes(self.solver(rows.device), self._drivers(rows), self.rule)

    def residuals(self, rows: Tensor) -> Tensor:
        """Give each class's squared error in rebuilding the unit rows, by the plain code."""
        return rules.class_scores(self.solver(rows.device), self._queries(rows), ("residual",))[0]

    def logits(self, scores: Tensor) -> Tensor:
        return self.sharpness * transformed(scores, self.transform)

    def weights(self, rows: Tensor) -> Tensor:
        """Give the (n_rows, n_atoms) weights of the unit training rows in each row's code."""
        solver = self.solver(rows.device)
        codes = solver.codes(self._drivers(rows).to(solver.dtype))
        return codes.T * solver.dictionary.atom_scales

    def training_rows(self) -> Tensor:
        """The rows that made the atoms; at unit length if there is no intercept."""
        rows = self.atoms / self.atom_scales[:, None]
        return rows[:, :-1] * (self.intercept / rows[:, -1:]) if self.intercept else rows

    def _queries(self, rows: Tensor) -> Tensor:
        return unit_rows(rows, self.solver(rows.device).dtype, self.intercept)

    def _drivers(self, rows: Tensor) -> Tensor:
        """The queries whose plain codes are the codes of ``rows``."""
        queries = self._queries(rows)
        if not self.robust:
            return queries
        if rows.device not in self._stiffness:
            self._stiffness[rows.device] = rules.robust_stiffness(self.solver(rows.device))
        stiffness = self._stiffness[rows.device]
        return rules.robust_queries(queries, stiffness, self.robust_steps, self.robust_floor)
