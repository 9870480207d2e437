"""Declare an estimator's parameter once: its default, its type and what it does."""

import dataclasses
import inspect
import textwrap
from typing import Any, dataclass_transform

_SECTIONS_AFTER = ("Attributes", "Examples")


def parameter(kind: str, text: str, *, default: Any) -> Any:
    """A dataclass field that brings its entry to the docstring of every class that has it."""
    return dataclasses.field(default=default, metadata={"kind": kind, "text": text})


def same_as(owner: type, name: str, /, *, default: Any = dataclasses.MISSING) -> Any:
    """A parameter that means what ``owner``'s does, perhaps with another ``default``."""
    (field,) = [field for field in dataclasses.fields(owner) if field.name == name]
    default = field.default if default is dataclasses.MISSING else default
    return parameter(**field.metadata, default=default)


def documented[T: type](cls: T) -> T:
    """Give a dataclass's docstring a numpydoc list of all its parameters, its own ones first."""
    places = {
        name: place
        for place, owner in reversed(list(enumerate(cls.__mro__)))
        for name in vars(owner).get("__dataclass_fields__", {})
        if name in vars(owner)
    }
    lines = ["Parameters", "----------"]
    for field in sorted(dataclasses.fields(cls), key=lambda field: places[field.name]):
        lines.append(f"{field.name} : {field.metadata['kind']}, default={field.default!r}")
        lines += [f"    {line}" for line in textwrap.wrap(field.metadata["text"], 76)]
    blocks = inspect.cleandoc(cls.__doc__ or "").split("\n\n")
    later = [i for i, block in enumerate(blocks) if block.startswith(_SECTIONS_AFTER)]
    blocks.insert(min(later, default=len(blocks)), "\n".join(lines))
    cls.__doc__ = "\n\n".join(blocks)
    return cls


@dataclass_transform(eq_default=False, kw_only_default=True)
def estimator[T: type](cls: T) -> T:
    """Make a class's fields its keyword parameters, and document them."""
    dataclasses.dataclass(cls, kw_only=True, eq=False, repr=False)
    return documented(cls)
