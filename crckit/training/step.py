"""One optimisation step: augment, encode, score, differentiate and update."""

from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import dataclass

import joblib
import torch
from torch import Tensor, nn

from crckit.training.objective import Objective
from crckit.training.optimizer import ScheduledOptimizer
from extractors.features.augment import central_crops, random_crops, resample, transformed, within
from extractors.features.looks import look
from extractors.networks.encoder import Encoder, View
from extractors.runtime.devices import autocast

_MIN_SHARD_IMAGES = 4
_MIN_SHARD_PARAMETERS = 10**6  # below this, threads cost more than they save
_MAX_GRADIENT_BYTES = 2**31  # every shard holds a gradient of its own


def count_shards(parameters: list[nn.Parameter], batch_size: int, device: torch.device) -> int:
    """How many pieces of a batch go through the backbone side by side.

    It follows the machine, not the threads on offer, so that ``n_jobs`` cannot change a sum.
    """
    n_values = sum(parameter.numel() for parameter in parameters)
    if device.type != "cpu" or n_values < _MIN_SHARD_PARAMETERS:
        return 1
    limits = batch_size // _MIN_SHARD_IMAGES, _MAX_GRADIENT_BYTES // (4 * n_values)
    return max(1, min(joblib.cpu_count(), *limits))


@dataclass
class Step:
    """Train on a batch of pixels through ``encoder``, or without one on a batch of features."""

    objective: Objective
    encoder: Encoder | None
    view: View
    optimizer: ScheduledOptimizer
    precision: torch.dtype
    pool: Executor
    n_shards: int
    total_loss: Tensor  # added to in place, so that no step waits for the device

    def __post_init__(self) -> None:
        self._head_parameters = trainable(self.objective)
        self._backbone_parameters = trainable(self.encoder) if self.encoder else []
        # Threads would take turns at the generator in no fixed order.
        self._map: Callable = map if self.n_shards > 1 and self._draws() else self.pool.map

    def set_training(self, mode: bool) -> None:
        for module in filter(None, [self.objective, self.encoder]):
            module.train(mode)

    def _draws(self) -> bool:
        """Whether the backbone draws random numbers in training, as dropout does."""
        assert self.encoder is not None
        size, before = self.encoder.backbone.preprocessing.image_size, torch.get_rng_state()
        with torch.no_grad():
            self.encoder.train()(torch.zeros(1, size, size, 3), self.view)
        return not torch.equal(before, torch.get_rng_state())

    def __call__(self, *batch: Tensor) -> None:
        rows, inputs, targets, weights, *zooms = (part.to(self.total_loss.device) for part in batch)
        shards = self._encode(inputs, *zooms) if self.encoder else []
        features = torch.cat(shards).detach().requires_grad_() if shards else inputs.float()
        with autocast(inputs.device, self.precision):
            loss = (self.objective(features, targets, rows) * weights).mean()
        sources: list[Tensor] = [*self._head_parameters, *([features] if shards else [])]
        gradients = dict(zip(sources, _differentiate(loss, sources, None), strict=True))
        if shards:
            gradients |= self._backbone_gradients(shards, gradients[features])
        self.optimizer.step(gradients)
        self.total_loss += loss.detach()
        self.objective.after_step(features.detach(), rows)

    def logits(self, inputs: Tensor) -> Tensor:
        """Classify a batch as it is, without training on it."""
        encoder = self.encoder

        def run(pixels: Tensor) -> Tensor:
            assert encoder is not None
            with torch.no_grad(), autocast(pixels.device, self.precision):
                looks = look(encoder.backbone, pixels, encoder.zoom(self.view))
                return encoder.pool(looks, self.view)

        features = torch.cat([*self._map(run, inputs.chunk(self.n_shards))]) if encoder else inputs
        with torch.no_grad():
            return self.objective.logits(features.float())

    def _encode(self, pixels: Tensor, zooms: Tensor | None = None) -> list[Tensor]:
        encoder = self.encoder
        assert encoder is not None
        pixels, crops = self._augmented(pixels, zooms)
        size = encoder.backbone.preprocessing.image_size

        def run(pixels: Tensor, crops: Tensor | None = None) -> Tensor:
            cut = pixels if crops is None else resample(pixels, crops, size)
            with torch.enable_grad(), autocast(pixels.device, self.precision):
                return encoder(cut, self.view)

        parts = [pixels] if crops is None else [pixels, crops]
        return list(self._map(run, *(part.chunk(self.n_shards) for part in parts)))

    def _augmented(self, pixels: Tensor, zooms: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Give pictures and the crops to cut from them, or None if they are cut already.

        Each picture shows one of its two looks, at random, so that the second costs no time.
        """
        assert self.encoder is not None
        recipe, backbone = self.optimizer.recipe, self.encoder.backbone
        n_images, device, middle = len(pixels), pixels.device, backbone.preprocessing.crop_fraction
        frames = central_crops(n_images, 1.0, device)
        if zooms is not None:  # with a margin, so that the zoom is the middle of its frame
            margins = central_crops(n_images, 1 / middle, device)
            is_close = torch.rand(n_images, 1, 1, device=device) < 0.5
            frames = within(zooms, margins).where(is_close, frames)
        if callable(recipe.augment):
            framed = resample(pixels, frames, pixels.shape[1])
            return transformed(framed, recipe.augment, backbone.preprocessing), None
        if recipe.augment:
            return pixels, within(frames, random_crops(n_images, recipe.flip, device))
        if zooms is None:
            return backbone.crop_centre(pixels), None
        return pixels, within(frames, central_crops(n_images, middle, device))

    def _backbone_gradients(self, shards: list[Tensor], upstream: Tensor) -> dict[Tensor, Tensor]:
        parameters: list[Tensor] = list(self._backbone_parameters)
        total, *others = self.pool.map(
            _differentiate, shards, [parameters] * len(shards), upstream.chunk(self.n_shards)
        )
        for other in others:
            total = list(torch._foreach_add(total, other))
        return dict(zip(parameters, total, strict=True))


def trainable(module: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in module.parameters() if parameter.requires_grad]


def _differentiate(output: Tensor, sources: list[Tensor], upstream: Tensor | None) -> list[Tensor]:
    return list(torch.autograd.grad(output, sources, upstream, materialize_grads=True))
