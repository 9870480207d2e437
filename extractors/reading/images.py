"""Turn the containers that people keep images in into a list of validated sources."""

import hashlib
import os
import time
from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from extractors.reading.levels import array_to_8_bits
from extractors.reading.messages import abridge
from extractors.reading.pictures import check_size, loaded, upright_rgb

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".tif", ".tiff", ".webp", ".bmp", ".gif"),
    *(".heic", ".heif", ".hif", ".avif", ".jp2", ".ppm", ".pgm", ".pbm", ".pnm"),
)

_CHANNEL_COUNTS = (1, 3, 4)
_SETTLE_NS = 3 * 10**9  # the coarsest file clock, FAT's, ticks every two seconds


@dataclass(frozen=True)
class Snapshot:
    """An immutable copy of an in-memory image, as upright 8-bit RGB.

    ``unmanaged`` holds the pixels for ``managed_colours=False``, where they differ.
    """

    size: tuple[int, int]
    rgb: bytes = field(repr=False)
    unmanaged: bytes | None = field(default=None, repr=False)

    @cached_property
    def digest(self) -> str:
        """Hash of the size and of both sets of pixels."""
        hasher = hashlib.sha256(repr(self.size).encode())
        hasher.update(self.rgb)
        hasher.update(self.unmanaged or b"")
        return hasher.hexdigest()


ImageSource = Path | Snapshot


class UnreadableImagesError(ValueError):
    """Some images are damaged, too large or in an unknown format; the message names the first."""


def as_images(X: object) -> list[ImageSource]:
    """Validate a collection of images, without opening any file.

    Parameters
    ----------
    X : list, array, tensor, Series or one-column DataFrame
        Paths, PIL images, or pixel arrays with their channels first, last or absent.

    Returns
    -------
    list of ImageSource
        Absolute paths and copies of pixels, which later changes to `X` do not reach.

    Raises
    ------
    FileNotFoundError
        If files are missing.
    ValueError
        If `X` is not a collection of images, or a layout or a range is ambiguous.
    """
    images: list[ImageSource] = []
    unreadable = []
    for position, entry in enumerate(_entries(X)):
        try:
            images.append(_as_image(entry))
        except (OSError, ValueError) as error:
            # PIL opens files lazily, so their damage only shows here.
            if not getattr(entry, "filename", None) or not isinstance(entry, Image.Image):
                raise ValueError(f"X[{position}] is not a usable image: {error}.") from error
            unreadable.append((entry.filename, str(error)))  # type: ignore[attr-defined]
    if unreadable:
        raise unreadable_error(unreadable)
    if not images:
        raise ValueError("X is empty: pass at least one image.")
    require_files(image for image in images if isinstance(image, Path))
    return images


def is_one_image(value: object) -> bool:
    """Whether ``value`` is a single path or PIL image."""
    return isinstance(value, str | os.PathLike | Image.Image)


def digest(image: ImageSource) -> str:
    """Hash an image's content, for use as a cache key.

    Parameters
    ----------
    image : ImageSource
        An item from `as_images`.

    Returns
    -------
    str
        SHA-256, in hexadecimal, of a file's bytes or of a snapshot's pixels.
    """
    if isinstance(image, Snapshot):
        return image.digest
    stat = image.stat()
    # A second write within one tick of the file clock would leave the same timestamps.
    if time.time_ns() - max(stat.st_mtime_ns, stat.st_ctime_ns) < _SETTLE_NS:
        return _hash_file(image)
    return _hash_settled_file(image, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino)


def require_files(paths: Iterable[Path], way_out: str = "Correct these paths") -> None:
    """Raise one error for all the paths that are not files."""
    absent = [path for path in dict.fromkeys(paths) if not os.path.isfile(path)]  # noqa: PTH113
    if folders := [path for path in absent if os.path.isdir(path)]:  # noqa: PTH112
        raise ValueError(
            f"Expected image files, got folders: {abridge(folders)}. "
            "load_images(folder) lists the images and labels in a folder of classes."
        )
    if absent:
        raise FileNotFoundError(
            f"{len(absent):,} image file(s) not found: {abridge(absent)}. "
            f"{way_out} or leave them out."
        )


def unreadable_error(failures: Iterable[tuple[object, str]]) -> UnreadableImagesError:
    """Build one error for (image, reason) pairs."""
    lines = [f"{image}: {reason}" for image, reason in dict.fromkeys(failures)]
    return UnreadableImagesError(
        f"Cannot read {len(lines):,} image(s): {abridge(lines, '; ')}. "
        "Replace them or leave them out."
    )


def _entries(X: Any) -> Iterable[Any]:
    """Split a container into one entry per image."""
    if isinstance(X, str | os.PathLike):
        raise ValueError(
            f"X must be a list of images, got the single path {os.fspath(X)!r}. Pass [path] for "
            "one image, or use images, labels = load_images(path) for a folder or a table."
        )
    if isinstance(X, Image.Image):
        raise ValueError("X must be a list of images, got a single PIL image. Pass [image].")
    if isinstance(X, Set | Mapping):
        raise ValueError(
            f"X must be a list of images in the order of their labels, got a {type(X).__name__}."
        )
    if hasattr(X, "shape"):
        return _array_entries(X)
    if isinstance(X, Iterable) and not isinstance(X, bytes):
        return X
    if hasattr(X, "__array__"):
        return _array_entries(np.asarray(X))
    raise ValueError(f"X must be a list of paths, PIL images or arrays, got {type(X).__name__}.")


def _array_entries(X: Any) -> Iterable[Any]:
    shape = tuple(X.shape)
    if not shape:
        raise ValueError(f"X must be a list of images, got the single value {X!r}.")
    if len(shape) == 2 and shape[1] != 1 and shape[0] > 0:
        raise ValueError(
            f"X has shape {shape}, like a table or a 2-D feature matrix, but images are needed. "
            "Pass the one column that holds the paths, give features straight to a classifier, "
            "or pass [image] for one greyscale image."
        )
    # (1, height, width) is one greyscale image on either reading.
    if len(shape) == 3 and (shape[2] in _CHANNEL_COUNTS or shape[0] in (3, 4)):
        raise ValueError(
            f"X has shape {shape}, which is ambiguous: a single image, or {shape[0]} greyscale "
            "images. Pass [X] for a single image, or X[..., None] for greyscale images."
        )
    return _to_numpy(X)


def _as_image(entry: Any) -> ImageSource:
    if hasattr(entry, "as_py"):  # an item of a pyarrow column
        entry = entry.as_py()
    is_row = isinstance(entry, list | tuple) or getattr(entry, "ndim", None) == 1
    if is_row and len(entry) == 1:
        (entry,) = entry
    if isinstance(entry, Snapshot):
        return entry
    if isinstance(entry, str | os.PathLike):
        if not os.fspath(entry).strip():
            raise ValueError("the path is empty; drop the rows that have no image")
        return Path(os.path.expanduser(entry)).absolute()  # noqa: PTH111
    if isinstance(entry, Image.Image):
        picture, file = loaded(entry), getattr(entry, "filename", "")
        managed, plain = (upright_rgb(picture, managed, file) for managed in (True, False))
    else:
        pixels = _checked_pixels(entry)
        managed = plain = _array_to_picture(pixels, managed=True)
        if pixels.dtype.name == "uint16":
            plain = _array_to_picture(pixels, managed=False)
    rgb = managed.tobytes()
    unmanaged = rgb if plain is managed else plain.tobytes()
    return Snapshot(managed.size, rgb, None if unmanaged == rgb else unmanaged)


def _array_to_picture(pixels: np.ndarray, managed: bool) -> Image.Image:
    levels = array_to_8_bits(pixels, managed)
    return upright_rgb(Image.fromarray(levels), managed, "")


def _checked_pixels(entry: Any) -> np.ndarray:
    pixels = _to_numpy(entry)
    if pixels.ndim == 0:
        raise ValueError(
            f"expected a path, a PIL image or an array of pixels, got {entry!r:.60}; "
            "drop the rows whose image is missing"
        )
    if pixels.ndim not in (2, 3) or pixels.dtype.kind not in "buif":
        raise ValueError(
            f"expected a path or a 2-D or 3-D array of pixels, got {pixels.dtype} values of shape "
            f"{pixels.shape}; X holds one image per item, with no labels or features"
        )
    if pixels.ndim == 3:
        pixels = _channels_last(pixels)
    check_size(pixels.shape[1], pixels.shape[0])
    return pixels


def _channels_last(pixels: np.ndarray) -> np.ndarray:
    first, last = pixels.shape[0] in _CHANNEL_COUNTS, pixels.shape[2] in _CHANNEL_COUNTS
    if first and last:
        raise ValueError(
            f"shape {pixels.shape} is ambiguous, as the channels could be first or last; "
            "pass a PIL image"
        )
    if not first and not last:
        raise ValueError(f"shape {pixels.shape} has no first or last axis of 1, 3 or 4 channels")
    if first:
        pixels = np.moveaxis(pixels, 0, 2)
    return pixels[..., 0] if pixels.shape[2] == 1 else pixels


def _to_numpy(values: Any) -> np.ndarray:
    if hasattr(values, "detach"):  # a torch tensor, perhaps on a GPU or in bfloat16
        values = values.detach().cpu()
        values = values.float() if values.is_floating_point() else values
    return np.asarray(values)


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@lru_cache(maxsize=200_000)
def _hash_settled_file(path: Path, *stat_identity: int) -> str:
    return _hash_file(path)
