"""Batch normalisation in a backbone that is tuned: what follows the batches, and measuring it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from extractors.networks.backbone import Backbone

LEAST_BATCH = 8  # images, whose statistics are steady enough to train on


def tuned_norms(backbone: Backbone) -> list[nn.BatchNorm2d]:
    """Find the tuned layers that run once in a pass: a second call would have other statistics."""
    layers = [it for it in _norms(backbone) if it.bias is not None and it.weight.requires_grad]
    size = backbone.preprocessing.image_size
    with torch.no_grad(), _watching(layers) as seen:
        backbone(torch.zeros(1, size, size, 3))
    return [layer for layer in layers if len(seen[layer]) == 1]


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
    with _watching(layers) as seen:
        yield
    for layer in layers:
        assert layer.running_mean is not None and layer.running_var is not None
        variance, mean = torch.stack(seen[layer]).mean(0)
        gain = layer.weight * (layer.running_var + layer.eps).rsqrt()
        layer.bias.add_(gain * (mean - layer.running_mean))
        layer.weight.copy_(gain * (variance + layer.eps).sqrt())
        layer.running_mean.copy_(mean)
        layer.running_var.copy_(variance)


@contextmanager
def _watching(layers: list[nn.BatchNorm2d]) -> Iterator[dict[nn.Module, list[Tensor]]]:
    """Keep the (2, n_channels) variance and mean of every input to each layer."""
    seen: dict[nn.Module, list[Tensor]] = {layer: [] for layer in layers}

    def record(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        seen[layer].append(torch.stack(torch.var_mean(inputs[0].float(), (0, 2, 3), correction=0)))

    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(record))
        yield seen


def _norms(network: nn.Module) -> list[nn.BatchNorm2d]:
    layers = (layer for layer in network.modules() if isinstance(layer, nn.BatchNorm2d))
    return [layer for layer in layers if layer.running_mean is not None]
