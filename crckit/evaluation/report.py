"""One self-contained HTML page about an evaluation."""

import base64
import io
from collections import Counter
from os import PathLike
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from crckit.evaluation.scores import Evaluation
from extractors.reading.decoding import preview
from extractors.reading.images import ImageSource, as_images
from extractors.reading.messages import printable
from extractors.runtime.files import replacing, writable_path

MAX_MISTAKES = 48
MAX_MATRIX_CLASSES = 120
_MAX_PAIRS = 10
_THUMBNAIL_SIDE = 320


def write_report(
    evaluation: Evaluation, images: Any, path: str | PathLike[str], title: str = "Evaluation"
) -> None:
    """Write the scores, the confusion matrix and the worst mistakes' pictures as one page.

    Parameters
    ----------
    evaluation : Evaluation
        What :func:`evaluate` gave for ``images``.
    images
    path : str or path
    title : str, default="Evaluation"
    """
    file, images = writable_path(path), as_images(images)
    if len(images) != len(evaluation.labels):
        raise ValueError(f"Got {len(images)} images for {len(evaluation.labels)} predictions.")
    # A known label takes its class's spelling, so that 10 and 10.0 are one row.
    known = evaluation.classes.astype(str)[evaluation.targets]
    labels = np.where(evaluation.targets < 0, evaluation.labels.astype(str), known).tolist()
    pairs = list(zip(labels, evaluation.predicted.astype(str).tolist(), strict=True))
    wrong = [pairs[row] for row in np.flatnonzero(~evaluation.is_right)]
    classes = sorted({name for pair in pairs for name in pair})
    n_mistakes = Counter(name for pair in wrong for name in pair)
    shown = sorted(sorted(classes, key=lambda name: -n_mistakes[name])[:MAX_MATRIX_CLASSES])
    mistakes = [
        {
            "picture": _thumbnail(images[row]),
            "name": _file_name(images[row], row),
            "confidence": evaluation.confidence[row],
            "label": pairs[row][0],
            "predicted": pairs[row][1],
        }
        for row in evaluation.worst_mistakes(MAX_MISTAKES)
    ]
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("crckit.evaluation", "."),
        autoescape=True,
        finalize=printable,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    page = templates.get_template("report.html").render(
        title=title,
        n_images=len(pairs),
        n_wrong=len(wrong),
        scores=evaluation.scores(),
        unknown=evaluation.unknown_labels,
        n_classes=len(classes),
        classes=shown,
        counts=Counter(pairs),
        totals=Counter(labels),
        pairs=dict(Counter(wrong).most_common(_MAX_PAIRS)),
        mistakes=mistakes,
    )
    with replacing(file) as partial:
        partial.write_text(page, encoding="utf-8")


def _thumbnail(image: ImageSource) -> str:
    content = io.BytesIO()
    preview(image, _THUMBNAIL_SIDE).save(content, "JPEG", quality=85)
    return base64.b64encode(content.getvalue()).decode()


def _file_name(image: ImageSource, row: int) -> str:
    """The file and its folder alone, since the page is likely to be shared."""
    return "/".join(image.parts[-2:]) if isinstance(image, Path) else f"image {row}"
