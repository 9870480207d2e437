"""Unit length, centring and unit length again, as a torch module."""

import torch
from torch import Tensor, nn

_TINY = 1e-30


class Normalizer(nn.Module):
    """Scale vectors to unit length, centre them, and scale them again.

    The length is softened by ``softness`` typical squared entries. That barely changes a wide
    vector, and keeps a vector of one or two features from losing its size.
    """

    softness: Tensor
    scale: Tensor
    centre: Tensor
    centred_scale: Tensor

    def __init__(self, n_features: int, softness: float = 4.0) -> None:
        super().__init__()
        self.register_buffer("softness", torch.tensor(softness))
        self.register_buffer("scale", torch.ones(()))
        self.register_buffer("centre", torch.zeros(n_features))
        self.register_buffer("centred_scale", torch.ones(()))

    def fit(self, vectors: Tensor) -> None:
        self.fit_centre(vectors)
        self.fit_length(self.centred(vectors))

    def fit_centre(self, vectors: Tensor) -> None:
        self.scale.fill_(_inverse_rms(vectors))
        self.centre.copy_((vectors * self._unit_factor(vectors, self.scale)).flatten(0, -2).mean(0))

    def fit_length(self, centred: Tensor) -> None:
        self.centred_scale.fill_(_inverse_rms(centred))

    def forward(self, vectors: Tensor) -> Tensor:
        return self.scaled(self.centred(vectors))

    def centred(self, vectors: Tensor) -> Tensor:
        return torch.addcmul(-self.centre, vectors, self._unit_factor(vectors, self.scale))

    def scaled(self, centred: Tensor, length: Tensor | float = 1.0) -> Tensor:
        return centred * (length * self._unit_factor(centred, self.centred_scale))

    def _unit_factor(self, vectors: Tensor, scale: Tensor) -> Tensor:
        lengths = scale * torch.linalg.vector_norm(vectors, dim=-1, keepdim=True)
        return scale * (lengths.square() + self.softness).rsqrt()


def _inverse_rms(values: Tensor) -> float:
    rms = float(torch.linalg.vector_norm(values, dtype=torch.float64)) / values.numel() ** 0.5
    return 1 / rms if rms > _TINY else 1.0
