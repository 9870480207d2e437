"""DML-CRC and DML-ProCRC (Chakraborti, McCane, Mills and Pal, arXiv 1905.01168).

Each is made of three parts: a backbone that is tuned against a :class:`FeatureBank`, the
:class:`Metric` Σ of its features, and an ordinary CRC or ProCRC classifier of the whitened rows.
"""

from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from crckit.base.checks import check_count, check_number, check_option
from crckit.base.copies import hold_out_with_copies
from crckit.base.familiarity import Familiarity
from crckit.base.inputs import Features
from crckit.collaborative.bank import BankObjective, FeatureBank
from crckit.collaborative.crc import CRCClassifier
from crckit.collaborative.discriminant import discriminant
from crckit.collaborative.head import CollaborativeHead
from crckit.collaborative.metric import Metric, settle
from crckit.collaborative.metric_search import MetricSearch
from crckit.collaborative.procrc import ProCRCClassifier
from crckit.collaborative.selection import TEST_TRIALS, fit_coders
from crckit.collaborative.solvers import cheapest_form
from crckit.collaborative.whitened import WhitenedHead
from crckit.training.head import TrainableHead
from crckit.training.probe import Probe
from crckit.training.tuning import will_fine_tune
from extractors.features.lazy_array import ImageFeatures
from extractors.runtime.parameters import estimator, parameter, same_as
from extractors.transformers import draw_seed

SHARES = {"discriminant": (1.0, 0.0), "residual": (0.0, 0.5, 1.0)}  # the first is preferred
MAX_KERNEL_ROWS = 10_000
_KERNEL_ALPHAS = (0.032, 0.1, 0.32)  # each costs an N×N solve
TUNING_SHARE = 0.5
_FROZEN_HELD_FRACTION = 0.3  # these rows still serve as atoms, so holding many costs little
_ROWS_TO_CHOOSE_ALPHA = 500  # with fewer held out, the frozen features' choice is the surer
_TUNING_ITERATIONS = 2  # of Σ on each pass


@estimator
class MetricLearningHead(WhitenedHead):
    """A collaborative head under a learned Mahalanobis metric Σ, which can fine-tune through it.

    It is its base method on rows whitened by ``Σ^(−metric_share_ / 2)``. Held-out rows, which have
    shaped neither Σ nor the backbone, choose the share, the temperature and ``alpha_``: 30% when
    it is frozen, and about ``validation_fraction`` when it fine-tunes. The final dictionary holds
    every image. The default learning rate is above the other heads', since a leave-one-out loss
    overfits less.

    Attributes
    ----------
    classifier_ : CollaborativeHead
        The base method, fitted to the whitened rows.
    alpha_, rule_, fit_intercept_, loo_score_
        The base method's; under a metric, ``loo_score_`` is that of the held-out rows.
    metric_ : ndarray of shape (n_features, n_features)
        Σ, for rows of unit length.
    metric_share_ : float
    n_iter_ : int
    objective_history_ : list of float
        J after each update of the residual metric; empty for the discriminant one.
    validation_score_ : float
        After fine-tuning, accuracy on the held-out images. It replaces ``loo_score_``, which would
        be far too high on images that trained the backbone.
    """

    base_method: ClassVar[type[CollaborativeHead]]
    starts_on_device = True

    alpha: float | str = same_as(CollaborativeHead, "alpha")
    fit_intercept: bool | str = same_as(CollaborativeHead, "fit_intercept")
    learning_rate: float = same_as(TrainableHead, "learning_rate", default=1.5e-3)
    metric: str = parameter(
        '"discriminant" or "residual"',
        "What Σ is learned from: the scatters within and between the classes, or as in the paper "
        "the residuals, which hold no labels.",
        default="discriminant",
    )
    metric_share: float | str = parameter(
        'float or "auto"',
        'From 0, the base method exactly, to 1, the whole metric. "auto" starts from 1 for the '
        "discriminant metric and from 0 for the residual one, and changes if held-out rows prefer "
        "another share by two standard errors.",
        default="auto",
    )
    metric_penalty: float = parameter(
        "float",
        "For the residual metric, the weight of ‖Σ‖². It sets Σ's scale, and so how strong λ is "
        "while Σ settles.",
        default=1.0,
    )
    max_iter: int = parameter("int", "The most updates of the residual metric.", default=20)
    tol: float = parameter(
        "float",
        "The residual metric has settled when it changes by less than this share of its norm.",
        default=0.01,
    )
    loss: str = parameter(
        '"discriminative" or "reconstruction"',
        "What fine-tuning minimises: the cross-entropy of leave-one-out class scores, or the "
        "paper's J, which holds no labels and so lets the classes collapse.",
        default="discriminative",
    )
    probe: bool = parameter(
        "bool",
        "Add a linear probe's cross-entropy to the discriminative loss, which alone tunes a "
        "backbone less well. The probe is then dropped.",
        default=True,
    )

    @classmethod
    def paper(cls, **parameters: Any) -> Self:
        """The published base method, under the whole metric, tuned on J."""
        published: dict[str, Any] = {
            "metric": "residual",
            "metric_share": 1.0,
            "loss": "reconstruction",
        }
        return cls(**(cls.base_method.published | published | parameters))

    def check_parameters(self) -> None:
        super().check_parameters()
        self._new_classifier().check_parameters()
        check_number("metric_penalty", self.metric_penalty)
        check_number("tol", self.tol, zero=True)
        check_count("max_iter", self.max_iter)
        check_option("metric", self.metric, *SHARES)
        check_option("loss", self.loss, "discriminative", "reconstruction")
        check_option("probe", self.probe, True, False)
        check_number("metric_share", self.metric_share, zero=True, also=("auto",))
        if self.metric_share != "auto" and float(self.metric_share) > 1:
            raise ValueError(f"metric_share must be at most 1; got {self.metric_share!r}.")

    def learn(self, features: Features, targets: np.ndarray, device: torch.device) -> None:
        self.fine_tuned_ = will_fine_tune(self, features)
        self.backbone_, self.history_, self.metric_kind_ = None, [], self.metric
        self._start_classifier(len(targets))
        plan, held = self.classifier_.plan(targets, self.row_weights_), np.arange(0)
        plan = replace(plan, n_tests=TEST_TRIALS)  # they choose the share
        is_labelled = self.metric == "discriminant"
        shares = SHARES[self.metric] if self.metric_share == "auto" else (float(self.metric_share),)
        if plan.kernel_gamma != 0 and shares[0]:
            plan = replace(plan, alphas=_KERNEL_ALPHAS)
        if self.fine_tuned_ and isinstance(features, ImageFeatures):
            sizes, is_kernel = torch.as_tensor(targets).bincount(), plan.kernel_gamma != 0
            cheapest_form(sizes, self.n_features_in_, is_kernel, device)  # refuse before tuning
            features = features.decoded()
            bank, held = self._train(features, targets, device, hold_out=True)
            if len(held) < _ROWS_TO_CHOOSE_ALPHA and plan.kernel_gamma == 0:
                plan = replace(plan, alpha=bank.layer.alpha, rules=(bank.layer.rule,))
            assert self.backbone_ is not None
            features = features.with_backbone(self.backbone_)
        rows = features.view("whole")
        if self.fine_tuned_:  # while the rows are at hand, to save a pass of the backbone
            self.familiarity_ = Familiarity.of(self.summarise(rows), targets, held)
        elif is_labelled or shares[1:]:
            seed = draw_seed(self.random_state)
            order = rows[:, 0].argsort(stable=True).numpy()  # so that shuffling changes nothing
            _, held = hold_out_with_copies(rows[order], targets[order], _FROZEN_HELD_FRACTION, seed)
            held = np.sort(order[held])
        search = self._search(rows, targets, held, device)
        choice = search.choose(plan, shares)
        choice = search.with_every_label(plan, choice) if is_labelled else choice
        self.sigma_, self.objective_history_, self.metric_share_, outcome = choice
        self.held_rows_: np.ndarray | None = held
        self._keep(outcome)

    def build_module(self, shape: tuple[int, ...], n_classes: int) -> FeatureBank:
        has_probe = self.probe and self.loss == "discriminative"
        return FeatureBank(Probe(shape[0], n_classes) if has_probe else None)

    def initialize(
        self, module: FeatureBank, features: Tensor, targets: Tensor, weights: Tensor
    ) -> float | None:
        if module.probe:
            module.probe.fit(features, targets, weights)
        labels = targets.cpu().numpy()
        # These hold the class weights too, and average one; the penalty is for the user's scale.
        weights = weights * (1 if self.row_weights_ is None else self.row_weights_.mean())
        plan = replace(
            self.classifier_.plan(labels, weights.cpu().double().numpy()),
            class_weights=torch.ones(len(self.classes_)),
            fit_intercept=False,
            kernel_gamma=0.0,
            robust=False,
            n_tests=0,
            verbose=False,
        )
        frozen = fit_coders(features, labels, plan, features.device)
        module.fill(features, targets, weights, *frozen.coders)
        if not (n_trials := len(frozen.trials)):
            return None
        n_right = n_trials * frozen.trials.accuracy(*frozen.scores)
        return (n_right + 1) / (n_trials - n_right + 1)

    def objective(self, module: FeatureBank) -> BankObjective:
        learn = partial(self._learn_metric, most=min(self.max_iter, _TUNING_ITERATIONS))

        def settle_bank(rows: Tensor, targets: Tensor) -> Metric:
            everyone, layer = torch.ones_like(targets, dtype=torch.bool), module.layer
            weights = None if self.row_weights_ is None else module.weights
            return learn(rows, targets, weights, everyone, layer.alpha, layer.gamma)[0]

        share = TUNING_SHARE if self.metric_share == "auto" else float(self.metric_share)
        return BankObjective(module, self.label_smoothing, self.loss, settle_bank, share)

    def _grow(self, new_rows: Tensor, targets: np.ndarray, device: torch.device) -> None:
        base, share = self.classifier_, self.metric_share_
        (old,) = base.coders_
        rows = self.sigma_.whiten(base.rows_with(self._whitened(new_rows)), -share)
        held = np.arange(0)  # an old file does not say which rows were held out
        if self.held_rows_ is not None:
            held = self.held_rows_ = np.r_[self.held_rows_, len(old.targets) : len(targets)]
        self._start_classifier()
        plan = self.classifier_.plan(targets, self.row_weights_).settled_as(old)
        is_labelled = self.metric_kind_ == "discriminant"
        outcome = self._search(rows, targets, held, device).under(
            plan, self.sigma_, share, is_labelled
        )
        if not len(outcome.trials):
            outcome.coders[0].transform, outcome.coders[0].sharpness = old.transform, old.sharpness
        self._keep(outcome)

    def _search(
        self, rows: Tensor, targets: np.ndarray, held: np.ndarray, device: torch.device
    ) -> MetricSearch:
        learn = partial(self._learn_metric, most=self.max_iter)
        return MetricSearch(rows, targets, held, self.fine_tuned_, device, learn)

    def _new_classifier(self, n_rows: int = 0) -> CollaborativeHead:
        names = self.base_method().get_params().keys() - {"device"}
        parameters = {name: getattr(self, name) for name in names}
        if parameters.get("kernel") == "auto":
            parameters["kernel"] = "rbf" if n_rows <= MAX_KERNEL_ROWS else "linear"
        return self.base_method(**parameters)

    def _learn_metric(
        self,
        rows: Tensor,
        targets: Tensor,
        weights: Tensor | None,
        is_known: Tensor,
        alpha: float,
        gamma: float,
        most: int,
    ) -> tuple[Metric, list[float]]:
        if self.metric_kind_ == "discriminant":
            weights = None if weights is None else weights.to(rows)[is_known]
            return discriminant(rows[is_known], targets[is_known], weights), []
        penalty = float(self.metric_penalty)
        return settle(rows, targets, weights, is_known, alpha, gamma, penalty, most, self.tol)


@estimator
class DMLCRCClassifier(MetricLearningHead):
    """CRC under a learned metric, with the backbone fine-tuned through it.

    With both a kernel and a metric, ``alpha="auto"`` tries only 0.032, 0.1 and 0.32.
    ``transform`` maps unit rows by ``Σ^(−1/2)``. :class:`MetricLearningHead` lists the attributes.

    Examples
    --------
    >>> from sklearn.datasets import load_digits
    >>> X, y = load_digits(return_X_y=True)
    >>> DMLCRCClassifier(fine_tune=False).fit(X[:300], y[:300]).metric_.shape
    (64, 64)
    """

    base_method = CRCClassifier

    rule: str = same_as(CRCClassifier, "rule")
    kernel: str = parameter(
        '"auto", "linear" or "rbf"',
        f'"rbf" needs an N×N matrix, so "auto" takes it for up to {MAX_KERNEL_ROWS:,} rows.',
        default="auto",
    )
    kernel_gamma: float | str = same_as(CRCClassifier, "kernel_gamma")

    def check_parameters(self) -> None:
        check_option("kernel", self.kernel, "auto", "linear", "rbf")
        super().check_parameters()


@estimator
class DMLProCRCClassifier(MetricLearningHead):
    """ProCRC under a learned metric, with the backbone fine-tuned through it.

    ``transform`` maps unit rows by ``Σ^(−1/2)``. :class:`MetricLearningHead` lists the attributes.
    """

    base_method = ProCRCClassifier

    gamma: float = same_as(ProCRCClassifier, "gamma")
    robust: bool = same_as(ProCRCClassifier, "robust")
