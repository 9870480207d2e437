"""One optimisation step: augment, encode, score, differentiate and update."""

from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import dataclass

import joblib
import torch
from torch import Tensor, nn

from crckit.training.objective import Objective
from crckit.training.optimizer import ScheduledOptimizer
from extractors.features.augment import random_crops, resample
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
        inputs, targets, weights, rows = (part.to(self.total_loss.device) for part in batch)
        recipe = self.optimizer.recipe
        shards = self._encode(inputs, recipe.augment) if self.encoder else []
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
        features = torch.cat(self._encode(inputs, False, False)) if self.encoder else inputs
        with torch.no_grad():
            return self.objective.logits(features.float())

    def _encode(self, pixels: Tensor, augment: bool, for_training: bool = True) -> list[Tensor]:
        encoder = self.encoder
        assert encoder is not None
        crops = random_crops(len(pixels), self.optimizer.recipe.flip, pixels.device)

        def run(pixels: Tensor, crops: Tensor) -> Tensor:
            size = encoder.backbone.preprocessing.image_size
            cut = resample(pixels, crops, size) if augment else encoder.backbone.crop_centre(pixels)
            with torch.set_grad_enabled(for_training), autocast(pixels.device, self.precision):
                return encoder(cut, self.view)

        return list(self._map(run, pixels.chunk(self.n_shards), crops.chunk(self.n_shards)))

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
