"""What training minimises for the graph head."""

from collections.abc import Callable

import torch
from torch import Tensor

from crckit.graph.layers import mincut_loss
from crckit.graph.network import HierGAT, textures_of
from crckit.graph.texture import TextureMember
from crckit.training.objective import Objective

_ANCHOR_PER_ODDS, _MOST_ANCHOR = 0.25, 4.0
_FEW_PER_CLASS = 20
_TEXTURE_WEIGHT = 8.0  # on its loss, times its share


def automatic_anchor(odds: float, rows_per_class: float) -> float:
    """Trust frozen features by a probe's ``odds`` of being right, and less as the data grow."""
    return min(_ANCHOR_PER_ODDS * odds, _MOST_ANCHOR) * min(1, _FEW_PER_CLASS / rows_per_class)


class GraphObjective(Objective):
    """Each member's own cross-entropy, so that neither leans on the other, plus MinCut's losses.

    ``anchor`` weighs the squared distance from an image's summary to its frozen one. ``blend`` adds
    the other members to the logits of held-out rows. The ``texture`` member stays fixed, so its
    loss moves the backbone alone.
    """

    module: HierGAT
    frozen_summaries: Tensor
    shardable = True

    def __init__(
        self,
        module: HierGAT,
        label_smoothing: float,
        anchor: float,
        blend: Callable[[Tensor, Tensor], Tensor],
        texture: TextureMember | None = None,
    ) -> None:
        super().__init__(module, label_smoothing)
        self.anchor, self.blend, self.texture = anchor, blend, texture

    def logits(self, features: Tensor) -> Tensor:
        return self.blend(self.module(features), features)

    def start_from(self, frozen: Tensor) -> None:
        if self.anchor:
            self.register_buffer("frozen_summaries", self.module.summarise(frozen), False)

    def forward(self, features: Tensor, targets: Tensor, rows: Tensor) -> Tensor:
        trace = self.module.trace(features)
        losses = [self.cross_entropy(logits, targets) for logits in trace.members]
        if self.texture:
            logits = self.texture(textures_of(features, self.module.layer_sizes))
            loss = self.cross_entropy(logits, targets)
            losses.append(_TEXTURE_WEIGHT * self.texture.share * loss)
        if self.anchor:
            drift = trace.summary - self.frozen_summaries[rows]
            losses.append(self.anchor * drift.square().sum(1))
        with torch.autocast(features.device.type, enabled=False):
            return sum(losses, mincut_loss(trace.assignment, self.module.layer_sizes))
