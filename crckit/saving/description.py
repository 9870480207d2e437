"""A model as JSON values and named tensors, and back.

Anything but a number, text, list or None is ``{"kind": ..., ...}``. The kinds, and the names of the
parameters, fitted attributes and fields within them, are the file format: renaming one needs a new
format version and a migration.
"""

import dataclasses
import hashlib
from collections.abc import Mapping
from os import PathLike, fspath
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sklearn.pipeline import Pipeline
from torch import Tensor, nn

import crckit
from crckit.base.inputs import ArrayFeatures
from crckit.collaborative.coder import Coder
from crckit.collaborative.metric import Metric
from extractors.networks.backbone import Backbone, Preprocessing
from extractors.networks.regions import Layout
from extractors.networks.weights import is_built_in, restore_backbone
from extractors.runtime.repeatable import seeded

_ESTIMATORS: dict[str, Any] = {
    "Pipeline": Pipeline,
    "GlobalFeatures": crckit.GlobalFeatures,
    "RegionFeatures": crckit.RegionFeatures,
    "VGG19Features": crckit.VGG19Features,
    "XceptionRegions": crckit.XceptionRegions,
    "CRCClassifier": crckit.CRCClassifier,
    "DMLCRCClassifier": crckit.DMLCRCClassifier,
    "DMLProCRCClassifier": crckit.DMLProCRCClassifier,
    "HierGATClassifier": crckit.HierGATClassifier,
    "LinearHeadClassifier": crckit.LinearHeadClassifier,
    "PCRCClassifier": crckit.PCRCClassifier,
    "ProCRCClassifier": crckit.ProCRCClassifier,
}
_RECORDS: dict[str, Any] = {
    "Coder": Coder,
    "Layout": Layout,
    "Metric": Metric,
    "Preprocessing": Preprocessing,
}
_KINDS = {kind: name for name, kind in (_ESTIMATORS | _RECORDS).items()}


def tensor_name(values: Tensor) -> str:
    """Name a tensor by its content, which checks it and stores equal tensors once."""
    content = hashlib.sha256(f"{values.dtype}{list(values.shape)}".encode())
    content.update(values.numpy().reshape(-1).view(np.uint8).data)
    return content.hexdigest()[:32]


class Describer:
    """Turns values into JSON values, and gathers their ``tensors``."""

    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}

    def describe(self, value: Any) -> Any:
        if isinstance(value, np.generic):
            value = value.item()
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, list):
            return [self.describe(item) for item in value]
        if isinstance(value, tuple | range):
            return self._node("tuple", items=list(value))
        if isinstance(value, dict):
            return self._node("dict", items=list(map(list, value.items())))
        if isinstance(value, PathLike):
            return self._node("path", text=fspath(value))
        if isinstance(value, torch.device):
            return str(value)
        if isinstance(value, np.random.RandomState):
            return self._node("RandomState", state=value.get_state(legacy=False))
        if isinstance(value, np.ndarray) and value.dtype.kind in "OU":
            return self._node("labels", items=value.tolist(), dtype=value.dtype.kind)
        if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
            return self._node("array", values=torch.from_numpy(value.copy()))
        if isinstance(value, Tensor):
            return self._tensor(value)
        if isinstance(value, Backbone):
            return self._backbone(value)
        kind = _KINDS.get(type(value))
        if kind in _RECORDS:
            fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
            return self._node(kind, **fields)
        if kind in _ESTIMATORS:
            return self._estimator(kind, value)
        raise _refusal(f"a {type(value).__name__}")

    def _node(self, kind: str, /, **parts: Any) -> dict[str, Any]:
        return {"kind": kind} | {name: self.describe(part) for name, part in parts.items()}

    def _tensor(self, values: Tensor) -> dict[str, Any]:
        values = values.detach().cpu().contiguous()
        name = tensor_name(values)
        if name not in self.tensors:
            self.tensors[name] = values.clone()  # safetensors refuses views of one storage
        return self._node("tensor", name=name)

    def _backbone(self, backbone: Backbone) -> dict[str, Any]:
        if not is_built_in(backbone.architecture):
            raise _refusal("a backbone that is not in timm.list_models()")
        return self._node(
            "Backbone",
            architecture=backbone.architecture,
            preprocessing=backbone.preprocessing,
            weights=backbone.network.state_dict(),
        )

    def _estimator(self, kind: str, estimator: Any) -> dict[str, Any]:
        fitted = {name: value for name, value in vars(estimator).items() if _is_fitted(name)}
        if "module_" in fitted:
            weights = fitted["module_"].state_dict()
            if _shapes(weights) != _shapes(_new_module(estimator).state_dict()):
                raise ValueError(f"The {kind}'s parameters have changed since fit. Fit it again.")
            fitted["module_"] = weights
        return self._node(
            kind,
            parameters=estimator.get_params(deep=False),
            fitted=fitted,
            output=getattr(estimator, "_sklearn_output_config", {}).get("transform"),
        )


def rebuild(node: Any, tensors: Mapping[str, Tensor]) -> Any:
    """Undo :meth:`Describer.describe`."""
    if isinstance(node, list):
        return [rebuild(item, tensors) for item in node]
    if not isinstance(node, dict):
        return node
    parts = {name: rebuild(part, tensors) for name, part in node.items()}
    match kind := parts.pop("kind"):
        case "tuple":
            return tuple(parts["items"])
        case "dict":
            return dict(parts["items"])
        case "path":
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
        case "Backbone":
            return restore_backbone(**parts)
    if kind in _RECORDS:
        return _RECORDS[kind](**parts)
    return _rebuild_estimator(_ESTIMATORS[kind], **parts)


def _rebuild_estimator(kind: Any, parameters: dict, fitted: dict, output: str | None) -> Any:
    estimator = kind(**parameters)
    if unknown := [name for name in fitted if not _is_fitted(name)]:
        raise ValueError(f"{unknown} are not fitted attributes")
    estimator.__setstate__(estimator.__getstate__() | fitted)
    if "module_" in fitted:
        estimator.module_ = _new_module(estimator)
        estimator.module_.load_state_dict(fitted["module_"])
    if output:
        estimator.set_output(transform=output)
    # A file must not choose where a later fit reads pickles from, nor make folders here.
    if kind is Pipeline:
        estimator.memory = None
    for name, default in (("cache", "memory"), ("checkpoint", None)):
        if not Path(parameters.get(name) or ".").expanduser().is_dir():
            setattr(estimator, name, default)
    return estimator


def _new_module(head: Any) -> nn.Module:
    no_rows = ArrayFeatures(np.empty((0, head.n_features_in_)), head.layer_sizes_)
    with seeded(0):
        module = head.build_module(no_rows.view_shape(head.view), len(head.classes_))
    return module.eval().requires_grad_(False)


def _shapes(weights: dict[str, Tensor]) -> dict[str, torch.Size]:
    return {name: values.shape for name, values in weights.items()}


def _is_fitted(name: str) -> bool:
    return name.endswith("_") and not name.startswith("_")


def _refusal(what: str) -> TypeError:
    return TypeError(
        f"save covers crckit's own estimators on named timm backbones, but this model holds "
        f"{what}. Use joblib.dump, and load that file only where you trust it."
    )
