"""Sets of classes that hold the true one at an asked rate: conformal prediction.

The smallest such sets take every class whose probability is above one limit (Sadinle et al., 2019).
That holds only for honest probabilities, so held-out rows first correct them, by a class's rank and
size. And such sets save room by dropping rare classes, so each probability is then divided by a
power of its class's size (Ding et al., 2025).
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax
from scipy.stats import rankdata
from sklearn.utils.validation import check_is_fitted

from crckit.base.checks import check_number
from crckit.base.head import Head
from crckit.base.held_out import HeldOut, fresh_rows
from crckit.base.labels import known_targets
from crckit.base.pipelines import best_of, input_of, steps_of

FAVOUR_RARE = 0.5
_UNCHANGED = np.array([1.0, 0.0, 0.0, 0.0])  # the weights of the terms that correct nothing
_ROWS_TO_CORRECT = 100  # fewer would be flattered by their own correction
_LEAST_PROBABILITY = 1e-30
_ROUNDING = 1e-9
_VALUES_AT_ONCE = 2**20


def predict_sets(
    model: Any,
    images: Any,
    coverage: float = 0.9,
    calibration: tuple[Any, Any] | None = None,
    *,
    favour_rare: float = FAVOUR_RARE,
) -> np.ndarray:
    """Give each photo a set of classes, so that a share ``coverage`` of the sets hold the true one.

    Parameters
    ----------
    model : fitted pipeline, head or search
    images : whatever ``model.predict_proba`` takes
    coverage : float, default=0.9
        A model that is right more often than this leaves its most doubtful photos' sets empty.
    calibration : (images, labels) or None, default=None
        Photos like the new ones, which did not train the model. None uses the head's ``held_out_``.
    favour_rare : float, default=0.5
        0 gives the smallest sets, and 1 serves a rare class as well as a common one.

    Returns
    -------
    ndarray of bool, of shape (n_images, n_classes)
        In the order of ``classes_``.

    Examples
    --------
    >>> from crckit import CRCClassifier
    >>> from sklearn.datasets import load_digits
    >>> X, y = load_digits(return_X_y=True)
    >>> sets = predict_sets(CRCClassifier().fit(X[::2], y[::2]), X[1::2], coverage=0.99)
    >>> bool(sets[range(len(sets)), y[1::2]].mean() > 0.97)
    True
    """
    rule = set_rule(model, coverage, calibration, favour_rare=favour_rare)
    return rule(model.predict_proba(images))


def set_rule(
    model: Any,
    coverage: float = 0.9,
    calibration: tuple[Any, Any] | None = None,
    *,
    favour_rare: float = FAVOUR_RARE,
) -> Callable[[np.ndarray], np.ndarray]:
    """Calibrate once, and give the function from probabilities to :func:`predict_sets`' sets."""
    check_number("coverage", coverage, below=1)
    check_number("favour_rare", favour_rare, zero=True)
    if favour_rare > 1:
        raise ValueError(f"favour_rare must be at most 1; got {favour_rare!r}.")
    last = steps_of(best_of(model))[-1]
    check_is_fitted(last)
    held_out = _held_out(model, last, calibration)
    n_rows = 1 / np.square(held_out.weights).sum()  # as many equal rows would say as much
    if (missed := (1 - coverage) * (n_rows + 1) - 1 + _ROUNDING) < 0:
        raise ValueError(
            f"coverage={coverage} needs at least {math.ceil(1 / (1 - coverage) - 1 - _ROUNDING)} "
            f"held-out photos, but there are about {n_rows:.0f}. Lower it, or calibrate on more."
        )
    familiarity = last.familiarity_ if isinstance(last, Head) else None
    sizes = familiarity.counts.log().numpy() if familiarity else np.zeros(len(last.classes_))
    sizes = sizes - sizes.mean()
    weights = _correction(held_out, sizes, n_rows) if n_rows >= _ROWS_TO_CORRECT else _UNCHANGED

    def scores(probabilities: np.ndarray) -> np.ndarray:
        values = log_softmax(_terms(probabilities, sizes) @ weights, axis=1) - favour_rare * sizes
        # The predicted class is in every set that is not empty.
        values[np.arange(len(values)), probabilities.argmax(1)] = values.max(1)
        return values

    own = scores(held_out.probabilities)[np.arange(len(held_out.targets)), held_out.targets]
    order = own.argsort()
    limit = own[order[held_out.weights[order].cumsum().searchsorted(missed / n_rows, "right")]]

    def rule(probabilities: np.ndarray) -> np.ndarray:
        pieces = np.array_split(probabilities, 1 + probabilities.size // _VALUES_AT_ONCE)
        # Rounded as the held-out ones are, so that a tie with one of them stays a tie.
        return np.vstack([scores(piece.astype(np.float32)) >= limit for piece in pieces])

    return rule


def _held_out(model: Any, last: Any, calibration: Any) -> HeldOut:
    if calibration is None:
        if (held_out := getattr(last, "held_out_", None)) is None:
            raise ValueError(
                f"This {type(last).__name__} holds no held-out predictions, so its sets need "
                "calibration=(images, labels): photos that it was not trained on."
            )
        return held_out
    if not (isinstance(calibration, tuple | list) and len(calibration) == 2):
        raise ValueError("calibration must be a pair, (images, labels).")
    features = input_of(last, model, calibration[0])
    probabilities = last.predict_proba(features)
    targets = known_targets("calibration", calibration[1], last.classes_, len(probabilities))
    rows = fresh_rows("calibration", features, getattr(last, "photo_hashes_", None), len(targets))
    if not len(rows):
        raise ValueError("calibration holds only training photos. It needs ones that are new.")
    return HeldOut(probabilities[rows], targets[rows], "calibration set")


def _terms(probabilities: np.ndarray, log_sizes: np.ndarray) -> np.ndarray:
    """Give (n, n_classes, 4): log probability, log size, log rank, and the last two multiplied."""
    logs = np.log(probabilities.clip(min=_LEAST_PROBABILITY), dtype=float)
    ranks = np.log(rankdata(-probabilities, "min", axis=1), dtype=float)
    return np.stack(np.broadcast_arrays(logs, log_sizes, ranks, ranks * log_sizes), axis=2)


def _correction(held_out: HeldOut, log_sizes: np.ndarray, n_rows: float) -> np.ndarray:
    """Give the weights of the terms that have the least log loss, near the unchanged ones."""
    terms, shares = _terms(held_out.probabilities, log_sizes), held_out.weights
    own = np.arange(len(terms)), held_out.targets

    def cost(weights: np.ndarray) -> tuple[float, np.ndarray]:
        logs, change = log_softmax(terms @ weights, axis=1), weights - _UNCHANGED
        slope = np.tensordot(np.exp(logs) * shares[:, None], terms) - shares @ terms[own]
        return change @ change / n_rows - shares @ logs[own], slope + 2 * change / n_rows

    return minimize(cost, _UNCHANGED, jac=True, method="BFGS", options={"gtol": 1e-3}).x
