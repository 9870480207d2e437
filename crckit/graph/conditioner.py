"""Reshape region vectors so that a few photos of each class are enough to learn from."""

import math

import torch
from torch import Tensor, nn

from crckit.base.normalizer import Normalizer

_ROOT_KNEE = 0.03  # of the mean feature: below it the root turns linear, so its slope is finite
_DAMPED_DIRECTIONS = 128
_SHRINKAGE = 3.0  # a direction with this many times the mean variance keeps half of it, or more
_SAMPLE_VALUES = 2**24


class Conditioner(nn.Module):
    """Take square roots, centre, damp what varies most within a class, and scale to unit length.

    The roots even out rectified features, in which a few channels are far the largest; other
    features skip them. The damping is a shrunken whitening of the within-class scatter.
    """

    root_knee: Tensor
    directions: Tensor
    damping: Tensor

    def __init__(self, n_channels: int) -> None:
        super().__init__()
        rank = min(n_channels, _DAMPED_DIRECTIONS)
        self.register_buffer("root_knee", torch.zeros(()))  # 0 leaves the features as they are
        self.register_buffer("directions", torch.zeros(n_channels, rank))
        self.register_buffer("damping", torch.zeros(rank))
        self.normalizer = Normalizer(n_channels)

    @torch.no_grad()
    def fit(self, regions: Tensor, summaries: Tensor, targets: Tensor) -> None:
        """Learn from (n, n_regions, n_channels) ``regions`` and labelled summaries of images."""
        sample = regions[:: math.ceil(regions.numel() / _SAMPLE_VALUES)]
        self.root_knee.fill_(_ROOT_KNEE * sample.mean() if sample.min() >= 0 else 0)
        sample = self._root(sample)
        self.normalizer.fit_centre(sample)

        rows = self.normalizer.centred(self._root(summaries))
        means = rows.new_zeros(int(targets.max()) + 1, rows.shape[1]).index_add_(0, targets, rows)
        residuals = rows - (means / targets.bincount().clamp(min=1)[:, None])[targets]
        residuals = residuals[:: math.ceil(residuals.numel() / _SAMPLE_VALUES)]
        self.damping.zero_()
        if mean_variance := float(residuals.square().sum()) / rows.shape[1]:
            rank = min(len(self.damping), len(residuals))
            _, lengths, directions = torch.svd_lowrank(residuals, rank)
            self.directions[:, :rank] = directions
            # Among few residuals, every direction seen has this many times the mean by chance.
            by_chance = rows.shape[1] / max(1, len(rows) - len(targets.unique()))
            halving = max(_SHRINKAGE, by_chance) * mean_variance
            self.damping[:rank] = 1 - (1 + lengths**2 / halving).rsqrt()
        self.normalizer.fit_length(self._damp(self.normalizer.centred(sample)))

    def forward(self, vectors: Tensor, length: Tensor | float = 1.0) -> Tensor:
        centred = self.normalizer.centred(self._root(vectors))
        return self.normalizer.scaled(self._damp(centred), length)

    def _root(self, values: Tensor) -> Tensor:
        is_on = (self.root_knee > 0).to(values.dtype)  # arithmetic, since a branch would wait
        return values * values.abs().mul_(is_on).add_(self.root_knee + (1 - is_on)).rsqrt_()

    def _damp(self, vectors: Tensor) -> Tensor:
        return vectors - (vectors @ self.directions) @ (self.directions * self.damping).T
