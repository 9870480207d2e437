"""Batch normalisation in a backbone that is tuned: what follows the batches, and measuring it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

LEAST_BATCH = 8  # images, whose statistics are steady enough to train on


def tuned_norms(network: nn.Module) -> list[nn.BatchNorm2d]:
    return [layer for layer in _norms(network) if layer.affine and layer.weight.requires_grad]


def unmeasured_norms(network: nn.Module) -> list[nn.BatchNorm2d]:
    """Find the layers that still hold the placeholders of a new network."""

    def is_new(layer: nn.BatchNorm2d) -> bool:
        assert layer.running_mean is not None and layer.running_var is not None
        return not (layer.running_mean.any() or (layer.running_var - 1).any())

    return list(filter(is_new, _norms(network)))


def follow_batches(layers: list[nn.BatchNorm2d], mode: bool) -> None:
    """Normalise each batch by itself. Nothing is recorded, since shards would race to do so."""
    for layer in layers:
        layer.training, layer.track_running_stats = mode, not mode


@contextmanager
def measuring(layers: list[nn.BatchNorm2d]) -> Iterator[None]:
    """Replace the layers' statistics with the mean of the batches that pass inside the block."""
    momenta = [layer.momentum for layer in layers]
    for layer in layers:
        layer.reset_running_stats()
        layer.training, layer.momentum = True, None
    yield
    for layer, momentum in zip(layers, momenta, strict=True):
        layer.training, layer.momentum = False, momentum


@contextmanager
def rebasing(layers: list[nn.BatchNorm2d]) -> Iterator[None]:
    """Move the layers onto the statistics of the batches that pass, keeping what they compute.

    Photos of one kind have other statistics than a backbone's first data. Following them without
    this would distort every feature before the first step.
    """
    seen: dict[nn.Module, list[Tensor]] = {layer: [] for layer in layers}

    def record(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        seen[layer].append(torch.stack(torch.var_mean(inputs[0].float(), (0, 2, 3))))

    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(record))
        yield
    for layer in filter(seen.get, layers):
        assert layer.running_mean is not None and layer.running_var is not None
        variance, mean = torch.stack(seen[layer]).mean(0)
        gain = layer.weight * (layer.running_var + layer.eps).rsqrt()
        layer.bias.add_(gain * (mean - layer.running_mean))
        layer.weight.copy_(gain * (variance + layer.eps).sqrt())
        layer.running_mean.copy_(mean)
        layer.running_var.copy_(variance)


def _norms(network: nn.Module) -> list[nn.BatchNorm2d]:
    layers = (layer for layer in network.modules() if isinstance(layer, nn.BatchNorm2d))
    return [layer for layer in layers if layer.running_mean is not None]
