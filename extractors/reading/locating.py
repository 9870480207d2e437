"""Find the pictures that a table names: with or without a suffix, beside it or in a subfolder."""

import os
import re
import unicodedata
from collections import Counter, defaultdict
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from extractors.reading.images import IMAGE_SUFFIXES
from extractors.reading.messages import abridge
from extractors.reading.splits import split_of

_SEARCH_DEPTH = 3


class Pictures:
    """The pictures under ``root``. A folder is listed once, and only if it is needed."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._listings: dict[Path, dict[str, list[str]]] = {}

    def has_id(self, cell: str) -> bool:
        """Whether a cell ends in a picture's name without its suffix."""
        return _composed(re.split(r"[/\\]", cell)[-1]) in self._stems

    def locate(self, cells: list[str], split: str | None) -> list[Path]:
        """Give each cell's file, or else the path at which it is missing.

        Subfolders are searched only if nothing is where the table says. Among several that hold
        the same names, one that is named after `split` wins.
        """
        names = list(map(_portable, cells))
        found = {name: {self.root: files} for name in names if (files := self._at(self.root, name))}
        if not found:
            found = self._search(set(names), split)
        counts = Counter(folder for places in found.values() for folder in places)
        home = max(counts, key=counts.__getitem__, default=self.root)
        paths = []
        for name in names:
            files = [file for files in found.get(name, {}).values() for file in files]
            if len(files) > 1:
                raise ValueError(
                    f"{name!r} could be any of {abridge(files)}; give the pictures' folder as "
                    "root= (--root), or write whole paths in the table"
                )
            paths.append(Path(os.path.normpath(files[0] if files else home / name)))
        return paths

    def _search(self, names: set[str], split: str | None) -> dict[str, dict[Path, list[Path]]]:
        by_first_part = defaultdict(list)
        for name in names:
            by_first_part[_composed(name.partition("/")[0])].append(name)
        holdings: dict[Path, dict[str, list[Path]]] = defaultdict(dict)
        for folder in self._folders:
            for first in filter(by_first_part.__contains__, self._listing(folder)):
                for name in by_first_part[first]:
                    if files := self._at(folder, name):
                        holdings[folder][name] = files
        splits = {folder: split_of(str(folder.relative_to(self.root))) for folder in holdings}
        named = [folder for folder in holdings if split and splits[folder] == split]
        # Validation photos often lie among the training ones, but test photos are numbered anew.
        folders = named or [
            folder
            for folder, own in splits.items()
            if not (split and own and "test" in (split, own))
        ]
        # A folder that holds most of the names is a rival: it may be the right one, a file short.
        likely = [folder for folder in folders if 2 * len(holdings[folder]) > len(names)]
        is_covered = any(len(holdings[folder]) == len(names) for folder in likely)
        found: dict[str, dict[Path, list[Path]]] = defaultdict(dict)
        for folder in likely if is_covered else folders:
            for name, files in holdings[folder].items():
                found[name][folder] = files
        return found

    def _at(self, folder: Path, name: str) -> list[Path]:
        path = folder / name
        if os.path.isfile(path):  # noqa: PTH113
            return [path]
        # macOS stores an accent apart from its letter, where a keyboard gives the two as one.
        for form in ("NFC", "NFD"):
            parent = (folder / unicodedata.normalize(form, name)).parent
            entries = self._listing(parent).get(_composed(path.name), [])
            if files := [parent / entry for entry in entries if is_image_name(entry)]:
                return files
        return []

    def _listing(self, folder: Path) -> dict[str, list[str]]:
        """Give a folder's entries by their names, and its pictures by their stems too."""
        if folder not in self._listings:
            listing = self._listings[folder] = defaultdict(list)
            with suppress(OSError):
                for entry in sorted(os.listdir(folder)):  # noqa: PTH208
                    listing[_composed(entry)].append(entry)
                    if is_image_name(entry):
                        listing[_composed(entry.rpartition(".")[0])].append(entry)
        return self._listings[folder]

    @cached_property
    def _folders(self) -> list[Path]:
        by_real_path: dict[Path, Path] = {}
        for folder, subfolders, _ in os.walk(self.root, followlinks=True):
            path = Path(folder)
            is_new = by_real_path.setdefault(path.resolve(), path) == path
            goes_on = is_new and len(path.relative_to(self.root).parts) < _SEARCH_DEPTH
            subfolders[:] = sorted(name for name in subfolders if goes_on and name[0] != ".")
        return list(by_real_path.values())

    @cached_property
    def _stems(self) -> set[str]:
        names = (name for folder in self._folders for name in self._listing(folder))
        return {name.rpartition(".")[0] for name in names if is_image_name(name)}


def is_image_name(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def _composed(name: str) -> str:
    return unicodedata.normalize("NFC", name)


def _portable(cell: str) -> str:
    if os.name != "nt" and re.match(r"[A-Za-z]:[\\/]|\\\\", cell):
        raise ValueError(
            f"{cell!r:.200} is a path on a Windows drive, which this computer lacks; "
            "make the paths relative to the table"
        )
    typed = os.path.expanduser(cell.replace("\\", "/"))  # noqa: PTH111
    return os.path.normpath(typed).replace(os.sep, "/")
