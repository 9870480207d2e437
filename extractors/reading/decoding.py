"""Decode validated images to upright RGB pixels of the size that a backbone takes."""

from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from functools import cache
from pathlib import Path
from typing import BinaryIO

import joblib
import numpy as np
from PIL import Image, UnidentifiedImageError
lazy from pillow_heif import HeifImageFile

from extractors.reading.images import (
    MAX_PIXELS,
    ImageSource,
    Snapshot,
    UnreadableImagesError,
    check_size,
    unreadable_error,
    upright_rgb,
)

_FORMATS = ("JPEG", "PNG", "TIFF", "WEBP", "BMP", "GIF", "AVIF", "JPEG2000", "PPM")
_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")
_FILTERS = {resampling.name.lower(): resampling for resampling in Image.Resampling}
_DRAFT_MARGIN = 1.5  # leaves the last of the shrinking to the filter that was asked for
_REDUCING_GAP = 3.0  # from 3 up, Pillow's two-step resize matches the slow one by eye
_MAX_THREADS = 16  # each may hold a full-size picture
_READ_AHEAD = 128


class _DecodeError(UnreadableImagesError):
    """One file's failure, which keeps its reason apart for a joint report."""

    reason: str


def decode(image: ImageSource, size: int, interpolation: str) -> np.ndarray:
    """Squash the whole upright picture to a square.

    Parameters
    ----------
    image : ImageSource
        An item from `as_images`.
    size : int
        Side of the square, in pixels.
    interpolation : {"nearest", "bilinear", "bicubic", "box", "hamming", "lanczos"}
        Resampling filter, by timm's name.

    Returns
    -------
    ndarray of shape (size, size, 3)
        Writable uint8 RGB. Transparent areas are white.

    Raises
    ------
    UnreadableImagesError
        If the file is damaged, too large or in an unknown format.
    """
    if interpolation not in _FILTERS:
        raise ValueError(f"interpolation must be one of {list(_FILTERS)}, got {interpolation!r}.")
    picture = _read(image, size)
    square = picture.resize((size, size), _FILTERS[interpolation], reducing_gap=_REDUCING_GAP)
    return np.array(square)


def decode_all(
    images: Sequence[ImageSource], size: int, interpolation: str
) -> Iterator[np.ndarray]:
    """Decode images in threads, a bounded number ahead of the caller.

    Parameters
    ----------
    images : sequence of ImageSource
        Items from `as_images`.
    size, interpolation
        As for `decode`.

    Yields
    ------
    ndarray of shape (size, size, 3)
        What `decode` gives for each image, in order.

    Raises
    ------
    UnreadableImagesError
        At the first bad file, after trying the rest so as to name them all.
    """
    failures: list[tuple[ImageSource, str]] = []
    with closing(_run_ahead(lambda image: decode(image, size, interpolation), images)) as jobs:
        for image, job in zip(images, jobs, strict=True):
            try:
                pixels = job.result()
            except _DecodeError as error:
                failures.append((image, error.reason))
            if not failures:
                yield pixels
    if failures:
        raise unreadable_error(failures)


def preview(image: ImageSource, max_side: int) -> Image.Image:
    """Make a small upright copy of a picture, for plots and reports.

    Parameters
    ----------
    image : ImageSource
        An item from `as_images`.
    max_side : int
        Most pixels on the longer side. A smaller picture is not enlarged.

    Returns
    -------
    PIL.Image.Image
        RGB in the original proportions, without metadata.
    """
    picture = _read(image, max_side)
    picture.thumbnail((max_side, max_side), Image.Resampling.LANCZOS)
    # A fresh image, since a stale orientation tag would make a viewer turn it again.
    return Image.frombytes("RGB", picture.size, picture.tobytes())


def _run_ahead(
    work: Callable[[ImageSource], np.ndarray], images: Sequence[ImageSource]
) -> Generator[Future[np.ndarray]]:
    pool = ThreadPoolExecutor(min(joblib.cpu_count(), _MAX_THREADS), "decode")
    pending: deque[Future[np.ndarray]] = deque()
    try:
        for image in images:
            pending.append(pool.submit(work, image))
            if len(pending) > _READ_AHEAD:
                yield pending.popleft()
        yield from pending
    finally:
        pool.shutdown(cancel_futures=True)


def _read(image: ImageSource, side: int) -> Image.Image:
    """Read upright RGB; a JPEG may come already shrunk, but to no less than `side`."""
    if side < 1:
        raise ValueError(f"The image size must be at least 1 pixel, got {side!r}.")
    if isinstance(image, Snapshot):
        return Image.frombytes("RGB", image.size, image.rgb)
    try:
        return _read_file(image, side)
    except MemoryError:
        raise
    except Exception as error:  # on damaged data, Pillow's readers raise errors of many types
        reason = _reason(error)
        failure = _DecodeError(*unreadable_error([(image, reason)]).args)
        failure.reason = reason
        raise failure from error


def _read_file(path: Path, side: int) -> Image.Image:
    with path.open("rb") as file:
        picture = _open(file)
        check_size(*picture.size)  # before a draft hides the true size
        if picture.format in ("JPEG", "MPO"):
            least = round(side * _DRAFT_MARGIN)
            picture.draft(None, (least, least))
        return upright_rgb(picture)


def _open(file: BinaryIO) -> Image.Image:
    try:
        return Image.open(file, formats=_installed_formats())
    except UnidentifiedImageError:
        file.seek(8)
        if file.read(4) not in _HEIF_BRANDS:
            raise
    file.seek(0)
    try:
        return HeifImageFile(file)  # directly, as registering it would change Pillow for everyone
    except ImportError as error:
        raise ValueError('HEIC needs an extra: pip install "crckit[heif]"') from error


@cache
def _installed_formats() -> tuple[str, ...]:
    Image.init()
    return tuple(name for name in _FORMATS if name in Image.OPEN)


def _reason(error: Exception) -> str:
    if isinstance(error, UnidentifiedImageError):
        return "empty, damaged or not in a supported image format"
    if isinstance(error, Image.DecompressionBombError):
        limit = min(MAX_PIXELS, 2 * (Image.MAX_IMAGE_PIXELS or MAX_PIXELS))
        return f"too large, scale it down to the limit of {limit:,} pixels"
    return getattr(error, "strerror", None) or " ".join(str(error).split()) or type(error).__name__
