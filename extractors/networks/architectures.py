"""What timm needs to build a network, and the names and config files that say it."""

import difflib
import functools
import inspect
import json
import re
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import nn
lazy import timm
lazy from timm.models import build_model_with_cfg, load_model_config_from_hf

from extractors.runtime.repeatable import seeded

_SETTINGS = ("mean", "std", "interpolation", "input_size")
_HUB_SETTINGS = ("source", "hf_hub_id", "hf_hub_filename", "custom_load")
_MAX_ARGUMENT = 2**16


@dataclass(frozen=True)
class Architecture:
    """A network that timm's own code can build.

    Attributes
    ----------
    name : str
        In ``timm.list_models()``, with or without a tag.
    arguments : dict
        The ``model_args`` of a config.json.
    hub_name : str or None
        The ``hf-hub:`` name that it was asked for by, which enters its fingerprint.
    settings : dict
        Where the weights' config departs from timm's for ``name``.
    """

    name: str
    arguments: dict[str, Any] = field(default_factory=dict)
    hub_name: str | None = None
    settings: dict[str, Any] = field(default_factory=dict)

    def __hash__(self) -> int:
        return hash(self.name)

    def build(self, image_size: int, seed: int = 0, source: dict | None = None) -> nn.Module:
        """Create it without a classifier: random, or loaded from timm's config and ``source``."""
        options: dict[str, Any] = self.arguments | {"num_classes": 0}
        is_fixed = "img_size" in options or self.config().get("fixed_input_size")
        if is_fixed and not options.get("dynamic_img_size"):
            options["img_size"] = image_size
        with seeded(seed):
            network = timm.create_model(
                self.name,
                pretrained=source is not None,
                pretrained_cfg_overlay=self.settings | (source or {}),
                **options,
            )
        for key in ("state_dict", "file"):  # or pickles would hold them
            network.pretrained_cfg.pop(key, None)  # type: ignore[union-attr, operator]
        return network

    def config(self) -> dict[str, Any]:
        published = timm.get_pretrained_cfg(self.name)
        return (published.to_dict() if published else {}) | self.settings

    def identity(self) -> tuple[str, dict[str, Any]]:
        """The label and the arguments that enter a fingerprint."""
        label = (self.hub_name or self.name).partition(".")[0]
        arguments = {} if self.hub_name else self.arguments
        return label, {k: v for k, v in arguments.items() if not re.search("drop|^img_size", k)}

    def state(self) -> dict[str, Any]:
        if unsafe := unsafe_arguments(self.arguments):
            raise TypeError(
                f"A model file cannot hold the backbone's model_args {unsafe}. Use joblib.dump, "
                "and load only files that you trust."
            )
        return {"architecture": self.name, "arguments": self.arguments, "hub_name": self.hub_name}


def is_built_in(name: Any) -> bool:
    """Whether timm can build ``name`` from its own code, without asking a hub."""
    return isinstance(name, str) and not re.search(r"[:/\\]", name) and timm.is_model(name)


def unsafe_arguments(arguments: dict[str, Any]) -> list[str]:
    """Name those that are more than a layer's size, option or name."""

    def is_plain(value: Any, depth: int = 0) -> bool:
        if isinstance(value, list | tuple):
            return depth < 2 and len(value) <= 64 and all(is_plain(it, depth + 1) for it in value)
        if isinstance(value, str):
            return bool(re.fullmatch(r"\w*", value))
        return value is None or (isinstance(value, int | float) and abs(value) <= _MAX_ARGUMENT)

    return [key for key, value in arguments.items() if key in _reserved() or not is_plain(value)]


def _reserved() -> set[str]:
    """The arguments that steer timm's loading or kernels, rather than shape a network."""
    factories = (inspect.signature(it) for it in (timm.create_model, build_model_with_cfg))
    return {"attn_backend", "device", "dtype", "features_only", "num_classes", "pruned"}.union(
        *(factory.parameters for factory in factories)
    )


def resolve(name: str, file: Path | None) -> Architecture:
    """Interpret a backbone's name, given the file that its weights will come from."""
    kind, _, place = name.partition(":")
    if kind in ("hf-hub", "hf_hub"):
        return _from_hub(name, place)
    if kind == "local-dir":
        config = _read_config(Path(place).expanduser())
        if "architecture" not in config:
            raise ValueError(f"backbone={name!r} needs a folder with timm's config.json in it.")
        return _from_config(config["architecture"], config)
    family, _, tag = _checked_name(name).partition(".")
    if file is None:
        return Architecture(name)
    config = _read_config(file.parent)
    own_tag = config.get("pretrained_cfg", config).get("tag")
    if config.get("architecture") == family and (not tag or own_tag in (tag, None)):
        return _from_config(name, config)
    return Architecture(name if tag else _tagged(family, file))


def _checked_name(name: str) -> str:
    if not is_built_in(name):
        close = difflib.get_close_matches(name.partition(".")[0], timm.list_models(), n=3)
        hint = f"Did you mean {' or '.join(map(repr, close))}?" if close else ""
        if re.search(r"[:/\\]", name):
            hint = "Put 'hf-hub:' before a repository's name, or 'local-dir:' before a folder."
        raise ValueError(f"backbone={name!r} is not in timm.list_models(). {hint}")
    family, _, tag = name.partition(".")
    if tag and (known := _tagged_names(family)) and name not in known:
        raise ValueError(f"backbone={name!r} has an unknown tag. timm has {known[:8]}.")
    return name


def _tagged_names(family: str) -> list[str]:
    return timm.list_models(f"{family}.*", include_tags=True)


def _tagged(family: str, file: Path) -> str:
    """Add the tag that the file's path spells out, or say so if the default may be wrong."""
    names = _tagged_names(family)
    if spelt := [name for name in names if name in str(file)]:
        return max(spelt, key=len)
    configs = [Architecture(name).config() for name in [family, *names]]
    if len({(it.get("mean"), it.get("std")) for it in configs}) > 1:
        warnings.warn(
            f"The tags of {family!r} normalise pictures differently, and {file.name} does not say "
            f"which is its own. Assuming backbone='{family}.{configs[0].get('tag')}': name the "
            "tag, or put the weights' config.json beside them.",
            stacklevel=2,
        )
    return family


def _read_config(folder: Path) -> dict[str, Any]:
    file = folder / "config.json"
    try:
        config = json.loads(file.read_bytes()) if file.is_file() else {}
    except ValueError as error:
        raise ValueError(f"{file} is not valid JSON ({error}). Repair or remove it.") from error
    return config if isinstance(config, dict) else {}


def _from_config(name: str, config: dict[str, Any]) -> Architecture:
    own = config.get("pretrained_cfg", config)
    tagged = f"{name}.{own.get('tag')}"
    name = tagged if tagged in _tagged_names(_checked_name(name)) else name
    given = {key: own[key] for key in _SETTINGS if own.get(key) is not None}
    settings = {key: tuple(it) if isinstance(it, list) else it for key, it in given.items()}
    return Architecture(name, _shaping(config.get("model_args") or {}), None, settings)


@functools.cache
def _from_hub(name: str, repository: str) -> Architecture:
    try:
        config, family, arguments = load_model_config_from_hf(repository)
    except KeyError as error:
        raise ValueError(
            f"backbone={name!r} is not a timm model. Load it with its own library, and pass the "
            "module as the backbone."
        ) from error
    except Exception as error:  # the hub and its HTTP client each raise their own kinds
        raise OSError(
            f"The config.json of {name!r} could not be downloaded from the Hugging Face Hub. "
            "Download the repository elsewhere and pass backbone='local-dir:path/to/folder', or a "
            f"timm name and weights='path/to/file'. ({type(error).__name__}: {gist(error)})"
        ) from error
    settings = {key: config[key] for key in _SETTINGS if config.get(key) is not None}
    settings |= {key: config.get(key) for key in _HUB_SETTINGS}
    return Architecture(_checked_name(family), _shaping(arguments), name, settings)


def _shaping(arguments: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in arguments.items() if key not in _reserved()}


def gist(error: Exception) -> str:
    return " ".join(str(error).split())[:300]
