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
from extractors.runtime.devices import solver_device

SOLVES_PER_EPOCH = 16
SOFTENING = 0.5  # of the calibrated sharpness: images that are already right then still teach


class FeatureBank(nn.Module):
    """The latest unit vector of each training image, and the classifier that they make.

    Every batch leaves its vectors here, so keeping the dictionary fresh costs no extra pass.
    """

    rows: Tensor
    targets: Tensor
    weights: Tensor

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
        like = solver_device(self.rows.device), self.rows.dtype
        self._metric = Metric(metric.basis.to(*like), metric.values.to(*like), metric.floor)
        self._share = share

    def contents(self) -> list[Tensor]:
        """Give the rows, targets and weights, on the device that solves for them."""
        return [t.to(solver_device(t.device)) for t in (self.rows, self.targets, self.weights)]

    def refresh(self) -> None:
        rows, targets, weights = self.contents()
        self.layer.bind(self._whitened(rows), targets, sample_weight=weights)

    def forward(self, features: Tensor, leave_out: Tensor | None = None) -> Tensor:
        scores = self.layer(*self._queries(features, leave_out))
        logits = transformed(scores.double(), self.transform).float()
        return self.log_sharpness.exp() * logits.to(features.device)

    def cost(self, features: Tensor, leave_out: Tensor) -> Tensor:
        return self.layer.cost(*self._queries(features, leave_out)).to(features.device)

    def _queries(self, features: Tensor, leave_out: Tensor | None) -> tuple[Tensor, Tensor | None]:
        device = solver_device(features.device)
        queries = self._whitened(features.to(device))
        return queries, None if leave_out is None else leave_out.to(device)

    def _whitened(self, features: Tensor) -> Tensor:
        with torch.autocast(features.device.type, enabled=False):
            return F.normalize(self._metric.power(features, -self._share / 2))


class BankObjective(Objective):
    """The paper's Algorithm 1: on each pass, settle Σ and the codes, then back-propagate."""

    module: FeatureBank
    replayable = False  # each solve makes new tensors

    def __init__(
        self,
        bank: FeatureBank,
        label_smoothing: float,
        loss: str,
        settle: Callable[[Tensor, Tensor, Tensor], Metric],
        share: float,
    ) -> None:
        super().__init__(bank, label_smoothing)
        self._loss, self._settle, self._share = loss, settle, share

    def before_step(self, step: int, n_steps: int) -> None:
        bank = self.module
        if step == 0 and self._share:
            bank.use_metric(self._settle(*bank.contents()), self._share)
        if step % math.ceil(n_steps / SOLVES_PER_EPOCH) == 0:
            bank.refresh()

    def forward(self, features: Tensor, targets: Tensor, rows: Tensor) -> Tensor:
        bank = self.module
        if self._loss == "reconstruction":
            return bank.cost(features, rows)
        has_classmates = bank.targets.bincount()[targets] > 1
        return self.cross_entropy(bank(features, rows), targets) * has_classmates

    def after_step(self, features: Tensor, rows: Tensor) -> None:
        # A step that diverges must reach the loop's own check, not a solve.
        self.module.rows[rows] = F.normalize(features).nan_to_num()
