"""The collaborative heads beside vectorised float64 NumPy, and what choosing alpha costs them."""

from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from scipy.linalg import cho_factor, cho_solve
from scipy.special import softmax
from sklearn.linear_model import LogisticRegressionCV
from sklearn.preprocessing import normalize
from threadpoolctl import threadpool_limits

import crckit
from benchmarks.photos import RESNET
from benchmarks.timing import matrix_rate, report, share_of_limit, timed

ALPHA, GAMMA = 0.1, 1e-3
FIXED: dict[str, Any] = {"alpha": ALPHA, "class_weight": None, "fit_intercept": False}
SHAPES = [(2040, 6149, 768, 102), (6000, 5794, 768, 200), (6000, 5794, 4096, 200)]
TALL = (50_000, 10_000, 384, 100)
PATCHED, N_PATCHES = (2040, 2000, 512, 102), 12
MANY_CLASSES = [(20_000, 2000, 384, 4000), (50_000, 2000, 384, 10_000)]
REPEATS = 3
_QUERIES_AT_ONCE = 2000  # all of them would need gigabytes of codes at the tall shape


def numpy_scores(
    X: np.ndarray, y: np.ndarray, queries: np.ndarray, gamma: float, shortcut: bool
) -> np.ndarray:
    """One Cholesky solve, in the smaller space where there is one, and a loop over classes.

    The formula rebuilds each query from each class. The ``shortcut`` is crckit's own algebra.
    """
    order = np.argsort(y, kind="stable")
    X, y = normalize(X[order].astype(float)), y[order]
    queries, bounds = normalize(queries.astype(float)), np.cumsum([0, *np.bincount(y)])
    classes = [slice(start, stop) for start, stop in pairwise(bounds)]
    in_samples = bool(gamma) or len(X) <= X.shape[1]
    system = X @ X.T if in_samples else X.T @ X
    if gamma:
        system *= 1 + gamma * (len(classes) - 2) + gamma * (y[:, None] == y)
    system[np.diag_indices_from(system)] += ALPHA
    factor = cho_factor(system, overwrite_a=True, check_finite=False)
    solve = partial(cho_solve, factor, check_finite=False)
    projector = solve(X) if in_samples else solve(X.T).T
    pieces = []
    for chunk in np.array_split(queries, -(-len(queries) // _QUERIES_AT_ONCE)):
        codes = projector @ chunk.T
        wanted = codes.T @ X if gamma else chunk
        if shortcut:
            matches, lengths = X @ wanted.T, np.square(wanted).sum(1)
            halves = (
                np.linalg.multi_dot([X[k], X[k].T, codes[k]]) - 2 * matches[k] for k in classes
            )
            pairs = zip(classes, halves, strict=True)
            errors = [lengths + np.einsum("nq,nq->q", codes[k], half) for k, half in pairs]
        else:
            residuals = (wanted - codes[k].T @ X[k] for k in classes)
            errors = [np.einsum("qd,qd->q", residual, residual) for residual in residuals]
        pieces.append(np.column_stack(errors))
    return np.vstack(pieces)


def numpy_labels(
    X: np.ndarray, y: np.ndarray, queries: np.ndarray, head: Any, shortcut: bool
) -> np.ndarray:
    n_patches, gamma = sum(getattr(head, "layer_sizes", [1])), getattr(head, "gamma", 0)
    patches = zip(np.hsplit(X, n_patches), np.hsplit(queries, n_patches), strict=True)
    votes = [softmax(-numpy_scores(a, y, b, gamma, shortcut), 1) for a, b in patches]
    return np.sum(votes, 0).argmax(1)


def logistic_labels(X: np.ndarray, y: np.ndarray, queries: np.ndarray) -> np.ndarray:
    with threadpool_limits(1, "blas"):  # its best: NumPy's and SciPy's threads slow each other
        model = LogisticRegressionCV(scoring="accuracy")
        return model.fit(normalize(X), y).predict(normalize(queries))


def blobs(n_rows: int, n_queries: int, width: int, n_classes: int) -> tuple[np.ndarray, ...]:
    """Rectified features of overlapping classes."""
    rng = np.random.default_rng(0)
    y = rng.permutation(np.arange(n_rows + n_queries) % n_classes)
    centres = rng.standard_normal((n_classes, width), np.float32) * 1.7 / width**0.25
    X = np.maximum(centres[y] + rng.standard_normal((len(y), width), np.float32), 0)
    return X[:n_rows], y[:n_rows], X[n_rows:], y[n_rows:]


def photo_features(data: Path, device: str) -> tuple[np.ndarray, ...]:
    extractor, parts = crckit.GlobalFeatures(RESNET, device=device), []
    for images, labels in (crckit.load_images(data / part) for part in ("train", "test")):
        parts += [np.array(extractor.transform(images)), np.unique(labels, return_inverse=True)[1]]
    return tuple(parts)


def least_operations(X: np.ndarray, y: np.ndarray, queries: np.ndarray, head: Any) -> int:
    """Count the scatter, and one product for each query: with the samples, or the classes' own."""
    width = X.shape[1] // sum(getattr(head, "layer_sizes", [1]))
    return X.size * width + 2 * queries.size * min(len(X), len(np.unique(y)) * width)


def race(name: str, head: Any, data: tuple[np.ndarray, ...]) -> None:
    X, y, queries, truth = data
    baselines: dict[str, Any] = {"LogisticRegressionCV": logistic_labels}
    if head.alpha != "auto":
        baselines = {
            "NumPy": partial(numpy_labels, head=head, shortcut=False),
            "NumPy, with the shortcut": partial(numpy_labels, head=head, shortcut=True),
        }
    ours = timed(lambda: head.fit(X, y).predict(queries), REPEATS)
    limit = share_of_limit(least_operations(X, y, queries, head) / matrix_rate(head.device), ours)
    for title, baseline in baselines.items():
        theirs = timed(partial(baseline, X, y, queries), REPEATS)
        accuracy = " and ".join(f"{np.mean(run.result == truth):.1%}" for run in (theirs, ours))
        same = np.mean(theirs.result == ours.result)
        report(name, title, theirs, ours, f"{accuracy}; {same:.2%} same; {limit}")


def race_both(title: Any, data: tuple[np.ndarray, ...], device: str) -> None:
    race(f"CRC {title}", crckit.CRCClassifier(rule="residual", device=device, **FIXED), data)
    if title != TALL:
        race(f"ProCRC {title}", crckit.ProCRCClassifier(gamma=GAMMA, device=device, **FIXED), data)


def time_the_search(shape: tuple[int, int, int, int], device: str) -> None:
    """Set a default fit beside one that has nothing to choose."""
    X, y, queries, truth = blobs(*shape)
    for kind in (crckit.CRCClassifier, crckit.ProCRCClassifier):
        heads = kind.paper(alpha=ALPHA, device=device), kind(device=device)
        fixed, default = (timed(partial(head.fit, X, y), REPEATS) for head in heads)
        accuracy = " and ".join(f"{head.score(queries, truth):.1%}" for head in heads)
        check = f"{default.seconds / fixed.seconds:.1f} fixed fits; {accuracy}"
        report(f"{kind.__name__}, default fit {shape}", "a fixed alpha", fixed, default, check)


def run(folder: Path, device: str) -> None:
    race_both("on the photos' features", photo_features(folder, device), device)
    on_synthetic_features(folder, device)
    for shape in (SHAPES[1], *MANY_CLASSES):
        time_the_search(shape, device)


def on_synthetic_features(folder: Path, device: str) -> None:
    for shape in (*SHAPES, TALL):
        race_both(shape, blobs(*shape), device)
    n_rows, n_queries, width, n_classes = PATCHED
    pcrc = crckit.PCRCClassifier(rule="residual", layer_sizes=[N_PATCHES], device=device, **FIXED)
    race(
        f"PCRC {PATCHED} × {N_PATCHES}",
        pcrc,
        blobs(n_rows, n_queries, width * N_PATCHES, n_classes),
    )
    race(f"CRC, auto {SHAPES[0]}", crckit.CRCClassifier(device=device), blobs(*SHAPES[0]))
