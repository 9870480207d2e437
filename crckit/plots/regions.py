"""The regions on a photo, and the parts of it that a prediction rests on."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import Normalize
from matplotlib.patches import Rectangle
from matplotlib.patheffects import withStroke
from scipy.ndimage import zoom

from crckit.base.checks import check_count
from crckit.base.head import Head
from crckit.base.pipelines import find_step, input_of
from crckit.plots.display import PAGE_WIDTH, Display, few_images, plain, wrapped_grid
from crckit.plots.frames import (
    as_seen,
    aspects_of,
    frames_of,
    mean_by_region,
    pictures_of,
    place_boxes,
)
from crckit.plots.occlusion import occlusion_heat
from extractors.features.lazy_array import ImageFeatures
from extractors.networks.regions import Layout
from extractors.transformers import Extractor

_MAX_IMAGES = 48
_MAX_WINDOWS = 32
_OPACITY = 0.35
_LEAST_PEAK = np.log(2)  # the odds halve
_COLOURS = ("#ffd92f", "#ff5c8a", "#4dd2ff", "#8cff66", "#ff9933", "#d9a6ff")
_MINIATURE = 0.13
_DARKEST = 0.6  # the opacity of the shade on a cell that has no weight
_EDGED: list[Any] = [withStroke(linewidth=2.4, foreground="black")]  # shows on any photo


@dataclass(eq=False, repr=False)
class RegionsDisplay(Display):
    """A panel for each layer, with every box in miniature at its centre, and one at full size.

    Attributes
    ----------
    picture : ndarray of shape (side, side, 3)
        The whole photo, squashed. It is drawn at its own ``aspect``, height over width.
    layout : Layout
    frames : ndarray of shape (n_looks, 4)
        The left, top, right and bottom of the first look and of any zoom, as shares of the photo.
    saliency : ndarray of shape (n_looks, height, width), or None
        How much each cell weighs in a box, if they differ. Light cells weigh most.
    """

    picture: np.ndarray
    layout: Layout
    frames: np.ndarray
    saliency: np.ndarray | None = None
    aspect: float = 1.0

    def __post_init__(self) -> None:
        self.panel_size = PAGE_WIDTH / 3, 0.5 + PAGE_WIDTH / 3 * min(self.aspect, 1.5)

    @classmethod
    def from_estimator(cls, estimator: Any, image: Any, *, ax: Any = None) -> Self:
        """Draw the regions of an extractor, or of a model's extractor, on one ``image``."""
        features = as_seen(estimator, find_step(estimator, Extractor).transform([image]).decoded())
        layout, shape = features.encoder.layout, features.encoder.backbone.map_shape
        if layout is None or shape is None:
            raise TypeError("This plot needs an extractor with regions, such as RegionFeatures().")
        saliency = None
        if layout.pooling == "salient":
            saliency = features.saliency()[0].unflatten(1, shape).numpy()
        picture, aspect = pictures_of(features)[0], aspects_of(features)[0]
        return cls(picture, layout, frames_of(features)[0], saliency, aspect).plot(ax)

    @property
    def boxes(self) -> np.ndarray:
        """Each region's left, top, right and bottom, as shares of the photo."""
        return place_boxes(self.layout, self.frames)

    def _grid(self) -> tuple[int, int]:
        return wrapped_grid(len(self.layout.layer_sizes), 3)

    def _draw(self, axes: np.ndarray) -> None:
        for ax in axes.flat:
            ax.set_axis_off()
        layers = np.split(self.boxes, np.cumsum(self.layout.layer_sizes)[:-1])
        for number, (ax, boxes) in enumerate(zip(axes.flat, layers, strict=False), start=1):
            is_close = len(self.frames) > 1 and number < len(layers)
            self._show_look(ax, look=int(is_close))
            title = f"Layer {number}: {len(boxes)} region{'s' * (len(boxes) > 1)}"
            ax.set_title(title + ", zoomed" * is_close, fontsize=10)
            _mark_boxes(ax, boxes)
        if len(self.frames) > 1:
            last = axes.flat[len(layers) - 1]
            across, down = self.frames[1, [0, 2, 2, 0, 0]], self.frames[1, [1, 1, 3, 3, 1]]
            last.plot(across, down, "w--", linewidth=1.2, path_effects=_EDGED)
            corner = {"xytext": (4, -4), "textcoords": "offset points", "va": "top"}
            last.annotate("zoom", self.frames[1, :2], color="white", path_effects=_EDGED, **corner)

    def _show_look(self, ax: Axes, look: int) -> None:
        left, top, right, bottom = self.frames[look]
        ax.imshow(self.picture, extent=(0, 1, 1, 0), interpolation="bicubic")
        if self.saliency is not None:
            weights = zoom(self.saliency[look], 8, order=1, mode="nearest", grid_mode=True)
            shade = np.zeros((*weights.shape, 4))
            shade[..., 3] = _DARKEST * (1 - np.sqrt(weights / weights.max()))
            ax.imshow(shade, extent=(left, right, bottom, top))
        ax.set(xlim=(left, right), ylim=(bottom, top), aspect=self.aspect)


@dataclass(eq=False, repr=False)
class EvidenceDisplay(Display):
    """A heat map of how far hiding each part of a photo lowers the odds of the predicted class.

    It asks the whole model, so it serves any head, and covers a class token, a tuned backbone and
    the choice of where to zoom.

    Attributes
    ----------
    pictures : ndarray of shape (n_images, side, side, 3)
        The whole photos, squashed. They are drawn at their own ``aspects``, height over width.
    heat : ndarray of shape (n_images, side, side)
        The fall in log odds when the area around a pixel is hidden; negative if they rise.
    layout : Layout or None
    evidence : ndarray of shape (n_images, n_regions)
        The mean heat in each region. Without a layout, the photo is the only region.
    predicted, confidence, aspects : ndarray of shape (n_images,)
    """

    pictures: np.ndarray
    heat: np.ndarray
    layout: Layout | None
    evidence: np.ndarray
    predicted: np.ndarray
    confidence: np.ndarray
    aspects: np.ndarray

    def __post_init__(self) -> None:
        width = PAGE_WIDTH / max(self._grid()[1], 2)
        self.panel_size = width, 0.6 + width * min(np.median(self.aspects), 1.2)

    @classmethod
    def from_estimator(
        cls, estimator: Any, images: Any, *, n_windows: int = 6, ax: Any = None
    ) -> Self:
        """Explain a fitted pipeline of an extractor and a head, on a few ``images``.

        ``n_windows`` hidden squares fit across a photo, each half over the last. More give a finer
        map, and each photo costs ``n_windows ** 2`` predictions.
        """
        check_count("n_windows", n_windows, 2)
        if n_windows > _MAX_WINDOWS:
            raise ValueError(f"n_windows must be at most {_MAX_WINDOWS}; got {n_windows}.")
        head = find_step(estimator, Head)
        features = input_of(head, estimator, few_images(images, _MAX_IMAGES))
        if not isinstance(features, ImageFeatures):
            raise TypeError(
                "This plot needs a pipeline whose head comes straight after an extractor."
            )
        features = features.decoded()
        probabilities, pictures = head.predict_proba(features), pictures_of(features)
        heat = occlusion_heat(head, features, probabilities, n_windows)
        seen = as_seen(estimator, features)
        predicted = head.classes_[probabilities.argmax(1)], probabilities.max(1)
        regions = seen.encoder.layout, mean_by_region(heat, seen)
        return cls(pictures, heat, *regions, *predicted, aspects_of(features)).plot(ax)

    def _grid(self) -> tuple[int, int]:
        return wrapped_grid(len(self.pictures), 4)

    def _draw(self, axes: np.ndarray) -> None:
        for ax in axes.flat:
            ax.set_axis_off()
        for i, (ax, heat) in enumerate(zip(axes.flat, self.heat, strict=False)):
            peak = max(heat.max(), 0)
            ax.imshow(self.pictures[i])
            # A photo on which nothing matters stays cool, so that noise is not shown as evidence.
            scale = Normalize(0, max(peak, _LEAST_PEAK))
            ax.imshow(heat, "turbo", scale, alpha=_OPACITY, aspect=self.aspects[i])
            ax.set_anchor("N")
            figures = f"{self.confidence[i]:.0%}, peak {peak:.1f} in log odds"
            ax.set_title(f"{plain(self.predicted[i], 28)}\n{figures}", fontsize=9)


def _mark_boxes(ax: Axes, boxes: np.ndarray) -> None:
    """Shrink each box about its centre, since at full size they would be a tangle."""
    centres, sides = (boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]
    _, shapes = np.unique(sides.round(6), axis=0, return_inverse=True)
    colours = [_COLOURS[shape % len(_COLOURS)] for shape in shapes]
    for centre, side, colour in zip(centres, _MINIATURE * sides, colours, strict=True):
        small = Rectangle(centre - side / 2, *side, fill=False, edgecolor=colour, linewidth=1.2)
        ax.add_patch(small).set_path_effects(_EDGED)
    example = Rectangle(
        tuple(boxes[0, :2]), *sides[0], edgecolor=colours[0], linewidth=2, clip_on=False
    )
    ax.add_patch(example).set_facecolor((colours[0], 0.12))
