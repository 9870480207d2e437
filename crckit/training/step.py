"""One optimisation step: augment, encode, score, differentiate and update."""

import functools
import itertools
from collections.abc import Callable, Iterable
from concurrent.futures import Executor
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import NamedTuple

import joblib
import torch
from torch import Tensor, nn

from crckit.training.objective import Objective
from crckit.training.optimizer import ScheduledOptimizer
from crckit.training.statistics import follow_batches
from extractors.features.augment import central_crops, random_crops, resample, transformed, within
from extractors.features.looks import look
from extractors.networks.encoder import Encoder, View
from extractors.runtime.devices import autocast, solver_device
from extractors.runtime.repeatable import own_generator, workers

_MIN_SHARD_PARAMETERS = 10**6  # below this, threads cost more than they save
_MAX_GRADIENT_BYTES = 2**31  # every shard holds a gradient of its own
_HEAD_SHARD_ROWS = 8  # on fewer, a head's threads mostly wait for the interpreter


class Shards(NamedTuple):
    """How many pieces of a batch go side by side through the backbone, and through the head.

    They follow the machine, not the threads on offer, so that ``n_jobs`` cannot regroup a sum.
    """

    backbone: int
    head: int

    @classmethod
    def of(
        cls,
        encoder: Encoder | None,
        objective: Objective,
        batch_size: int,
        least_images: int,
        device: torch.device,
    ) -> Shards:
        def count(module: nn.Module | None, place: torch.device, most: int) -> int:
            n_values = sum(p.numel() for p in trainable(module)) if module else 0
            if place.type != "cpu" or n_values < _MIN_SHARD_PARAMETERS:
                return 1
            return max(1, min(joblib.cpu_count(), most, _MAX_GRADIENT_BYTES // (4 * n_values)))

        head = objective if objective.shardable else None
        return cls(
            count(encoder, device, batch_size // least_images),
            count(head, solver_device(device), batch_size // _HEAD_SHARD_ROWS),
        )

    def workers(self) -> AbstractContextManager[Executor]:
        """Give a worker for each shard. A backbone's shards share out any cores left over."""
        n_threads = torch.get_num_threads()
        each = min(joblib.cpu_count() // self.backbone, n_threads) if self.backbone > 1 else 1
        return workers(min(max(self), n_threads // each), each)


@dataclass
class Step:
    """Train on a batch of pixels through ``encoder``, or without one on a batch of features."""

    objective: Objective
    encoder: Encoder | None
    view: View
    optimizer: ScheduledOptimizer
    precision: torch.dtype
    pool: Executor
    shards: Shards
    norms: list[nn.BatchNorm2d]  # those that follow the batches
    total_loss: Tensor  # added to in place, so that no step waits for the device

    def __post_init__(self) -> None:
        self._head_parameters = trainable(self.objective)
        self._backbone_parameters = trainable(self.encoder) if self.encoder else []
        self._backwards: Callable = self.pool.map if self.shards.backbone > 1 else map
        # Threads would take turns at the generator in no fixed order.
        takes_turns = self.shards.backbone > 1 and self._draws()
        self._map: Callable = map if takes_turns else self._backwards

    def set_training(self, mode: bool) -> None:
        for module in filter(None, [self.objective, self.encoder]):
            module.train(mode)
        follow_batches(self.norms, mode)

    def show(self, batches: Iterable[tuple[Tensor, ...]], watch: Callable) -> None:
        """Pass batches through the backbone, as prediction sees them, under ``watch(norms)``."""
        self.set_training(False)
        with torch.no_grad(), watch(self.norms):
            for pixels, _, _, *zooms in batches:
                self._features(*self._augmented(False, pixels, *zooms))

    def _draws(self) -> bool:
        """Whether the backbone draws random numbers in training, as dropout does."""
        assert self.encoder is not None
        size, before = self.encoder.backbone.preprocessing.image_size, torch.get_rng_state()
        with torch.no_grad():
            self.encoder.train()(torch.zeros(1, size, size, 3), self.view)
        return not torch.equal(before, torch.get_rng_state())

    def __call__(self, *batch: Tensor) -> None:
        rows, inputs, targets, weights, *zooms = batch
        shards = self._encode(inputs, *zooms) if self.encoder else []
        features = torch.cat(shards).detach() if shards else inputs.float()
        features, targets, rows, weights = (
            part.to(self.total_loss.device) for part in (features, targets, rows, weights)
        )
        loss, gradients, upstream = self._score(features, targets, rows, weights / len(rows))
        if shards:
            pieces = torch.cat(upstream).to(shards[0].device).tensor_split(len(shards))
            sources = itertools.repeat(self._backbone_parameters)
            found = list(self._backwards(_differentiate, shards, sources, pieces))
            gradients |= self._summed(self._backbone_parameters, found)
        self.optimizer.step(gradients)
        self.total_loss += loss
        self.objective.after_step(features, rows)

    def logits(self, inputs: Tensor) -> Tensor:
        """Classify a batch as it is, without training on it."""
        encoder = self.encoder

        def run(pixels: Tensor) -> Tensor:
            assert encoder is not None
            pixels = pixels.to(encoder.backbone.shift.device)
            with torch.no_grad(), autocast(pixels.device, self.precision):
                looks = look(encoder.backbone, pixels, encoder.zoom(self.view))
                return encoder.pool(looks, self.view)

        pieces = inputs.chunk(self.shards.backbone)
        features = torch.cat([*self._map(run, pieces)]) if encoder else inputs
        with torch.no_grad():
            return self.objective.logits(features.float().to(self.total_loss.device))

    def _encode(self, *batch: Tensor) -> list[Tensor]:
        pixels, crops = self._augmented(self.optimizer.recipe.augment, *batch)
        parts = [pixels] if crops is None else [pixels, crops]
        run = torch.enable_grad()(self._features)
        return list(self._map(run, *(part.tensor_split(self.shards.backbone) for part in parts)))

    def _features(self, pixels: Tensor, crops: Tensor | None = None) -> Tensor:
        assert self.encoder is not None
        size = self.encoder.backbone.preprocessing.image_size
        cut = pixels if crops is None else resample(pixels, crops, size)
        with autocast(pixels.device, self.precision):
            return self.encoder(cut, self.view)

    def _augmented(
        self, augment: bool | Callable, pixels: Tensor, zooms: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """Give pictures and the crops to cut from them, or None if they are cut already.

        Each picture shows one of its two looks, at random, so that the second costs no time.
        """
        assert self.encoder is not None
        backbone, flip = self.encoder.backbone, self.optimizer.recipe.flip
        device, middle = backbone.shift.device, backbone.preprocessing.crop_fraction
        n_images, pixels = len(pixels), pixels.to(device)
        frames = central_crops(n_images, 1.0, device)
        if zooms is not None:  # with a margin, so that the zoom is the middle of its frame
            margins = central_crops(n_images, 1 / middle, device)
            is_close = torch.rand(n_images, 1, 1, device=device) < 0.5
            frames = within(zooms.to(device), margins).where(is_close, frames)
        if callable(augment):
            framed = resample(pixels, frames, pixels.shape[1])
            return transformed(framed, augment, backbone.preprocessing), None
        if augment:
            return pixels, within(frames, random_crops(n_images, flip, device))
        if zooms is None:
            return backbone.crop_centre(pixels), None
        return pixels, within(frames, central_crops(n_images, middle, device))

    def _score(self, *batch: Tensor) -> tuple[Tensor, dict[Tensor, Tensor], list[Tensor]]:
        """Give the loss, the head's gradients, and in pieces those of a backbone's features."""
        n_shards, n_own = self.shards.head, len(self._head_parameters)
        scale = self.optimizer.loss_scale()

        def run(seed: int | None, features: Tensor, *labels: Tensor) -> tuple[Tensor, list[Tensor]]:
            targets, rows, weights = labels
            features = features.detach().requires_grad_(self.encoder is not None)
            sources = [*self._head_parameters, *([features] if self.encoder else [])]
            token = own_generator.set(None if seed is None else torch.Generator().manual_seed(seed))
            try:
                with torch.enable_grad(), autocast(features.device, self.precision):
                    loss = (self.objective(features, targets, rows) * weights).sum()
            finally:
                own_generator.reset(token)
            return loss.detach(), _differentiate(loss, sources, scale.to(loss))

        if n_shards == 1:
            results = [run(None, *batch)]
        else:
            seeds = torch.randint(2**31 - 1, (n_shards,)).tolist()
            results = list(
                self.pool.map(run, seeds, *(part.tensor_split(n_shards) for part in batch))
            )
        losses, found = zip(*results, strict=True)
        gradients = self._summed(self._head_parameters, [each[:n_own] for each in found])
        upstream = [piece for each in found for piece in each[n_own:]]
        return sum(losses[1:], losses[0]), gradients, upstream

    def _summed(self, parameters: list[Tensor], found: list[list[Tensor]]) -> dict[Tensor, Tensor]:
        """Add up the shards' gradients, in their order."""
        add = functools.partial(functools.reduce, torch.add)
        totals = self.pool.map(add, zip(*found, strict=True)) if found[1:] else found[0]
        return dict(zip(parameters, totals, strict=True))


def trainable(module: nn.Module) -> list[Tensor]:
    return [parameter for parameter in module.parameters() if parameter.requires_grad]


def _differentiate(output: Tensor, sources: list[Tensor], upstream: Tensor) -> list[Tensor]:
    return list(torch.autograd.grad(output, sources, upstream, materialize_grads=True))
