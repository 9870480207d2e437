"""The looks that a backbone takes at a picture: a glance, and a zoom on what stood out in it."""

from pathlib import Path
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional as F

from extractors.features.augment import resample
from extractors.features.cache import open_store
from extractors.networks.backbone import Backbone, Encoding
from extractors.networks.regions import Zoom

_MAP_PARTS = Encoding._fields[1:]


def look(
    backbone: Backbone, pixels: Tensor, zoom: Zoom | None, glance: Encoding | None = None
) -> Encoding:
    """Encode whole decoded pictures. Each part has an axis of looks, after that of the images."""
    looks = [glance or backbone(backbone.crop_centre(pixels))]
    if zoom:
        crops = zoom_crops(backbone, looks[0].saliency, zoom)
        size = backbone.preprocessing.image_size
        looks.append(backbone(resample(pixels, crops, size, "bicubic")))
    return Encoding(*(torch.stack(parts, dim=1) for parts in zip(*looks, strict=True)))


def zoom_crops(backbone: Backbone, saliency: Tensor, zoom: Zoom) -> Tensor:
    """Frame the salient cells, as (n, 2, 3) affine maps from a crop to its picture."""
    assert backbone.map_shape is not None
    # The background would widen every frame, so the median comes off. A blank picture is left even.
    median = saliency.sort(dim=1).values[:, (saliency.shape[1] - 1) // 2, None]
    mass = F.normalize((saliency - median).clamp(min=0) + 1e-6, p=1)
    mass = mass.unflatten(1, backbone.map_shape)
    frames = []
    for shares in mass.sum(1), mass.sum(2):  # across, then down
        n_cells = shares.shape[1]
        places = (2 * torch.arange(n_cells, device=mass.device) + 1) / n_cells - 1
        places = places * backbone.preprocessing.crop_fraction
        centre = (shares * places).sum(1)
        deviation = (shares * (places - centre[:, None]).square()).sum(1).sqrt()
        side = (zoom.deviations * deviation).clamp(zoom.least_side, zoom.most_side)
        frames.append((side, centre.maximum(side - 1).minimum(1 - side)))
    (width, across), (height, down) = frames
    zero = torch.zeros_like(width)
    return torch.stack([width, zero, across, zero, height, down], dim=1).unflatten(1, (2, 3))


class LookCache:
    """One network's looks at each picture. Every layout with the same ``zoom`` shares them."""

    def __init__(
        self, cache: Path | Literal["memory"] | None, network: str, zoom: Zoom | None
    ) -> None:
        self._vectors, self._maps = open_store(cache, "whole"), open_store(cache, "cells")
        self._glance, self._looks = network, "-".join(map(str, [network, *(zoom or ())]))

    def get(self, content: str, with_maps: bool) -> Encoding | None:
        key = f"{content}-{self._looks}"
        if (whole := self._vectors.get(key)) is None:
            return None
        if not with_maps:
            return Encoding(whole, *[torch.empty(0)] * len(_MAP_PARTS))
        parts = [
            part for name in _MAP_PARTS if (part := self._maps.get(f"{key}-{name}")) is not None
        ]
        return Encoding(whole, *parts) if len(parts) == len(_MAP_PARTS) else None

    def put(self, content: str, looks: Encoding) -> None:
        key = f"{content}-{self._looks}"
        self._vectors.put(key, looks.whole)
        for name in _MAP_PARTS:
            self._maps.put(f"{key}-{name}", getattr(looks, name))
        if self._looks != self._glance:
            self._vectors.put(f"{content}-{self._glance}", looks.whole[:1])
