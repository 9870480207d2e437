"""Short hashes of photos' content, by which a model knows the ones that trained it."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from extractors.features.lazy_array import ImageFeatures
from extractors.reading.images import ImageSource, digest

_HEX_DIGITS = 15  # 60 bits: they fit an int64, and a million photos clash once in a million


def photo_hashes(images: Iterable[ImageSource]) -> np.ndarray:
    """Give a number for each photo, which follows its bytes and not its name."""
    return np.array([int(digest(image)[:_HEX_DIGITS], 16) for image in images], dtype=np.int64)


def hashes_after(X: Any, earlier: np.ndarray | None = None) -> np.ndarray | None:
    """Give the hashes that a head holds once it has learned ``X``. A plain array adds none."""
    if not isinstance(X, ImageFeatures):
        return earlier
    hashes = photo_hashes(X.images)
    return hashes if earlier is None else np.concatenate([earlier, hashes])
