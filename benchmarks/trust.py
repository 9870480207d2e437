"""Prediction sets against MAPIE, and familiarity against the usual scores of unknown classes.

python -m benchmarks.trust DATA --head crc --head dml-crc

DATA holds train/ and test/, each with a folder for each class. Heads are frozen, on whole-image
vectors. Calibration takes one half of the test photos and is scored on the other, both ways round.
Each fifth of the classes is unknown in turn.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import click
import numpy as np
import pandas as pd
import torch
from mapie.classification import SplitConformalClassifier
from scipy.special import logsumexp
from sklearn.base import clone
from sklearn.metrics import roc_auc_score
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import normalize

import crckit
from crckit.cli import options
from crckit.evaluation.baseline import whole_image_vectors

type Rows = tuple[np.ndarray, np.ndarray]

COVERAGE = 0.9
NEIGHBOURS = (1, 5, 10)


def set_figures(heads: dict[str, Any], train: Rows, test: Rows) -> pd.DataFrame:
    """Give the coverage, that of the rarer half of the classes, and the mean size of the sets."""
    classes, sizes = np.unique(train[1], return_counts=True)
    order = np.random.default_rng(0).permutation(np.flatnonzero(np.isin(test[1], classes)))
    X, y = test[0][order], test[1][order]
    targets, (first, second) = classes.searchsorted(y), np.array_split(np.arange(len(y)), 2)
    is_rare = np.isin(targets, sizes.argsort(stable=True)[: len(classes) // 2])
    probe = crckit.ProbeClassifier().fit(*train)

    def by_halves(method: Callable[[np.ndarray, float, Rows], np.ndarray]) -> np.ndarray:
        pairs = (first, second), (second, first)
        return np.vstack([method(X[own], COVERAGE, (X[other], y[other])) for own, other in pairs])

    def by_mapie(queries: np.ndarray, coverage: float, calibration: Rows) -> np.ndarray:
        peer = SplitConformalClassifier(probe, coverage, "lac").conformalize(*calibration)
        return peer.predict_set(queries)[1][:, :, 0]

    found = {"MAPIE, probe": by_halves(by_mapie)}
    fitted = {name: clone(head).fit(*train) for name, head in heads.items()}
    for name, head in ({"probe": probe} | fitted).items():
        found[f"{name}, calibrated"] = by_halves(partial(crckit.predict_sets, head))
        if head.held_out_:
            found[f"{name}, {head.held_out_.method}"] = crckit.predict_sets(head, X, COVERAGE)
    figures = {}
    for name, sets in found.items():
        holds = sets[np.arange(len(y)), targets]
        figures[name] = holds.mean(), holds[is_rare].mean(), sets.sum(1).mean()
    return pd.DataFrame(figures, index=["coverage", "rare", "size"]).T


def familiarity_figures(train: Rows, test: Rows) -> pd.Series:
    """Give each score's area under the ROC curve, and the shares of photos that are marked.

    ``score_samples`` is the same for every frozen head on these vectors.
    """
    classes, figures = np.unique(train[1]), []
    for unknown in np.array_split(np.random.default_rng(0).permutation(classes), 5):
        X, y = (part[~np.isin(train[1], unknown)] for part in train)
        probe, is_known = crckit.ProbeClassifier().fit(X, y), np.isin(test[1], y)
        probabilities, ours = probe.predict_with_familiarity(test[0])
        scores = {"score_samples": ours, "maximum probability": probabilities.max(1)}
        scores["energy"] = logsumexp(probe.decision_function(test[0]), axis=1)
        for name, scale in {"": normalize, " centred": probe.module_.normalizer}.items():
            rows, queries = (np.asarray(scale(torch.as_tensor(a))) for a in (X, test[0]))
            distances, _ = NearestNeighbors().fit(rows).kneighbors(queries, max(NEIGHBOURS))
            scores |= {f"neighbour {k}{name}": -distances[:, k - 1] for k in NEIGHBOURS}
        is_marked = ours < probe.familiar_threshold_
        marked = {"known marked": is_marked[is_known], "unknown marked": is_marked[~is_known]}
        areas = {name: roc_auc_score(is_known, values) for name, values in scores.items()}
        figures.append(areas | {name: values.mean() for name, values in marked.items()})
    means = pd.DataFrame(figures).mean()
    best = means[list(scores)[1:]].max()
    means["share of the missed area won"] = (means["score_samples"] - best) / (1 - best)
    return means


@click.command(help=__doc__)
@click.argument("data", type=options.EXISTING)
@click.option("--head", "names", multiple=True, required=True, help=options.HEAD_NAMES)
@options.model_options
def main(data: Path, names: list[str], **settings: Any) -> None:
    extractor, heads = options.build(names, **settings | {"fine_tune": False})
    parts = [crckit.load_images(data / part) for part in ("train", "test")]
    train, test = ((whole_image_vectors(extractor.fit_transform(X)), y) for X, y in parts)
    print(set_figures(dict(zip(names, heads, strict=True)), train, test).round(3), flush=True)
    print(familiarity_figures(train, test).round(3).to_string())


if __name__ == "__main__":
    main()
