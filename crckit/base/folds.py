"""Folds that keep related photos together, and a paired test over them."""

from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse, stats
from scipy.sparse.csgraph import connected_components
from sklearn.model_selection import StratifiedGroupKFold, check_cv
from sklearn.utils import check_consistent_length

from extractors.reading.images import ImageSource, digest


def make_folds(X: Any, labels: np.ndarray, groups: Any, cv: Any) -> list[tuple[Any, Any]]:
    """Give (train, test) rows. A number of folds never parts a group, or copies of a photo."""
    check_consistent_length(X, labels, groups)
    if isinstance(cv, Integral):
        ties = [] if groups is None else [np.asarray(groups)]
        if isinstance(X, list) and isinstance(X[0], ImageSource):
            ties.append(np.array([digest(image) for image in X]))
        n_groups, joined = _join(ties, len(labels))
        cv, groups = (StratifiedGroupKFold(cv), joined) if n_groups < len(labels) else (cv, None)
    return list(check_cv(cv, labels, classifier=True).split(X, labels, groups))


def _join(ties: list[np.ndarray], n_rows: int) -> tuple[int, np.ndarray]:
    """Group the rows that share a value in any of ``ties``, directly or through other rows."""
    rows, links = np.arange(n_rows), sparse.csr_array((n_rows, n_rows))
    for values in ties:
        codes, _ = pd.factorize(values, use_na_sentinel=False)
        first = np.unique(codes, return_index=True)[1][codes]
        links = links + sparse.csr_array((np.ones(n_rows), (rows, first)), shape=links.shape)
    return connected_components(links, directed=False)


def corrected_p_value(differences: np.ndarray, test_share: float) -> float:
    """Test paired fold scores, allowing for the overlap of their training sets."""
    n_folds = len(differences)
    if np.allclose(differences, 0):
        return 1.0
    if n_folds < 2:
        return np.nan
    error = np.sqrt(differences.var(ddof=1) * (1 / n_folds + test_share))
    return float(2 * stats.t.sf(abs(differences.mean()) / max(error, 1e-300), n_folds - 1))
