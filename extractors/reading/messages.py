"""Put users' names into messages, plots and tables."""

import re
from collections.abc import Iterable

# What a terminal obeys or XML forbids, the marks that reverse text, and undecodable bytes.
_UNSAFE = re.compile(
    r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]",
)
_MOST_ITEMS = 10
_MOST_CHARACTERS = 1200
_LONGEST_ITEM = 400


def printable(value: object, keep_bytes: bool = False) -> str:
    r"""Write control characters as escapes, such as ``\x1b``.

    With `keep_bytes`, the letters of a file name that is not UTF-8 stay, so that it still opens.
    """

    def escape(found: re.Match[str]) -> str:
        is_kept = keep_bytes and "\udca0" <= found[0] <= "\udcff"
        return found[0] if is_kept else ascii(found[0])[1:-1]

    return _UNSAFE.sub(escape, str(value))


def abridge(items: Iterable[object], separator: str = ", ") -> str:
    """List the first few items, and count the rest."""
    items, half = list(items), _LONGEST_ITEM // 2
    shown: list[str] = []
    for text in map(printable, items[:_MOST_ITEMS]):
        if sum(map(len, shown)) < _MOST_CHARACTERS:
            shown.append(text if len(text) <= _LONGEST_ITEM else f"{text[:half]}…{text[-half:]}")
    rest = len(items) - len(shown)
    return separator.join(shown) + (f" and {rest:,} more" if rest else "")
