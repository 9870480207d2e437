"""How much a vector looks like one of the known classes.

With d₀, d₁ and d₂ its Mahalanobis distances to all the rows, the nearest class and the next,

    score = (d₀ − d₁) − 0.05 (d₀ − d₂) − 0.1 max(0, d₁ − usual).

The first term is a relative Mahalanobis distance (Ren et al., 2021): what makes a photo odd for
every class, such as its pose or light, cancels. So would being of another subject altogether, which
the last term restores: 95% of new rows of known classes have a d₁ below ``usual``.
"""

import math
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from scipy import stats
from torch import Tensor
from torch.nn import functional as F

from crckit.base.copies import TABLE_WIDTH, copy_groups
from crckit.base.gaussians import Gaussians, class_sums
from crckit.base.labels import shuffled_ranks
from extractors.runtime.repeatable import single_threaded
from extractors.runtime.settings import standard_torch

MARKED_SHARE = 0.05
_MOST_ROWS = 4096
_N_FOLDS = 10
_ENOUGH_TRIALS = 40  # fewer do not reach into the tail, so a normal one is assumed


@dataclass(frozen=True)
class Settings:
    """The constants of the score, which a model file keeps."""

    shrinkage: float = 0.2
    runner_up: float = 0.05
    remoteness: float = 0.1
    most_columns: int = 1024
    table_width: int = TABLE_WIDTH

    def prepared(self, vectors: Tensor) -> Tensor:
        """Leave a table as it is. Give wider vectors unit length, and fold the widest."""
        if vectors.shape[1] <= self.table_width:
            return vectors.double()
        if vectors.shape[1] > self.most_columns:
            padded = F.pad(vectors, (0, -vectors.shape[1] % self.most_columns))
            vectors = padded.unflatten(1, (-1, self.most_columns)).sum(1)
        return F.normalize(vectors, eps=torch.finfo(vectors.dtype).tiny).float()

    def score(self, distances: Tensor, usual: float) -> Tensor:
        overall, nearest, second = distances.unbind(1)
        excess = (nearest - usual).clamp(min=0)
        return overall - nearest - self.runner_up * (overall - second) - self.remoteness * excess


@dataclass(eq=False)
class Familiarity:
    """What the score needs of the training vectors. Nothing is solved until it is first used."""

    sums: Tensor  # (n_classes, d) of all the rows
    counts: Tensor  # (n_classes,)
    rows: Tensor  # a random sample, for the covariance and the threshold
    targets: Tensor
    unseen: Tensor | None = None  # rows that set the threshold, when the others would flatter
    settings: Settings = field(default_factory=Settings)

    @classmethod
    def of(cls, vectors: Tensor, targets: np.ndarray, unseen: np.ndarray | None = None) -> Self:
        """Gather the training ``vectors``.

        If they trained the backbone, ``unseen`` numbers the ones that did not.
        """
        rows, labels = Settings().prepared(vectors).cpu(), torch.as_tensor(targets)
        n_classes, trials = int(labels.max()) + 1, None
        if unseen is not None:
            others = np.setdiff1d(np.arange(len(rows)), unseen)
            rows, labels, trials = rows[others], labels[others], rows[unseen[_sample(len(unseen))]]
        some = _sample(len(rows))
        return cls(*class_sums(rows, labels, n_classes), rows[some], labels[some], trials)

    def tried_on(self, vectors: Tensor) -> Self:
        """Take the threshold from ``vectors``, which are new rows of known classes."""
        return replace(self, unseen=self.settings.prepared(vectors[_sample(len(vectors))]).cpu())

    def extended(self, vectors: Tensor, targets: np.ndarray, renumbered: np.ndarray) -> Self:
        """Add rows, perhaps of new classes. ``renumbered`` is each earlier class's new index."""
        rows, labels = self.settings.prepared(vectors).cpu(), torch.as_tensor(targets)
        places = torch.as_tensor(renumbered)
        sums, counts = class_sums(rows, labels, int(max(labels.max(), places.max())) + 1)
        sums[places] += self.sums
        counts[places] += self.counts
        room = math.ceil(_MOST_ROWS * len(rows) / float(counts.sum()))
        old, new = _sample(len(self.rows), _MOST_ROWS - room), _sample(len(rows), room)
        return replace(
            self,
            sums=sums,
            counts=counts,
            rows=torch.cat([self.rows[old], rows[new]]),
            targets=torch.cat([places[self.targets[old]], labels[new]]),
        )

    def __call__(self, vectors: Tensor) -> Tensor:
        distances = self.gaussians.distances(self.settings.prepared(vectors).double())
        return self.settings.score(distances, self.limits["usual"])

    @cached_property
    @standard_torch()
    @single_threaded()
    def gaussians(self) -> Gaussians:
        offsets = self._offsets()
        means, covariance = self.sums / self.counts[:, None], offsets.T @ offsets / len(offsets)
        return Gaussians.fit(means, self.counts, covariance, self.settings.shrinkage)

    @cached_property
    @standard_torch()
    @single_threaded()
    def limits(self) -> dict[str, float]:
        """The ``usual`` distance to a class, and the ``threshold`` of the score."""
        if self.unseen is None:
            distances = self._cross_validated()
        else:
            distances = self.gaussians.distances(self.unseen.double())
        usual = -_lower_bound(-distances[:, 1])
        return {"usual": usual, "threshold": _lower_bound(self.settings.score(distances, usual))}

    def state(self) -> dict[str, Any]:
        arrays = {name: getattr(self, name) for name in ("sums", "counts", "rows", "targets")}
        constants = {"settings": asdict(self.settings), "limits": self.limits}
        return arrays | constants | {"unseen": self.unseen}

    @classmethod
    def restore(cls, settings: dict[str, Any], limits: dict[str, float], **arrays: Any) -> Self:
        familiarity = cls(**arrays, settings=Settings(**settings))
        if not familiarity.sums.shape[1] == familiarity.rows.shape[1] <= Settings.most_columns:
            raise ValueError("its declared sizes are not those of its samples")
        familiarity.limits = limits
        return familiarity

    def _offsets(self) -> Tensor:
        return self.rows.double() - (self.sums / self.counts[:, None])[self.targets]

    def _cross_validated(self) -> Tensor:
        """Give the distances of each row of the sample, with its fold and near-copies left out."""
        labels = self.targets.numpy()
        groups = copy_groups(self.rows, labels)
        owners = labels[np.unique(groups, return_index=True)[1]]
        folds = torch.as_tensor((shuffled_ranks(owners, seed=0) + owners)[groups] % _N_FOLDS)
        offsets, means = self._offsets(), self.sums / self.counts[:, None]
        scatter, found = offsets.T @ offsets, [offsets.new_empty(0, 3)]
        for is_out in (folds == fold for fold in folds.unique()):
            gone, targets = offsets[is_out], self.targets[is_out]
            pulls, n_gone = class_sums(gone, targets, len(means))
            counts = self.counts - n_gone
            if (is_left := counts > 0).sum() < 2:
                continue
            shifts = pulls / counts.clamp(min=1)[:, None]  # each mean moves away from its lost rows
            covariance = (scatter - gone.T @ gone - shifts.T @ pulls) / (~is_out).sum()
            rest = (means - shifts)[is_left], counts[is_left], covariance
            trials = (gone + means[targets])[is_left[targets]]
            found.append(Gaussians.fit(*rest, self.settings.shrinkage).distances(trials))
        return torch.cat(found)


def _lower_bound(values: Tensor) -> float:
    """Give what a further value like ``values`` falls below by a chance of ``MARKED_SHARE``."""
    if (n := len(values)) >= _ENOUGH_TRIALS:
        return float(np.quantile(values.numpy(), MARKED_SHARE, method="weibull"))
    if n < 2:
        return -math.inf
    return float(
        values.mean() + values.std() * stats.t.ppf(MARKED_SHARE, n - 1) * (1 + 1 / n) ** 0.5
    )


def _sample(n_rows: int, most: int = _MOST_ROWS) -> np.ndarray:
    return np.sort(np.random.default_rng(0).permutation(n_rows)[:most])
