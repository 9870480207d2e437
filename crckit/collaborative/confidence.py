"""Turn class scores into logits that keep their order and give honest probabilities."""

import torch
from torch import Tensor

from crckit.base.calibration import fit_sharpness
from crckit.collaborative.rules import TINY
from crckit.collaborative.trials import Trials

TRANSFORMS = ("standard", "sqrt", "log")
_MIN_STANDARDISED_CLASSES = 4  # two scores always standardise to ±1, and three keep little more


def transformed(scores: Tensor, transform: str) -> Tensor:
    """Map (n, n_classes) positive scores to values that are 0 for the best class, else below."""
    if transform == "standard":
        values = scores / scores.std(1, keepdim=True).clamp(min=TINY)
    else:
        values = scores.sqrt() if transform == "sqrt" else scores.log()
    return values.amin(1, keepdim=True) - values


def calibrate(
    scores: Tensor, trials: Trials, transforms: tuple[str, ...] = TRANSFORMS
) -> tuple[str, float]:
    """Choose the transform and the inverse temperature with the least log loss.

    As in Platt scaling, the labels are smoothed by 1 / (n + 2), so that queries that are all right
    do not drive the temperature to zero.
    """
    if scores.shape[1] < _MIN_STANDARDISED_CLASSES:
        transforms = tuple(name for name in transforms if name != "standard")
    if not len(scores):  # no class has a second sample to test on
        return transforms[0], 1.0
    logits = torch.stack([transformed(scores, name).float() for name in transforms])
    smoothing = 1 / (trials.n_distinct + 2)
    sharpness, losses = fit_sharpness(logits, trials.targets, trials.weights, smoothing)
    best = int(losses.nan_to_num(torch.inf).argmin())
    return transforms[best], float(f"{sharpness[best]:.4g}")  # further digits are rounding
