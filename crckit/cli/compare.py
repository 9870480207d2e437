"""``crckit compare``: cross-validate heads and backbones."""

from pathlib import Path
from typing import Any

import click

import crckit
from crckit.base.registry import OURS
from crckit.cli import options
from crckit.cli.output import check_output, emit, note, style_for
from extractors.reading.messages import abridge
lazy from crckit.cli.groups import read_groups


@click.command(cls=options.Command)
@click.argument("folder", type=options.EXISTING)
@click.option("--head", "heads", multiple=True, help=f"{options.HEAD_NAMES}. Repeatable.")
@click.option("--fine-tune/--frozen", default=None, help="[default: frozen]")
@click.option("--cv", type=click.IntRange(2), default=5, show_default=True, help="Folds.")
@options.groups_option
@options.compared_model_options
@options.output_options
@options.table_options
def compare(
    folder: Path,
    heads: list[str],
    cv: int,
    groups: str | None,
    style: str | None,
    output: Path | None,
    table: dict[str, Any],
    **settings: Any,
) -> None:
    """Cross-validate heads and backbones on FOLDER; every head by default."""
    images, labels = crckit.load_images(folder, **table)
    numbers = None if groups is None else read_groups(folder, images, groups, table)
    check_output(output, [folder, settings["weights"], *images])
    style = style or style_for(output)
    names = heads or list(OURS["heads"])
    extractors, estimators = options.build_several(names, freeze=True, **settings)
    named = dict(zip(names, estimators, strict=True))
    extractor = extractors if len(extractors) > 1 else next(iter(extractors.values()))
    scores = crckit.compare(named, images, labels, extractor=extractor, cv=cv, groups=numbers)
    emit(scores.reset_index().to_dict("records"), style, output)
    if len(scores) > 1:
        ranking = scores.sort_values("accuracy", ascending=False, kind="stable")
        close = ranking.index[ranking["within_noise"]]
        best, *others = (name if isinstance(name, str) else " with ".join(name) for name in close)
        note(f"The most accurate is {best}. Within noise of it: {abridge(others) or 'none'}.")
