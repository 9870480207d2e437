"""The model file: safetensors, with the model described as JSON in its metadata."""

import hashlib
import json
from os import PathLike
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

import crckit
from crckit.base.pipelines import best_of
from crckit.saving.description import describe, rebuild
from crckit.saving.migrations import FORMAT_VERSION, migrate
from crckit.saving.values import decode, encode, tensor_name
from extractors.runtime.files import replacing, writable_path
from extractors.runtime.settings import standard_torch


@standard_torch()
def save(model: Any, path: str | PathLike[str]) -> None:
    """Write a fitted model as one file, which replaces ``path`` only once it is complete.

    The file holds every parameter, the weights and the preprocessing, and no training image, path
    or device. A collaborative head does hold its training features: they are its model.

    Parameters
    ----------
    model : pipeline, head or search
        Made of crckit's estimators or installed plug-ins, on a named timm backbone. A search
        saves its best estimator.
    path : str or path

    Raises
    ------
    TypeError
        If the model holds anything else. ``joblib.dump`` can store that.
    """
    if isinstance(model, str | PathLike):
        raise TypeError("The model comes first: save(model, path).")
    model, tensors = best_of(model), dict[str, Tensor]()
    description = json.dumps(encode(describe(model), tensors))
    check_is_fitted(model)
    metadata = {
        "format": "crckit",
        "format_version": str(FORMAT_VERSION),
        "written_by": crckit.__version__,
        "model": description,
        "checksum": _checksum(description),
    }
    with replacing(writable_path(path)) as partial:
        partial.write_bytes(safetensors.torch.save(tensors, metadata))


def check_can_save(model: Any) -> None:
    """Raise now, before a long fit, the error that :func:`save` would raise after it."""
    encode(describe(model, with_state=False), {})


@standard_torch()
def load(path: str | PathLike[str]) -> Any:
    """Read a model that :func:`save` wrote. It needs no network or GPU, and runs no stored code.

    Devices, and cache and checkpoint folders, are at their defaults.

    Raises
    ------
    ValueError
        If the file is damaged, is not a model, or needs a newer crckit.
    """
    path = Path(path).expanduser()
    if not path.is_file():
        raise FileNotFoundError(f"There is no model file at {path}.")
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            _check_header(metadata, path)
            # Copies, so that the model outlives changes to the file.
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is damaged, or is not a crckit model: {error}.") from error
    if any(name != tensor_name(values) for name, values in tensors.items()):
        raise ValueError(f"{path} is damaged: its weights do not match their checksums.")
    try:
        description = decode(json.loads(metadata["model"]), tensors)
        return rebuild(migrate(description, int(metadata["format_version"])))
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise ValueError(
            f"{path}, written by crckit {metadata.get('written_by')}, holds a model that crckit "
            f"{crckit.__version__} cannot rebuild ({type(error).__name__}: {error}). Install any "
            "plug-in that it names; if the file is the newer, upgrade crckit."
        ) from error


def _check_header(metadata: dict[str, str], path: Path) -> None:
    version = metadata.get("format_version", "")
    if metadata.get("format") != "crckit" or not version.isdecimal():
        raise ValueError(f"{path} is not a crckit model: it holds tensors, but no description.")
    if int(version) > FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {version}, newer than this crckit's {FORMAT_VERSION}. "
            "Upgrade crckit."
        )
    if metadata.get("checksum") != _checksum(metadata.get("model", "")):
        raise ValueError(f"{path} is damaged: its description does not match its checksum.")


def _checksum(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
