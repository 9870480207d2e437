"""The graph head's collaborative member: DML-CRC on standardised summaries of the regions."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from crckit.base.calibration import fit_sharpness
from crckit.collaborative.dml import DMLCRCClassifier

_LEAST_DEVIATION = 0.25  # of the mean one, or a channel that is nearly always zero would shout
_LEAST_ROWS, _SHARPNESS_BOUNDS = 10, (0.25, 1.0)


@dataclass(eq=False)
class Standardiser:
    """``power`` is ½ for rectified features, else 1."""

    power: float
    centre: Tensor
    deviation: Tensor

    @classmethod
    def of(cls, summaries: Tensor) -> Self:
        power = 0.5 if summaries.min() >= 0 else 1.0
        deviation, centre = torch.std_mean(summaries.double() ** power, 0, correction=0)
        deviation = deviation.clamp(min=_LEAST_DEVIATION * float(deviation.mean()) or 1.0)
        return cls(power, centre.float(), deviation.float())

    def __call__(self, summaries: Tensor) -> Tensor:
        values = summaries.sign() * summaries.abs() ** self.power
        return (values - self.centre.to(values)) / self.deviation.to(values)


@dataclass(eq=False)
class Collaborator:
    """``share`` is its part of the logits, beside the graph's and the probe's."""

    share: float
    standardised: Standardiser
    classifier: DMLCRCClassifier

    @classmethod
    def fit(
        cls,
        share: float,
        summaries: Tensor,
        labels: np.ndarray,
        sample_weight: np.ndarray | None,
        **parameters: Any,
    ) -> Self:
        classifier = DMLCRCClassifier(fine_tune=False, **parameters)
        member = cls(share, Standardiser.of(summaries), classifier)
        classifier.fit(member.standardised(summaries).numpy(), labels, sample_weight)
        classifier.set_params(device="auto")  # it follows each batch, and a pickle opens anywhere
        classifier.familiarity_ = classifier.held_out_ = None  # the head has its own
        return member

    def blend(self, logits: Tensor, summaries: Tensor) -> Tensor:
        own = self.classifier.logits(self.standardised(summaries))
        return logits.lerp(own.to(logits), self.share)

    def softening(self, summaries: Tensor, targets: np.ndarray) -> float:
        """Give the factor on its logits, at most 1, with the least log loss on unseen rows."""
        if len(targets) < _LEAST_ROWS:
            return 1.0
        logits = self.classifier.logits(self.standardised(summaries))
        shares = logits.new_full((len(targets),), 1 / len(targets))
        found, _ = fit_sharpness(
            logits[None], torch.tensor(targets), shares, bounds=_SHARPNESS_BOUNDS
        )
        return float(found)

    def state(self) -> dict[str, Any]:
        return vars(self.standardised) | {
            "share": self.share,
            "classifier": self.classifier.get_state(),
        }

    @classmethod
    def restore(cls, share: float, classifier: dict[str, Any], **values: Any) -> Self:
        member = cls(share, Standardiser(**values), DMLCRCClassifier(fine_tune=False))
        member.classifier.set_state(classifier)
        return member
