"""The torch module of hierarchical graph attention: region vectors in, logits out."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from crckit.graph.conditioner import Conditioner
from crckit.graph.layers import GatedReadout, GraphAttention
from crckit.training.probe import Probe
from extractors.runtime.repeatable import own_generator

_INPUT_LENGTH = 7.0  # it sets the first layer's pace, and much longer inputs overfit
_LEAST_SPREAD = 1e-6


class Parts(NamedTuple):
    """The switches of :class:`HierGATClassifier` that shape its network."""

    attention: bool = True
    conditioning: bool = False
    noise: float = 0.0
    skip: bool = False
    average: bool = False
    probe: bool = False


ARCHITECTURES = {
    "paper": Parts(),
    "refined": Parts(conditioning=True, noise=0.04, skip=True, average=True, probe=True),
}


class Trace(NamedTuple):
    """What happens inside :class:`HierGAT`."""

    nodes: Tensor  # (n, n_regions, width) after attention
    assignment: Tensor  # (n, n_regions, n_clusters) rows sum to one
    votes: Tensor  # (n, n_clusters, n_classes)
    members: list[Tensor]  # the (n, n_classes) logits of the graph, then of the probe if any
    summary: Tensor  # (n, n_channels) from `HierGAT.summarise`


def regions_of(features: Tensor, layer_sizes: Sequence[int]) -> Tensor:
    """Leave out the rows of a texture, which may follow the regions."""
    return features[:, : sum(layer_sizes)]


def textures_of(features: Tensor, layer_sizes: Sequence[int]) -> Tensor:
    return features[:, sum(layer_sizes) :].flatten(1)


class HierGAT(nn.Module):
    """Attention within each layer of regions, MinCut pooling across them, and a gated read-out.

    With ``architecture="paper"`` that is all. ``"refined"`` also conditions the regions, adds
    noise to them in training, lets each keep its own vector through the attention, averages where
    the paper sums, and takes the mean of its logits and those of a linear probe on the last layer.

    Parameters
    ----------
    n_channels : int
    layer_sizes : sequence of int
        How many consecutive regions each layer has.
    n_classes : int
    n_heads, head_dim, n_clusters, aggregation, attention_dropout, architecture
        See :class:`HierGATClassifier`.
    **parts
        Its switches ``attention``, ``conditioning``, ``noise``, ``skip``, ``average`` and
        ``probe``, where they differ from the architecture's.

    Examples
    --------
    >>> HierGAT(64, [4, 2], n_classes=5)(torch.rand(3, 6, 64)).shape
    torch.Size([3, 5])
    """

    sharpness: Tensor
    input_length: Tensor

    def __init__(
        self,
        n_channels: int,
        layer_sizes: Sequence[int],
        n_classes: int,
        *,
        n_heads: int = 3,
        head_dim: int = 512,
        n_clusters: int = 8,
        aggregation: str = "concat",
        attention_dropout: float = 0.2,
        architecture: str = "refined",
        **parts: Any,
    ) -> None:
        super().__init__()
        self.layer_sizes = tuple(layer_sizes)
        self.parts = ARCHITECTURES[architecture]._replace(**parts)
        concat = aggregation == "concat"
        width = n_heads * head_dim if concat else head_dim
        self.attention = nn.ModuleList(
            GraphAttention(n_channels, n_heads, head_dim, concat, attention_dropout)
            for _ in self.layer_sizes
        )
        self.assign = nn.Linear(width, n_clusters)
        self.readout = GatedReadout(width, n_classes)
        if self.parts.conditioning:
            self.register_buffer("input_length", torch.tensor(_INPUT_LENGTH))
            self.conditioner = Conditioner(n_channels)
        if self.parts.probe:
            self.register_buffer("sharpness", torch.ones(()))
            self.probe = Probe(n_channels, n_classes)
            for parameter in self.readout.value.parameters():
                nn.init.zeros_(parameter)

    @torch.no_grad()
    def initialize(self, regions: Tensor, targets: Tensor, weights: Tensor) -> float:
        """Fit the conditioner and the probe; give the probe's odds of being right, or 0."""
        regions = regions_of(regions, self.layer_sizes)
        means = self._last_layer_mean(regions)

        def summaries(known: np.ndarray) -> Tensor:
            if self.parts.conditioning:
                self.conditioner.fit(regions, means[known], targets[known])
            return self.summarise(regions)

        if not self.parts.probe:
            summaries(np.arange(len(targets)))
            return 0.0
        held_out = self.probe.fit(means, targets, weights, summaries)
        self.sharpness.fill_(held_out.sharpness)
        return held_out.odds

    def summarise(self, regions: Tensor) -> Tensor:
        """Give each image one vector, of about unit length, from its last layer."""
        mean = self._last_layer_mean(regions)
        with torch.autocast(regions.device.type, enabled=False):
            return self.conditioner(mean) if self.parts.conditioning else F.normalize(mean)

    def forward(self, regions: Tensor) -> Tensor:
        """Map (n, n_regions, n_channels) to (n, n_classes) logits."""
        members = torch.stack(self.trace(regions).members)
        if not self.parts.probe:
            return members[0]
        # After few steps the graph is still timid, which must not dilute the probe's confidence.
        spreads = members.std(2, keepdim=True).clamp(min=_LEAST_SPREAD)
        return members.mean(0) * (self.sharpness * spreads.amax(0) / spreads.mean(0))

    def trace(self, regions: Tensor) -> Trace:
        regions = regions_of(regions, self.layer_sizes)
        parts, summary = self.parts, self.summarise(regions)
        inputs = self.conditioner(regions, self.input_length) if parts.conditioning else regions
        if self.training and parts.noise:
            length: Tensor | float = _INPUT_LENGTH
            if not parts.conditioning:
                length = inputs.detach().norm(dim=2, keepdim=True).mean(1, keepdim=True)
            # One draw for all of an image's regions, or pooling would undo it.
            draws = torch.randn_like(inputs[:, :1], generator=own_generator.get())
            inputs = inputs + draws * (parts.noise * length)
        layers = zip(self.attention, inputs.split(list(self.layer_sizes), dim=1), strict=True)
        attended = [attend(layer, parts.skip, parts.attention) for attend, layer in layers]
        nodes = F.elu(torch.cat(attended, dim=1))
        assignment = self.assign(nodes).to(regions.dtype).softmax(2)
        shares = assignment / assignment.shape[1] if parts.average else assignment
        votes = self.readout(shares.mT @ nodes).to(regions.dtype)
        members = [votes.sum(1), self.probe(summary)] if parts.probe else [votes.sum(1)]
        return Trace(nodes, assignment, votes, members, summary)

    def _last_layer_mean(self, regions: Tensor) -> Tensor:
        return regions_of(regions, self.layer_sizes)[:, -self.layer_sizes[-1] :].mean(1)
