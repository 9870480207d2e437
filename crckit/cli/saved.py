"""Run a saved model on what a command was given: files that may be bad, and labels as text."""

from collections.abc import Iterator
from contextlib import closing, suppress
from itertools import islice
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from sklearn.pipeline import Pipeline, make_pipeline

import crckit
from crckit.base.pipelines import steps_of
from crckit.cli.output import Rows
from crckit.evaluation.scores import Evaluation, ranked
from extractors.features.pixels import decoding_options
from extractors.reading.decoding import decode_each
from extractors.runtime.progress import progress_bar

_IMAGES_AT_ONCE = 256


def load_pipeline(path: Path, device: str) -> Pipeline:
    steps = steps_of(crckit.load(path))
    if not isinstance(steps[0], crckit.Extractor) or not hasattr(steps[-1], "predict_proba"):
        raise ValueError(
            f"{path} does not hold both an extractor and a head that gives probabilities. "
            "Use it from Python."
        )
    for step in steps:
        if "device" in step.get_params(deep=False):
            step.set_params(device=device)
    return make_pipeline(*steps)


def predict_files(model: Pipeline, files: list[Path], top_k: int) -> tuple[Rows, dict[Path, str]]:
    """Give a row for each file, blank if it cannot be read, and the reasons for those."""
    classes = np.asarray(model.classes_).tolist()
    suffixes = [f"_{rank}" if rank > 1 else "" for rank in range(1, min(top_k, len(classes)) + 1)]
    rows, failures = [], {}
    for file, result in zip(files, _probabilities(model, files), strict=True):
        if isinstance(result, str):
            failures[file] = result
            best: list[tuple] = [(None, None)] * len(suffixes)
        else:
            best = [
                (classes[i], round(float(result[i]), 6)) for i in ranked(result[None], top_k)[0]
            ]
        row: dict[str, Any] = {"path": str(file)}
        for suffix, (label, probability) in zip(suffixes, best, strict=True):
            row |= {f"label{suffix}": label, f"probability{suffix}": probability}
        rows.append(row)
    return rows, failures


def _probabilities(model: Pipeline, files: list[Path]) -> Iterator[np.ndarray | str]:
    """Decode here, as the extractor would, so that a bad file never reaches the model."""
    extractor = model[0] if hasattr(model[0], "backbone_") else model[0].fit()
    extractor.verbose = False
    decoded = decode_each(files, *decoding_options(extractor.backbone_.preprocessing))
    with closing(decoded), progress_bar("auto", len(files), "Predicting", "image") as bar:
        while batch := list(islice(decoded, _IMAGES_AT_ONCE)):
            pictures = [item for item in batch if not isinstance(item, str)]
            answers = iter(model.predict_proba(pictures) if pictures else [])
            yield from (item if isinstance(item, str) else next(answers) for item in batch)
            bar.update(len(batch))


def evaluate_on_text(model: Pipeline, images: np.ndarray, labels: np.ndarray) -> Evaluation:
    """Evaluate on labels that are text. Classes that are numbers or booleans match by value."""
    classes = np.asarray(model.classes_)
    names = {_value(str(name)): str(name) for name in classes if not isinstance(name, str)}
    labels = np.array([names.get(_value(label), label) for label in labels.tolist()])
    as_text = SimpleNamespace(
        classes_=np.array(list(map(str, classes))), predict_proba=model.predict_proba
    )
    return crckit.evaluate(as_text, images, labels)


def _value(text: str) -> Any:
    for number in (int, float):
        with suppress(ValueError):
            return number(text)
    return {"false": 0, "true": 1}.get(text.lower(), text)
