"""Galleries: the training photos that rebuild a query, and the worst mistakes."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from PIL.Image import Image

from crckit.base.checks import check_count
from crckit.base.pipelines import find_step, input_of
from crckit.collaborative.dml import MetricLearningHead
from crckit.collaborative.head import CollaborativeHead
from crckit.evaluation.scores import evaluate
from crckit.plots.display import Display, few_images, plain, show_picture, wrapped_grid
from extractors.reading.decoding import preview
from extractors.reading.images import as_images

_MAX_QUERIES = 24
_SIDE = 256
_TITLE_WIDTH = 18
_DISAGREES = "firebrick"


@dataclass(eq=False, repr=False)
class RebuildDisplay(Display):
    """Each query beside the training photos with the largest weights in its code.

    ``photos``, ``labels`` and ``weights`` have a row for each query. A photo of another class than
    the prediction has a red title.
    """

    queries: list[Image]
    predicted: np.ndarray
    photos: list[list[Image]]
    labels: np.ndarray
    weights: np.ndarray

    panel_size = (1.5, 1.9)

    @classmethod
    def from_estimator(
        cls,
        estimator: Any,
        images: Any,
        training_images: Any,
        *,
        n_samples: int = 5,
        ax: Any = None,
    ) -> Self:
        """Explain a few ``images`` by a pipeline that ends in a collaborative head.

        A model keeps no photos, so pass the ``training_images`` again, in the order of the fit.
        """
        head = find_step(estimator, (CollaborativeHead, MetricLearningHead))
        images, training = few_images(images, _MAX_QUERIES), as_images(training_images)
        features = input_of(head, estimator, images)
        indices, weights = head.explain(features, n_samples)
        labels = head.training_labels()
        if len(training) != len(labels):
            raise ValueError(
                f"The model was fitted on {len(labels)} images, but training_images has "
                f"{len(training)}."
            )
        queries = [preview(image, _SIDE) for image in images]
        photos = [[preview(training[index], _SIDE) for index in row] for row in indices]
        return cls(queries, head.predict(features), photos, labels[indices], weights).plot(ax)

    def _grid(self) -> tuple[int, int]:
        return len(self.queries), 1 + self.weights.shape[1]

    def _draw(self, axes: np.ndarray) -> None:
        for i, (first, *others) in enumerate(axes):
            title = f"Query, taken for\n{plain(self.predicted[i], _TITLE_WIDTH)}"
            show_picture(first, self.queries[i], title)
            first.title.set_fontweight("bold")
            for j, ax in enumerate(others):
                title = f"{self.weights[i, j]:+.2f}\n{plain(self.labels[i, j], _TITLE_WIDTH)}"
                colour = "black" if self.labels[i, j] == self.predicted[i] else _DISAGREES
                show_picture(ax, self.photos[i][j], title, colour)


@dataclass(eq=False, repr=False)
class MistakesDisplay(Display):
    """The most confident wrong predictions. ``rows`` are their positions among the images."""

    rows: np.ndarray
    photos: list[Image]
    labels: np.ndarray
    predicted: np.ndarray
    confidence: np.ndarray

    panel_size = (2.3, 2.7)

    @classmethod
    def from_estimator(
        cls, estimator: Any, images: Any, labels: Any, *, n_mistakes: int = 12, ax: Any = None
    ) -> Self:
        """Find any fitted model's worst mistakes on labelled ``images``."""
        check_count("n_mistakes", n_mistakes)
        found, images = evaluate(estimator, images, labels), as_images(images)
        rows = found.worst_mistakes(n_mistakes)
        photos = [preview(images[row], _SIDE) for row in rows]
        facts = found.labels[rows], found.predicted[rows], found.confidence[rows]
        return cls(rows, photos, *facts).plot(ax)

    def _grid(self) -> tuple[int, int]:
        return wrapped_grid(len(self.photos), 4)

    def _draw(self, axes: np.ndarray) -> None:
        for ax in axes.flat:
            ax.set_axis_off()
        if not self.photos:
            axes[0, 0].text(0.5, 0.5, "No mistakes", ha="center", va="center")
        for i, (ax, photo) in enumerate(zip(axes.flat, self.photos, strict=False)):
            verdict = f"taken for {self.predicted[i]} ({self.confidence[i]:.0%})"
            show_picture(ax, photo, f"{plain(self.labels[i], 30)}\n{plain(verdict, 30)}")
