"""Check the user's own validation set against the rows that a head is fitted on."""

from typing import Any

import numpy as np
import pandas as pd

from crckit.base.labels import as_labels
from extractors.features.lazy_array import ImageFeatures
from extractors.reading.images import as_images


def validation_input(X_val: Any, X: Any) -> Any:
    """Put raw images through the extractor that made ``X``."""
    if isinstance(X, ImageFeatures) and not isinstance(X_val, ImageFeatures):
        return ImageFeatures(as_images(X_val), X.encoder, X.runtime)
    return X_val


def validation_targets(y_val: Any, classes: np.ndarray, n_rows: int) -> np.ndarray:
    labels = as_labels(y_val)
    if len(labels) != n_rows:
        raise ValueError(f"X_val has {n_rows} samples, but y_val has {len(labels)} labels.")
    targets = pd.Index(classes).get_indexer(labels)
    if unknown := np.unique(labels[targets < 0]).tolist():
        raise ValueError(
            f"y_val has {len(unknown)} class(es) that y lacks, such as {unknown[:3]}. Leave those "
            "rows out, or train on some."
        )
    return targets
