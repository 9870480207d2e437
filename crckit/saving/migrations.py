"""Pure functions from one format's description of a model to the next one's.

They hold their own copies of names and constants, because today's code is free to change.
"""

from collections.abc import Callable
from typing import Any

import torch

_NAMES_1 = {
    "GlobalFeatures": ("extractors", "global"),
    "RegionFeatures": ("extractors", "regions"),
    "VGG19Features": ("extractors", "vgg19"),
    "XceptionRegions": ("extractors", "xception"),
    "CRCClassifier": ("heads", "crc"),
    "DMLCRCClassifier": ("heads", "dml-crc"),
    "DMLProCRCClassifier": ("heads", "dml-procrc"),
    "HierGATClassifier": ("heads", "hiergat"),
    "LinearHeadClassifier": ("heads", "linear"),
    "PCRCClassifier": ("heads", "pcrc"),
    "ProCRCClassifier": ("heads", "procrc"),
}
# Fitted attributes whose name in a state is not just theirs without the underscore.
_RENAMED_1 = {
    "n_features_in_": "n_features",
    "feature_names_in_": "feature_names",
    "sigma_": "metric",
    "objective_history_": "costs",
}
_DERIVED_1 = ("alpha_", "rule_", "fit_intercept_", "fine_tuned_", "n_iter_")


def _from_1(node: Any) -> Any:
    """Format 1 held each estimator's fitted attributes, and left its constants to the code."""
    if not isinstance(node, dict):
        return node
    parameters = node["parameters"]
    if node["kind"] == "Pipeline":
        steps = [(name, _from_1(step)) for name, step in parameters["steps"]]
        return {"steps": steps, "parameters": parameters}
    group, name = _NAMES_1[node["kind"]]
    state = {
        _RENAMED_1.get(key, key[:-1]): _fields_1(value)
        for key, value in node["fitted"].items()
        if key not in _DERIVED_1
    }
    if state and group == "extractors":
        state["precision"] = "bfloat16"  # as "auto" meant: wherever the hardware has it
    elif state:
        state = _head_state_1(state)
    if "regions" in parameters:
        parameters = parameters | {"pooling": "mean", "zoom": False}
    if "architecture" in parameters:
        parameters = parameters | {"collaborative_share": 0.0, "texture_share": 0.0}
    if "alpha" in parameters:
        parameters = _collaborative_parameters_1(parameters)
    return {
        "group": group,
        "name": name,
        "parameters": parameters,
        "state": state or None,
        "attributes": {},
        "output": node["output"],
    }


def _fields_1(value: Any) -> Any:
    if isinstance(value, list):
        return [_fields_1(item) for item in value]
    if not (isinstance(value, dict) and "kind" in value):
        return value
    fields = {name: _fields_1(part) for name, part in value.items() if name != "kind"}
    constants: dict[str, dict[str, Any]] = {
        "Backbone": {"arguments": {}, "hub_name": None, "reading": None, "texture": None},
        "Layout": {"grid": 42, "pooling": "mean", "zoom": None, "has_texture": False},
        "Coder": {"robust_steps": 10, "robust_floor": 1e-4},
        "Preprocessing": {"crop_fraction": 0.875, "managed_colours": False},
    }
    return fields | constants.get(value["kind"], {})


def _head_state_1(state: dict[str, Any]) -> dict[str, Any]:
    state = {"feature_names": None} | state
    if "validation_score" in state:
        state["loo_score"] = state.pop("validation_score")
    if "metric" in state:
        state["metric_kind"] = "residual"
    if "anchor" in state:
        state |= {"softening": 1.0, "collaborator": None, "texture": None}
    if "history" in state:
        state["boldness"] = 1.0
    if "voting" in state:
        state["vote_floor"] = 0.1 / len(state["coders"]) if state["voting"] == "hard" else 1e-300
    if "module" in state:
        weights = dict(state["module"])
        for name in state["module"]:
            if name.endswith("normalizer.centre"):
                weights[name.removesuffix("centre") + "softness"] = torch.tensor(4.0)
        if "sharpness" in weights:
            weights["input_length"] = torch.tensor(7.0)
        state["module"] = weights
    return state


def _collaborative_parameters_1(parameters: dict[str, Any]) -> dict[str, Any]:
    """Spell out what "auto" meant beside each kind of ``alpha``."""
    is_searched, changed = parameters["alpha"] == "auto", dict(parameters)
    if parameters["class_weight"] == "auto":
        changed["class_weight"] = "balanced" if is_searched else None
    if parameters["fit_intercept"] == "auto" and not is_searched:
        changed["fit_intercept"] = False
    return changed | (
        {"metric": "residual", "probe": False} if "metric_share" in parameters else {}
    )


_MIGRATIONS: list[Callable[[Any], Any]] = [_from_1]
FORMAT_VERSION = 1 + len(_MIGRATIONS)


def migrate(description: Any, version: int) -> Any:
    for migration in _MIGRATIONS[version - 1 :]:
        description = migration(description)
    return description
