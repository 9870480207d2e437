"""The public names of the ``extractors`` package."""

from extractors.cache import clear_cache
from extractors.datasets import load_images
from extractors.features import ImageFeatures
from extractors.transformers import (
    Extractor,
    GlobalFeatures,
    RegionFeatures,
    VGG19Features,
    XceptionRegions,
)

__all__ = [
    "Extractor",
    "GlobalFeatures",
    "ImageFeatures",
    "RegionFeatures",
    "VGG19Features",
    "XceptionRegions",
    "clear_cache",
    "load_images",
]
