"""What the collaborative estimators share: fitting, calibrated prediction and inspection."""

from abc import abstractmethod
from collections.abc import Iterable
from typing import Any, ClassVar, Self

import numpy as np
import torch
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from crckit.base.checks import check_count, check_number, check_option
from crckit.base.familiarity import Familiarity
from crckit.base.head import CLASS_WEIGHT
from crckit.base.held_out import HeldOut
from crckit.base.inputs import Features
from crckit.base.labels import class_weights
from crckit.collaborative.coder import Coder
from crckit.collaborative.growth import GrowingHead
from crckit.collaborative.selection import TEST_TRIALS, Outcome, Plan, as_regions, fit_coders
from crckit.collaborative.trials import make_trials
from crckit.training.recipe import Recipe
from extractors.runtime.parameters import estimator, parameter, same_as
from extractors.runtime.progress import progress_bar
from extractors.runtime.settings import standard_torch

_ROWS_AT_ONCE, _VALUES_AT_ONCE = 2**13, 2**24


@estimator
class CollaborativeHead(GrowingHead):
    """The base of CRC, ProCRC and PCRC. Rows are scaled to unit length and are not centred.

    A class's rows are then scaled by the root of its weight, and each row by the root of its
    ``sample_weight``, so that a weight of k acts as k copies.

    Attributes
    ----------
    alpha_ : float
    rule_ : str
    fit_intercept_ : bool
    loo_score_ : float
        Leave-one-out accuracy under the class weights, on up to 2,048 rows: 1,024 with several
        regions, and 512 if ``alpha`` is given or there are over 1,024 classes. A row's near-copies
        leave with it. NaN if no class has two distinct rows.
    """

    published: ClassVar[dict[str, Any]] = {"class_weight": None, "fit_intercept": False}

    alpha: float | str = parameter(
        'float or "auto"',
        'The ridge penalty λ. "auto" searches 0.001 to 100 by exact leave-one-out, in five solves.',
        default="auto",
    )
    class_weight: Any = parameter(*CLASS_WEIGHT, default="balanced")
    fit_intercept: bool | str = parameter(
        '"auto" or bool',
        'Join a constant column, without which y and −y score alike. "auto" does so when '
        "leave-one-out clearly prefers it.",
        default="auto",
    )
    verbose: bool | int | str = same_as(Recipe, "verbose")

    @classmethod
    def paper(cls, **parameters: Any) -> Self:
        """The method as published: a fixed penalty, with no class weights and no intercept."""
        return cls(**(cls.published | parameters))

    @abstractmethod
    def _method(self) -> dict[str, Any]:
        """The fields of a :class:`Plan` that tell the methods apart."""

    def check_parameters(self) -> None:
        super().check_parameters()
        check_number("alpha", self.alpha, also=("auto",))
        check_option("fit_intercept", self.fit_intercept, "auto", True, False)
        check_count("verbose", self.verbose, 0, also=("auto",))

    def learn(self, features: Features, targets: np.ndarray, device: torch.device) -> None:
        rows, plan = features.view(self.view), self.plan(targets, self.row_weights_)
        self.keep(fit_coders(rows, targets, plan, device))
        self.familiarity_ = Familiarity.of(self.summarise(rows), targets)  # saves a second view

    def logits(self, features: Tensor) -> Tensor:
        return self._pooled_logits(coder.scores(rows) for coder, rows in self._pairs(features))

    def familiarity(self, features: Tensor) -> Tensor:
        if self.familiarity_ is not None:
            return super().familiarity(features)
        # A file of format 1 scores by the best class's squared residual.
        return -self._average(c.residuals(rows).amin(1) for c, rows in self._pairs(features))

    def explain(self, X: Any, n_samples: int = 5) -> tuple[np.ndarray, np.ndarray]:
        """Find the training samples that do most to rebuild each row of ``X``.

        Returns
        -------
        indices : ndarray of shape (n_rows, n_samples)
            Rows of the training data, from the largest weight in size to the smallest.
        weights : ndarray of shape (n_rows, n_samples)
            Their signed weights, for rows scaled to unit length.
        """
        check_is_fitted(self)
        check_count("n_samples", n_samples)
        count = min(n_samples, len(self.atom_rows_))

        def largest(batch: Tensor) -> Tensor:
            weights = self._average(coder.weights(rows) for coder, rows in self._pairs(batch))
            atoms = weights.abs().topk(count).indices
            return torch.stack([atoms.double(), weights.gather(1, atoms).double()], dim=1)

        found = self.map_batches(X, largest, max(1, _VALUES_AT_ONCE // len(self.atom_rows_)))
        return self._row_numbers()[self.atom_rows_[found[:, 0].astype(int)]], found[:, 1]

    @standard_torch()
    def loo_predict(self) -> np.ndarray:
        """Predict each training row from all the others. Rows that disagree may be mislabelled."""
        check_is_fitted(self)
        used = self.coders_[-1].solvers if self.device == "auto" else {}  # first, the fit's device
        device = next(iter(used), None) or self._device_for()
        dictionary = self.coders_[-1].solver(device).dictionary
        predicted = np.empty(len(self.atom_rows_), dtype=int)
        n_at_once = max(1, min(_ROWS_AT_ONCE, _VALUES_AT_ONCE // len(self.classes_)))
        with progress_bar(self.verbose, len(predicted), "Leaving out", "row") as bar:
            for positions in torch.arange(len(predicted), device=device).split(n_at_once):
                trials = make_trials(dictionary, positions, every_row=True)
                scores = (trials.scores(c.solver(device), (c.rule,))[0] for c in self.coders_)
                rows = self.atom_rows_[trials.positions.cpu().numpy()]
                predicted[rows] = self._pooled_logits(scores).argmax(1).cpu().numpy()
                bar.update(len(positions))
        return self._by_row(predicted)

    def get_state(self) -> dict[str, Any]:
        return super().get_state() | {
            "coders": [coder.state() for coder in self.coders_],
            "atom_rows": self.atom_rows_,
            "loo_score": self.loo_score_,
        }

    def set_state(self, state: dict[str, Any]) -> None:
        super().set_state(state)
        self._use([Coder(**coder) for coder in state["coders"]], state["atom_rows"])
        self.loo_score_: float = state["loo_score"]
        *regions, width = self._view_shape()
        sizes = len(self.atom_rows_), width, len(self.classes_)
        if len(self.coders_) != max(regions, default=1) or not all(
            c.has(*sizes) for c in self.coders_
        ):
            raise ValueError("its declared sizes are not those of its samples")

    def _use(self, coders: list[Coder], atom_rows: np.ndarray) -> None:
        self.coders_, self.atom_rows_ = coders, atom_rows
        self.alpha_, self.rule_ = coders[0].alpha, coders[0].rule
        self.fit_intercept_ = bool(coders[0].intercept)

    def _best_classes(self, features: Tensor) -> Tensor:
        if len(self.coders_) > 1:
            return super()._best_classes(features)
        ((coder, rows),) = self._pairs(features)
        return coder.best_classes(rows)

    def _class_scores(self, features: Tensor) -> Tensor:
        if len(self.coders_) > 1:
            return self.logits(features)
        ((coder, rows),) = self._pairs(features)
        return -coder.scores(rows)

    def plan(self, targets: np.ndarray, sample_weight: np.ndarray | None = None) -> Plan:
        """Turn the parameters into what :func:`fit_coders` takes."""
        by_class = class_weights(self.class_weight, self.classes_, targets, sample_weight)
        return Plan(
            alpha=None if self.alpha == "auto" else float(self.alpha),
            class_weights=torch.as_tensor(by_class),
            sample_weight=None if sample_weight is None else torch.as_tensor(sample_weight),
            fit_intercept=None if self.fit_intercept == "auto" else bool(self.fit_intercept),
            n_tests=TEST_TRIALS if self.alpha == "auto" else 0,
            verbose=self.verbose,
            **self._method(),
        )

    def keep(self, outcome: Outcome, method: str = "leave-one-out") -> None:
        """Become the classifier that :func:`fit_coders` found by trials of this ``method``."""
        self._use(outcome.coders, outcome.order.numpy())
        self._fit_pooling(outcome)
        trials = outcome.tests
        self.loo_score_, self.held_out_ = np.nan, None
        if not len(trials):
            return
        logits, coder = self._pooled_logits(outcome.test_scores), self.coders_[0]
        self.loo_score_ = trials.accuracy(-logits)
        if not coder.robust:  # the trials are the plain form's, and do not vouch for this one
            targets = trials.targets.cpu()
            shares = trials.weights.cpu() / coder.scales[targets].double().square()
            probabilities = logits.float().softmax(1).cpu().numpy()
            self.held_out_ = HeldOut(probabilities, targets.numpy(), method, shares.numpy())

    def _targets(self) -> np.ndarray:
        return self.coders_[0].targets.numpy()[self.atom_rows_.argsort()]

    def _grow(self, new_rows: Tensor, targets: np.ndarray, device: torch.device) -> None:
        plan = self.plan(targets, self.row_weights_).settled_as(self.coders_[0])
        self.keep(fit_coders(self.rows_with(new_rows), targets, plan, device))

    def rows_with(self, new_rows: Tensor) -> Tensor:
        """Give the training rows, as the coders hold them, and then ``new_rows``."""
        order = self.atom_rows_.argsort()
        old_rows = torch.stack([coder.training_rows()[order] for coder in self.coders_], dim=1)
        return torch.cat([old_rows.view(-1, *new_rows.shape[1:]), new_rows])

    def _pairs(self, features: Tensor) -> Iterable[tuple[Coder, Tensor]]:
        return zip(self.coders_, as_regions(features).unbind(1), strict=True)

    # A head with several regions overrides these three.

    def _fit_pooling(self, outcome: Outcome) -> None:
        pass

    def _pooled_logits(self, scores: Iterable[Tensor]) -> Tensor:
        return self.coders_[0].logits(next(iter(scores)))

    def _average(self, values: Iterable[Tensor]) -> Tensor:
        return next(iter(values))
