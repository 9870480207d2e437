"""The user's own validation set, checked against the rows that a head is fitted on."""

from typing import Any, NamedTuple

import numpy as np

from crckit.base.head import Head
from crckit.base.held_out import fresh_rows
from crckit.base.inputs import Features
from crckit.base.labels import known_targets
from extractors.features.lazy_array import ImageFeatures
from extractors.reading.images import as_images


class Validation(NamedTuple):
    features: Features
    targets: np.ndarray
    fresh: np.ndarray  # the rows that are not training photos too


def validation_set(head: Head, X: Any, X_val: Any, y_val: Any) -> Validation:
    """Check ``X_val`` as new input. Raw images go through the extractor that made ``X``."""
    try:
        if isinstance(X, ImageFeatures) and not isinstance(X_val, ImageFeatures):
            X_val = ImageFeatures(as_images(X_val), X.encoder, X.runtime)
        features = head._checked_features(X_val)
    except (TypeError, ValueError) as error:
        raise ValueError(f"X_val is not like X. {error}") from error
    targets = known_targets("y_val", y_val, head.classes_, len(features))
    fresh = fresh_rows("X_val", features, head.photo_hashes_, len(targets))
    return Validation(features, targets, fresh)
