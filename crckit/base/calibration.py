"""Temperature scaling: the one factor on logits that makes their probabilities honest."""

import torch
from torch import Tensor

_MAX_NEWTON_STEPS = 30
_TINY = 1e-30


def fit_sharpness(
    logits: Tensor,
    targets: Tensor,
    weights: Tensor,
    smoothing: float = 0.0,
    bounds: tuple[float, float] = (0.0, torch.inf),
) -> tuple[Tensor, Tensor]:
    """Give the inverse temperature of least log loss, and that loss, for each set of logits.

    ``logits`` are (n_sets, n, n_classes), and ``weights`` sum to one.
    """
    values = (logits - logits.amax(2, keepdim=True)).float()  # differences keep their digits
    own = values[:, torch.arange(len(targets)), targets]
    weights = weights.float()
    wanted = torch.lerp(own, values.mean(2), smoothing) @ weights
    runner_up = values.topk(2, dim=2).values[:, :, 1]
    start = 3 / (-runner_up @ weights).clamp(min=1e-12)

    def exponents() -> Tensor:
        return (values * sharpness[:, None, None]).clamp(min=-50)  # subnormal floats are slow

    sharpness = start.clamp(*bounds)
    for _ in range(_MAX_NEWTON_STEPS):  # the loss is convex in the inverse temperature
        weighted = exponents().softmax(2) * values
        mean = weighted.sum(2)
        curvature = ((weighted * values).sum(2) - mean.square()) @ weights
        step = (mean @ weights - wanted) / curvature.clamp(min=_TINY)
        previous = sharpness
        sharpness = (sharpness - step.nan_to_num()).clamp(sharpness / 2, sharpness * 2)
        sharpness = sharpness.maximum(start / 1000).clamp(*bounds)
        if ((sharpness / previous - 1).abs() < 0.01).all():
            break
    return sharpness, exponents().logsumexp(2) @ weights - sharpness * wanted
