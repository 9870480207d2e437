"""The graph head's texture member: a collaborative code of the texture, summed by class.

That sum is ridge regression to the labels, so the member keeps a matrix and no dictionary.
"""

import math
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from crckit.base.calibration import fit_sharpness
from crckit.base.copies import copy_groups
from crckit.base.labels import pick_evenly
from crckit.collaborative.products import gram
from crckit.graph.collaborator import Standardiser

_ALPHA = 0.1  # for unit rows; from 0.01 to 0.3 all score alike
_SHARES = tuple(tenths / 10 for tenths in range(10))
_MOST_ROWS, _MOST_CLASSES = 2048, 200
_N_FOLDS, _LEAST_TRIALS = 32, 10
_USUAL_SHARPNESS = 10.0  # when too few rows can be held out
_SHARPNESS_BOUNDS = (0.0, 100.0)  # equal scores would ask for any
_ROWS_AT_ONCE = 4096


class TextureMember(nn.Module):
    """``share`` is its part of the head's logits, and ``sharpness`` makes logits of its scores."""

    centre: Tensor  # (width,)
    solution: Tensor  # (width + 1, n_classes), with the intercepts last

    def __init__(self, share: float, sharpness: float, centre: Tensor, solution: Tensor) -> None:
        super().__init__()
        self.share, self.sharpness = float(share), float(sharpness)
        self.register_buffer("centre", centre, persistent=False)  # a checkpoint needs neither
        self.register_buffer("solution", solution, persistent=False)

    @classmethod
    def fit(
        cls, share: float, sharpness: float, textures: Tensor, targets: Tensor, weights: Tensor
    ) -> Self:
        """Solve a system as large as the rows or the columns, whichever are fewer."""
        centre, n_classes = _centre(textures), int(targets.max()) + 1

        def scaled(rows: Tensor, labels: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
            roots = weights.sqrt()[:, None]
            return _prepared(rows, centre) * roots, F.one_hot(labels, n_classes) * roots

        if len(textures) <= textures.shape[1]:
            rows, wanted = scaled(textures, targets, weights)
            solution = rows.T @ _solve(gram(rows), wanted)
        else:
            scatter = moments = textures.new_zeros(())
            pieces = (part.split(_ROWS_AT_ONCE) for part in (textures, targets, weights))
            for rows, wanted in map(scaled, *pieces, strict=True):
                scatter, moments = scatter + gram(rows.T.contiguous()), moments + rows.T @ wanted
            solution = _solve(scatter, moments)
        return cls(share, sharpness, centre.cpu(), solution.cpu())

    def forward(self, textures: Tensor) -> Tensor:
        with torch.autocast(textures.device.type, enabled=False):
            return self.sharpness * (_prepared(textures, self.centre) @ self.solution)

    def blend(self, logits: Tensor, textures: Tensor) -> Tensor:
        return logits.lerp(self(textures).to(logits), self.share)

    def state(self) -> dict[str, Any]:
        return {"share": self.share, "sharpness": self.sharpness, **dict(self.named_buffers())}

    @classmethod
    def restore(cls, n_classes: int, **state: Any) -> Self:
        member = cls(**state)
        if member.solution.shape != (len(member.centre) + 1, n_classes) or not 0 < member.share < 1:
            raise ValueError("its texture member does not fit its classes")
        return member


def weigh_texture(
    textures: Tensor, summaries: Tensor, targets: Tensor, weights: Tensor
) -> tuple[float, float]:
    """Give the share and the sharpness of least log loss, on rows that are left out in turn.

    A kernel on the ``summaries`` stands in for the other members, which are dear to refit.
    """
    some = _sample(targets.cpu().numpy())
    textures, summaries, weights = textures[some], summaries[some], _kept(weights, targets, some)
    targets = targets[some].unique(return_inverse=True)[1]
    folds, is_trial = _folds(summaries.cpu(), targets.cpu().numpy())
    if (n_trials := int(is_trial.sum())) < _LEAST_TRIALS:
        return 0.0, _USUAL_SHARPNESS
    standardised = Standardiser.of(summaries)(summaries)
    own, others = (gram(_prepared(rows, _centre(rows))) for rows in (textures, standardised))
    kernels = own, (others - 2).exp() + 1  # an RBF kernel, with an intercept
    scores = torch.stack([_left_out(it, targets, weights, folds)[is_trial] for it in kernels])
    smoothing = 1 / (n_trials + 2)  # or flawless trials would ask for certainty
    trials = targets[is_trial], F.normalize(weights[is_trial], p=1, dim=0), smoothing
    sharpness, _ = fit_sharpness(scores, *trials, bounds=_SHARPNESS_BOUNDS)
    texture, rest = scores * sharpness[:, None, None]

    def loss(share: float) -> float:
        return float(fit_sharpness(rest.lerp(texture, share)[None], *trials, bounds=(1, 1))[1])

    return min(_SHARES, key=loss), float(sharpness[0])


def _sample(targets: np.ndarray) -> np.ndarray:
    """Of too many rows, leave out classes too: a few rows of each would halve the sharpness."""
    step = math.ceil(min((targets.max() + 1) / _MOST_CLASSES, len(targets) / _MOST_ROWS))
    return pick_evenly(targets, _MOST_ROWS, among=np.flatnonzero(targets % step == 0))


def _kept(weights: Tensor, targets: Tensor, some: np.ndarray) -> Tensor:
    """Give ``some`` rows weights under which each class keeps its part of the whole."""
    own, labels = weights[some], targets[some]
    factors = targets.bincount(weights)[labels] / labels.bincount(own)[labels].clamp(min=1e-30)
    return own * factors * (len(some) / len(weights))


def _centre(rows: Tensor) -> Tensor:
    sums = [F.normalize(some).sum(0) for some in rows.split(_ROWS_AT_ONCE)]
    return torch.stack(sums).sum(0) / len(rows)


def _prepared(rows: Tensor, centre: Tensor) -> Tensor:
    """Give unit length, centre, give unit length again, and add a column of ones."""
    centred = F.normalize(F.normalize(rows) - centre, eps=1e-4)  # any shorter is rounding
    return F.pad(centred, (0, 1), value=1.0)


def _solve(products: Tensor, wanted: Tensor) -> Tensor:
    system = products.double()
    system.diagonal().add_(_ALPHA)
    return torch.cholesky_solve(wanted.double(), torch.linalg.cholesky(system)).float()


def _folds(summaries: Tensor, targets: np.ndarray) -> tuple[Tensor, Tensor]:
    """Deal each class's groups of copies to folds, and mark the rows whose class has another."""
    groups = copy_groups(summaries, targets)
    group_targets = targets[np.unique(groups, return_index=True)[1]]
    turns = group_targets.argsort(stable=True).argsort()
    is_trial = np.bincount(group_targets)[targets] > 1
    return torch.as_tensor(turns[groups] % _N_FOLDS), torch.as_tensor(is_trial)


def _left_out(kernel: Tensor, targets: Tensor, weights: Tensor, folds: Tensor) -> Tensor:
    """Give each row's scores from a fit without its fold, through one inverse."""
    system = kernel.double() + (_ALPHA / weights.double().clamp(min=1e-12)).diag()
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(system))
    scores = F.one_hot(targets).double()
    codes = inverse @ scores
    for fold in folds.unique():
        (rows,) = torch.where(folds == fold)
        scores[rows] -= torch.linalg.solve(inverse[rows][:, rows], codes[rows])
    return scores.float()
