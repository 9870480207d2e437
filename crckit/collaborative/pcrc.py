"""PCRC (Zhu, Zhang, Hu and Shiu, 2012): a CRC for each region, and a vote."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from scipy.optimize import nnls
from torch import Tensor
from torch.nn import functional as F

from crckit.base.checks import check_option
from crckit.base.head import LAYER_SIZES
from crckit.collaborative.confidence import calibrate
from crckit.collaborative.crc import RidgeCodedHead
from crckit.collaborative.selection import Outcome
from extractors.networks.encoder import View
from extractors.runtime.parameters import estimator, parameter

_SOFTENINGS = (1.0, 0.3, 0.1)
_TIE_BREAK = 1e-9
_SUM_TO_ONE = 1e3  # the weight of that constraint among the least-squares rows
_EVENNESS = 1e-2  # a ridge that shares the weight between layers that vote alike


@estimator
class PCRCClassifier(RidgeCodedHead):
    """Patch-based CRC: each region is coded over the same region of the training images.

    The regions vote, and each layer (scale) has a weight, fitted to leave-one-out votes. On a
    single region it is :class:`CRCClassifier`. All regions share ``alpha_`` and ``rule_``.

    Attributes
    ----------
    layer_weights_ : ndarray of shape (n_layers,)
        Non-negative, and summing to one.

    Examples
    --------
    >>> from sklearn.datasets import load_digits
    >>> X, y = load_digits(return_X_y=True)
    >>> halves = PCRCClassifier(layer_sizes=[2], kernel="rbf").fit(X[::2], y[::2])
    >>> halves.score(X[1::2], y[1::2]) > 0.9
    True
    """

    view: ClassVar[View] = "regions"
    published = RidgeCodedHead.published | {"voting": "hard"}

    voting: str = parameter(
        '"soft" or "hard"',
        "A region votes with its probabilities, or as published for one class; ties between hard "
        "votes then go to the soft ones.",
        default="soft",
    )
    layer_sizes: Sequence[int] | None = parameter(*LAYER_SIZES, default=None)

    def check_parameters(self) -> None:
        super().check_parameters()
        check_option("voting", self.voting, "soft", "hard")

    def get_state(self) -> dict[str, Any]:
        return super().get_state() | {
            "voting": self.voting_,
            "vote_floor": self.vote_floor_,
            "layer_weights": self.layer_weights_,
            "sharpness": self.sharpness_,
        }

    def set_state(self, state: dict[str, Any]) -> None:
        super().set_state(state)
        self.voting_, self.vote_floor_ = state["voting"], state["vote_floor"]
        self.layer_weights_, self.sharpness_ = state["layer_weights"], state["sharpness"]

    def _fit_pooling(self, outcome: Outcome) -> None:
        trials, n_layers = outcome.trials, len(self.layer_sizes_)
        self.voting_ = self.voting
        # A class without a hard vote is unlikely, not impossible.
        self.vote_floor_ = 0.1 / len(self.coders_) if self.voting == "hard" else 1e-300
        self.layer_weights_ = np.full(n_layers, 1 / n_layers)
        self.sharpness_ = 1.0
        if len(self.coders_) == 1 or not len(trials):
            return
        self._soften_votes(outcome)
        votes = self._votes(outcome.scores)
        layers = [sum(next(votes) for _ in range(size)) / size for size in self.layer_sizes_]
        errors = torch.stack(layers) - F.one_hot(trials.targets, len(self.classes_))  # type: ignore[arg-type]
        weighted = (errors * trials.weights.sqrt()[:, None]).flatten(1).cpu().numpy()
        ridge = _EVENNESS * np.eye(n_layers)
        system = np.vstack([weighted.T, ridge, np.full(n_layers, _SUM_TO_ONE)])
        weights, _ = nnls(system, np.append(np.zeros(len(system) - 1), _SUM_TO_ONE))
        self.layer_weights_ = weights / weights.sum()
        scores = (-self._pooled_logits(outcome.scores)).exp()
        _, self.sharpness_ = calibrate(scores, trials, ("log",))

    def _soften_votes(self, outcome: Outcome) -> None:
        """Weak regions pool better with softer votes, which let each back several classes."""
        pairs = zip(self.coders_, outcome.scores, strict=True)
        logits = [coder.logits(scores).float() for coder, scores in pairs]
        merits = []
        for factor in _SOFTENINGS:
            pooled = self._average((factor * values).softmax(1) for values in logits)
            hits = outcome.trials.smooth_hits(1 / pooled.double().clamp(min=1e-30))
            merits.append(float(outcome.trials.weights @ hits))
        for coder in self.coders_:
            coder.sharpness *= _SOFTENINGS[int(np.argmax(merits))]

    def _pooled_logits(self, scores: Iterable[Tensor]) -> Tensor:
        if len(self.coders_) == 1:
            return super()._pooled_logits(scores)
        return self.sharpness_ * (self._average(self._votes(scores)) + self.vote_floor_).log()

    def _votes(self, scores: Iterable[Tensor]) -> Iterator[Tensor]:
        for coder, region_scores in zip(self.coders_, scores, strict=True):
            soft = coder.logits(region_scores).softmax(1)
            if self.voting_ == "hard":
                yield F.one_hot(region_scores.argmin(1), soft.shape[1]) + _TIE_BREAK * soft
            else:
                yield soft

    def _average(self, values: Iterable[Tensor]) -> Tensor:
        weighted = (w * v for w, v in zip(self._region_weights(), values, strict=True))
        return sum(weighted, start=next(weighted))

    def _region_weights(self) -> list[float]:
        return np.repeat(self.layer_weights_ / self.layer_sizes_, self.layer_sizes_).tolist()

    def _rows_at_once(self) -> int:
        return 2**12
