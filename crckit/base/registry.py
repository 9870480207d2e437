"""Heads and extractors by name: ours, and those that other packages add through entry points."""

from importlib.metadata import entry_points
from typing import Any, Literal

import crckit

type Kind = Literal["heads", "extractors"]

OURS: dict[Kind, dict[str, str]] = {
    "heads": {
        "probe": "ProbeClassifier",
        "linear": "LinearHeadClassifier",
        "hiergat": "HierGATClassifier",
        "crc": "CRCClassifier",
        "pcrc": "PCRCClassifier",
        "procrc": "ProCRCClassifier",
        "dml-crc": "DMLCRCClassifier",
        "dml-procrc": "DMLProCRCClassifier",
    },
    "extractors": {
        "regions": "RegionFeatures",
        "global": "GlobalFeatures",
        "xception": "XceptionRegions",
        "vgg19": "VGG19Features",
    },
}


def create(kind: Kind, name: str) -> Any:
    """Make the estimator called ``name``, with its default settings."""
    if name in OURS[kind]:
        return getattr(crckit, OURS[kind][name])()
    plug_ins = entry_points(group=f"crckit.{kind}")
    if name not in plug_ins.names:
        known = ", ".join([*OURS[kind], *sorted(plug_ins.names)])
        raise ValueError(f"{name!r} is not one of the {kind}: {known}.")
    return plug_ins[name].load()()
