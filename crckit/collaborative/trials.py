"""Leave-out trials: training rows scored without themselves or their near-copies."""

from dataclasses import dataclass

import torch
from torch import Tensor

from crckit.base.copies import near_copy_limit
from crckit.base.labels import pick_evenly
from crckit.collaborative.dictionary import Dictionary
from crckit.collaborative.rules import class_scores
from crckit.collaborative.solvers import Solver

MAX_GROUP = 64
_BANDWIDTH = 0.3  # of the margins' spread


@dataclass
class Trials:
    """Atoms that serve as queries."""

    positions: Tensor  # (n,)
    targets: Tensor  # (n,)
    weights: Tensor  # (n,) sum to one, and stand for all the rows under their class weights
    groups: list[Tensor]  # the atoms that leave with each; consecutive trials of one group size

    def __len__(self) -> int:
        return len(self.positions)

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
        spread = margins.abs().median().clamp(min=1e-300)
        return (margins / (_BANDWIDTH * spread)).sigmoid()


def pick_rows(targets: Tensor, limit: int, among: Tensor | None = None) -> Tensor:
    """:func:`pick_evenly`, for tensors on any device."""
    rows = pick_evenly(targets.cpu().numpy(), limit, None if among is None else among.cpu().numpy())
    return torch.as_tensor(rows, device=targets.device)


def make_trials(dictionary: Dictionary, positions: Tensor, every_row: bool = False) -> Trials:
    """Group each of the sorted ``positions`` with its near-copies.

    A row whose group is its whole class cannot be right, and is dropped unless ``every_row``.
    """
    neighbours, group_sizes = _near_copies(dictionary, positions)
    class_sizes = dictionary.sizes[dictionary.places]
    usable = every_row | (group_sizes < class_sizes[dictionary.targets[positions]])
    chosen = [usable & (group_sizes == size) for size in group_sizes[usable].unique()]
    groups = [neighbours[rows, : group_sizes[rows][0]] for rows in chosen]
    positions = torch.cat([positions[:0], *(group[:, 0] for group in groups)])
    targets = dictionary.targets[positions]
    mass = dictionary.scales.double() ** 2 * class_sizes
    weights = (mass / targets.bincount(minlength=dictionary.n_classes))[targets]
    return Trials(positions, targets, weights / weights.sum(), groups)


def _near_copies(dictionary: Dictionary, positions: Tensor) -> tuple[Tensor, Tensor]:
    """Give each row's nearest classmates, itself first, and how many of them are near-copies."""
    width = dictionary.atoms.shape[1]
    scales = dictionary.scales[dictionary.classes]
    blocks = dictionary.by_class(dictionary.atoms)
    squared = torch.linalg.vector_norm(dictionary.atoms, dim=1).square()
    totals = torch.cat([block.sum(1) for block in dictionary.by_class(squared)])
    centres = torch.cat([block.sum(1).square().sum(1) / block.shape[1] for block in blocks])
    freedom = max(1, len(squared) - dictionary.n_classes)
    typical = 2 * float(((totals - centres) / scales**2).sum()) / freedom
    limits = (near_copy_limit(typical, width) * scales**2).tolist()

    neighbours = positions[:, None].repeat(1, MAX_GROUP)
    sizes = torch.ones_like(positions)
    starts = [*dictionary.starts.tolist(), len(squared)]
    bounds = torch.searchsorted(positions, positions.new_tensor(starts)).tolist()
    for k, atoms in enumerate(dictionary.each_class()):
        for first in range(bounds[k], bounds[k + 1], 256):
            rows = slice(first, min(first + 256, bounds[k + 1]))
            own = positions[rows] - starts[k]
            lengths = squared[starts[k] : starts[k + 1]]
            distances = torch.addmm(lengths + lengths[own, None], atoms[own], atoms.T, alpha=-2)
            sizes[rows] = (distances <= limits[k]).sum(1).clamp(1, MAX_GROUP)
            if (most := int(sizes[rows].max())) > 1:
                nearest = distances.scatter(1, own[:, None], -1).topk(most, largest=False).indices
                neighbours[rows, :most] = starts[k] + nearest
    return neighbours, sizes
