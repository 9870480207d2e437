"""Heads and extractors by name: ours, and those that other packages add through entry points."""

from contextlib import suppress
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


def name_of(estimator: Any) -> tuple[Kind, str] | None:
    """Find the name under which :func:`create` makes an estimator of exactly this class."""
    wanted = type(estimator)
    for kind, names in OURS.items():
        for name, title in names.items():
            if wanted.__name__ == title and wanted is getattr(crckit, title):
                return kind, name
    for kind in OURS:
        for name in sorted(entry_points(group=f"crckit.{kind}").names):
            with suppress(Exception):  # one broken plug-in must not hide the others
                if type(create(kind, name)) is wanted:
                    return kind, name
    return None
