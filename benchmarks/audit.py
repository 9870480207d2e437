"""The audit beside cleanlab, on labels that are swapped on purpose.

python -m benchmarks.audit labels DATA    DATA holds test/, with a folder for each class
python -m benchmarks.audit copies DATA
python -m benchmarks.audit scale
"""

import io
import itertools
import resource
import time
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import click
import numpy as np
import pandas as pd
from PIL import Image
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_predict
from sklearn.preprocessing import normalize
lazy from cleanlab.rank import get_label_quality_scores

import crckit
from crckit.cli import options
from crckit.evaluation.audit_copies import read_thumbnails, same_pictures
from crckit.evaluation.baseline import whole_image_vectors
from extractors.reading.images import as_images

SWAPPED = 0.05
PENALTIES = 1, 10, 100, 1000
RANKINGS = "self_confidence", "normalized_margin", "confidence_weighted_entropy"


def cpu_timed(work: Callable, *arguments: Any, **keywords: Any) -> tuple[Any, float]:
    start = time.process_time()
    return work(*arguments, **keywords), time.process_time() - start


def swap(X: np.ndarray, y: np.ndarray, among: int, seed: int) -> np.ndarray:
    """Move some labels, each to one of the ``among`` classes whose means are nearest its own."""
    means = normalize(pd.DataFrame(X).groupby(y).mean())
    nearest = np.argsort(3 * np.eye(len(means)) - means @ means.T, axis=1)
    rng, swapped = np.random.default_rng(seed), y.copy()
    rows = rng.choice(len(y), round(SWAPPED * len(y)), replace=False)
    swapped[rows] = nearest[y[rows], rng.integers(among, size=len(rows))]
    return swapped


def trial(X: np.ndarray, centred: np.ndarray, y: np.ndarray, swapped: np.ndarray) -> Iterable[dict]:
    """Count each method's false alarms among as many rows as were swapped."""
    is_wrong, targets = swapped != y, np.unique(swapped, return_inverse=True)[1]

    def false_alarms(order: Any) -> int:
        return int((~is_wrong[order[: is_wrong.sum()]]).sum())

    found, seconds = cpu_timed(crckit.audit, X, swapped)
    flags = is_wrong[found.index[found["problem"] == "wrong label"]]
    ours = {"flagged": len(flags), "rightly": flags.sum(), "seconds": seconds}
    yield {"method": "audit", "false alarms": false_alarms(found.index), **ours}
    for C in PENALTIES:
        probe = LogisticRegression(C=C, max_iter=1000)
        with warnings.catch_warnings(action="ignore"):  # of classes too small for five folds
            probabilities, fitting = cpu_timed(
                cross_val_predict, probe, centred, targets, method="predict_proba"
            )
        for name in RANKINGS:
            quality, ranking = cpu_timed(
                get_label_quality_scores, targets, probabilities, method=name
            )
            count, seconds = false_alarms(quality.argsort()), fitting + ranking
            yield {"method": f"C={C}, {name}", "false alarms": count, "seconds": seconds}


def against_cleanlab(X: np.ndarray, y: np.ndarray, n_seeds: int) -> None:
    """cleanlab gets the penalty and the ranking that turn out best, which no user could know."""
    y = np.unique(y, return_inverse=True)[1]
    centred = normalize(normalize(X) - normalize(X).mean(0))
    n_others = int(y.max())
    print("As labelled:", crckit.audit(X, y)["problem"].value_counts().to_dict())
    for kind, among in {"at random": n_others, "to look-alikes": min(3, n_others)}.items():
        trials = (trial(X, centred, y, swap(centred, y, among, seed)) for seed in range(n_seeds))
        means = pd.DataFrame(itertools.chain(*trials)).groupby("method").mean()
        ours, theirs = means.loc["audit"], means.drop("audit")
        best = theirs.loc[theirs["false alarms"].idxmin()]
        print(
            f"{round(SWAPPED * len(y))} swapped {kind}: {ours['false alarms']:.1f} false alarms in "
            f"{ours['seconds']:.2f} s, and {ours['rightly']:.0f} of {ours['flagged']:.0f} flags "
            f"right. cleanlab ({best.name}): {best['false alarms']:.1f} in {best['seconds']:.2f} "
            f"s, or {theirs['seconds'].sum() / len(RANKINGS):.1f} s with the search for C.",
            flush=True,
        )


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@click.argument("data", type=options.EXISTING)
@click.option("--seeds", default=3)
def labels(data: Path, seeds: int) -> None:
    images, y = crckit.load_images(data / "test")
    against_cleanlab(whole_image_vectors(crckit.GlobalFeatures().transform(images)), y, seeds)


@main.command()
@click.argument("data", type=options.EXISTING)
def copies(data: Path, count: int = 200) -> None:
    """Plant shrunk JPEGs, and match them by thumbnail, with no backbone."""
    paths, y = crckit.load_images(data / "test")
    edits = [(1, 50), (2, 75), (4, 50)]  # how many times smaller, and the quality
    originals = np.random.default_rng(0).choice(len(y), (len(edits), count), replace=False)
    planted = []
    for (factor, quality), rows in zip(edits, originals, strict=True):
        for path in paths[rows]:
            file, picture = io.BytesIO(), Image.open(path).convert("RGB")
            size = round(picture.width / factor), round(picture.height / factor)
            picture.resize(size).save(file, "JPEG", quality=quality)
            planted.append(Image.open(file))
    thumbnails, _ = read_thumbnails(as_images([*paths, *planted]), "auto")
    groups = same_pictures(thumbnails)
    found = (groups[len(y) :].reshape(originals.shape) == groups[originals]).mean(1)
    for (factor, quality), share in zip(edits, found, strict=True):
        print(f"1/{factor} size, quality {quality}: {share:.1%} found")
    print(f"{pd.Index(groups[: len(y)]).duplicated(False).sum()} of {len(y)} others matched")


@main.command()
@click.option("--rows", default=100_000)
@click.option("--classes", default=500)
def scale(rows: int, classes: int, width: int = 384) -> None:
    """Audit synthetic features."""
    rng = np.random.default_rng(0)
    y = rng.integers(classes, size=rows)
    X = rng.standard_normal((rows, width), np.float32)
    X += 0.3 * rng.standard_normal((classes, width), np.float32)[y]
    swapped = swap(X, y, classes - 1, seed=0)
    found, seconds = cpu_timed(crckit.audit, X, swapped)
    is_wrong, peak = swapped != y, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    right = is_wrong[found.index[: is_wrong.sum()]].mean()
    print(
        f"{seconds:.0f} s, {peak * 1024 / 1e9:.2f} GB at most; {right:.1%} of the top are swapped"
    )


if __name__ == "__main__":
    main()
