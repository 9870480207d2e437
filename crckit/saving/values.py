"""Plain values, arrays and tensors as JSON and named tensors, and back.

What JSON lacks is written ``{"kind": ..., ...}``.
"""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor


def tensor_name(values: Tensor) -> str:
    """Name a tensor by its content, which checks it and stores equal tensors once."""
    content = hashlib.sha256(f"{values.dtype}{list(values.shape)}".encode())
    content.update(values.reshape(-1).view(torch.uint8).numpy().data)
    return content.hexdigest()[:32]


def encode(value: Any, tensors: dict[str, Tensor]) -> Any:
    """Give ``value`` as JSON values, and add its tensors to ``tensors``."""

    def tagged(kind: str, **parts: Any) -> dict[str, Any]:
        return {"kind": kind} | encode(parts, tensors)

    match value.item() if isinstance(value, np.generic) else value:
        case None | bool() | int() | float() | str() as plain:
            return plain
        case list():
            return [encode(item, tensors) for item in value]
        case tuple() | range():
            return tagged("tuple", items=list(value))
        case dict() if all(isinstance(key, str) and key != "kind" for key in value):
            return {key: encode(item, tensors) for key, item in value.items()}
        case dict():
            return tagged("dict", items=list(map(list, value.items())))
        case np.random.RandomState():
            return tagged("RandomState", state=value.get_state(legacy=False))
        case np.ndarray() if value.dtype.kind in "OU":
            return tagged("labels", items=value.tolist(), dtype=value.dtype.kind)
        case np.ndarray() if value.dtype.kind in "biuf":
            return tagged("array", values=torch.from_numpy(value.copy()))
        case Tensor():
            # A copy, since safetensors refuses views of one storage.
            values = value.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
            tensors[name := tensor_name(values.contiguous())] = values.contiguous()
            return tagged("tensor", name=name)
    raise refusal(f"a {type(value).__name__}")


def decode(node: Any, tensors: Mapping[str, Tensor]) -> Any:
    """Undo :func:`encode`. An unknown kind stays a dict, for a migration to read."""
    if isinstance(node, list):
        return [decode(item, tensors) for item in node]
    if not isinstance(node, dict):
        return node
    parts = {name: decode(part, tensors) for name, part in node.items()}
    match parts.get("kind"):
        case "tuple":
            return tuple(parts["items"])
        case "dict":
            return dict(parts["items"])
        case "path":  # format 1 alone
            return Path(parts["text"])
        case "RandomState":
            generator = np.random.RandomState()
            generator.set_state(parts["state"])
            return generator
        case "labels":
            return np.array(parts["items"], dtype={"O": object, "U": str}[parts["dtype"]])
        case "array":
            return parts["values"].numpy().copy()
        case "tensor":
            return tensors[parts["name"]]
    return parts


def refusal(what: str) -> TypeError:
    return TypeError(
        "save covers crckit's estimators and installed plug-ins, on named timm backbones, with a "
        f"state of plain values, arrays and tensors. This model holds {what}. Use joblib.dump, and "
        "load that file only where you trust it."
    )
