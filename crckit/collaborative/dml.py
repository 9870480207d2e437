"""DML-CRC and DML-ProCRC (Chakraborti, McCane, Mills and Pal, arXiv 1905.01168)."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
import torch
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from crckit.base.checks import check_count, check_number, check_option
from crckit.base.copies import hold_out_with_copies
from crckit.base.inputs import Features
from crckit.collaborative.bank import BankObjective, FeatureBank
from crckit.collaborative.coder import Coder
from crckit.collaborative.crc import RidgeCodedHead
from crckit.collaborative.dictionary import unit_rows, working_dtype
from crckit.collaborative.head import CollaborativeHead
from crckit.collaborative.metric import Metric, settle
from crckit.collaborative.procrc import ProCRCClassifier
from crckit.collaborative.selection import Outcome, Plan, sure_gain
from crckit.training.head import TrainableHead
from crckit.training.tuning import will_fine_tune
from extractors.features.lazy_array import ImageFeatures
from extractors.transformers import draw_seed

SHARES = (0.5, 1.0)
TUNING_SHARE = 0.5
_FROZEN_HELD_FRACTION = 0.3  # these rows still serve as atoms, so holding many costs little
_ROWS_TO_CHOOSE_ALPHA = 500  # with fewer held out, the frozen features' choice is the surer
_TUNING_ITERATIONS = 2  # of Σ on each pass


@dataclass(kw_only=True, eq=False, repr=False)
class MetricLearningHead(CollaborativeHead, TrainableHead):
    """A collaborative head under a learned Mahalanobis metric Σ, which can fine-tune through it.

    It is its base method on rows whitened by ``Σ^(−metric_share_ / 2)``. When it fine-tunes,
    about ``validation_fraction`` of the images never train the backbone, and choose the share, the
    temperature and ``alpha_``. With fewer than 500 of them, share 0 keeps the frozen features'
    ``alpha_``. The final dictionary holds every image, from the final backbone.

    Parameters
    ----------
    metric_penalty : float, default=1.0
        The weight of ``‖Σ‖²``. It sets Σ's scale, and so how strong λ is while Σ settles.
    metric_share : float or "auto", default="auto"
        From 0, the base method exactly, to 1, the paper's. ``"auto"`` takes 0.5 or 1 if it beats 0
        by two standard errors on rows whose residuals did not shape Σ.
    max_iter : int, default=20
    tol : float, default=0.01
        Σ has settled when it changes by less than this share of its norm.
    learning_rate : float, default=0.0015
        Above the other heads', since a leave-one-out loss overfits less.
    loss : "discriminative" or "reconstruction", default="discriminative"
        What fine-tuning minimises: the cross-entropy of leave-one-out class scores, or the paper's
        J, which holds no labels and so lets the classes collapse.

    Attributes
    ----------
    metric_ : ndarray of shape (n_features, n_features)
        Σ, for rows of unit length.
    metric_share_ : float
    n_iter_ : int
    objective_history_ : list of float
        J after each update of Σ.
    validation_score_ : float
        After fine-tuning, accuracy on the held-out images. It replaces ``loo_score_``, which would
        be far too high on images that trained the backbone.
    """

    learning_rate: float = 1.5e-3
    metric_penalty: float = 1.0
    metric_share: float | str = "auto"
    max_iter: int = 20
    tol: float = 0.01
    loss: str = "discriminative"

    @property
    def metric_(self) -> np.ndarray:
        check_is_fitted(self)
        matrix = self.sigma_.power(torch.eye(self.n_features_in_, dtype=torch.float64), 1)
        return ((matrix + matrix.T) / 2).numpy()

    def check_parameters(self) -> None:
        super().check_parameters()
        check_number("metric_penalty", self.metric_penalty)
        check_number("tol", self.tol, zero=True)
        check_count("max_iter", self.max_iter)
        check_option("loss", self.loss, "discriminative", "reconstruction")
        check_number("metric_share", self.metric_share, zero=True, also=("auto",))
        if self.metric_share != "auto" and float(self.metric_share) > 1:
            raise ValueError(f"metric_share must be at most 1; got {self.metric_share!r}.")

    def learn(self, features: Features, targets: np.ndarray, device: torch.device) -> None:
        self.fine_tuned_ = will_fine_tune(self, features)
        self.backbone_, self.history_ = None, []
        plan = plain_plan = self._plan(targets)
        held = np.arange(0)
        if self.fine_tuned_ and isinstance(features, ImageFeatures):
            features = features.decoded()
            bank, held = self._train(features, targets, device, hold_out=True)
            if len(held) < _ROWS_TO_CHOOSE_ALPHA and plan.kernel_gamma == 0:
                plain_plan = replace(plan, alpha=bank.layer.alpha, rules=(bank.layer.rule,))
            assert self.backbone_ is not None
            features = features.with_backbone(self.backbone_)
        rows = features.view("whole")
        if not self.fine_tuned_ and self.metric_share == "auto":
            seed = draw_seed(self.random_state)
            _, held = hold_out_with_copies(rows, targets, _FROZEN_HELD_FRACTION, seed)
        honest = torch.as_tensor(held) if len(held) else None
        plain = self._try(rows, targets, plain_plan, device, honest if self.fine_tuned_ else None)
        self._fit_metric(plain, rows, targets, plan, device, honest)
        if self.fine_tuned_:
            self.validation_score_ = self.loo_score_
            del self.loo_score_

    def embed(self, features: Tensor) -> Tensor:
        return self.sigma_.power(unit_rows(features, features.dtype), -0.5)

    def loo_predict(self) -> np.ndarray:
        if getattr(self, "fine_tuned_", False):
            raise ValueError(
                "The backbone has learned the training labels, wrong ones too, so leave-one-out "
                "cannot check them. Use fine_tune=False."
            )
        return super().loo_predict()

    def build_module(self, shape: tuple[int, ...], n_classes: int) -> FeatureBank:
        return FeatureBank()

    def initialize(
        self, module: FeatureBank, features: Tensor, targets: Tensor, weights: Tensor
    ) -> None:
        labels = targets.numpy()
        plan = replace(self._plan(labels), fit_intercept=False, kernel_gamma=0.0, robust=False)
        module.fill(features, targets, self._try(features, labels, plan, features.device).coders[0])

    def objective(self, module: FeatureBank) -> BankObjective:
        def settle_bank(rows: Tensor, targets: Tensor) -> Metric:
            everyone = torch.ones_like(targets, dtype=torch.bool)
            layer, max_iter = module.layer, min(self.max_iter, _TUNING_ITERATIONS)
            return self._settle(rows, targets, everyone, layer.alpha, layer.gamma, max_iter)[0]

        share = TUNING_SHARE if self.metric_share == "auto" else float(self.metric_share)
        return BankObjective(module, self.label_smoothing, self.loss, settle_bank, share)

    def _fit_metric(
        self,
        plain: Outcome,
        rows: Tensor,
        targets: np.ndarray,
        plan: Plan,
        device: torch.device,
        held: Tensor | None,
    ) -> None:
        """Settle Σ, and keep the ``plain`` outcome unless a share of Σ surely beats it."""
        coder = plain.coders[0]
        is_query = torch.ones(len(rows), dtype=torch.bool, device=device)
        if held is not None:
            is_query[held] = False
        unit = unit_rows(rows, working_dtype(*rows.shape)).to(device)
        labels = torch.as_tensor(targets, device=device)
        self.sigma_, self.objective_history_ = self._settle(
            unit, labels, is_query, coder.alpha, coder.gamma, self.max_iter
        )
        self.n_iter_ = len(self.objective_history_)

        plan = replace(plan, fit_intercept=bool(coder.intercept))
        is_fixed = self.metric_share != "auto"
        best, self.metric_share_, most = plain, 0.0, 0.0
        for share in filter(None, [float(self.metric_share)]) if is_fixed else SHARES:
            outcome = self._try(self._whitened(rows, share), targets, plan, device, held)
            gain = np.inf if is_fixed else _gain(outcome, coder, device)
            if gain > most:
                best, self.metric_share_, most = outcome, share, gain
        self._keep(best)

    def _settle(
        self, rows: Tensor, targets: Tensor, is_query: Tensor, alpha: float, gamma: float, most: int
    ) -> tuple[Metric, list[float]]:
        return settle(
            rows,
            targets,
            is_query,
            alpha=alpha,
            gamma=gamma,
            penalty=float(self.metric_penalty),
            max_iter=most,
            tol=self.tol,
        )

    def _whitened(self, rows: Tensor, share: float) -> Tensor:
        if not share:
            return rows
        return self.sigma_.power(rows.to(self.sigma_.basis.dtype), -share / 2)

    def _pairs(self, features: Tensor) -> Iterable[tuple[Coder, Tensor]]:
        return super()._pairs(self._whitened(features, self.metric_share_))


def _gain(outcome: Outcome, plain: Coder, device: torch.device) -> float:
    trials = outcome.trials
    if len(trials) < 2:
        return 0.0
    before = trials.smooth_hits(trials.scores(plain.solver(device), (plain.rule,))[0])
    return sure_gain(trials.smooth_hits(outcome.scores[0]) - before, trials.weights, 2)


@dataclass(kw_only=True, eq=False, repr=False)
class DMLCRCClassifier(MetricLearningHead, RidgeCodedHead):
    """CRC under a learned metric, with the backbone fine-tuned through it.

    It has the parameters of :class:`CRCClassifier`, :class:`MetricLearningHead` and
    :class:`TrainableHead`. ``transform`` maps unit rows by ``Σ^(−1/2)``.

    Examples
    --------
    >>> from sklearn.datasets import load_digits
    >>> X, y = load_digits(return_X_y=True)
    >>> DMLCRCClassifier(fine_tune=False).fit(X[:300], y[:300]).metric_.shape
    (64, 64)
    """


@dataclass(kw_only=True, eq=False, repr=False)
class DMLProCRCClassifier(MetricLearningHead, ProCRCClassifier):
    """ProCRC under a learned metric, with the backbone fine-tuned through it.

    It has the parameters of :class:`ProCRCClassifier`, :class:`MetricLearningHead` and
    :class:`TrainableHead`. ``transform`` maps unit rows by ``Σ^(−1/2)``.
    """
