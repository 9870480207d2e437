"""How likely each label is to be wrong, judged by all the other rows.

A row's true class c has the probability softmax(evidence @ coefficients). Its label is then c, or a
slip to any class, or a slip to one that looks like c. The coefficients and the rates of the two
slips are fitted to the labels as they are, and Bayes' rule gives the doubt.
"""

from collections.abc import Callable
from typing import NamedTuple

import pandas as pd
import torch
from torch import Tensor
from torch.nn import functional as F

from crckit.base.calibration import fit_sharpness
from crckit.collaborative.metric import in_own_span
from crckit.evaluation.audit_evidence import (
    TINY,
    class_sums,
    code_shares,
    in_pieces,
    mahalanobis,
    mean_cosines,
    neighbour_votes,
)
from extractors.runtime.progress import progress_bar

DOUBTED = 0.5
_LOOK_ALIKES, _DECAY = 8, 0.6  # each is this much less likely a slip than the one before
# What a small set falls back on: coefficients in the order of the evidence, and how firmly.
_USUAL = torch.tensor([11.0, 6.0, 0.0, 0.3, 0.3, 0.6, -10.0])
_VARIANCES = torch.tensor([4.0, 4.0, 4.0, 0.25, 0.25, 1.0, 25.0])
_FIRMNESS = (_VARIANCES.diag() + _USUAL.outer(_USUAL) / 2).inverse()  # their scale is nearly free
_IMAGINED_LABELS = torch.tensor([20.0, 0.5, 0.5])  # right, slipped anywhere, slipped nearby
_FIRST_RATES = torch.tensor([0.94, 0.03, 0.03])
_OWN_ERRORS = 0.25  # the share of the judge's mistakes that pass for slips to look-alikes
_STEPS, _RATE_STEPS, _HALVINGS = 6, 8, 6
_MOST_SLIPS = 0.4  # with no limit, features that show nothing would condemn every label
_TRIMMED = 0.1  # of the labels, which the first guess ignores
_FIRST_SUSPECTS, _LEAST_WEIGHT = 0.05, 0.05
_STRAY_SPREADS, _STRAY_RATIO, _LEAST_FOR_STRAYS = 5.0, 2.0, 20


class Verdicts(NamedTuple):
    doubt: Tensor  # the probability that the label is wrong
    best: Tensor  # the class that the row looks most like; never a doubted label
    is_stray: Tensor


def judge(rows: Tensor, targets: Tensor, is_witness: Tensor, verbose: bool | int | str) -> Verdicts:
    """Judge unit ``rows`` by the other witnesses. A row with no classmate there is not doubted."""
    weights = is_witness.float()
    sizes = targets.bincount(weights)
    (judged,) = torch.where(sizes[targets] > weights)
    doubt, best = torch.zeros(len(rows), dtype=torch.float64), targets.clone()
    is_stray = _strays(rows, targets, weights)
    if sizes.count_nonzero() < 2 or not len(judged):
        return Verdicts(doubt, best, is_stray)
    judged = judged[torch.randperm(len(judged), generator=torch.Generator().manual_seed(0))]
    rows, _ = in_own_span(F.normalize(rows - rows.mean(0), eps=TINY))
    doubt[judged] = _first_suspects(rows, targets, weights, judged).double()
    with progress_bar(verbose, 2 * len(judged), "Checking labels", "image") as bar:
        for _ in range(2):  # the suspects so far have little say
            trust = (1 - doubt.float()).where(~is_stray, 0).clamp(min=_LEAST_WEIGHT)
            jury = _Jury(rows, targets, weights * trust)
            doubt[judged], best[judged] = jury.verdicts(judged, bar.update)
    return Verdicts(doubt, best, is_stray)


def _first_suspects(rows: Tensor, targets: Tensor, weights: Tensor, judged: Tensor) -> Tensor:
    """Mark the rows most like another class's mean: at full weight, they would hide one another."""
    cosines, margins = mean_cosines(rows, targets, weights), []
    for at in in_pieces(judged, int(targets.max()) + 1):
        values = cosines(at)
        margins.append(values.gather(1, targets[at, None])[:, 0] - values.amax(1))
    return (margin := torch.cat(margins)) < margin.quantile(_FIRST_SUSPECTS)


class _Jury:
    def __init__(self, rows: Tensor, targets: Tensor, weights: Tensor) -> None:
        self.targets, self.is_witness = targets, (weights > 0).float()
        self.sizes = targets.bincount(self.is_witness)
        self.absent = torch.zeros_like(self.sizes).masked_fill(self.sizes == 0, -torch.inf)
        kinds = mahalanobis, mean_cosines, code_shares, neighbour_votes
        self.measures = [kind(rows, targets, weights) for kind in kinds]
        self.look_alikes = _look_alikes(class_sums(rows, targets, weights))

    def verdicts(self, positions: Tensor, advance: Callable) -> tuple[Tensor, Tensor]:
        """Give the doubt and the best class for shuffled ``positions``: the first are a sample."""
        coefficients, pieces = None, []
        for at in in_pieces(positions, len(self.sizes)):
            evidence, slips = self._evidence(at), self._slips(at)
            if coefficients is None:
                coefficients = self._fit(evidence, slips)
            prior = self._prior(evidence, coefficients)
            rival = (prior * slips[1]).argmax(1)
            pieces.append(((prior * slips).sum(2).T, *prior.max(1), rival))
            advance(len(at))
        chances, confidence, best, rival = map(torch.cat, zip(*pieces, strict=True))
        rates = _rates(chances, _FIRST_RATES, _STEPS * _RATE_STEPS)
        least = _IMAGINED_LABELS[2] / (len(positions) + _IMAGINED_LABELS.sum())
        rates[2] = (rates[2] - _OWN_ERRORS * (1 - confidence.mean())).clamp(min=least)
        joint = chances.double() * rates
        doubt = joint[:, 1:].sum(1) / joint.sum(1)
        return doubt, rival.where(doubt > DOUBTED, best)

    def _evidence(self, at: Tensor) -> Tensor:
        """Give (7, n_positions, n_classes) values that rise with the class's plausibility."""
        distances, cosines, shares, votes = (measure(at) for measure in self.measures)
        sizes = self.sizes.expand_as(votes)
        others = sizes.scatter_add(1, self.targets[at, None], -self.is_witness[at, None])
        # The mean of a few rows is uncertain, which adds to every distance from it.
        distances = distances / (1 + 1 / others.clamp(min=1))
        evidence = [
            -(distances + 0.01).log(),
            -distances.clamp(max=10),
            cosines,
            (F.softplus(shares, 50) + 0.01).log(),
            votes.log().clamp(min=-25),
            # Not `others`: among equal classes, the smallest would give the label away.
            (1 + sizes).log(),
            1 / (1 + sizes),
        ]
        return torch.stack(evidence)

    def _prior(self, evidence: Tensor, coefficients: Tensor) -> Tensor:
        logits = torch.tensordot(coefficients, evidence, 1) + self.absent
        return logits.log_softmax(1).clamp(min=-60).exp()  # subnormal floats are slow

    def _slips(self, at: Tensor) -> Tensor:
        """Give (3, n_positions, n_classes) chances of the label: if right, and after each slip."""
        is_label = F.one_hot(self.targets[at], len(self.sizes)).float()
        nearby = self.look_alikes.index_select(0, self.targets[at]).to_dense()
        return torch.stack([is_label, (1 - is_label) / (len(self.sizes) - 1), nearby])

    def _fit(self, evidence: Tensor, slips: Tensor) -> Tensor:
        """Expectation–maximisation, with a Newton step for the coefficients."""
        # From too sharp a start, the judge would blame the labels for its own mistakes.
        logits, labels = self._prior(evidence, _USUAL).log(), slips[0].argmax(1)
        fits = (logits * slips[0]).sum(1)
        kept = F.normalize((fits >= fits.quantile(_TRIMMED)).float(), p=1, dim=0)
        sharpness, _ = fit_sharpness(logits[None], labels, kept, bounds=(0, 1))
        coefficients, rates = sharpness * _USUAL, _FIRST_RATES
        prior = self._prior(evidence, coefficients)

        def cost(coefficients: Tensor, prior: Tensor) -> Tensor:
            change = coefficients - _USUAL
            return change @ _FIRMNESS @ change / 2 - (rates @ (prior * slips).sum(2)).log().sum()

        for _ in range(_STEPS):
            joint = prior * slips
            rates = _rates(joint.sum(2).T, rates, _RATE_STEPS)
            posterior = F.normalize(torch.tensordot(rates, joint, 1), p=1, eps=1e-37)
            spread = (evidence - (prior * evidence).sum(2, keepdim=True)).flatten(1)
            slope = spread @ posterior.flatten() - _FIRMNESS @ (coefficients - _USUAL)
            curvature = spread * prior.flatten() @ spread.T + _FIRMNESS
            step, before = torch.linalg.solve(curvature, slope), cost(coefficients, prior)
            for halvings in range(_HALVINGS):  # where the judge is sure, a whole step overshoots
                tried = coefficients + step / 2**halvings
                if cost(tried, found := self._prior(evidence, tried)) <= before:
                    coefficients, prior = tried, found
                    break
        return coefficients


def _rates(chances: Tensor, rates: Tensor, n_steps: int) -> Tensor:
    """Improve the shares of right and slipped labels, from each label's (n, 3) chances."""
    for _ in range(n_steps):
        counts = rates * (chances.T @ (1 / (chances @ rates))) + _IMAGINED_LABELS
        counts[0] = counts[0].maximum(counts[1:].sum() * (1 / _MOST_SLIPS - 1))
        rates = counts / counts.sum()
    return rates


def _look_alikes(sums: Tensor) -> Tensor:
    """Give a sparse (label, true class) matrix of the chances of a slip to a look-alike."""
    directions, classes = F.normalize(sums), torch.arange(len(sums))
    count = min(_LOOK_ALIKES, len(sums) - 1)
    nearest = [
        (directions[at] @ directions.T).scatter_(1, at[:, None], -2).topk(count).indices
        for at in in_pieces(classes, len(sums))
    ]
    pairs = torch.stack([torch.cat(nearest).flatten(), classes.repeat_interleave(count)])
    chances = F.normalize(_DECAY ** torch.arange(count), p=1, dim=0).repeat(len(sums))
    return torch.sparse_coo_tensor(pairs, chances, (len(sums),) * 2, check_invariants=True)


def _strays(rows: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
    """Mark rows far from every class, unless their classmates are too."""
    if len(rows) < _LEAST_FOR_STRAYS:
        return torch.zeros(len(rows), dtype=torch.bool)
    # Not centred: that would make unrelated pictures alike, in what they lack.
    cosines = mean_cosines(rows, targets, weights)
    pieces = in_pieces(torch.arange(len(rows)), int(targets.max()) + 1)
    nearest = [F.pad(cosines(at), (0, 1)).topk(2).values for at in pieces]  # padded for one class
    gaps, seconds = 1 - torch.cat(nearest).T
    spread = 1.4826 * (gaps - gaps.median()).abs().median()  # a robust standard deviation
    usual = torch.tensor(pd.Series(gaps).groupby(targets.numpy()).transform("median").to_numpy())
    # Among tight classes, a row can be odd for its own and still plainly belong to it.
    limit = (gaps.median() + _STRAY_SPREADS * spread).maximum(seconds.median() / 2)
    return (gaps > limit + TINY) & (gaps > _STRAY_RATIO * usual)
