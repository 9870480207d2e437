"""Bounded stores of decoded images and frozen features, keyed on content.

Folds scan the images in order, so a full store that dropped its least recently used entry would
never hit. A full store keeps what it holds, and drops only entries that have gone out of use.
"""

import functools
import threading
import time
import warnings
import zlib
from collections import OrderedDict
from contextlib import suppress
from os import PathLike
from pathlib import Path
from typing import Literal

import safetensors.torch
from torch import Tensor

from extractors.runtime.files import remove_abandoned, replacing
from extractors.runtime.memory import host_memory

type Kind = Literal["whole", "cells", "pixels"]
type CacheOption = str | PathLike[str] | None

# Each kind has its own budget, so that large maps never crowd out the small whole-image vectors.
MEMORY_BUDGETS: dict[Kind, int] = {"whole": 2**30, "cells": 4 * 2**30, "pixels": 2 * 2**30}
FOLDER_BUDGETS: dict[Kind, int] = {"whole": 4 * 2**30, "cells": 20 * 2**30, "pixels": 8 * 2**30}
MEMORY_IDLE_SECONDS = 10 * 60
FOLDER_IDLE_SECONDS = 7 * 24 * 3600


class Store:
    """Tensors by key. This base holds nothing, which is what ``cache=None`` means."""

    def get(self, key: str) -> Tensor | None:
        """Give the entry, which the caller must not change, or None."""
        return None

    def put(self, key: str, value: Tensor) -> None:
        """Keep a copy of ``value`` if there is room."""


class MemoryStore(Store):
    def __init__(self, budget: int) -> None:
        self.budget = budget
        self.size = 0
        self._entries: OrderedDict[str, tuple[float, Tensor]] = OrderedDict()  # oldest use first
        self._lock = threading.Lock()

    def get(self, key: str) -> Tensor | None:
        with self._lock:
            if key not in self._entries:
                return None
            _, value = self._entries.pop(key)
            self._entries[key] = time.monotonic(), value
            return value

    def put(self, key: str, value: Tensor) -> None:
        with self._lock:
            if key in self._entries:
                return
            now = time.monotonic()
            while not self._has_room(value.nbytes):
                oldest = next(iter(self._entries.values()), None)
                if oldest is None or now - oldest[0] < MEMORY_IDLE_SECONDS:
                    return
                self.size -= self._entries.popitem(last=False)[1][1].nbytes
            self._entries[key] = now, value.clone()
            self.size += value.nbytes

    def _has_room(self, n_bytes: int) -> bool:
        if self.size + n_bytes <= self.budget / 16:
            return True
        free, total = host_memory()  # each worker of a search has a budget of its own
        return self.size + n_bytes <= self.budget and free > total / 4


class FolderStore(Store):
    """A file for each entry: safetensors, then a checksum. Atomic renames spare writers a lock."""

    def __init__(self, folder: Path, budget: int) -> None:
        self.folder = folder
        self.budget = budget
        self._size = 0
        self._offered_since_count = budget
        self._has_warned = False

    def get(self, key: str) -> Tensor | None:
        """A damaged entry is a miss, and is then written again."""
        with suppress(OSError):
            entry = (self.folder / f"{key}.entry").read_bytes()
            if entry[-4:] == _checksum(key, content := entry[:-4]):
                return safetensors.torch.load(content)["value"]
        return None

    def put(self, key: str, value: Tensor) -> None:
        content = safetensors.torch.save({"value": value.contiguous()})
        try:
            self._write(self.folder / f"{key}.entry", content + _checksum(key, content))
        except OSError as error:
            # Windows will not replace an entry that another process has written and is reading.
            if not self._has_warned and self.get(key) is None:
                self._has_warned = True
                message = f"Going on without adding to the cache in {self.folder}: {error}"
                warnings.warn(message, stacklevel=2)

    def _write(self, file: Path, entry: bytes) -> None:
        if self._offered_since_count >= self.budget / 64:  # other processes write here too
            self._count_and_tidy()
        self._offered_since_count += len(entry)
        if self._size + len(entry) > self.budget:
            return
        self.folder.mkdir(parents=True, exist_ok=True)
        with replacing(file, durable=False) as partial:
            partial.write_bytes(entry)
        self._size += len(entry)

    def _count_and_tidy(self) -> None:
        remove_abandoned(self.folder)
        files = []
        for file in self.folder.glob("*.entry"):
            with suppress(OSError):
                status = file.stat()
                files.append((status.st_mtime, status.st_size, file))
        self._size, self._offered_since_count = sum(size for _, size, _ in files), 0
        for written, size, file in sorted(files):
            if self._size <= 0.9 * self.budget or time.time() - written < FOLDER_IDLE_SECONDS:
                break
            with suppress(OSError):
                file.unlink(missing_ok=True)
                self._size -= size


def _checksum(key: str, content: bytes) -> bytes:
    return zlib.crc32(content, zlib.crc32(key.encode())).to_bytes(4)


def resolve_cache(cache: object) -> Path | Literal["memory"] | None:
    """Check a ``cache`` parameter, and make a folder absolute."""
    if cache is None:
        return None
    if cache == "memory":
        return "memory"
    if not isinstance(cache, str | PathLike):
        raise TypeError(f"cache must be 'memory', a folder or None, got {cache!r}.")
    folder = Path(cache).expanduser().absolute()
    if folder.is_file():
        raise NotADirectoryError(f"cache={str(cache)!r} is a file; give a folder.")
    return folder


@functools.cache
def open_store(cache: Path | Literal["memory"] | None, kind: Kind) -> Store:
    """Give this process's one store of ``kind`` for a resolved ``cache``."""
    if cache is None:
        return Store()
    if cache == "memory":
        return MemoryStore(MEMORY_BUDGETS[kind])
    return FolderStore(cache / kind, FOLDER_BUDGETS[kind])


def clear_cache() -> None:
    """Free the decoded images and features that ``cache="memory"`` holds in this process."""
    open_store.cache_clear()
