"""Fine-tune a backbone against a dictionary of its own training features."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from crckit.collaborative.coder import Coder
from crckit.collaborative.confidence import transformed
from crckit.collaborative.layer import CollaborativeLayer
from crckit.collaborative.metric import Metric
from crckit.collaborative.selection import LEAST_WEIGHT
from crckit.training.objective import Objective
from crckit.training.probe import Probe

SOLVES_PER_EPOCH = 16
SOFTENING = 0.5  # of the calibrated sharpness: images that are already right then still teach


class FeatureBank(nn.Module):
    """The latest unit vector of each training image, and the classifier that they make.

    Every batch leaves its vectors here, so keeping the dictionary fresh costs no extra pass.
    The ``probe`` only helps to tune the backbone, and is no part of the classifier.
    """

    rows: Tensor
    targets: Tensor
    weights: Tensor

    def __init__(self, probe: Probe | None) -> None:
        super().__init__()
        self.probe = probe

    def fill(self, rows: Tensor, targets: Tensor, weights: Tensor, frozen: Coder) -> None:
        """Start from the ``frozen`` classifier's features, settings and temperature."""
        self.register_buffer("rows", F.normalize(rows))
        self.register_buffer("targets", targets, persistent=False)
        self.register_buffer("weights", weights.to(rows).clamp(min=LEAST_WEIGHT))
        self.layer = CollaborativeLayer(frozen.alpha, frozen.gamma, frozen.rule)
        self.transform = frozen.transform
        self.log_sharpness = nn.Parameter(torch.tensor(math.log(frozen.sharpness * SOFTENING)))
        self.use_metric(Metric.identity(rows), 0.0)

    def use_metric(self, metric: Metric, share: float) -> None:
        self._metric = Metric(metric.basis.to(self.rows), metric.values.to(self.rows), metric.floor)
        self._share = share

    def refresh(self) -> None:
        self.layer.bind(self.whitened(self.rows), self.targets, sample_weight=self.weights)

    def whitened(self, features: Tensor) -> Tensor:
        with torch.autocast(features.device.type, enabled=False):
            return F.normalize(self._metric.power(features, -self._share / 2))

    def forward(self, features: Tensor, leave_out: Tensor | None = None) -> Tensor:
        scores = self.layer(self.whitened(features), leave_out)
        return self.log_sharpness.exp() * transformed(scores.double(), self.transform).float()


class BankObjective(Objective):
    """The paper's Algorithm 1: on each pass, settle Σ and the codes, then back-propagate."""

    module: FeatureBank
    replayable = False  # each solve makes new tensors

    def __init__(
        self,
        bank: FeatureBank,
        label_smoothing: float,
        loss: str,
        settle: Callable[[Tensor, Tensor], Metric],
        share: float,
    ) -> None:
        super().__init__(bank, label_smoothing)
        self._loss, self._settle, self._share = loss, settle, share

    def before_step(self, step: int, n_steps: int) -> None:
        bank = self.module
        if step == 0 and self._share:
            bank.use_metric(self._settle(bank.rows, bank.targets), self._share)
        if step % math.ceil(n_steps / SOLVES_PER_EPOCH) == 0:
            bank.refresh()

    def forward(self, features: Tensor, targets: Tensor, rows: Tensor) -> Tensor:
        bank = self.module
        if self._loss == "reconstruction":
            return bank.layer.cost(bank.whitened(features), rows)
        has_classmates = bank.targets.bincount()[targets] > 1
        loss = self.cross_entropy(bank(features, rows), targets) * has_classmates
        return loss + self.cross_entropy(bank.probe(features), targets) if bank.probe else loss

    def after_step(self, features: Tensor, rows: Tensor) -> None:
        # A step that diverges must reach the loop's own check, not a solve.
        self.module.rows[rows] = F.normalize(features).nan_to_num()
