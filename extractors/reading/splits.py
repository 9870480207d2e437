"""Recognise the names of a data set's splits, so that they never pass for classes."""

import re
from collections import defaultdict
from collections.abc import Iterable

_WORD = re.compile(
    r"(?<![a-z])(train|test|val|dev|eval|hold ?out|unlabell?ed)"
    r"(ing|id|idation|uation|val)?(set|data|images|imgs)?(?![a-z])"
)
_FILLER = re.compile(
    r"\b(images?|imgs?|photos?|pics|pictures|data(set)?|set|split|public|private|final|stg|[abv])\b"
)


def split_of(name: str) -> str | None:
    """Give the split that a name mentions: ``"val"`` for ``Validation_2017``."""
    found = _WORD.search(_words(name))
    return found[1] if found else None


def is_split(name: str) -> bool:
    """Whether a name is that of a split, and no more: ``test1``, but not ``test tube``."""
    return _pattern(name) == "/"


def splits_among(names: Iterable[str]) -> list[str]:
    """Find the folder names that are splits: a lone "train" may be the vehicle."""
    names = list(names)
    mentions = list(filter(split_of, names))
    by_pattern = defaultdict(list)
    for name in mentions:
        by_pattern[_pattern(name)].append(name)
    groups = list(by_pattern.values())
    if mentions == names or any(is_split(name) and split_of(name) != "train" for name in mentions):
        groups.append(mentions)
    return next((group for group in groups if len(set(map(split_of, group))) > 1), [])


def _words(name: str) -> str:
    return re.sub(r"[\W\d_]+|(?<=[a-z])(?=[A-Z])", " ", name).lower()


def _pattern(name: str) -> str:
    return "".join(_FILLER.sub("", _WORD.sub("/", _words(name))).split())
