"""The rows of ``crckit predict``, made a batch at a time from files that may be bad."""

import unicodedata
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.pipeline import Pipeline

from crckit.base.pipelines import input_of
from crckit.cli.output import Rows, note
from crckit.cli.saved import class_names, spelt_as_classes
from extractors.features.pixels import decoding_options
from extractors.reading.decoding import decode_each
from extractors.reading.messages import abridge
from extractors.runtime.progress import progress_bar
lazy from crckit.evaluation.sets import set_rule

_IMAGES_AT_ONCE = 128
_MAX_LIST_BYTES = 10_000_000
_TINY = 1e-300  # keeps a sum above zero where every listed class is ruled out


class Answers:
    """Turn pictures into the columns that follow ``path``."""

    def __init__(
        self, model: Pipeline, top_k: int, coverage: float | None, wanted: list[str]
    ) -> None:
        self.model, self.head = model, model[-1]
        self.places = _places(model, wanted)
        self.classes = np.asarray(model.classes_)[self.places].tolist()
        self.top_k = min(top_k, len(self.classes))
        self.threshold = getattr(self.head, "familiar_threshold_", None)
        self.sets_of = None if coverage is None else _set_rule(self.head, coverage)
        suffixes = ["", *(f"_{rank}" for rank in range(2, self.top_k + 1))]
        self.columns = [name + suffix for suffix in suffixes for name in ("label", "probability")]
        self.columns += ["set"] * (coverage is not None)
        self.columns += ["unfamiliar"] * (self.threshold is not None)
        if self.threshold is None:
            note("This model cannot mark unfamiliar photos. A new one from crckit fit can.")

    def __call__(self, pictures: list[np.ndarray]) -> Iterator[dict[str, Any]]:
        features = input_of(self.head, self.model, pictures)
        if self.threshold is None:
            everything = self.head.predict_proba(features)
        else:
            everything, familiarity = self.head.predict_with_familiarity(features)
        listed = everything[:, self.places].astype(float).clip(_TINY)
        listed /= listed.sum(1, keepdims=True)
        # The sets are calibrated on all the classes, and leaving out false ones costs no coverage.
        sets = None if self.sets_of is None else self.sets_of(everything)[:, self.places]
        for row, order in enumerate(np.argsort(-listed, axis=1, kind="stable")):
            cells: list[Any] = []
            for place in order[: self.top_k]:
                cells += self.classes[place], round(float(listed[row, place]), 6)
            if sets is not None:
                cells.append([self.classes[place] for place in order[sets[row, order]]])
            if self.threshold is not None:
                cells.append(bool(familiarity[row] < self.threshold))
            yield dict(zip(self.columns, cells, strict=True))


def predict_files(answers: Answers, files: list[Path]) -> tuple[Rows, dict[Path, str]]:
    """Give a row for each file, blank if it cannot be read, and the reasons for those."""
    rows, failures = [], {}
    for file, result in zip(files, _results(answers, files), strict=True):
        if isinstance(result, str):
            failures[file], result = result, dict.fromkeys(answers.columns)
        rows.append({"path": str(file), **result})
    return rows, failures


def _results(answers: Answers, files: list[Path]) -> Iterator[dict[str, Any] | str]:
    """Decode here, as the extractor would, so that a bad file never reaches the model."""
    extractor = answers.model[0]
    extractor = extractor if hasattr(extractor, "backbone_") else extractor.fit()
    extractor.verbose = False
    decoded = decode_each(files, *decoding_options(extractor.backbone_.preprocessing))
    with closing(decoded), progress_bar("auto", len(files), "Predicting", "image") as bar:
        while batch := list(islice(decoded, _IMAGES_AT_ONCE)):
            found = answers([item for item in batch if not isinstance(item, str)])
            yield from (item if isinstance(item, str) else next(found) for item in batch)
            bar.update(len(batch))


def _set_rule(head: Any, coverage: float) -> Any:
    if getattr(head, "held_out_", None) is None:
        raise ValueError(
            "--coverage needs scores on photos that the model did not learn from, and this one "
            "holds none. Run crckit fit again, on enough photos and without --no-hold-out."
        )
    return set_rule(head, coverage)


def _places(model: Pipeline, wanted: list[str]) -> np.ndarray:
    """Find the classes that ``--classes`` lists: each value is a name, a file, or names."""
    places = {name: place for place, name in enumerate(class_names(model))}
    if not wanted:
        return np.arange(len(places))

    def spelt(name: str) -> str:
        tidy = unicodedata.normalize("NFC", name.strip())
        return name if name in places else spelt_as_classes(model, [tidy])[0]

    names = []
    for value in wanted:
        parts = [value] if spelt(value) in places else _lines(value) or value.split(",")
        names += [spelt(part) for part in parts if part.strip()]
    if not names:
        raise ValueError("--classes lists nothing. Give names, or a file with one on each line.")
    if unknown := [name for name in names if name not in places]:
        raise ValueError(
            f"--classes lists {abridge(map(repr, unknown))}, which the model does not know. Give "
            f"names, or a file with one on each line. Its classes are {abridge(places)}."
        )
    return np.unique([places[name] for name in names])


def _lines(value: str) -> list[str]:
    if not (file := Path(value)).is_file():
        return []
    if file.stat().st_size > _MAX_LIST_BYTES:
        raise ValueError(f"{file} is over {_MAX_LIST_BYTES:,} bytes, too long for --classes.")
    try:
        return file.read_text("utf-8-sig").splitlines()
    except UnicodeDecodeError as error:
        raise ValueError(f"{file} is not UTF-8 text. Save it as that.") from error
