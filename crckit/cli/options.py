"""Options that commands share, and the estimators that they describe."""

import ast
import functools
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

from crckit.base.registry import OURS, create

type Change = tuple[str, Any, list[Any]]  # a parameter, its value, and the estimators it is for

_EXTRACTOR_OPTIONS = ("weights", "image_size", "cache", "device")
_HEAD_OPTIONS = ("max_epochs", "batch_size", "checkpoint")
_TABLE_OPTIONS = ("path_column", "label_column", "root", "split", "split_column")
_DEVICE_HELP = "auto, cpu, cuda, cuda:N or mps."

HEAD_NAMES = f"{', '.join(OURS['heads'])}, or a plug-in's name"
SUBFOLDERS = "subfolders"
EXISTING = click.Path(exists=True, path_type=Path)
NEW_FILE = click.Path(dir_okay=False, path_type=Path)


class Command(click.Command):
    """Refuse a repeated option that takes one value, where click would keep the last."""

    def parse_args(self, context: click.Context, arguments: list[str]) -> list[str]:
        *_, given = self.make_parser(context).parse_args(list(arguments))
        for option, count in Counter(given).items():
            if count > 1 and not option.multiple and not context.resilient_parsing:
                names = "/".join(option.opts + option.secondary_opts)
                raise click.UsageError(f"{names} takes one value, but was given {count} times.")
        return super().parse_args(context, arguments)


def _together(*options: Callable) -> Callable:
    def decorate(command: Callable) -> Callable:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def table_options(command: Callable) -> Callable:
    """Add the keywords of ``load_images``, which reach the command as one dict, ``table``."""

    @click.option("--path-column", metavar="NAME", help="Of a table; or its number from 1.")
    @click.option("--label-column", metavar="NAME", multiple=True, help="Repeat it for one-hot.")
    @click.option("--root", metavar="FOLDER", help="Where a table's pictures are.")
    @click.option("--split", metavar="NAME", multiple=True, help="The rows to keep. Repeatable.")
    @click.option("--split-column", metavar="NAME", help="The column that --split chooses by.")
    @functools.wraps(command)
    def gathered(**options: Any) -> Any:
        table = {name: options.pop(name) for name in _TABLE_OPTIONS}
        return command(table=table, **options)

    return gathered


def _model_options(extractor: str, several: bool = False, trains: bool = True) -> Callable:
    repeatable = " Repeatable." * several
    training = [
        click.option("--epochs", "max_epochs", type=int, help="Of training.  [default: 8]"),
        click.option("--batch-size", type=int, help="Of training.  [default: 32]"),
    ]
    return _together(
        click.option(
            "--extractor",
            multiple=several,
            default=[extractor] if several else extractor,
            show_default=True,
            help=f"{', '.join(OURS['extractors'])}, or a plug-in's name.{repeatable}",
        ),
        click.option(
            "--backbone", multiple=several, help=f"A timm name.{repeatable}  [default: DINOv2-S]"
        ),
        click.option(
            "--weights", metavar="FILE", help="The backbone's weights; 'none' for random."
        ),
        click.option("--image-size", type=int, help="In pixels.  [default: 224]"),
        *(training if trains else []),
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


model_options = _model_options("regions")
compared_model_options = _model_options("regions", several=True)
audit_options = _model_options("global", trains=False)
groups_option = click.option(
    "--groups",
    is_flag=False,
    flag_value=SUBFOLDERS,
    metavar="[COLUMN]",
    help="Photos that belong together, such as those of one individual: a table's column, or "
    "alone, the subfolders of each class.",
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


def build(head_names: Iterable[str], freeze: bool = False, **options: Any) -> tuple[Any, list]:
    """Make the extractor and the heads, which ``freeze`` keeps frozen unless an option tunes them.

    An option that applies to none of them is an error, and so are two that set one parameter.
    """
    backbones = [] if options.get("backbone") is None else [options["backbone"]]
    listed = options | {"extractor": [options["extractor"]], "backbone": backbones}
    extractors, heads = build_several(head_names, freeze, **listed)
    return next(iter(extractors.values())), heads


def build_several(
    head_names: Iterable[str], freeze: bool, **options: Any
) -> tuple[dict[str, Any], list]:
    """As :func:`build`, with each of the extractors on each of the backbones, by name."""
    named, changes = _extractors(options["extractor"], options["backbone"])
    extractors = list(named.values())
    heads = [create("heads", name) for name in head_names]
    given = {name: value for name, value in options.items() if value is not None}
    if given.get("weights", "").lower() == "none":
        given["weights"] = None
    if given.get("weights") and len({str(getattr(e, "backbone", "")) for e in extractors}) > 1:
        raise ValueError(
            "--weights is one network's file, but there are several backbones. Give each as "
            "--backbone local-dir:FOLDER."
        )
    changes += [(name, given[name], extractors) for name in _EXTRACTOR_OPTIONS if name in given]
    changes += [(name, given[name], heads) for name in _HEAD_OPTIONS if name in given]
    tunable = _takers("fine_tune", heads)
    for head in tunable if freeze else []:
        head.set_params(fine_tune=False)
    if given.get("fine_tune") or ("fine_tune" in given and tunable):
        changes.append(("fine_tune", given["fine_tune"], heads))
    for setting in options["settings"]:
        name, equals, text = setting.partition("=")
        if not equals:
            raise ValueError(f"--set takes NAME=VALUE; got {setting!r}.")
        changes.append((name, _value(text), _takers(name, heads) or [*extractors, *heads]))
    _apply(changes)
    return named, heads


def _extractors(kinds: list[str], backbones: list[str]) -> tuple[dict[str, Any], list[Change]]:
    """An extractor with a backbone of its own, such as xception, appears once."""
    named: dict[str, Any] = {}
    changes: list[Change] = []
    for kind in kinds:
        if not backbones or not _takers("backbone", [create("extractors", kind)]):
            named[kind] = create("extractors", kind)
            continue
        for backbone in backbones:
            name = backbone if len(kinds) == 1 else f"{kind}/{backbone}"
            named[name] = create("extractors", kind)
            changes.append(("backbone", backbone, [named[name]]))
    _apply(changes or [("backbone", backbone, list(named.values())) for backbone in backbones])
    return named, changes


def _apply(changes: list[Change]) -> None:
    values: dict[tuple[int, str], Any] = {}
    for name, value, estimators in changes:
        if not (takers := _takers(name, estimators)):
            kinds = " or ".join(type(estimator).__name__ for estimator in estimators)
            raise ValueError(f"{name} is not a parameter of {kinds}.")
        for estimator in takers:
            if (earlier := values.setdefault((id(estimator), name), value)) != value:
                raise ValueError(f"{name} is given as both {earlier!r} and {value!r}. Keep one.")
            estimator.set_params(**{name: value})


def _takers(name: str, estimators: list[Any]) -> list[Any]:
    return [estimator for estimator in estimators if name in estimator.get_params()]


def _value(text: str) -> Any:
    with suppress(SyntaxError, ValueError):
        return ast.literal_eval(text.title() if text in ("true", "false", "none") else text)
    return text
