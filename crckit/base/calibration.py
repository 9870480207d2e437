"""Turn class scores into logits that keep their order and give honest probabilities."""

import torch
from torch import Tensor

from crckit.collaborative.rules import TINY

TRANSFORMS = ("standard", "sqrt", "log")
_MIN_STANDARDISED_CLASSES = 4  # two scores always standardise to ±1, and three keep little more
_MAX_NEWTON_STEPS = 30


def transformed(scores: Tensor, transform: str) -> Tensor:
    """Map (n, n_classes) positive scores to values that are 0 for the best class, else below."""
    if transform == "standard":
        values = scores / scores.std(1, keepdim=True).clamp(min=TINY)
    else:
        values = scores.sqrt() if transform == "sqrt" else scores.log()
    return values.amin(1, keepdim=True) - values


def calibrate(
    scores: Tensor, targets: Tensor, weights: Tensor, transforms: tuple[str, ...] = TRANSFORMS
) -> tuple[str, float]:
    """Choose the transform and the inverse temperature with the least log loss.

    ``weights`` sum to one. As in Platt scaling, the labels are smoothed by 1 / (n + 2), so that
    queries that are all right do not drive the temperature to zero.
    """
    if scores.shape[1] < _MIN_STANDARDISED_CLASSES:
        transforms = tuple(name for name in transforms if name != "standard")
    if not len(scores):  # no class has a second sample to test on
        return transforms[0], 1.0
    # Each row's logits are differences already, so float32 keeps their digits.
    values = torch.stack([transformed(scores, name) for name in transforms]).float()
    own = values[:, torch.arange(len(targets)), targets]
    weights, smoothing = weights.float(), 1 / (len(scores) + 2)
    wanted = torch.lerp(own, values.mean(2), smoothing) @ weights
    runner_up = values.topk(2, dim=2).values[:, :, 1]
    start = 3 / (-runner_up @ weights).clamp(min=1e-12)
    sharpness = start
    for _ in range(_MAX_NEWTON_STEPS):  # the loss is convex in the inverse temperature
        weighted = _softmax_exponents(values, sharpness).softmax(2) * values
        mean = weighted.sum(2)
        curvature = ((weighted * values).sum(2) - mean.square()) @ weights
        step = (mean @ weights - wanted) / curvature.clamp(min=TINY)
        previous = sharpness
        sharpness = (sharpness - step.nan_to_num()).clamp(sharpness / 2, sharpness * 2)
        sharpness = sharpness.maximum(start / 1000)
        if ((sharpness / previous - 1).abs() < 0.01).all():
            break
    losses = _softmax_exponents(values, sharpness).logsumexp(2) @ weights - sharpness * wanted
    best = int(losses.nan_to_num(torch.inf).argmin())
    return transforms[best], float(sharpness[best])


def _softmax_exponents(values: Tensor, sharpness: Tensor) -> Tensor:
    return (values * sharpness[:, None, None]).clamp(min=-50)  # subnormal floats are slow
