"""Where a model's looks, and the boxes on them, lie on a photo."""

from typing import Any

import numpy as np

from crckit.base.head import Head
from crckit.base.pipelines import steps_of
from extractors.features.lazy_array import ImageFeatures
from extractors.networks.regions import Layout
from extractors.reading.decoding import preview


def as_seen(model: Any, features: ImageFeatures) -> ImageFeatures:
    """Give the looks that a model's head takes: a tuned backbone zooms elsewhere."""
    head = steps_of(model)[-1]
    if isinstance(head, Head) and getattr(head, "extractor_fingerprint_", None):
        seen = head._checked_features(features)
        assert isinstance(seen, ImageFeatures)
        return seen
    return features


def pictures_of(features: ImageFeatures) -> np.ndarray:
    pixels, rows = features.pixels()
    return pixels[rows].numpy()


def aspects_of(features: ImageFeatures) -> np.ndarray:
    """Give each photo's height over its width, which decoding loses."""
    previews = (preview(image, 256) for image in features.images)
    return np.array([small.height / small.width for small in previews])


def frames_of(features: ImageFeatures) -> np.ndarray:
    """Give each look's left, top, right and bottom, as shares of its photo: (n, n_looks, 4)."""
    middle = features.encoder.backbone.preprocessing.crop_fraction * np.eye(2, 3)
    looks = [np.tile(middle, (len(features), 1, 1))]
    if (zooms := features.zoom_crops()) is not None:
        looks.append(zooms.numpy())
    crops = np.stack(looks, axis=1)
    centres, reaches = crops[..., 2], crops.diagonal(axis1=2, axis2=3)
    return (np.concatenate([centres - reaches, centres + reaches], axis=2) + 1) / 2


def place_boxes(layout: Layout, frames: np.ndarray) -> np.ndarray:
    """Put the last layer's boxes in one photo's first frame, and the others in its last."""
    n_last = layout.layer_sizes[-1]
    own = frames[[-1] * (len(layout.boxes) - n_last) + [0] * n_last]
    return np.tile(own[:, :2], 2) + np.array(layout.boxes) * np.tile(own[:, 2:] - own[:, :2], 2)


def mean_by_region(heat: np.ndarray, features: ImageFeatures) -> np.ndarray:
    """Average (n_images, side, side) maps over each region's box: (n_images, n_regions)."""
    if (layout := features.encoder.layout) is None:
        return heat.mean((1, 2))[:, None]
    means = []
    for one, frames in zip(heat, frames_of(features), strict=True):
        boxes = place_boxes(layout, frames).clip(0, 1) * len(one)
        starts, stops = np.floor(boxes[:, :2]).astype(int), np.ceil(boxes[:, 2:]).astype(int)
        corners = np.hstack([starts, stops])
        means.append([one[top:bottom, left:right].mean() for left, top, right, bottom in corners])
    return np.array(means)
