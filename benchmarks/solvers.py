"""The collaborative heads beside vectorised float64 NumPy: fit plus predict, at a fixed alpha."""

from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
from scipy.linalg import cho_factor, cho_solve
from scipy.special import softmax
from sklearn.linear_model import LogisticRegressionCV
from sklearn.preprocessing import normalize

import crckit
from benchmarks.timing import report, timed

ALPHA, GAMMA = 0.1, 1e-3
SHAPES = [(2040, 6149, 768, 102), (6000, 5794, 768, 200), (6000, 5794, 4096, 200)]
TALL = (50_000, 10_000, 384, 100)
PATCHED, N_PATCHES = (2040, 2000, 512, 102), 12
_QUERIES_AT_ONCE = 2000  # all of them would need gigabytes of codes at the tall shape


def numpy_scores(X: np.ndarray, y: np.ndarray, queries: np.ndarray, gamma: float) -> np.ndarray:
    """One Cholesky solve, in the smaller space where there is one, and a loop over classes."""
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
        matches = X @ wanted.T
        # ‖w − Xₖᵀa‖² without rebuilding it, which is several times as fast.
        errors = [
            np.einsum("nq,nq->q", codes[k], X[k] @ X[k].T @ codes[k] - 2 * matches[k])
            for k in classes
        ]
        pieces.append(np.column_stack(errors) + np.square(wanted).sum(1, keepdims=True))
    return np.vstack(pieces)


def numpy_labels(X: np.ndarray, y: np.ndarray, queries: np.ndarray, gamma: float) -> np.ndarray:
    return numpy_scores(X, y, queries, gamma).argmin(1)


def numpy_patch_labels(X: np.ndarray, y: np.ndarray, queries: np.ndarray) -> np.ndarray:
    patches = zip(np.hsplit(X, N_PATCHES), np.hsplit(queries, N_PATCHES), strict=True)
    return np.sum([softmax(-numpy_scores(a, y, b, 0), 1) for a, b in patches], 0).argmax(1)


def blobs(n_rows: int, n_queries: int, width: int, n_classes: int) -> tuple[np.ndarray, ...]:
    """Rectified features of overlapping classes."""
    rng = np.random.default_rng(0)
    y = rng.permutation(np.arange(n_rows + n_queries) % n_classes)
    centres = rng.standard_normal((n_classes, width), np.float32) * 1.7 / width**0.25
    X = np.maximum(centres[y] + rng.standard_normal((len(y), width), np.float32), 0)
    return X[:n_rows], y[:n_rows], X[n_rows:], y[n_rows:]


def race(name: str, head: Any, baseline: Any, data: tuple[np.ndarray, ...], repeats: int) -> None:
    X, y, queries, truth = data
    theirs = timed(lambda: baseline(X, y, queries), repeats)
    ours = timed(lambda: head.fit(X, y).predict(queries), repeats)
    accuracy = " and ".join(f"{np.mean(run.result == truth):.1%}" for run in (theirs, ours))
    check = f"{accuracy}; {np.mean(theirs.result == ours.result):.2%} same"
    report(name, "NumPy" if head.alpha != "auto" else "LogisticRegressionCV", theirs, ours, check)


def run(device: str, repeats: int = 2) -> None:
    crc = crckit.CRCClassifier(alpha=ALPHA, rule="residual", device=device)
    procrc = crckit.ProCRCClassifier(alpha=ALPHA, gamma=GAMMA, device=device)
    for shape in [*SHAPES, TALL]:
        data = blobs(*shape)
        race(f"CRC {shape}", crc, partial(numpy_labels, gamma=0), data, repeats)
        if shape != TALL:
            race(f"ProCRC {shape}", procrc, partial(numpy_labels, gamma=GAMMA), data, repeats)

    n_rows, n_queries, width, n_classes = PATCHED
    pcrc = crckit.PCRCClassifier(
        alpha=ALPHA, rule="residual", layer_sizes=[N_PATCHES], device=device
    )
    data = blobs(n_rows, n_queries, width * N_PATCHES, n_classes)
    race(f"PCRC {PATCHED} × {N_PATCHES}", pcrc, numpy_patch_labels, data, repeats)

    def logistic(X: np.ndarray, y: np.ndarray, queries: np.ndarray) -> np.ndarray:
        return LogisticRegressionCV().fit(normalize(X), y).predict(normalize(queries))

    automatic = crckit.CRCClassifier(device=device)
    race(f"CRC, auto {SHAPES[0]}", automatic, logistic, blobs(*SHAPES[0]), 1)
