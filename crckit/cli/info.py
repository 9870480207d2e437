"""``crckit info``: what a model file holds."""

from pathlib import Path
from typing import Any

import click
lazy import safetensors

import crckit
from crckit.cli import options
from crckit.cli.output import check_output, emit, style_for
from extractors.reading.messages import abridge
lazy from crckit.base.pipelines import steps_of
lazy from crckit.evaluation.estimate import describe


@click.command(cls=options.Command)
@click.argument("model", type=options.EXISTING)
@options.output_options
def info(model: Path, style: str | None, output: Path | None) -> None:
    """Say what MODEL holds, and what it can do. JSON and CSV list every class."""
    check_output(output, [model])
    style = style or style_for(output)
    facts = _facts(model)
    if style != "table":
        emit([facts], style, output)
        return
    shown = facts | {"classes": abridge(facts["classes"])}
    words = {None: "unknown", True: "yes", False: "no"}
    rows = [
        {"name": name, "value": words[value] if isinstance(value, bool | None) else value}
        for name, value in shown.items()
    ]
    emit(rows, style, output)


def _facts(path: Path) -> dict[str, Any]:
    steps = steps_of(crckit.load(path))
    with safetensors.safe_open(path, "pt") as file:
        header = file.metadata()
    first, last = steps[0], steps[-1]
    backbone = getattr(first, "backbone_", None) if isinstance(first, crckit.Extractor) else None
    classes = last.classes_.tolist() if hasattr(last, "classes_") else []
    hashes, held_out = getattr(last, "photo_hashes_", None), getattr(last, "held_out_", None)
    return {
        "steps": " → ".join(" ".join(repr(step).split()) for step in steps),
        "backbone": backbone and backbone.architecture,
        "image_size": backbone and backbone.preprocessing.image_size,
        "fine_tuned": any(getattr(step, "fine_tuned_", False) for step in steps),
        "n_classes": len(classes),
        "classes": classes,
        "training_photos": None if hashes is None else len(hashes),
        "accuracy": held_out and describe(held_out),
        "gives_sets": held_out is not None,
        "marks_unfamiliar": getattr(last, "familiar_threshold_", None) is not None,
        "takes_more_photos": hasattr(last, "partial_fit"),
        "bytes": path.stat().st_size,
        "format_version": int(header["format_version"]),
        "written_by": f"crckit {header.get('written_by')}",
    }
