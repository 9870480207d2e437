"""Write a file whole or not at all."""

import os
import shutil
import socket
import time
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

_HOST = f"{zlib.crc32(socket.gethostname().encode()):08x}"
_ABANDONED_SECONDS = 24 * 3600  # for writers on other machines, which cannot be asked


@contextmanager
def replacing(path: Path, durable: bool = True) -> Iterator[Path]:
    """Give a temporary path to write, which becomes ``path`` if the block finishes.

    A file that is replaced keeps its permissions. A ``durable`` one reaches the disk first, so
    that a power cut cannot leave it empty, and clears up after writers that were killed.
    """
    partial = path.with_name(f".partial-{_HOST}-{os.getpid()}-{uuid.uuid4().hex}{path.suffix}")
    try:
        if durable:
            remove_abandoned(path.parent)
        partial.touch(0o600 if path.exists() else 0o666)
        yield partial
        if durable:
            with partial.open("rb+") as file:
                os.fsync(file.fileno())
        with suppress(OSError):  # it is new, or its file system has no permissions
            shutil.copymode(path, partial)
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error
    finally:
        with suppress(OSError):
            partial.unlink()


def remove_abandoned(folder: Path) -> None:
    """Delete the temporary files of :func:`replacing` whose writers are gone."""
    for file in folder.glob(f".partial-*{'[0-9a-f]' * 32}*"):
        with suppress(OSError, ValueError):
            is_ours = file.name.startswith(f".partial-{_HOST}-")
            has_died = is_ours and not psutil.pid_exists(int(file.name.split("-")[2]))
            if has_died or time.time() - file.stat().st_mtime > _ABANDONED_SECONDS:
                file.unlink()


def writable_path(path: str | os.PathLike[str]) -> Path:
    """Check, before any work, that a file can be written at ``path``. A link is followed."""
    file = Path(path).expanduser().resolve()
    if file.exists() and not file.is_file():
        raise IsADirectoryError(f"{path} is a folder or a device. Give a file name.")
    if not file.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: there is no folder {file.parent}.")
    if not os.access(file.parent, os.W_OK):
        raise PermissionError(f"Cannot write {path}: {file.parent} is read-only.")
    return file
