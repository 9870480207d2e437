"""scikit-learn estimators for telling apart look-alike classes in photographs."""

import importlib
from typing import TYPE_CHECKING, Any

import extractors

if getattr(extractors, "BELONGS_TO", None) != "crckit":
    raise ImportError(
        f"{extractors.__file__ or extractors.__path__} hides the `extractors` package that is "
        "part of crckit. Rename or uninstall it."
    )

__version__ = "0.1.0.dev0"

# Imported on first use, so that `crckit --help` does not wait for torch.
_NAMES_BY_MODULE = {
    "crckit.collaborative.crc": ["CRCClassifier"],
    "crckit.collaborative.dml": ["DMLCRCClassifier", "DMLProCRCClassifier"],
    "crckit.collaborative.layer": ["CollaborativeLayer"],
    "crckit.collaborative.pcrc": ["PCRCClassifier"],
    "crckit.collaborative.procrc": ["ProCRCClassifier"],
    "crckit.graph.classifier": ["HierGATClassifier"],
    "crckit.graph.network": ["HierGAT"],
    "crckit.head": ["Head"],
    "crckit.linear": ["LinearHeadClassifier"],
    "crckit.training.head": ["TrainableHead"],
    "extractors.cache": ["clear_cache"],
    "extractors.datasets": ["load_images"],
    "extractors.features": ["ImageFeatures"],
    "extractors.transformers": [
        "Extractor",
        "GlobalFeatures",
        "RegionFeatures",
        "VGG19Features",
        "XceptionRegions",
    ],
}
_MODULE_BY_NAME = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names}
__all__ = sorted(_MODULE_BY_NAME)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'crckit' has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULE_BY_NAME[name]), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
