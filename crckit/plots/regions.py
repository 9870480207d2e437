"""The regions on an image, and which of them drove a prediction."""

from dataclasses import dataclass
from typing import Any, Self

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle
from scipy.ndimage import gaussian_filter

from crckit.base.pipelines import find_step
from crckit.collaborative.pcrc import PCRCClassifier
from crckit.graph.classifier import HierGATClassifier
from crckit.plots.display import (
    Display,
    few_images,
    image_features_of,
    pictures_as_seen,
    plain,
    show_picture,
    wrapped_grid,
)
from extractors.features.lazy_array import ImageFeatures
from extractors.networks.regions import Box, Layout
from extractors.transformers import Extractor

_MAX_IMAGES = 48
_OUTLINED_REGIONS = 3


@dataclass(eq=False, repr=False)
class RegionsDisplay(Display):
    """Each layer's boxes on an image. One box of each shape is filled."""

    picture: np.ndarray
    layout: Layout

    @classmethod
    def from_estimator(cls, estimator: Any, image: Any, *, ax: Any = None) -> Self:
        """Draw the regions of an extractor, or of a model's extractor, on one ``image``."""
        features = find_step(estimator, Extractor).transform([image])
        return cls(pictures_as_seen(features)[0], _layout(features)).plot(ax)

    def _grid(self) -> tuple[int, int]:
        return wrapped_grid(len(self.layout.layer_sizes), 5)

    def _draw(self, axes: np.ndarray) -> None:
        boxes = iter(self.layout.boxes)
        for ax in axes.flat:
            ax.set_axis_off()
        for layer, (ax, size) in enumerate(zip(axes.flat, self.layout.layer_sizes, strict=False)):
            show_picture(ax, self.picture, f"Layer {layer + 1}: {size} regions")
            shapes: dict[tuple[float, float], list[Box]] = {}
            for box in (next(boxes) for _ in range(size)):
                shape = round(box[2] - box[0], 6), round(box[3] - box[1], 6)
                shapes.setdefault(shape, []).append(box)
            for number, alike in enumerate(shapes.values()):
                colour = plt.get_cmap("Set1")(number % 8)
                for box in alike:
                    _outline(ax, box, len(self.picture), edgecolor=colour, linewidth=0.7)
                example = alike[-(number % 2)]  # from opposite corners, so that they overlap less
                fill: dict[str, Any] = {"facecolor": (colour, 0.1), "fill": True}
                _outline(ax, example, len(self.picture), edgecolor=colour, linewidth=2.5, **fill)


@dataclass(eq=False, repr=False)
class EvidenceDisplay(Display):
    """Which regions drove each prediction: bright where they voted for it, the top three boxed.

    ``evidence``, of shape (n_images, n_regions), is each region's vote for the predicted class
    less its mean vote. For the graph head these are exact parts of the graph's logit.
    """

    pictures: np.ndarray
    layout: Layout
    evidence: np.ndarray
    predicted: np.ndarray
    confidence: np.ndarray

    @classmethod
    def from_estimator(cls, estimator: Any, images: Any, *, ax: Any = None) -> Self:
        """Explain a fitted pipeline that ends in the graph head or PCRC, on a few ``images``."""
        head: Any = find_step(estimator, (HierGATClassifier, PCRCClassifier))
        features = image_features_of(head, estimator, few_images(images, _MAX_IMAGES))
        probabilities = head.predict_proba(features)
        best = probabilities.argmax(1)
        votes = head.map_batches(features, head.region_votes)
        evidence = votes[np.arange(len(best)), :, best] - votes.mean(2)
        pictures, layout = pictures_as_seen(features), _layout(features)
        return cls(pictures, layout, evidence, head.classes_[best], probabilities.max(1)).plot(ax)

    def _grid(self) -> tuple[int, int]:
        return wrapped_grid(len(self.pictures), 4)

    def _draw(self, axes: np.ndarray) -> None:
        side, sizes = self.pictures.shape[1], self.layout.layer_sizes
        left, top, right, bottom = np.array(self.layout.boxes).T[:, :, None]
        centres = (np.arange(side) + 0.5) / side
        rows = ((top <= centres) & (centres <= bottom)).astype(float)
        columns = ((left <= centres) & (centres <= right)).astype(float)
        cover = np.maximum(rows.T @ columns, 1)
        for ax in axes.flat:
            ax.set_axis_off()
        for i, (ax, evidence) in enumerate(zip(axes.flat, self.evidence, strict=False)):
            # Layers differ in their weight, which says nothing about where in the picture to look.
            means = [layer.mean() for layer in np.split(evidence, np.cumsum(sizes)[:-1])]
            local = evidence - np.repeat(means, sizes)
            heat = gaussian_filter((rows.T * local) @ columns / cover, side / 24)
            light = 0.25 + 0.75 * (heat - heat.min()) / np.ptp(heat) if np.ptp(heat) else 1.0
            picture = (self.pictures[i] * np.asarray(light)[..., None]).astype(np.uint8)
            show_picture(ax, picture, plain(f"{self.predicted[i]} ({self.confidence[i]:.0%})", 36))
            for rank, region in enumerate(np.argsort(-local)[:_OUTLINED_REGIONS]):
                box = self.layout.boxes[region]
                _outline(ax, box, side, edgecolor="gold", linewidth=2.5 / (1 + rank))


def _layout(features: ImageFeatures) -> Layout:
    if features.encoder.layout is None:
        raise TypeError("This plot needs an extractor with regions, such as RegionFeatures().")
    return features.encoder.layout


def _outline(ax: Axes, box: Box, side: int, fill: bool = False, **style: Any) -> None:
    left, top, right, bottom = (edge * side - 0.5 for edge in box)
    ax.add_patch(
        Rectangle((left, top), right - left, bottom - top, fill=fill, clip_on=False, **style)
    )
