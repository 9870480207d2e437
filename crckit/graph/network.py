"""The torch module of hierarchical graph attention: region vectors in, logits out."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from crckit.graph.layers import GatedReadout, GraphAttention, elu
from crckit.training.probe import Normalizer, Probe

_ROOT_KNEE = 0.03  # of the mean feature: below it the root turns linear, so its slope is finite


class Trace(NamedTuple):
    """What happens inside :class:`HierGAT`."""

    nodes: Tensor  # (n, n_regions, width) after attention
    assignment: Tensor  # (n, n_regions, n_clusters) rows sum to one
    votes: Tensor  # (n, n_clusters, n_classes)
    members: list[Tensor]  # the (n, n_classes) logits of the graph, then of the probe if any


class HierGAT(nn.Module):
    """Attention within each layer of regions, MinCut pooling across them, and a gated read-out.

    With ``architecture="paper"`` that is all. ``"refined"`` also normalises the regions, lets
    each keep its own vector through the attention, averages where the paper sums, and takes the
    mean of its logits and those of a linear probe on the last layer.

    Parameters
    ----------
    n_channels : int
    layer_sizes : sequence of int
        How many consecutive regions each layer has.
    n_classes : int
    n_heads, head_dim, n_clusters, aggregation, attention_dropout, architecture
        See :class:`HierGATClassifier`.

    Examples
    --------
    >>> HierGAT(64, [4, 2], n_classes=5)(torch.rand(3, 6, 64)).shape
    torch.Size([3, 5])
    """

    root_knee: Tensor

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
    ) -> None:
        super().__init__()
        self.layer_sizes = tuple(layer_sizes)
        self.is_refined = architecture == "refined"
        concat = aggregation == "concat"
        width = n_heads * head_dim if concat else head_dim
        self.attention = nn.ModuleList(
            GraphAttention(n_channels, n_heads, head_dim, concat, attention_dropout)
            for _ in self.layer_sizes
        )
        self.assign = nn.Linear(width, n_clusters)
        self.readout = GatedReadout(width, n_classes)
        if self.is_refined:
            self.register_buffer("root_knee", torch.zeros(()))  # 0 leaves the features as they are
            self.normalizer = Normalizer(n_channels)
            self.probe = Probe(n_channels, n_classes)
            for parameter in self.readout.value.parameters():
                nn.init.zeros_(parameter)

    @torch.no_grad()
    def initialize(self, regions: Tensor, targets: Tensor, weights: Tensor) -> None:
        """Fit the refined model's normalisation and probe to frozen training regions."""
        sample = regions[:: math.ceil(regions.numel() / 2**24)]
        # A square root evens out rectified features, in which a few channels are far the largest.
        self.root_knee.fill_(_ROOT_KNEE * sample.mean() if sample.min() >= 0 else 0)
        self.normalizer.fit(self._root(sample))
        self.probe.fit(self._summary(regions), targets, weights)

    def forward(self, regions: Tensor) -> Tensor:
        """Map (n, n_regions, n_channels) to (n, n_classes) logits."""
        return torch.stack(self.trace(regions).members).mean(0)

    def trace(self, regions: Tensor) -> Trace:
        inputs, members = regions, []
        if self.is_refined:
            inputs = self.normalizer(self._root(regions), math.sqrt(regions.shape[2]))
            members = [self.probe(self._summary(regions))]
        layers = zip(self.attention, inputs.split(list(self.layer_sizes), dim=1), strict=True)
        nodes = elu(torch.cat([attend(layer, self.is_refined) for attend, layer in layers], dim=1))
        assignment = self.assign(nodes).to(regions.dtype).softmax(2)
        votes = self.readout(self._shares(assignment).mT @ nodes).to(regions.dtype)
        return Trace(nodes, assignment, votes, [votes.sum(1), *members])

    def region_votes(self, regions: Tensor) -> Tensor:
        """Split the graph's logits, less their bias, exactly: (n, n_regions, n_classes)."""
        nodes, assignment, *_ = self.trace(regions)
        shares = self._shares(assignment)
        gates = self.readout.gate(shares.mT @ nodes).sigmoid()
        return (shares @ gates) * F.linear(nodes, self.readout.value.weight)

    def _shares(self, assignment: Tensor) -> Tensor:
        return assignment / assignment.shape[1] if self.is_refined else assignment

    def _summary(self, regions: Tensor) -> Tensor:
        return self._root(regions[:, -self.layer_sizes[-1] :].mean(1))

    def _root(self, values: Tensor) -> Tensor:
        is_on = (self.root_knee > 0).to(values.dtype)  # arithmetic, since a branch would wait
        return values * values.abs().mul_(is_on).add_(self.root_knee + (1 - is_on)).rsqrt_()
