"""One self-contained HTML page about an evaluation."""

from collections import Counter
from os import PathLike
from typing import Any

import numpy as np

from crckit.evaluation.pages import file_name, page_path, thumbnail, write_page
from crckit.evaluation.scores import Evaluation
from extractors.reading.images import as_images

MAX_MISTAKES = 48
MAX_MATRIX_CLASSES = 120


def write_report(
    evaluation: Evaluation, images: Any, path: str | PathLike[str], title: str = "Evaluation"
) -> None:
    """Write the scores, each class's, the confusions and the worst mistakes as one page.

    Parameters
    ----------
    evaluation : Evaluation
        What :func:`evaluate` gave for ``images``.
    images
    path : str or path
    title : str, default="Evaluation"
    """
    images = as_images(images)
    file = page_path(path, images)
    if len(images) != len(evaluation.labels):
        raise ValueError(f"Got {len(images)} images for {len(evaluation.labels)} predictions.")
    pairs = [(str(label), str(predicted)) for label, predicted in evaluation.pairs()]
    wrong = [pairs[row] for row in np.flatnonzero(~evaluation.is_right)]
    classes = sorted({name for pair in pairs for name in pair})
    n_mistakes = Counter(name for pair in wrong for name in pair)
    shown = sorted(sorted(classes, key=lambda name: -n_mistakes[name])[:MAX_MATRIX_CLASSES])
    mistakes = [
        {
            "picture": thumbnail(images[row]),
            "name": file_name(images[row], row),
            "confidence": evaluation.confidence[row],
            "label": pairs[row][0],
            "predicted": pairs[row][1],
        }
        for row in evaluation.worst_mistakes(MAX_MISTAKES)
    ]
    write_page(
        file,
        "report.html",
        title=title,
        n_images=len(pairs),
        n_wrong=len(wrong),
        scores=evaluation.scores(),
        intervals=evaluation.intervals(),
        n_groups=len(pairs) if evaluation.groups is None else len(np.unique(evaluation.groups)),
        training_warning=evaluation.training_warning,
        unknown=evaluation.unknown_labels,
        n_classes=len(classes),
        classes=shown,
        counts=Counter(pairs),
        totals=Counter(label for label, _ in pairs),
        pairs=evaluation.most_confused().to_dict("records"),
        per_class=worst_first(evaluation),
        mistakes=mistakes,
    )


def worst_first(evaluation: Evaluation) -> list[dict[str, Any]]:
    """Give a row for each class, from the lowest recall."""
    table = evaluation.per_class().sort_values(["recall", "precision"], kind="stable")
    rows = zip(table.index, table.to_dict("records"), strict=True)
    return [{"label": label, **row} for label, row in rows]
