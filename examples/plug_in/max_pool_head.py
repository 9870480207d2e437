"""A head and an extractor that crckit finds by name, once this folder is installed."""

from dataclasses import dataclass

from torch import nn

from crckit import RegionFeatures, TrainableHead


@dataclass(kw_only=True, eq=False, repr=False)
class MaxPoolClassifier(TrainableHead):
    """Classify each channel's largest value over the regions. It fine-tunes like any other head."""

    view = "regions"

    dropout: float = 0.1

    def build_module(self, shape: tuple[int, ...], n_classes: int) -> nn.Module:
        _, n_channels = shape
        return nn.Sequential(
            nn.AdaptiveMaxPool2d((1, n_channels)),
            nn.Flatten(),
            nn.LayerNorm(n_channels),
            nn.Dropout(self.dropout),
            nn.Linear(n_channels, n_classes),
        )


def quarters() -> RegionFeatures:
    return RegionFeatures(regions=[(x, y, x + 0.5, y + 0.5) for x in (0, 0.5) for y in (0, 0.5)])
