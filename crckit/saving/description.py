"""A model as plain values and tensors, and back.

A pipeline is ``{"steps": [(name, step), ...], "parameters": ...}``. An estimator is its ``group``
and ``name`` in the registry, its ``parameters``, the ``state`` that it declares, any ``attributes``
that a plug-in holds without declaring them, and the ``output`` that ``set_output`` asked for.
"""

import json
from collections.abc import Iterator
from functools import reduce
from typing import Any

from sklearn.base import clone
from sklearn.pipeline import Pipeline
from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin

from crckit.base.head import Head
from crckit.base.registry import OURS, create, name_of
from crckit.saving.values import encode, refusal
from extractors.networks.backbone import Backbone
from extractors.transformers import Extractor

_MODULE_FIELDS = frozenset(vars(nn.Module()))


def describe(model: Any, with_state: bool = True) -> Any:
    if model is None or isinstance(model, str):  # a pipeline's "passthrough"
        return model
    if type(model) is Pipeline:
        steps = [(name, describe(step, with_state)) for name, step in model.steps]
        return {"steps": steps, "parameters": _portable(model.get_params(deep=False), True)}
    if (found := name_of(model)) is None:
        raise refusal(f"a {type(model).__name__}")
    group, name = found
    is_extractor = isinstance(model, Extractor)
    parameters = model.parameters_to_save() if is_extractor else model.get_params(deep=False)
    has_state = is_extractor or (with_state and isinstance(model, Head))
    state = model.get_state() if has_state else None
    is_plug_in = with_state and name not in OURS[group]
    return {
        "group": group,
        "name": name,
        "parameters": _portable(parameters, False),
        "state": state,
        "attributes": _undeclared(model, state) if is_plug_in else {},
        "output": getattr(model, "_sklearn_output_config", {}).get("transform"),
    }


def rebuild(description: Any) -> Any:
    """Undo :func:`describe`. Only the registry decides what is imported."""
    if not isinstance(description, dict):
        return description
    parameters = _portable(description["parameters"], "steps" in description)
    if "steps" in description:
        return Pipeline(
            [(name, rebuild(step)) for name, step in description["steps"]], **parameters
        )
    estimator = create(description["group"], description["name"]).set_params(**parameters)
    if description["state"] is not None:
        estimator.set_state(description["state"])
    for path, value in description["attributes"].items():
        _set_attribute(estimator, path, value)
    if description["output"]:
        estimator.set_output(transform=description["output"])
    return estimator


def _portable(parameters: dict[str, Any], is_pipeline: bool) -> dict[str, Any]:
    """Leave out what belongs to a machine, so that a file neither shows nor chooses a folder."""
    dropped = {"steps", "memory"} if is_pipeline else {"device", "checkpoint"}
    if parameters.get("cache") not in (None, "memory"):
        dropped.add("cache")
    if callable(parameters.get("augment")):  # a file holds no code
        dropped.add("augment")
    return {name: value for name, value in parameters.items() if name not in dropped}


def _undeclared(estimator: Any, state: Any) -> dict[str, Any]:
    """Give the attributes, its modules' too, that ``state`` would not bring back as they are."""
    twin = clone(estimator)
    if state is not None:
        twin.set_state(state)
    return dict(_differences(estimator, twin))


def _differences(fitted: Any, twin: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    rebuilt = _attributes(twin)
    for name, value in _attributes(fitted).items():
        if isinstance(rebuilt.get(name), LazyModuleMixin):  # its first batch completes it
            continue
        if name not in rebuilt or _summary(value) != _summary(rebuilt[name]):
            yield prefix + name, value
        elif isinstance(value, nn.Module) and not isinstance(value, Backbone):
            yield from _differences(value, rebuilt[name], f"{prefix}{name}.")


def _attributes(owner: Any) -> dict[str, Any]:
    if not isinstance(owner, nn.Module):
        return vars(owner)
    own = {name: value for name, value in vars(owner).items() if name not in _MODULE_FIELDS}
    return own | dict(owner.named_children()) | dict(owner.named_buffers(recurse=False))


def _summary(value: Any) -> Any:
    try:
        return json.dumps(encode(value, {}))
    except TypeError:
        return type(value)


def _set_attribute(estimator: Any, path: str, value: Any) -> None:
    *places, name = path.split(".")
    owner = reduce(lambda parent, place: _attributes(parent)[place], places, estimator)
    if callable(default := getattr(type(owner), name, None)) or isinstance(default, property):
        raise ValueError(f"{path!r} is not a fitted attribute")
    setattr(owner, name, value)
