"""Occlusion (Zeiler and Fergus, 2014): hide each part of a photo, and ask the model again."""

from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np
from scipy.stats import norm

from crckit.base.head import Head
from crckit.plots.frames import pictures_of
from extractors.features.lazy_array import ImageFeatures
from extractors.reading.images import as_images
from extractors.runtime.progress import progress_bar

_BLUR = 0.55  # of the step between windows


def occlusion_heat(
    head: Head, features: ImageFeatures, probabilities: np.ndarray, n_windows: int
) -> np.ndarray:
    """Give the fall in the likeliest class's log odds around each pixel: (n, side, side)."""
    pictures, falls = pictures_of(features), []
    side = pictures.shape[1]
    edges = np.linspace(0, side, n_windows + 2)
    spans = [slice(round(a), round(b)) for a, b in zip(edges, edges[2:], strict=False)]
    runtime = replace(features.runtime, cache=None, verbose=False)  # the copies are of no later use
    with progress_bar(features.runtime.verbose, len(pictures), "Evidence", "image") as bar:
        for picture, before in zip(pictures, probabilities, strict=True):
            copies = np.repeat(picture[None], n_windows**2, axis=0)
            background = np.median(picture, axis=(0, 1))  # grey would be an object on a white slide
            for copy, window in zip(copies, product(spans, spans), strict=True):
                copy[window] = background
            after = head.predict_proba(ImageFeatures(as_images(copies), features.encoder, runtime))
            odds = _log_odds(np.vstack([before, after]), before.argmax())
            falls.append((odds[0] - odds[1:]).reshape(n_windows, n_windows))
            bar.update()
    distances = (np.arange(side)[:, None] + 0.5 - edges[1:-1]) / edges[1]
    # These sum to one but near the border, where filling them up would pull each peak to the edge.
    shares = norm.pdf(distances, scale=_BLUR)  # (side, n_windows)
    return shares @ np.array(falls) @ shares.T


def _log_odds(probabilities: np.ndarray, column: Any) -> np.ndarray:
    """Unlike the probability, these still move when the head is all but sure."""
    probabilities = probabilities.clip(min=np.finfo(float).tiny)
    return np.log(probabilities[:, column]) - np.log(np.delete(probabilities, column, 1).sum(1))
