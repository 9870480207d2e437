"""A backbone and a region layout: the differentiable path from pixels to a view."""

import hashlib
import math
from dataclasses import astuple
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from extractors.networks.backbone import Backbone, Encoding
from extractors.networks.regions import Layout, Zoom, pooling_matrix

type View = Literal["whole", "regions"]


class Encoder(nn.Module):
    """Turn pixels into whole-image vectors or region vectors.

    Without a layout, the whole-image vector is the only region. A transformer's class token is
    joined to each of its regions, because its patch tokens alone say much less about the class.
    A ``textured`` encoder puts the picture's texture after the regions, cut into rows like theirs.
    """

    pooling: Tensor

    def __init__(self, backbone: Backbone, layout: Layout | None, textured: bool = False) -> None:
        super().__init__()
        self.backbone = backbone
        self.layout = layout
        self.textured = textured and layout is not None and layout.has_texture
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

    def fingerprint(self, view: View) -> str:
        """Name the weights, preprocessing and layout."""
        layout = self.layout
        boxes = layout and [[round(edge, 9) for edge in box] for box in layout.boxes]
        network = self.backbone.map_fingerprint if layout else self.backbone.fingerprint
        described = f"({network!r}, {boxes}, {self.layer_sizes})"
        if layout and view == "regions" and (layout.zoom or layout.pooling != "mean"):
            described += str([layout.pooling, *(layout.zoom or ()), self.backbone.shows_attention])
        if self.textured and view == "regions" and self.backbone.texture:
            described += str(astuple(self.backbone.texture.source))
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
        width = backbone.n_channels + token
        n_values = backbone.texture.size if self.textured and backbone.texture else 0
        return len(self.layout.boxes) + math.ceil(n_values / width), width

    def needs_cells(self, view: View) -> bool:
        return view == "regions" and self.layout is not None

    def zoom(self, view: View) -> Zoom | None:
        return self.layout.zoom if self.layout and view == "regions" else None

    def forward(self, pixels: Tensor, view: View) -> Tensor:
        """Make ``view`` from one look at pixels that are cut to size, as training does."""
        return self.pool(Encoding(*(part[:, None] for part in self.backbone(pixels))), view)

    def pool(self, looks: Encoding, view: View) -> Tensor:
        """Make ``view``, in float32, from parts of shape (n_images, n_looks, ...)."""
        whole = looks.whole.float()
        if self.layout is None or view == "whole":
            return whole[:, 0] if view == "whole" else whole
        n_last = self.layer_sizes[-1]
        with torch.autocast(whole.device.type, enabled=False):
            close = self._means(self.pooling[:-n_last], looks, -1)
            regions = torch.cat([close, self._means(self.pooling[-n_last:], looks, 0)], dim=1)
        if self.backbone.has_class_token:
            token = whole.mean(1, keepdim=True).expand(-1, regions.shape[1], -1)
            regions = torch.cat([regions, token], dim=2)
        if not self.textured:
            return regions
        texture, width = looks.texture.mean(1), regions.shape[2]
        rows = F.pad(texture, (0, -texture.shape[1] % width)).unflatten(1, (-1, width))
        return torch.cat([regions, rows], dim=1)

    def _means(self, boxes: Tensor, looks: Encoding, look: int) -> Tensor:
        cells, shares = looks.cells[:, look].float(), boxes.expand(looks.cells.shape[0], -1, -1)
        if self.layout and self.layout.pooling == "salient":
            shares = F.normalize(shares * looks.saliency[:, look, None], p=1, dim=2, eps=1e-30)
        return shares.bmm(cells)
