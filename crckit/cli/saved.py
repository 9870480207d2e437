"""Open a saved model for a command, and match its classes to labels that are text."""

import copy
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.pipeline import Pipeline, make_pipeline

import crckit
from crckit.base.pipelines import steps_of


def load_pipeline(path: Path, device: str) -> Pipeline:
    return as_pipeline(crckit.load(path), path, device)


def as_pipeline(model: Any, path: Path, device: str) -> Pipeline:
    """Give a flat pipeline, with the model's own heads, for photos that are each seen once."""
    steps = steps_of(model)
    if not isinstance(steps[0], crckit.Extractor) or not hasattr(steps[-1], "predict_proba"):
        raise ValueError(
            f"{path} does not hold both an extractor and a head that gives probabilities. "
            "Use it from Python."
        )
    steps[0] = copy.copy(steps[0]).set_params(cache=None)  # a copy, as the model may be saved
    for step in steps:
        if "device" in step.get_params(deep=False):
            step.set_params(device=device)
    return make_pipeline(*steps)


def class_names(model: Any) -> list[str]:
    return list(map(str, np.asarray(model.classes_)))


def spelt_as_classes(model: Any, labels: list[str]) -> list[str]:
    """Spell labels as :func:`class_names` does. Numbers and booleans match by value."""
    names = {value_of(str(c)): str(c) for c in np.asarray(model.classes_) if not isinstance(c, str)}
    return [names.get(value_of(label), label) for label in labels]


def value_of(text: str) -> Any:
    for number in (int, float):
        with suppress(ValueError):
            return number(text)
    return {"false": 0, "true": 1}.get(text.lower(), text)
