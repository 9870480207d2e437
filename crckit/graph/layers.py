"""The graph paper's three layers, on dense batches: every graph is complete, so no edge lists."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from extractors.runtime.repeatable import own_generator

NEGATIVE_SLOPE = 0.2


class GraphAttention(nn.Module):
    """Multi-head attention on a complete graph with self-loops (Veličković et al., 2018).

    For each head, ``z = W f``, ``α_i = softmax_j LeakyReLU(u·z_i + v·z_j)`` and
    ``f'_i = Σ_j α_ij z_j + b``. The heads are then joined or averaged.
    """

    def __init__(
        self, n_channels: int, n_heads: int, head_dim: int, concat: bool, dropout: float
    ) -> None:
        super().__init__()
        self.concat, self.dropout = concat, dropout
        self.project = nn.Linear(n_channels, n_heads * head_dim, bias=False)
        self.score = nn.Parameter(torch.empty(n_heads, head_dim, 2))  # u and v
        self.bias = nn.Parameter(torch.zeros(n_heads * head_dim if concat else head_dim))
        nn.init.xavier_uniform_(self.project.weight)
        bound = math.sqrt(6 / (n_heads + head_dim))
        nn.init.uniform_(self.score, -bound, bound)

    def forward(self, nodes: Tensor, skip: bool = False, attend: bool = True) -> Tensor:
        """Map (n, n_nodes, n_channels) to (n, n_nodes, width).

        ``skip`` adds each node's own ``z_i``, which is all that it gets without ``attend``.
        """
        n_heads, head_dim, _ = self.score.shape
        projected = self.project(nodes)
        z = projected.unflatten(2, (n_heads, head_dim)).transpose(1, 2)
        if attend:
            z = self._weights(projected, skip).to(z.dtype) @ z
        mixed = z.transpose(1, 2)  # (n, n_nodes, n_heads, head_dim)
        return (mixed.flatten(2) if self.concat else mixed.mean(2)) + self.bias.to(z.dtype)

    def _weights(self, projected: Tensor, skip: bool) -> Tensor:
        # One product for all heads, through a block-diagonal matrix, needs no copy of z.
        halves = F.linear(projected, torch.block_diag(*self.score.mT)).to(self.score.dtype)
        own, other = halves.unflatten(2, (-1, 2)).permute(3, 0, 2, 1)  # (n, n_heads, n_nodes)
        scores = F.leaky_relu(own[..., :, None] + other[..., None, :], NEGATIVE_SLOPE)
        attention = scores.softmax(-1)
        if self.training:
            draws = torch.rand_like(attention, generator=own_generator.get())
            attention = attention * (draws >= self.dropout) / (1 - self.dropout)
        own_places = torch.eye(projected.shape[1], device=projected.device)
        return attention + own_places if skip else attention


def mincut_loss(assignment: Tensor, layer_sizes: tuple[int, ...]) -> Tensor:
    """The cut and orthogonality losses of each image's (n_nodes, n_clusters) ``assignment`` S.

    They are ``−tr(SᵀAS) / tr(SᵀDS)`` and ``‖SᵀS / ‖SᵀS‖ − I / √c‖`` (Bianchi et al., 2020). A has a
    block of ones for each layer, so both traces are sums over the layers.
    """
    layers = assignment.split(list(layer_sizes), dim=1)
    within = torch.stack([layer.sum(1).square().sum(1) for layer in layers]).sum(0)
    degrees = torch.stack([layer.shape[1] * layer.square().sum((1, 2)) for layer in layers]).sum(0)
    overlap = F.normalize((assignment.mT @ assignment).flatten(1))
    n_clusters = assignment.shape[2]
    target = torch.eye(n_clusters, device=assignment.device).flatten() / math.sqrt(n_clusters)
    return torch.linalg.vector_norm(overlap - target, dim=1) - within / degrees


class GatedReadout(nn.Module):
    """Each cluster's votes for the classes: ``(f W₁ + b₁) ⊙ sigmoid(f W₂ + b₂)``."""

    def __init__(self, width: int, n_classes: int) -> None:
        super().__init__()
        self.value = nn.Linear(width, n_classes)
        self.gate = nn.Linear(width, n_classes)

    def forward(self, clusters: Tensor) -> Tensor:
        return self.value(clusters) * self.gate(clusters).sigmoid()
