"""How likely each label is to be wrong, judged by all the other rows."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from crckit.base.calibration import fit_sharpness


class Verdicts(NamedTuple):
    doubt: Tensor
    best: Tensor
    is_stray: Tensor


def judge(rows: Tensor, targets: Tensor, is_witness: Tensor) -> Verdicts:
    w = is_witness.float()
    own = F.one_hot(targets).float()
    n = w @ own + 1e-3
    means = (own * w[:, None]).T @ rows / n[:, None]
    offsets = rows - means[targets]
    within = offsets.T * w @ offsets
    within.diagonal().add_(0.3 * within.diagonal().mean() + 1e-6)
    whitener = torch.linalg.inv(torch.linalg.cholesky(within)).T
    rows, means, offsets = rows @ whitener, means @ whitener, offsets @ whitener
    stretch = n[targets] / (n[targets] - w)
    leverage = offsets.square().sum(1)
    slack = (1 - w * stretch * leverage).clamp(min=1e-3)
    overlaps = (offsets * rows).sum(1, keepdim=True) - offsets @ means.T
    distances = torch.cdist(rows, means) ** 2 + (w * stretch / slack)[:, None] * overlaps**2
    logits = -distances.where(own == 0, (stretch**2 * leverage / slack)[:, None])
    can_judge = n[targets] - w > 0.5
    if len(n) < 2 or not can_judge.any():
        return Verdicts(torch.zeros(len(rows)), targets, torch.zeros_like(is_witness))
    sharpness, _ = fit_sharpness(logits[None], targets, can_judge / can_judge.sum())
    joint = (sharpness * logits).softmax(1) * (0.95 * own + 0.05 / len(n))
    doubt = (joint * (1 - own)).sum(1) / joint.sum(1) * can_judge
    return Verdicts(doubt, logits.argmax(1).where(can_judge, targets), torch.zeros_like(is_witness))
