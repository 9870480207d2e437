"""Decide whether a head fine-tunes, and give it a backbone of its own to train."""

import contextlib
import copy
import warnings
from pathlib import Path

import torch

from crckit.base.inputs import Features
from crckit.training.recipe import Recipe
from crckit.training.statistics import measuring, unmeasured_norms
from extractors.features.lazy_array import ImageFeatures
from extractors.runtime.devices import autocast, resolve_precision, solver_device
from extractors.runtime.repeatable import single_threaded

_CALIBRATION_IMAGES = 32
OUR_FRAMES = str(Path(__file__).parents[1]), contextlib.__file__.removesuffix(".py")


def will_fine_tune(recipe: Recipe, features: Features) -> bool:
    """Apply ``fine_tune``, and never lose fine-tuning in silence."""
    if not recipe.fine_tune or recipe.trainable_stages == 0:
        return False
    if isinstance(features, ImageFeatures):
        if features.encoder.backbone.stages():
            return True
        problem = "the backbone has no parameters that require gradients. Unfreeze some"
    else:
        problem = (
            "it was given a plain array, which has no backbone. Put it straight after the "
            "extractor, with no scaler or union in between"
        )
    message = f"{type(recipe).__name__} cannot fine-tune: {problem}, or set fine_tune=False."
    if recipe.fine_tune != "auto":
        raise ValueError(message)
    warnings.warn(message, skip_file_prefixes=OUR_FRAMES)
    return False


def training_precision(features: Features, device: torch.device) -> torch.dtype:
    """The extractor's precision, where ``device`` has it. Plain arrays train in float32."""
    if not isinstance(features, ImageFeatures) or features.runtime.precision == torch.float32:
        return torch.float32
    if solver_device(device) != device:  # torch's loss scaling cannot span a GPU and the CPU
        return torch.float32
    same_device = features.runtime.device == device
    return features.runtime.precision if same_device else resolve_precision("auto", device)


def ready_for_training(features: ImageFeatures, seed: int) -> ImageFeatures:
    """Give ``features``, with batch statistics measured first if the network has never had any.

    Those of a new network are placeholders, under which its signal fades away.
    """
    if not unmeasured_norms(features.encoder):
        return features
    backbone = copy.deepcopy(features.encoder.backbone)
    pixels, positions = features.pixels()
    order = torch.randperm(len(positions), generator=torch.Generator().manual_seed(seed))
    sample = backbone.crop_centre(pixels[positions[order[:_CALIBRATION_IMAGES]]])
    cpu, layers = sample.device, unmeasured_norms(backbone)
    precision = training_precision(features, cpu)
    with torch.no_grad(), single_threaded(), autocast(cpu, precision), measuring(layers):
        backbone(sample)
    backbone.freeze()
    return features.with_backbone(backbone)


def with_own_backbone(features: ImageFeatures, trainable_stages: int | None) -> ImageFeatures:
    """Copy the backbone and unfreeze its last stages. The extractor's is never touched."""
    backbone = copy.deepcopy(features.encoder.backbone)
    for stage in backbone.stages()[-(trainable_stages or 0) :]:
        for parameter in stage:
            parameter.requires_grad_()
    return features.with_backbone(backbone)
