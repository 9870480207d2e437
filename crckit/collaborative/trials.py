"""Leave-out trials: training rows scored without themselves or their near-copies."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from crckit.base.copies import in_like_units, measure, near_copies
from crckit.base.labels import pick_evenly
from crckit.collaborative.dictionary import Dictionary
from crckit.collaborative.rules import class_scores
from crckit.collaborative.solvers import Solver

_BANDWIDTH = 0.3  # of the margins' spread
_HALF = 0.5 - 1e-9  # so that rounding does not decide between two middle values


@dataclass
class Trials:
    """Atoms that serve as queries."""

    positions: Tensor  # (n,)
    targets: Tensor  # (n,)
    weights: Tensor  # (n,) sum to one, and stand for all the rows under their class weights
    groups: list[Tensor]  # the atoms that leave with each; consecutive trials of one group size
    repeats: Tensor  # (n,) how many trials each one's group holds; together they are one's evidence

    def __len__(self) -> int:
        return len(self.positions)

    @property
    def n_distinct(self) -> float:
        return float(self.repeats.reciprocal().sum())

    def scores(self, solver: Solver, rules: tuple[str, ...]) -> Tensor:
        """Give (n_rules, n_trials, n_classes) scores."""
        dictionary = solver.dictionary
        pieces = [class_scores(solver, dictionary.rows(g[:, 0]), rules, g) for g in self.groups]
        empty = self.weights.new_empty(len(rules), 0, dictionary.n_classes)
        return torch.cat([empty, *pieces], dim=1)

    def accuracy(self, scores: Tensor) -> float:
        return float(self.weights @ (scores.argmin(1) == self.targets).double())

    def smooth_hits(self, scores: Tensor) -> Tensor:
        """Count close calls as partly right, which ranks settings with less noise than accuracy."""
        logs = scores.log()
        own = logs.gather(1, self.targets[:, None])[:, 0]
        margins = logs.scatter(1, self.targets[:, None], torch.inf).amin(1) - own
        sizes, order = margins.abs().sort()
        spread = sizes[(self.weights[order].cumsum(0) < _HALF).sum()].clamp(min=1e-300)  # median
        return (margins / (_BANDWIDTH * spread)).sigmoid()


def pick_rows(targets: Tensor, limit: int, among: Tensor | None = None) -> Tensor:
    """:func:`pick_evenly`, for tensors on any device."""
    rows = pick_evenly(targets.cpu().numpy(), limit, None if among is None else among.cpu().numpy())
    return torch.as_tensor(rows, device=targets.device)


def make_trials(
    dictionary: Dictionary, positions: Tensor, every_row: bool = False, honest: Tensor | None = None
) -> Trials:
    """Group each of the sorted ``positions`` with its near-copies.

    A row whose group is its whole class cannot be right, and is dropped unless ``every_row``.
    So is a row with a copy outside the ``honest`` positions: the model has as good as seen it.
    """
    atoms, asked = dictionary.atoms, positions.cpu().numpy()
    if dictionary.sample_weight is not None:  # copies may differ in weight
        atoms = atoms * dictionary.sample_weight.rsqrt().to(atoms)[:, None]
    atoms = in_like_units(atoms)
    measures = measure(atoms, dictionary.targets, dictionary.scales)
    targets = dictionary.targets.cpu().numpy()
    copies, sizes = near_copies(atoms, targets, asked, measures)
    usable = every_row | (sizes < np.bincount(targets)[targets[asked]])
    if honest is not None:
        usable &= np.isin(copies, honest.cpu().numpy()).all(1)
    groups = [
        torch.as_tensor(copies[usable & (sizes == size), :size], device=positions.device)
        for size in np.unique(sizes[usable])
    ]
    positions = torch.cat([positions[:0], *(group[:, 0] for group in groups)])
    own = dictionary.targets[positions]
    weights = dictionary.atom_scales[positions].double().square()
    tried = torch.as_tensor(np.bincount(own.cpu(), weights.cpu(), dictionary.n_classes))
    weights *= (dictionary.class_weights() / tried.to(weights))[own]
    repeats = torch.cat([weights[:0], *(torch.isin(group, positions).sum(1) for group in groups)])
    return Trials(positions, own, weights / weights.sum(), groups, repeats)
