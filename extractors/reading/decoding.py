"""Decode validated images to upright RGB pixels of the size that a backbone takes."""

import io
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from functools import cache
from pathlib import Path
from typing import BinaryIO

import joblib
import numpy as np
from PIL import Image, UnidentifiedImageError
lazy from pillow_heif import HeifImageFile

from extractors.reading.images import ImageSource, Snapshot, UnreadableImagesError, unreadable_error
from extractors.reading.pictures import MAX_PIXELS, check_size, loaded, upright_rgb
from extractors.reading.repairs import past_metadata

_FORMATS = ("JPEG", "PNG", "TIFF", "WEBP", "BMP", "GIF", "AVIF", "JPEG2000", "PPM")
_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")
_FILTERS = {resampling.name.lower(): resampling for resampling in Image.Resampling}
_DRAFT_MARGIN = 1.5  # leaves the last of the shrinking to the filter that was asked for
REDUCING_GAP = 3.0  # from 3 up, Pillow's two-step resize matches the slow one by eye
_MAX_THREADS = 16  # each may hold a full-size picture
_READ_AHEAD = 128
_MAX_REPAIRED_BYTES = 2**27  # a film that is named like a photo is not read whole


class _DecodeError(UnreadableImagesError):
    """One file's failure, which keeps its reason apart for a joint report."""

    reason: str


def decode(
    image: ImageSource, size: int, interpolation: str, managed_colours: bool = True
) -> np.ndarray:
    """Squash the whole upright picture to a square.

    Parameters
    ----------
    image : ImageSource
        An item from `as_images`.
    size : int
        Side of the square, in pixels.
    interpolation : {"nearest", "bilinear", "bicubic", "box", "hamming", "lanczos"}
        Resampling filter, by timm's name.
    managed_colours : bool, default=True
        Apply colour profiles, and scale 16-bit pictures by the bits that they use. False ignores
        profiles and divides by 65,535, for models that were fitted on such pixels.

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
    picture = _read(image, size, managed_colours)
    square = picture.resize((size, size), _FILTERS[interpolation], reducing_gap=REDUCING_GAP)
    return np.array(square)


def decode_all(
    images: Sequence[ImageSource], size: int, interpolation: str, managed_colours: bool = True
) -> Iterator[np.ndarray]:
    """Decode images in threads, a bounded number ahead of the caller.

    Parameters
    ----------
    images : sequence of ImageSource
        Items from `as_images`.
    size, interpolation, managed_colours
        As for `decode`.

    Yields
    ------
    ndarray of shape (size, size, 3)
        What `decode` gives for each image, in order.

    Raises
    ------
    UnreadableImagesError
        At the first bad file, after trying the rest so as to count them.
    """
    failures = []
    with closing(decode_each(images, size, interpolation, managed_colours)) as results:
        for image, result in zip(images, results, strict=True):
            if isinstance(result, str):
                failures.append((image, result))
            elif not failures:
                yield result
    if failures:
        raise unreadable_error(failures)


def decode_each(
    images: Sequence[ImageSource], size: int, interpolation: str, managed_colours: bool = True
) -> Generator[np.ndarray | str]:
    """Like `decode_all`, but yield the reason in place of a bad file's pixels, and carry on."""

    def attempt(image: ImageSource) -> np.ndarray | str:
        try:
            return decode(image, size, interpolation, managed_colours)
        except _DecodeError as error:
            return error.reason

    pool = ThreadPoolExecutor(min(joblib.cpu_count(), _MAX_THREADS), "decode")
    pending: deque[Future[np.ndarray | str]] = deque()
    try:
        for image in images:
            pending.append(pool.submit(attempt, image))
            if len(pending) > _READ_AHEAD:
                yield pending.popleft().result()
        yield from (job.result() for job in pending)
    finally:
        pool.shutdown(cancel_futures=True)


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
    picture = _read(image, max_side, managed=True)
    picture.thumbnail((max_side, max_side), Image.Resampling.LANCZOS)
    # A fresh image, since a stale orientation tag would make a viewer turn it again.
    return Image.frombytes("RGB", picture.size, picture.tobytes())


def _read(image: ImageSource, side: int, managed: bool) -> Image.Image:
    """Read upright RGB; a JPEG may come already shrunk, but to no less than `side`."""
    if side < 1:
        raise ValueError(f"The image size must be at least 1 pixel, got {side!r}.")
    if isinstance(image, Snapshot):
        return Image.frombytes(
            "RGB", image.size, image.rgb if managed else image.unmanaged or image.rgb
        )
    try:
        return _read_file(image, side, managed)
    except MemoryError:
        raise
    except Exception as error:  # on damaged data, Pillow's readers raise errors of many types
        reason = _reason(error)
        failure = _DecodeError(*unreadable_error([(image, reason)]).args)
        failure.reason = reason
        raise failure from error


def _read_file(path: Path, side: int, managed: bool) -> Image.Image:
    with path.open("rb") as file:
        picture = _open(file)
        check_size(*picture.size)  # before a draft hides the true size
        if picture.format in ("JPEG", "MPO"):
            least = round(side * _DRAFT_MARGIN)
            picture.draft(None, (least, least))
        return upright_rgb(loaded(picture), managed, path)


def _open(file: BinaryIO) -> Image.Image:
    with suppress(UnidentifiedImageError, ValueError):
        return Image.open(file, formats=_installed_formats())
    file.seek(0)
    content = file.read(_MAX_REPAIRED_BYTES)
    if content[8:12] not in _HEIF_BRANDS:
        return Image.open(io.BytesIO(past_metadata(content)), formats=_installed_formats())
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
