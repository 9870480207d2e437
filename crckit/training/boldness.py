"""How far to move a convolutional backbone: the further, the poorer its frozen features."""

import math
from typing import NamedTuple

import numpy as np
from torch import nn

from crckit.training.recipe import Recipe
from crckit.training.statistics import LEAST_BATCH, tuned_norms
from extractors.networks.backbone import Backbone

_GOOD_ODDS, _POOR_ODDS = 4.0, 3.0
_MOST_WHEN_FIXED, _MOST = 3.0, 20.0  # fixed statistics do not bear higher rates
_FEW_IMAGES, _MANY_IMAGES, _MANY_PER_CLASS = 256, 1000, 30


class Boldness(NamedTuple):
    factor: float  # on the automatic learning rates
    norms: list[nn.BatchNorm2d]  # these follow the batches

    @classmethod
    def of(
        cls, recipe: Recipe, backbone: Backbone | None, odds: float | None, targets: np.ndarray
    ) -> Boldness:
        """``odds`` are those of a head being right on the frozen features of unseen photos."""
        if backbone is None:
            return cls(1.0, [])
        n_images, follows = len(targets), recipe.batch_statistics
        is_asked = follows != "auto" and follows
        if is_asked and min(n_images, recipe.batch_size) < LEAST_BATCH:
            raise ValueError(
                f"batch_statistics=True needs batches of {LEAST_BATCH} photos or more; got "
                f"batch_size={recipe.batch_size} and {n_images} photos."
            )
        if not odds or recipe.backbone_lr_scale != "auto" or backbone.is_transformer:
            return cls(1.0, tuned_norms(backbone) if is_asked else [])
        if follows == "auto":
            is_steady = n_images >= _FEW_IMAGES and recipe.batch_size >= 2 * LEAST_BATCH
            follows = is_steady and odds < _POOR_ODDS
        if not (norms := tuned_norms(backbone) if follows else []):
            return cls(float(np.clip(_GOOD_ODDS / odds, 1, _MOST_WHEN_FIXED)), [])
        # More photos of a class can replace more of what was learned. More steps go as far slower.
        per_class = min(n_images / len(np.unique(targets)), _MANY_PER_CLASS)
        factor = per_class / (2 * odds) * min(1, math.sqrt(_MANY_IMAGES / n_images))
        return cls(float(np.clip(factor, _MOST_WHEN_FIXED, _MOST)), norms)
