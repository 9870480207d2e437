"""A linear classifier on normalised features, solved exactly before any gradient step."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from crckit.labels import hold_out

STRENGTHS = (1.0, 10.0, 100.0, 1000.0)  # scikit-learn's C
DEFAULT_STRENGTH = 100.0  # when too few rows can be held out to choose one
_MIN_HELD_ROWS = 10
_SOFTNESS = 4.0
_TINY = 1e-30


class Normalizer(nn.Module):
    """Scale vectors to unit length, centre them, and scale them again.

    The length is softened by the size of a typical entry. That barely changes a wide vector, and
    keeps a vector of one or two features from losing its size.
    """

    scale: Tensor
    centre: Tensor
    centred_scale: Tensor

    def __init__(self, n_features: int) -> None:
        super().__init__()
        self.register_buffer("scale", torch.ones(()))
        self.register_buffer("centre", torch.zeros(n_features))
        self.register_buffer("centred_scale", torch.ones(()))

    def fit(self, vectors: Tensor) -> None:
        self.fit_centre(vectors)
        self.fit_length(self.centred(vectors))

    def fit_centre(self, vectors: Tensor) -> None:
        self.scale.fill_(_inverse_rms(vectors))
        self.centre.copy_((vectors * _soft_unit_factor(vectors, self.scale)).flatten(0, -2).mean(0))

    def fit_length(self, centred: Tensor) -> None:
        self.centred_scale.fill_(_inverse_rms(centred))

    def forward(self, vectors: Tensor) -> Tensor:
        return self.scaled(self.centred(vectors))

    def centred(self, vectors: Tensor) -> Tensor:
        return torch.addcmul(-self.centre, vectors, _soft_unit_factor(vectors, self.scale))

    def scaled(self, centred: Tensor, length: float = 1.0) -> Tensor:
        return centred * (length * _soft_unit_factor(centred, self.centred_scale))


class Probe(nn.Module):
    """Logistic regression on normalised vectors."""

    def __init__(self, n_features: int, n_classes: int) -> None:
        super().__init__()
        self.normalizer = Normalizer(n_features)
        self.linear = nn.Linear(n_features, n_classes)

    def forward(self, vectors: Tensor) -> Tensor:
        with torch.autocast(vectors.device.type, enabled=False):
            return self.linear(self.normalizer(vectors))

    @torch.no_grad()
    def fit(
        self, vectors_for: Callable[[np.ndarray], Tensor], targets: Tensor, weights: Tensor
    ) -> float:
        """Solve at the strength whose log loss is least on held-out rows, and give their odds.

        ``vectors_for(known)`` gives every row's vector, using the labels of the ``known`` rows
        alone. The odds are the held-out rows that are right over the wrong ones, each plus one.
        """
        seed = int(torch.randint(2**31 - 1, ()))
        kept, held = hold_out(targets.cpu().numpy(), 0.2, seed)
        rows = self._normalized(vectors_for(kept))
        solution = rows.new_zeros(self.linear.out_features, rows.shape[1] + 1)
        strength, least, odds = DEFAULT_STRENGTH, np.inf, 1.0
        for candidate in STRENGTHS if len(held) >= _MIN_HELD_ROWS else ():
            trial = _solve(rows[kept], targets[kept], weights[kept], candidate, solution)
            loss = float(_log_loss(rows[held], targets[held], weights[held], trial))
            if loss >= least:
                break
            strength, least, solution = candidate, loss, trial
            n_right = int((_logits(rows[held], trial).argmax(1) == targets[held]).sum())
            odds = (n_right + 1) / (len(held) - n_right + 1)
        rows = self._normalized(vectors_for(np.arange(len(targets))))
        solution = _solve(rows, targets, weights, strength, solution)
        self.linear.weight.copy_(solution[:, :-1])
        self.linear.bias.copy_(solution[:, -1])
        return odds

    def _normalized(self, vectors: Tensor) -> Tensor:
        self.normalizer.fit(vectors)
        return self.normalizer(vectors)


def _solve(
    rows: Tensor, targets: Tensor, weights: Tensor, strength: float, start: Tensor
) -> Tensor:
    """Minimise the penalised log loss over (n_classes, n_features + 1) weights and biases."""
    solution = start.clone().requires_grad_()
    optimizer = torch.optim.LBFGS(
        [solution],
        max_iter=100,
        history_size=10,
        tolerance_change=1e-6,
        line_search_fn="strong_wolfe",
    )

    def cost() -> Tensor:
        optimizer.zero_grad()
        penalty = solution[:, :-1].square().sum() / (2 * strength * len(rows))
        total = _log_loss(rows, targets, weights, solution) + penalty
        total.backward()
        return total.detach()

    optimizer.step(cost)
    return solution.detach()


def _log_loss(rows: Tensor, targets: Tensor, weights: Tensor, solution: Tensor) -> Tensor:
    return (F.cross_entropy(_logits(rows, solution), targets, reduction="none") * weights).mean()


def _logits(rows: Tensor, solution: Tensor) -> Tensor:
    return F.linear(rows, solution[:, :-1], solution[:, -1])


def _soft_unit_factor(vectors: Tensor, scale: Tensor) -> Tensor:
    lengths = scale * torch.linalg.vector_norm(vectors, dim=-1, keepdim=True)
    return scale * (lengths.square() + _SOFTNESS).rsqrt()


def _inverse_rms(values: Tensor) -> float:
    rms = float(torch.linalg.vector_norm(values, dtype=torch.float64)) / values.numel() ** 0.5
    return 1 / rms if rms > _TINY else 1.0
