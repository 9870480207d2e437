"""A picture's parts: its cells, pooled into clusters that are the same for every picture."""

import warnings
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F
lazy from scipy.cluster.vq import kmeans2

MOST_PARTS = 256
_RANK = 128  # channels are projected to at most this many
_SAMPLE_CELLS = 8000
_LEAST_VARIANCE = 1e-4  # of the largest; any less is not worth raising
_TINY = 1e-12


class Parts(nn.Module):
    """Map cells to each cluster's weighted sum of offsets from its centre, side by side.

    That is VLAD (Jégou et al., 2010) with soft assignment. The result's length is ``length``.
    """

    mean: Tensor  # (n_channels,)
    projection: Tensor  # (n_channels, rank)
    centres: Tensor  # (n_parts, rank)

    def __init__(
        self,
        mean: Tensor,
        projection: Tensor,
        centres: Tensor,
        length: float = 1.0,
        sharpness: float = 20.0,  # of the assignment, for cells of unit length
        evening: float = 0.75,  # at 1, a part that is barely there would weigh as much as any
    ) -> None:
        super().__init__()
        if centres.ndim != 2 or projection.shape != (*mean.shape, centres.shape[1]):
            raise ValueError("its parts' sizes do not agree")
        self.length, self.sharpness, self.evening = float(length), float(sharpness), float(evening)
        for name, values in {"mean": mean, "projection": projection, "centres": centres}.items():
            self.register_buffer(name, values, persistent=False)

    @classmethod
    def fit(cls, cells: Tensor, saliency: Tensor, textures: Tensor, n_parts: int) -> Self:
        """Cluster some pictures' salient cells. Their parts then vary as much as ``textures``."""
        totals = saliency.flatten().double().cumsum(0)
        stops = (torch.arange(_SAMPLE_CELLS) + 0.5) * (totals[-1] / _SAMPLE_CELLS)
        sample = cells.flatten(0, -2)[torch.searchsorted(totals, stops)].float()
        mean = sample.mean(0)
        sample = sample - mean
        variances, directions = (it[..., -_RANK:] for it in torch.linalg.eigh(sample.T @ sample))
        variances = (variances / variances[-1].clamp(min=_TINY)).clamp(min=_LEAST_VARIANCE)
        projection = directions * variances**-0.25  # half way to white
        points = F.normalize(sample @ projection).numpy()
        starts = points[torch.linspace(0, len(points) - 1, n_parts).long().numpy()]
        with warnings.catch_warnings(action="ignore"):  # an empty cluster just keeps its start
            centres = torch.from_numpy(kmeans2(points, starts, minit="matrix")[0])
        parts = cls(mean, projection, centres)
        found = torch.cat([*map(parts, cells.split(1), saliency.split(1), strict=True)])
        wanted, own = (float(rows.var(0, correction=0).sum()) for rows in (textures, found))
        parts.length = (wanted / own) ** 0.5 if own > _TINY else 0.0
        return parts

    @property
    def size(self) -> int:
        return self.centres.numel()

    def forward(self, cells: Tensor, saliency: Tensor) -> Tensor:
        """Take (n, n_looks, n_cells, n_channels) ``cells``, and give (n, size)."""
        with torch.autocast(cells.device.type, enabled=False):
            nodes = F.normalize((cells.flatten(1, 2).float() - self.mean) @ self.projection, dim=2)
            nearness = 2 * nodes @ self.centres.T - self.centres.square().sum(1)
            shares = (self.sharpness * nearness).softmax(2) * saliency.flatten(1)[:, :, None]
            offsets = shares.mT @ nodes - shares.sum(1)[:, :, None] * self.centres
            lengths = (offsets.square().sum(2, keepdim=True) + _TINY).sqrt()
            return self.length * F.normalize((offsets / lengths**self.evening).flatten(1))

    def state(self) -> dict[str, Tensor | float]:
        numbers = {name: getattr(self, name) for name in ("length", "sharpness", "evening")}
        return dict(self.named_buffers()) | numbers
