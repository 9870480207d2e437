"""The graph paper's two views of a fitted head: its clusters, and its attention heads' output."""

from dataclasses import dataclass
from itertools import islice
from typing import Any, Self

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import torch
from sklearn.decomposition import PCA
from sklearn.manifold import TSNE
from sklearn.utils import _safe_indexing, check_consistent_length
from torch import Tensor

from crckit.base.checks import check_count
from crckit.base.labels import as_labels, pick_evenly
from crckit.base.pipelines import find_step, input_of
from crckit.graph.classifier import HierGATClassifier
from crckit.plots.display import PAGE_WIDTH, Display, plain
from extractors.reading.messages import abridge

_MAX_NAMED_CLASSES = 120
_MAX_LEGEND_CLASSES = 20
_PCA_WIDTH = 50


@dataclass(eq=False, repr=False)
class ClusterDisplay(Display):
    """A heat map of how much each cluster votes for the images' own class, averaged by class.

    ``votes`` has shape (n_clusters, n_classes), and is relative to the cluster's mean vote.
    """

    votes: np.ndarray
    classes: np.ndarray

    def __post_init__(self) -> None:
        self.panel_size = PAGE_WIDTH, 1.8 + 0.16 * min(len(self.classes), _MAX_NAMED_CLASSES)

    @classmethod
    def from_estimator(cls, estimator: Any, images: Any, labels: Any, *, ax: Any = None) -> Self:
        """Draw a fitted graph head's clusters on labelled ``images``."""
        head = find_step(estimator, HierGATClassifier)
        check_consistent_length(images, labels)
        labels = as_labels(labels)
        columns = {name: column for column, name in enumerate(head.classes_)}
        targets = np.array([columns.get(label, -1) for label in labels])
        if (targets < 0).any():
            unknown = abridge(map(repr, np.unique(labels[targets < 0]).tolist()))
            raise ValueError(f"The model does not know the labels {unknown}.")
        remaining = iter(targets.tolist())

        def own_votes(batch: Tensor) -> Tensor:
            votes = head.trace(batch).votes  # (n, n_clusters, n_classes): too many to keep
            return votes[range(len(batch)), :, list(islice(remaining, len(batch)))] - votes.mean(2)

        own = head.map_batches(input_of(head, estimator, images), own_votes)
        means = pd.DataFrame(own).groupby(targets).mean()
        return cls(means.to_numpy().T, head.classes_[means.index]).plot(ax)

    def _grid(self) -> tuple[int, int]:
        return 1, 1

    def _draw(self, axes: np.ndarray) -> None:
        ax = axes[0, 0]
        image = ax.imshow(self.votes.T, aspect="auto", interpolation="nearest")
        ax.figure.colorbar(image, ax=ax, label="Vote for the right class", pad=0.01)
        if len(self.classes) <= _MAX_NAMED_CLASSES:
            names = list(map(plain, self.classes))
            ax.set_yticks(range(len(names)), names, fontsize=9)
        ax.set_xticks(range(len(self.votes)), range(1, len(self.votes) + 1), fontsize=9)
        ax.set(xlabel="Cluster", ylabel="Class")


@dataclass(eq=False, repr=False)
class EmbeddingDisplay(Display):
    """t-SNE of each layer's mean node, for each attention head. Averaged heads share one column.

    ``points`` has shape (n_layers, n_heads, n_images, 2).
    """

    points: np.ndarray
    labels: np.ndarray

    def __post_init__(self) -> None:
        self.panel_size = PAGE_WIDTH / max(self.points.shape[1], 2), 2.3

    @classmethod
    def from_estimator(
        cls,
        estimator: Any,
        images: Any,
        labels: Any,
        *,
        max_images: int = 500,
        random_state: Any = 0,
        ax: Any = None,
    ) -> Self:
        """Embed up to ``max_images`` of the ``images``, taken evenly from the classes."""
        head = find_step(estimator, HierGATClassifier)
        check_consistent_length(images, labels)
        check_count("max_images", max_images, 3)
        check_count("The number of images", len(labels), 3)
        labels = np.asarray(labels)
        rows = pick_evenly(np.unique(labels, return_inverse=True)[1], max_images)

        def layer_means(batch: Tensor) -> Tensor:
            layers = head.trace(batch).nodes.split(list(head.layer_sizes_), dim=1)
            means = torch.stack([layer.mean(1) for layer in layers], dim=1)
            return means.unflatten(2, (-1, head.head_dim))

        features = input_of(head, estimator, _safe_indexing(images, rows))
        vectors = head.map_batches(features, layer_means).transpose(1, 2, 0, 3)
        points = [[_embed(one_head, random_state) for one_head in layer] for layer in vectors]
        return cls(np.array(points), labels[rows]).plot(ax)

    def _grid(self) -> tuple[int, int]:
        return self.points.shape[0], self.points.shape[1]

    def _draw(self, axes: np.ndarray) -> None:
        classes, targets = np.unique(self.labels, return_inverse=True)
        is_named = len(classes) <= _MAX_LEGEND_CLASSES
        palette = "tab10" if len(classes) <= 10 else "tab20" if is_named else "turbo"
        positions = np.arange(len(classes)) if is_named else np.linspace(0, 1, len(classes))
        colours = plt.get_cmap(palette)(positions)
        for (layer, head), ax in np.ndenumerate(axes):
            ax.scatter(*self.points[layer, head].T, c=colours[targets], s=12, linewidths=0)
            ax.set_title(f"Layer {layer + 1}, head {head + 1}", fontsize=10)
            ax.set(xticks=[], yticks=[])
        if is_named:
            dots = [plt.Line2D([], [], marker="o", linestyle="", color=c) for c in colours]
            names = list(map(plain, classes))
            axes[0, -1].legend(dots, names, loc="upper left", bbox_to_anchor=(1, 1), fontsize=8)


def _embed(vectors: np.ndarray, random_state: Any) -> np.ndarray:
    reduced = PCA(min(_PCA_WIDTH, *vectors.shape), random_state=random_state).fit_transform(vectors)
    perplexity = min(30, (len(vectors) - 1) / 3)
    return TSNE(perplexity=perplexity, max_iter=500, random_state=random_state).fit_transform(
        reduced
    )
