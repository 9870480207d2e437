"""How far a share of right answers can be trusted."""

import numpy as np

_Z = 1.959964  # 95%, two-sided

type Interval = tuple[float, float]


def effective_count(weights: np.ndarray, groups: np.ndarray) -> float:
    """Kish's number of independent answers, where each group's rows rise and fall together."""
    totals = np.bincount(groups, weights)
    return float(totals.sum() ** 2 / (totals**2).sum())


def wilson(share: float, count: float) -> Interval:
    """Give Wilson's 95% interval, which stays honest with few answers and near 0 or 1."""
    pull = _Z**2 / count
    centre = share + pull / 2
    margin = (pull * share * (1 - share) + pull**2 / 4) ** 0.5
    return max(0.0, (centre - margin) / (1 + pull)), min(1.0, (centre + margin) / (1 + pull))
