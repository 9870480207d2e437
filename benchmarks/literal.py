"""The graph paper as it is written: upsampling, crops, edge lists and an adjacency matrix.

The tests hold crckit's dense layers to these, and the benchmarks time them side by side.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from extractors.networks.regions import GRID, make_layout


class EdgeAttention(nn.Module):
    """Graph attention (Veličković et al., 2018) that passes a message along each edge."""

    def __init__(self, n_channels: int, n_heads: int, head_dim: int, concat: bool = True) -> None:
        super().__init__()
        self.concat = concat
        self.project = nn.Linear(n_channels, n_heads * head_dim, bias=False)
        self.u, self.v = (nn.Parameter(torch.randn(n_heads, head_dim) / head_dim) for _ in "uv")
        self.bias = nn.Parameter(torch.zeros(n_heads * head_dim if concat else head_dim))

    def forward(self, nodes: Tensor, edges: Tensor) -> Tensor:
        """Take (n_nodes, n_channels), and the (2, n_edges) receivers and senders."""
        receivers, senders = edges
        z = self.project(nodes).unflatten(1, self.u.shape)
        own, other = (z * self.u).sum(2), (z * self.v).sum(2)
        scores = F.leaky_relu(own[receivers] + other[senders], 0.2)
        odds = (scores - scores.detach().max()).exp()
        attention = odds / torch.zeros_like(own).index_add(0, receivers, odds)[receivers]
        messages = F.dropout(attention, 0.2, self.training)[:, :, None] * z[senders]
        mixed = torch.zeros_like(z).index_add(0, receivers, messages)
        return (mixed.flatten(1) if self.concat else mixed.mean(1)) + self.bias


def mincut_pool(nodes: Tensor, adjacency: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
    """Give the clusters, and the mean cut and orthogonality loss (Bianchi et al., 2020)."""
    S, degrees = logits.softmax(2), adjacency.sum(1).diag()
    cut = -torch.einsum("nii", S.mT @ adjacency @ S) / torch.einsum("nii", S.mT @ degrees @ S)
    overlap, identity = S.mT @ S, torch.eye(S.shape[2], device=S.device)
    norm = torch.linalg.matrix_norm
    orthogonality = norm(overlap / norm(overlap, keepdim=True) - identity / norm(identity))
    return S.mT @ nodes, (cut + orthogonality).mean()


class LiteralModel(nn.Module):
    """The whole model on a timm CNN. ``penalty`` holds the last batch's pooling loss."""

    def __init__(self, backbone: Any, n_classes: int) -> None:
        super().__init__()
        layout = make_layout(52, 3)
        self.boxes = [[round(edge * GRID) for edge in box] for box in layout.boxes]
        self.sizes = list(layout.layer_sizes)
        self.backbone = backbone
        self.attention = nn.ModuleList(
            EdgeAttention(backbone.num_features, 3, 512) for _ in self.sizes
        )
        self.assign, self.readout = nn.Linear(1536, 8), nn.Linear(1536, 2 * n_classes)
        self.adjacency = nn.Buffer(torch.block_diag(*(torch.ones(n, n) for n in self.sizes)))

    def forward(self, images: Tensor) -> Tensor:
        maps = F.interpolate(self.backbone.forward_features(images), GRID, mode="bilinear")
        regions = torch.stack([maps[..., y:b, x:r].mean((2, 3)) for x, y, r, b in self.boxes], 1)
        layers = []
        for attend, layer in zip(self.attention, regions.split(self.sizes, 1), strict=True):
            complete = layer.new_ones(layer.shape[1], layer.shape[1])
            edges = torch.block_diag(*[complete] * len(layer)).nonzero().T
            layers.append(attend(layer.flatten(0, 1), edges).unflatten(0, layer.shape[:2]))
        nodes = F.elu(torch.cat(layers, 1))
        clusters, self.penalty = mincut_pool(nodes, self.adjacency, self.assign(nodes))
        return F.glu(self.readout(clusters)).sum(1)
