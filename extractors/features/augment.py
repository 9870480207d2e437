"""Random rotation, zoom, shift and mirroring, as one resample of a batch on its device.

A crop is a (2, 3) affine map from its own coordinates to its picture's, both from −1 to 1.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from extractors.networks.backbone import CROP_FRACTION, Preprocessing

MAX_ROTATION = math.radians(15)
MAX_ZOOM = 0.15


def random_crops(n_images: int, flip: bool, device: torch.device) -> Tensor:
    """Draw a crop of about the middle of each picture."""
    turn, zoom, mirror, across, down = 2 * torch.rand(5, n_images, device=device) - 1
    side = CROP_FRACTION * (1 + MAX_ZOOM * zoom)
    slack = (1 - side).clamp(min=0)
    cos, sin = side * (MAX_ROTATION * turn).cos(), side * (MAX_ROTATION * turn).sin()
    sign = torch.where(mirror < 0, -1.0, 1.0) if flip else 1.0
    entries = [cos * sign, -sin, across * slack, sin * sign, cos, down * slack]
    return torch.stack(entries, dim=1).view(n_images, 2, 3)


def central_crops(n_images: int, side: float, device: torch.device) -> Tensor:
    return side * torch.eye(2, 3, device=device).expand(n_images, 2, 3)


def within(frames: Tensor, crops: Tensor) -> Tensor:
    """Give the crops of the picture that ``crops`` are of upright ``frames``."""
    sides = frames.diagonal(dim1=1, dim2=2)[:, :, None]
    return sides * crops + F.pad(frames[:, :, 2:], (2, 0))


def resample(pixels: Tensor, crops: Tensor, size: int, mode: str = "bilinear") -> Tensor:
    """Cut a (size, size) crop from each of the (n_images, side, side, 3) ``pixels``."""
    centres = (2 * torch.arange(size, device=pixels.device) + 1) / size - 1
    x_axis, y_axis, origin = crops[:, None, None].unbind(-1)  # each (n_images, 1, 1, 2)
    grid = (centres[:, None] * x_axis) + (centres[:, None, None] * y_axis + origin)
    images = pixels.permute(0, 3, 1, 2).to(torch.float32, memory_format=torch.contiguous_format)
    cut = F.grid_sample(images, grid, mode, padding_mode="reflection", align_corners=False)
    return cut.permute(0, 2, 3, 1).contiguous()


def transformed(pixels: Tensor, transform: Callable, preprocessing: Preprocessing) -> Tensor:
    """Put each picture through a user's ``transform``, and bring it to the backbone's size."""

    def fitted(picture: Any) -> Tensor:
        is_picture = isinstance(picture, Tensor) and picture.ndim == 3 and len(picture) == 3
        if not is_picture or picture.dtype != torch.uint8:
            found = [getattr(picture, name, "") for name in ("dtype", "shape")]
            raise ValueError(
                "augment must return a uint8 tensor of shape (3, height, width), not normalised; "
                f"got a {type(picture).__name__} {found[0]} {tuple(found[1])}."
            )
        if picture.shape[1:] == pixels.shape[1:3]:
            start = (pixels.shape[1] - size) // 2
            picture = picture[:, start : start + size, start : start + size]
        return F.interpolate(picture[None].float(), size, mode="bilinear", antialias=True)

    size, pictures = preprocessing.image_size, pixels.round().byte().cpu().permute(0, 3, 1, 2)
    results = torch.cat([fitted(transform(picture)) for picture in pictures])
    return results.to(pixels.device).permute(0, 2, 3, 1)
