"""Fit a collaborative classifier under a metric that its trials' labels have not shaped."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from crckit.base.copies import copy_groups
from crckit.collaborative.coder import Coder
from crckit.collaborative.dictionary import unit_rows, working_dtype
from crckit.collaborative.discriminant import discriminant
from crckit.collaborative.metric import Metric
from crckit.collaborative.selection import (
    UNTESTED_ALPHA,
    Outcome,
    Plan,
    fit_coders,
    gain_over,
)
from crckit.collaborative.trials import make_trials
from extractors.runtime.progress import progress_bar

_FOLDS = 5


class Choice(NamedTuple):
    metric: Metric
    costs: list[float]
    share: float
    outcome: Outcome


@dataclass
class MetricSearch:
    """Rows on the CPU, of which the ``held`` ones judge the metric and do not shape it.

    ``learn(unit rows, targets, weights, is_known, alpha, gamma)`` gives a metric and its costs.
    """

    rows: Tensor
    targets: np.ndarray
    held: np.ndarray
    are_tuned: bool
    device: torch.device
    learn: Callable[
        [Tensor, Tensor, Tensor | None, Tensor, float, float], tuple[Metric, list[float]]
    ]

    def choose(self, plan: Plan, shares: tuple[float, ...]) -> Choice:
        """Take the first of ``shares``, unless another surely beats it at the same ``alpha``."""
        metric, costs = (
            self._learn(plan, self.held) if shares[0] else (Metric.identity(self.rows), [])
        )
        first = self._fit(plan, metric, shares[0])
        was_searched, plan = plan.alpha is None, replace(plan, alpha=first.coders[0].alpha)
        if not shares[0]:
            metric, costs = self._learn(plan, self.held)
        elif costs and was_searched:  # the residual metric depends on alpha
            return self.choose(plan, shares)
        best, most = Choice(metric, costs, shares[0], first), 0.0
        for share in shares[1:]:
            rival = self._fit(plan, metric, share)
            tests = (rival if share else first).tests  # the held rows, unless neither has a metric
            if (gain := gain_over(first, rival, tests, self.device)) > most:
                best, most = Choice(metric, costs, share, rival), gain
        return best

    def with_every_label(self, plan: Plan, choice: Choice) -> Choice:
        """Let the held rows shape the metric too. What their trials settled stays as it is."""
        metric, costs = self._learn(plan, np.arange(0))
        outcome = choice.outcome
        if choice.share:
            outcome = self._moved(plan, outcome, metric.whiten(self.rows, choice.share))
        return Choice(metric, costs, choice.share, outcome)

    def under(self, plan: Plan, metric: Metric, share: float, is_labelled: bool) -> Outcome:
        """Fit under a settled ``metric``. If it ``is_labelled``, the held rows try another."""
        rows, honest = metric.whiten(self.rows, share), torch.as_tensor(self.held)
        if not (is_labelled and share):
            among = honest if self.are_tuned else None
            return fit_coders(rows, self.targets, plan, self.device, among)
        unseen = self._learn(plan, self.held)[0].whiten(self.rows, share)
        return self._moved(plan, fit_coders(unseen, self.targets, plan, self.device, honest), rows)

    def _moved(self, plan: Plan, outcome: Outcome, rows: Tensor) -> Outcome:
        """Put ``rows`` in place of those that ``outcome`` was tried on."""
        (tried,) = outcome.coders
        (coder,) = _fit_like(tried, rows, self.targets, plan.sample_weight, self.device).coders
        coder.transform, coder.sharpness = tried.transform, tried.sharpness
        return replace(outcome, coders=[coder])

    def _learn(self, plan: Plan, held: np.ndarray) -> tuple[Metric, list[float]]:
        unit = unit_rows(self.rows, working_dtype(*self.rows.shape))
        is_known = ~np.isin(np.arange(len(unit)), held)
        unit, targets, known = (
            torch.as_tensor(part).to(self.device) for part in (unit, self.targets, is_known)
        )
        alpha = plan.alpha or UNTESTED_ALPHA * plan.weight_unit
        return self.learn(unit, targets, plan.sample_weight, known, alpha, plan.gamma)

    def _fit(self, plan: Plan, metric: Metric, share: float) -> Outcome:
        has_seen_labels = len(self.held) and (share or self.are_tuned)
        honest = torch.as_tensor(self.held) if has_seen_labels else None
        return fit_coders(metric.whiten(self.rows, share), self.targets, plan, self.device, honest)


def cross_fitted_classes(
    coder: Coder, metric: Metric, share: float, device: torch.device, verbose: bool | int | str
) -> Tensor:
    """Classify each atom without it, under a discriminant metric from other atoms' labels."""
    rows = metric.power(coder.training_rows(), share / 2)
    rows, targets, weights = unit_rows(rows, rows.dtype), coder.targets, coder.sample_weight
    folds = torch.as_tensor(copy_groups(rows, targets.numpy()) % _FOLDS)
    predicted = torch.empty_like(targets)
    with progress_bar(verbose, len(rows), "Leaving out", "row") as bar:
        for fold in folds.unique():
            is_known = folds != fold
            known_weights = None if weights is None else weights[is_known]
            unseen = discriminant(
                rows[is_known].to(device), targets[is_known].to(device), known_weights
            )
            outcome = _fit_like(coder, unseen.whiten(rows, share), targets.numpy(), weights, device)
            solver, positions = outcome.coders[0].solver(device), (~is_known).nonzero()[:, 0]
            # The atoms are in class order already, so they keep their positions.
            trials = make_trials(solver.dictionary, positions.to(device), every_row=True)
            predicted[trials.positions.cpu()] = (
                trials.scores(solver, (coder.rule,))[0].argmin(1).cpu()
            )
            bar.update(len(positions))
    return predicted


def _fit_like(
    coder: Coder, rows: Tensor, targets: np.ndarray, weights: Tensor | None, device: torch.device
) -> Outcome:
    """Fit other rows at ``coder``'s settings, with no trials."""
    plan = Plan(
        alpha=coder.alpha,
        rules=(coder.rule,),
        class_weights=coder.scales.double().square(),
        fit_intercept=bool(coder.intercept),
        gamma=coder.gamma,
        kernel_gamma=coder.kernel_gamma,
        robust=coder.robust,
        sample_weight=weights,
    )
    return fit_coders(rows, targets, plan, device, honest=torch.arange(0))
