"""A backbone and a region layout: the differentiable path from pixels to a view."""

import hashlib
from typing import Literal

import torch
from torch import Tensor, nn

from extractors.networks.backbone import Backbone
from extractors.networks.regions import Layout, pooling_matrix

type View = Literal["whole", "regions"]


class Encoder(nn.Module):
    """Turn pixels into whole-image vectors or region vectors.

    Without a layout, the whole-image vector is the only region. A transformer's class token is
    joined to each of its regions, because its patch tokens alone say much less about the class.
    """

    pooling: Tensor

    def __init__(self, backbone: Backbone, layout: Layout | None) -> None:
        super().__init__()
        self.backbone = backbone
        self.layout = layout
        if layout is None:
            return
        if backbone.map_shape is None:
            name = backbone.architecture or type(backbone.network).__name__
            raise ValueError(
                f"Regions need a feature map, but the backbone {name!r} returns none that follows "
                "the picture. Remove its pooling layer, or use GlobalFeatures."
            )
        self.register_buffer("pooling", pooling_matrix(layout, *backbone.map_shape), False)

    @property
    def layer_sizes(self) -> tuple[int, ...]:
        return self.layout.layer_sizes if self.layout else (1,)

    @property
    def fingerprint(self) -> str:
        """Names the weights, preprocessing and layout."""
        boxes = self.layout and [[round(edge, 9) for edge in box] for box in self.layout.boxes]
        network = self.backbone.map_fingerprint if self.layout else self.backbone.fingerprint
        described = f"({network!r}, {boxes}, {self.layer_sizes})"
        return hashlib.sha256(described.encode()).hexdigest()

    def shape(self, view: View) -> tuple[int, ...]:
        """The shape of one image's ``view``."""
        if view not in ("whole", "regions"):
            raise ValueError(f"A view is 'whole' or 'regions', got {view!r}.")
        backbone = self.backbone
        if view == "whole":
            return (backbone.n_features,)
        if self.layout is None:
            return 1, backbone.n_features
        token = backbone.n_features if backbone.has_class_token else 0
        return len(self.layout.boxes), backbone.n_channels + token

    def needs_cells(self, view: View) -> bool:
        return view == "regions" and self.layout is not None

    def forward(self, pixels: Tensor, view: View) -> Tensor:
        whole, cells = self.backbone(pixels)
        return self.pool(whole, cells, view)

    def pool(self, whole: Tensor, cells: Tensor | None, view: View) -> Tensor:
        """Make ``view``, in float32, from the backbone's output."""
        whole = whole.float()
        if cells is None or not self.needs_cells(view):
            return whole if view == "whole" else whole[:, None]
        with torch.autocast(cells.device.type, enabled=False):
            regions = self.pooling.expand(len(cells), -1, -1).bmm(cells.float())
        if self.backbone.has_class_token:
            return torch.cat([regions, whole[:, None].expand(-1, regions.shape[1], -1)], dim=2)
        return regions
