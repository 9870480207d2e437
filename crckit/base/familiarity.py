"""How much a vector looks like one of the known classes."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from crckit.base.labels import pick_evenly

MOST_ROWS = 2048
_MARKED_SHARE = 0.05


@dataclass(eq=False)
class Familiarity:
    """A sample of the training vectors, against which new ones are scored."""

    rows: Tensor
    targets: np.ndarray

    @classmethod
    def of(cls, vectors: Tensor, targets: np.ndarray) -> Self:
        chosen = pick_evenly(targets, MOST_ROWS)
        return cls(F.normalize(vectors[chosen]).float().cpu(), targets[chosen])

    def extended(self, vectors: Tensor, targets: np.ndarray, renumbered: np.ndarray) -> Self:
        rows = torch.cat([self.rows, F.normalize(vectors).float().cpu()])
        return self.of(rows, np.r_[renumbered[self.targets], targets])

    def __call__(self, vectors: Tensor) -> Tensor:
        return (F.normalize(vectors) @ self.rows.to(vectors).T).amax(1).double()

    @property
    def threshold(self) -> float:
        return float((self.rows @ self.rows.T).fill_diagonal_(-1).amax(1).quantile(_MARKED_SHARE))

    def state(self) -> dict[str, Any]:
        return {"rows": self.rows, "targets": self.targets}
