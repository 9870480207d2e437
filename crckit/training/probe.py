"""Logistic regression on normalised features, by L-BFGS: the baseline, and the heads' start."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from crckit.base.calibration import fit_sharpness
from crckit.base.copies import hold_out_with_copies
from crckit.base.normalizer import Normalizer

STRENGTHS = (1.0, 10.0, 100.0, 1000.0)  # scikit-learn's C
DEFAULT_STRENGTH = 100.0  # when too few rows can be held out to choose one
_START_STOP = {"max_iter": 100, "tolerance_change": 1e-6}
_MIN_HELD_ROWS = 10
_SHARPNESS_BOUNDS = (1.0, 2.0)
_UNTESTED_ODDS = 4.0  # when no class has a second sample to hold out


class HeldOut(NamedTuple):
    """How a probe did on rows that it had not seen."""

    odds: float  # the weight of the right rows over that of the wrong ones, each plus one
    sharpness: float  # the factor on its logits, from 1 to 2, with the least log loss


class Probe(nn.Module):
    """Logistic regression on normalised vectors."""

    def __init__(self, n_features: int, n_classes: int, softness: float = 4.0) -> None:
        super().__init__()
        self.normalizer = Normalizer(n_features, softness)
        self.linear = nn.Linear(n_features, n_classes)

    def forward(self, vectors: Tensor) -> Tensor:
        with torch.autocast(vectors.device.type, enabled=False):
            return self.linear(self.normalizer(vectors))

    @torch.no_grad()
    def fit(
        self,
        vectors: Tensor,
        targets: Tensor,
        weights: Tensor,
        reshaped: Callable[[np.ndarray], Tensor] | None = None,
    ) -> HeldOut:
        """Solve at the strength whose log loss is least on held-out rows.

        ``reshaped(known)`` gives what to classify in place of ``vectors``, using the labels of the
        ``known`` rows alone.
        """
        seed = int(torch.randint(2**31 - 1, ()))
        kept, held = hold_out_with_copies(vectors.cpu(), targets.cpu().numpy(), 0.2, seed)
        rows = self.normalized(reshaped(kept) if reshaped else vectors)
        solution = rows.new_zeros(self.linear.out_features, rows.shape[1] + 1)
        strength, least, result = DEFAULT_STRENGTH, np.inf, HeldOut(_UNTESTED_ODDS, 1.0)
        candidates = STRENGTHS if len(held) >= _MIN_HELD_ROWS else (DEFAULT_STRENGTH,)
        for candidate in candidates if len(held) else ():
            trial = solve_probe(rows[kept], targets[kept], weights[kept], candidate, solution)
            logits = probe_logits(rows[held], trial)
            loss = float(_log_loss(logits, targets[held], weights[held]))
            if loss >= least:
                break
            strength, least, solution = candidate, loss, trial
            result = _judge(logits, targets[held], weights[held])
        if reshaped:
            rows = self.normalized(reshaped(np.arange(len(targets))))
        self.keep(solve_probe(rows, targets, weights, strength, solution))
        return result

    def keep(self, solution: Tensor) -> None:
        self.linear.weight.copy_(solution[:, :-1])
        self.linear.bias.copy_(solution[:, -1])

    def normalized(self, vectors: Tensor) -> Tensor:
        """Fit the normaliser to ``vectors``, and apply it."""
        self.normalizer.fit(vectors)
        return self.normalizer(vectors)


def _judge(logits: Tensor, targets: Tensor, weights: Tensor) -> HeldOut:
    is_right = logits.argmax(1) == targets
    odds = (weights[is_right].sum() + 1) / (weights[~is_right].sum() + 1)
    shares = F.normalize(weights, p=1, dim=0)
    sharpness, _ = fit_sharpness(logits[None], targets, shares, bounds=_SHARPNESS_BOUNDS)
    return HeldOut(float(odds), float(sharpness))


def solve_probe(
    rows: Tensor,
    targets: Tensor,
    weights: Tensor,
    strength: float,
    start: Tensor,
    stop: dict[str, Any] = _START_STOP,
) -> Tensor:
    """Minimise the penalised log loss over (n_classes, n_features + 1) weights and biases."""
    solution = start.clone().requires_grad_()
    optimizer = torch.optim.LBFGS(
        [solution],
        history_size=10,
        line_search_fn="strong_wolfe",
        **stop,
    )

    def cost() -> Tensor:
        optimizer.zero_grad()
        penalty = solution[:, :-1].square().sum() / (2 * strength * len(rows))
        total = _log_loss(probe_logits(rows, solution), targets, weights) + penalty
        total.backward()
        return total.detach()

    optimizer.step(cost)
    return solution.detach()


def _log_loss(logits: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
    return (F.cross_entropy(logits, targets, reduction="none") * weights).mean()


def probe_logits(rows: Tensor, solution: Tensor) -> Tensor:
    return F.linear(rows, solution[:, :-1], solution[:, -1])
