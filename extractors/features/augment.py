"""Random rotation, zoom, shift and mirroring, as one resample of a batch on its device."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from extractors.networks.backbone import CROP_FRACTION

MAX_ROTATION = math.radians(15)
MAX_ZOOM = 0.15


def random_crops(n_images: int, flip: bool, device: torch.device) -> Tensor:
    """Draw (n_images, 2, 3) affine maps from a crop's coordinates to its picture's."""
    turn, zoom, mirror, across, down = 2 * torch.rand(5, n_images, device=device) - 1
    side = CROP_FRACTION * (1 + MAX_ZOOM * zoom)
    slack = (1 - side).clamp(min=0)
    cos, sin = side * (MAX_ROTATION * turn).cos(), side * (MAX_ROTATION * turn).sin()
    sign = torch.where(mirror < 0, -1.0, 1.0) if flip else 1.0
    entries = [cos * sign, -sin, across * slack, sin * sign, cos, down * slack]
    return torch.stack(entries, dim=1).view(n_images, 2, 3)


def resample(pixels: Tensor, crops: Tensor, size: int) -> Tensor:
    """Cut a (size, size) crop from each of the (n_images, side, side, 3) ``pixels``."""
    centres = (2 * torch.arange(size, device=pixels.device) + 1) / size - 1
    x_axis, y_axis, origin = crops[:, None, None].unbind(-1)  # each (n_images, 1, 1, 2)
    grid = (centres[:, None] * x_axis) + (centres[:, None, None] * y_axis + origin)
    images = pixels.permute(0, 3, 1, 2).to(torch.float32, memory_format=torch.contiguous_format)
    cut = F.grid_sample(images, grid, padding_mode="reflection", align_corners=False)
    return cut.permute(0, 2, 3, 1).contiguous()
