"""Options that commands share, and the estimators that they describe."""

import ast
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import click

from crckit.base.registry import OURS, create

_EXTRACTOR_OPTIONS = ("backbone", "weights", "image_size", "cache", "device")
_HEAD_OPTIONS = ("max_epochs", "batch_size", "checkpoint")
_DEVICE_HELP = "auto, cpu, cuda or cuda:N."

HEAD_NAMES = f"{', '.join(OURS['heads'])}, or a plug-in's name"
EXISTING = click.Path(exists=True, path_type=Path)
NEW_FILE = click.Path(dir_okay=False, path_type=Path)


def _together(*options: Callable) -> Callable:
    def decorate(command: Callable) -> Callable:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


model_options = _together(
    click.option(
        "--extractor",
        default="regions",
        show_default=True,
        help=f"{', '.join(OURS['extractors'])}, or a plug-in's name.",
    ),
    click.option("--backbone", help="A timm name.  [default: DINOv2-S]"),
    click.option("--weights", metavar="FILE", help="The backbone's weights; 'none' for random."),
    click.option("--image-size", type=int, help="In pixels.  [default: 224]"),
    click.option("--epochs", "max_epochs", type=int, help="Of training.  [default: 8]"),
    click.option("--batch-size", type=int, help="Of training.  [default: 32]"),
    click.option("--cache", metavar="FOLDER", help="Keep features here for later runs."),
    click.option("--device", help=_DEVICE_HELP),
    click.option(
        "--set",
        "settings",
        multiple=True,
        metavar="NAME=VALUE",
        help="Any parameter of the head or the extractor, such as n_clusters=16. Repeatable.",
    ),
)
saved_model_options = _together(
    click.argument("model", type=EXISTING),
    click.option("--device", default="auto", help=_DEVICE_HELP),
)
output_options = _together(
    click.option(
        "--format",
        "style",
        type=click.Choice(["table", "csv", "json"]),
        help="[default: by the output's suffix, else table]",
    ),
    click.option("-o", "--output", type=NEW_FILE, help="Write to this file, not to stdout."),
)


def build(head_names: Iterable[str], fine_tune: bool | None, **options: Any) -> tuple[Any, list]:
    """Make the extractor and the heads. An option that applies to none of them is an error."""
    extractor = create("extractors", options["extractor"])
    heads = [create("heads", name) for name in head_names]
    given = {name: value for name, value in options.items() if value is not None}
    if given.get("weights", "").lower() == "none":
        given["weights"] = None
    if fine_tune is not None:
        _set("fine_tune", fine_tune, heads, required=fine_tune)
    for names, estimators in ((_EXTRACTOR_OPTIONS, [extractor]), (_HEAD_OPTIONS, heads)):
        for name in filter(given.__contains__, names):
            _set(name, given[name], estimators)
    for setting in options["settings"]:
        name, equals, text = setting.partition("=")
        if not equals:
            raise ValueError(f"--set takes NAME=VALUE; got {setting!r}.")
        is_for_heads = any(name in head.get_params() for head in heads)
        _set(name, _value(text), heads if is_for_heads else [extractor, *heads])
    return extractor, heads


def _set(name: str, value: Any, estimators: list[Any], required: bool = True) -> None:
    takers = [estimator for estimator in estimators if name in estimator.get_params()]
    if required and not takers:
        kinds = " or ".join(type(estimator).__name__ for estimator in estimators)
        raise ValueError(f"{name} is not a parameter of {kinds}.")
    for estimator in takers:
        estimator.set_params(**{name: value})


def _value(text: str) -> Any:
    try:
        return ast.literal_eval(text.title() if text in ("true", "false", "none") else text)
    except SyntaxError, ValueError:
        return text
