"""Write a file whole or not at all."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def replacing(path: Path, durable: bool = True) -> Iterator[Path]:
    """Give a temporary path to write, which becomes ``path`` if the block finishes.

    A ``durable`` file reaches the disk first, so that a power cut cannot leave it empty.
    """
    partial = path.with_name(f".partial-{uuid.uuid4().hex}{path.suffix}")
    try:
        yield partial
        if durable:
            with partial.open("rb+") as file:
                os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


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
