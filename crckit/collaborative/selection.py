"""Fit a coder to each region, with every open setting chosen by leave-out trials."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from crckit.collaborative.coder import Coder
from crckit.collaborative.confidence import TRANSFORMS, calibrate
from crckit.collaborative.dictionary import (
    Dictionary,
    atom_scales,
    class_order,
    unit_rows,
    working_dtype,
)
from crckit.collaborative.solvers import Solver, cheapest_form, solve
from crckit.collaborative.trials import Trials, make_trials, pick_rows
from extractors.runtime.memory import explain_out_of_memory
from extractors.runtime.progress import progress_bar

ALPHAS = tuple(float(f"{10 ** (half / 2):.2g}") for half in range(-6, 5))  # 0.001 to 100
UNTESTED_ALPHA = 0.1  # when no class has a second sample
SEARCH_TRIALS, TEST_TRIALS = 512, 2048  # the first choose the settings, the others judge them
_MOST_TESTED_CLASSES = 1024  # with more, the tests' scores would outweigh the atoms
_GOLDEN, _MOST_ATTEMPTS = 0.382, 5  # a golden search finds the peak of eleven in five
_SEARCHED_REGIONS = 6
_INTERCEPT_ROWS, _INTERCEPT_ALPHAS = 600, (0.01, 1.0)
_INTERCEPT_GAIN = 0.025  # where it is needed it gains far more; less is usually chance
_TIE = 1e-4
LEAST_WEIGHT = 1e-12
_CHUNK_VALUES = 2**22


@dataclass(frozen=True)
class Plan:
    """An estimator's parameters. None, or more than one rule, is left to the trials."""

    alpha: float | None
    rules: tuple[str, ...]
    class_weights: Tensor
    fit_intercept: bool | None
    gamma: float = 0.0
    kernel_gamma: float | None = 0.0
    robust: bool = False
    alphas: tuple[float, ...] = ALPHAS
    sample_weight: Tensor | None = None  # float64, on the CPU
    n_tests: int = 0  # of the result, if more than SEARCH_TRIALS are wanted
    verbose: bool | int | str = False

    @property
    def weight_unit(self) -> float:
        """The power of ten nearest the mean weight. Penalties are tried in proportion to it."""
        weights = self.sample_weight
        return 1.0 if weights is None else 10.0 ** round(float(weights.mean().log10()))

    def settled_as(self, coder: Coder) -> Plan:
        """Leave to the trials nothing that ``coder`` has chosen, but its calibration."""
        return replace(
            self,
            alpha=coder.alpha,
            rules=(coder.rule,),
            fit_intercept=bool(coder.intercept),
            kernel_gamma=self.kernel_gamma if coder.kernel_gamma else 0.0,
        )


@dataclass
class Outcome:
    coders: list[Coder]
    order: Tensor  # the training row of each atom
    trials: Trials  # which chose the settings
    scores: list[Tensor]  # each region's (n_trials, n_classes)
    tests: Trials  # the same or more, which judge the result
    test_scores: list[Tensor]


def as_regions(features: Tensor) -> Tensor:
    return features if features.ndim == 3 else features[:, None]


@explain_out_of_memory("Set the head's device to 'cpu'.")
def fit_coders(
    features: Tensor,
    labels: np.ndarray,
    plan: Plan,
    device: torch.device,
    honest: Tensor | None = None,
) -> Outcome:
    """Fit to either view, trying only the ``honest`` rows if they are given."""
    regions, targets = as_regions(features.cpu()), torch.as_tensor(labels)
    _, n_regions, width = regions.shape
    cheapest_form(targets.bincount(), width, plan.kernel_gamma != 0, device)  # refuse at once
    if plan.fit_intercept is None:
        plan = replace(
            plan, fit_intercept=_prefers_intercept(regions[:, -1], targets, plan, device)
        )
    order = class_order(targets)
    intercepts = [
        _intercept(rows, plan) if plan.fit_intercept else 0.0 for rows in regions.unbind(1)
    ]
    dictionaries = [
        build_dictionary(rows, targets, order, plan, intercept, device)
        for rows, intercept in zip(regions.unbind(1), intercepts, strict=True)
    ]
    among = None if honest is None else order.argsort()[honest].to(device)

    def pick_trials(limit: int) -> Trials:
        positions = pick_rows(dictionaries[-1].targets, limit, among)
        return make_trials(dictionaries[-1], positions, honest=among)

    trials = pick_trials(SEARCH_TRIALS)
    solvers, scores = zip(*_solve_regions(dictionaries, trials, plan), strict=True)
    best = int(np.sum([_merits(trials, s) for s in scores], 0).argmax()) if plan.rules[1:] else 0
    # The robust form borrows the plain form's temperature, so it must not depend on the scale.
    transforms = ("standard", "log") if plan.robust else TRANSFORMS
    coders = []
    for solver, intercept, by_rule in zip(solvers, intercepts, scores, strict=True):
        dictionary = solver.dictionary
        coder = Coder(
            dictionary.atoms.cpu(),
            targets[order],
            dictionary.scales.cpu(),
            dictionary.kernel_gamma,
            intercept,
            solver.alpha,
            plan.gamma,
            plan.rules[best],
            plan.robust,
            *calibrate(by_rule[best], trials, transforms),
            sample_weight=dictionary.sample_weight,
        )
        coder.solvers[device] = solver
        coders.append(coder)
    chosen = [by_rule[best] for by_rule in scores]
    n_tests = min(plan.n_tests // min(n_regions, 2), len(order if among is None else among))
    if n_tests <= SEARCH_TRIALS or len(plan.class_weights) > _MOST_TESTED_CLASSES:
        return Outcome(coders, order, trials, chosen, trials, chosen)
    tests = pick_trials(n_tests)
    test_scores = [tests.scores(solver, (plan.rules[best],))[0] for solver in solvers]
    return Outcome(coders, order, trials, chosen, tests, test_scores)


def build_dictionary(
    rows: Tensor, targets: Tensor, order: Tensor, plan: Plan, intercept: float, device: torch.device
) -> Dictionary:
    """Sort, normalise and weight ``rows``, a piece at a time so that one copy is enough."""
    n_rows, width = len(rows), rows.shape[1] + bool(intercept)
    dtype = working_dtype(n_rows, width if plan.kernel_gamma == 0 else max(width, n_rows))
    scales = plan.class_weights.clamp(min=LEAST_WEIGHT).sqrt().to(device, dtype)
    sorted_targets = targets[order].to(device)
    atoms = torch.empty(n_rows, width, dtype=dtype, device=device)
    size = max(1, _CHUNK_VALUES // width)
    for piece, chosen in zip(atoms.split(size), order.split(size), strict=True):
        piece.copy_(unit_rows(rows.index_select(0, chosen).to(device), dtype, intercept))
    kernel_gamma, weights = plan.kernel_gamma, plan.sample_weight
    if weights is not None:
        weights = weights[order].clamp(min=LEAST_WEIGHT * plan.weight_unit)
    if kernel_gamma is None:  # one over the mean squared distance between rows
        kernel_gamma = 1 / max(2 * _variance(atoms, weights), 1e-6)
    atoms *= atom_scales(scales, sorted_targets, weights)[:, None]
    return Dictionary(atoms, sorted_targets, scales, kernel_gamma, weights)


def _variance(rows: Tensor, weights: Tensor | None) -> float:
    shares = torch.ones_like(rows[:, 0]) if weights is None else weights.to(rows)
    shares = shares / shares.sum()
    return float(shares @ (rows - shares @ rows).square().sum(1))


def _sure_gain(gains: Tensor, trials: Trials, n_errors: float) -> float:
    """The mean of paired differences between trials, less some standard errors."""
    mean = trials.weights @ gains
    variance = trials.repeats @ (trials.weights * (gains - mean)).square()
    return float(mean - n_errors * variance.sqrt())


def gain_over(first: Outcome, rival: Outcome, tests: Trials, device: torch.device) -> float:
    """How much better ``rival`` does on ``tests`` than ``first``, less two standard errors."""
    if tests.n_distinct < 1.5:
        return 0.0

    def hits(outcome: Outcome) -> Tensor:
        (coder,), (scores,) = outcome.coders, outcome.test_scores
        if tests is not outcome.tests:
            (scores,) = tests.scores(coder.solver(device), (coder.rule,))
        return tests.smooth_hits(scores)

    return _sure_gain(hits(rival) - hits(first), tests, 2)


def _solve_regions(
    dictionaries: list[Dictionary], trials: Trials, plan: Plan
) -> list[tuple[Solver, Tensor]]:
    """Give each region's solver at the given or best alpha, and its trials' scores by rule."""

    def attempt(region: int, alpha: float) -> tuple[Solver, Tensor]:
        solver = solve(dictionaries[region], alpha, plan.gamma)
        scores = trials.scores(solver, plan.rules)
        bar.update()
        return solver, scores

    def judge(place: int) -> tuple[float, dict[int, tuple[Solver, Tensor]]]:
        found = {r: attempt(r, plan.alphas[place] * plan.weight_unit) for r in searched}
        return np.mean([_merits(trials, scores) for _, scores in found.values()], 0).max(), found

    alpha, solved, searched = plan.alpha or UNTESTED_ALPHA * plan.weight_unit, {}, []
    if plan.alpha is None and len(trials):
        spread = np.linspace(0, len(dictionaries) - 1, _SEARCHED_REGIONS, dtype=int)
        searched = np.unique(spread).tolist()
    n_solves = len(dictionaries) + (min(len(plan.alphas), _MOST_ATTEMPTS) - 1) * len(searched)
    with progress_bar(plan.verbose, n_solves, "Solving", "solve") as bar:
        if searched:
            solved = golden_search(judge, len(plan.alphas))
            alpha = solved[0][0].alpha
        for region, dictionary in enumerate(dictionaries):
            solved[region] = solved.get(region) or attempt(region, alpha)
            dictionary.forget_products()
        bar.total = bar.n  # the search may have ended early
    return [solved[region] for region in range(len(dictionaries))]


def golden_search[T](judge: Callable[[int], tuple[float, T]], n_places: int) -> T:
    """Give what ``judge`` found at the peak of its merits. A tie goes to the later place."""
    low, best, high = -1, round(_GOLDEN * (n_places + 1)) - 1, n_places
    merit, found = judge(best)
    while high - low > 2:
        place = best + round(_GOLDEN * max(high - best, low - best, key=abs))
        new_merit, new = judge(place)
        if new_merit + (_TIE if place > best else -_TIE) > merit:
            best, place, merit, found = place, best, new_merit, new
        low, high = (low, place) if place > best else (place, high)
        del new  # it may hold an N×N matrix
    return found


def _merits(trials: Trials, scores: Tensor) -> list[float]:
    return [float(trials.weights @ trials.smooth_hits(s)) if len(trials) else 0.0 for s in scores]


def _intercept(rows: Tensor, plan: Plan) -> float:
    """A constant as large as a typical row."""
    size = max(1, _CHUNK_VALUES // rows.shape[1])
    lengths = torch.cat([torch.linalg.vector_norm(r.double(), dim=1) for r in rows.split(size)])
    return float(np.average(lengths, weights=plan.sample_weight)) or 1.0


def _prefers_intercept(rows: Tensor, targets: Tensor, plan: Plan, device: torch.device) -> bool:
    """Try both on a sample. Without a constant column, y and −y score alike."""
    among = torch.nonzero(targets < _INTERCEPT_ROWS // 6)[:, 0]  # several rows of each class
    sample = pick_rows(targets, _INTERCEPT_ROWS, among)
    rows, targets = rows[sample], targets[sample]
    weights = None if plan.sample_weight is None else plan.sample_weight[sample] / plan.weight_unit
    counts = targets.bincount(weights).double()
    plan = replace(plan, class_weights=counts.mean() / counts, sample_weight=weights)
    order = class_order(targets)
    plain, shifted = (
        build_dictionary(rows, targets, order, plan, constant, device)
        for constant in (0.0, _intercept(rows, plan))
    )
    trials = make_trials(shifted, torch.arange(len(rows), device=device))

    def hits(dictionary: Dictionary) -> Tensor:
        solvers = (solve(dictionary, alpha, plan.gamma) for alpha in _INTERCEPT_ALPHAS)
        scores = torch.cat([trials.scores(solver, plan.rules) for solver in solvers])
        right = (scores.argmin(2) == trials.targets).double()
        return right[(right @ trials.weights).argmax()]

    if not len(trials):
        return False
    return _sure_gain(hits(shifted) - hits(plain), trials, 1) > _INTERCEPT_GAIN
