"""Bring floats, and integers of more than 8 bits, to levels from 0 to 255."""

import os
import re
import sys
import warnings

import numpy as np
from PIL import ExifTags, Image

_FLOAT_SLACK = 1e-3  # rounding can push a value just past 0 or 1
_LEAST_FLOAT_PEAK = 16  # floats that peak lower may as well be 0 to 1 with highlights
_SENSOR_BITS = (8, 10, 12, 14, 16)
_OTHER_BYTE = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}


def array_to_8_bits(pixels: np.ndarray, managed: bool) -> np.ndarray:
    """Scale an array by its type. Unless `managed`, ``uint16`` always runs to 65,535."""
    if pixels.dtype == np.uint8:
        return pixels
    low, high = pixels.min(), pixels.max()
    if not np.isfinite([low, high]).all():
        raise ValueError("it holds NaN or infinite values")
    if pixels.dtype.kind in "bf":
        if low < -_FLOAT_SLACK or high > 1 + _FLOAT_SLACK:
            raise ValueError(
                f"floats from {low:g} to {high:g} have an ambiguous range; scale them to lie in "
                "0 to 1 (divide 0 to 255 by 255), without normalising, or use uint8"
            )
        return np.rint(pixels.astype(np.float32) * 255).astype(np.uint8)
    is_16_bit = pixels.dtype.name == "uint16"
    if is_16_bit and high > 255:
        return _top_byte(pixels, _bits_in_use(pixels) if managed else 16)
    # A uint16 image that stays under 256 is either nearly black or 8-bit values in a wide type.
    if low < 0 or high > (0 if is_16_bit else 255):
        raise ValueError(
            f"{pixels.dtype.name} values from {low} to {high} have an ambiguous range; "
            "use uint8, or floats in 0 to 1"
        )
    return pixels.astype(np.uint8)


def grey_to_8_bits(picture: Image.Image, managed: bool) -> Image.Image:
    """Scale a picture of mode I or F, where Pillow's own conversion clips it at 255."""
    levels = np.asarray(picture)
    low, high = levels.min(), levels.max()
    # Pillow leaves 12-bit and white-is-zero TIFFs as they are stored.
    tags = getattr(picture, "tag_v2", {})
    if picture.mode == "F" and low >= -0.5 and _LEAST_FLOAT_PEAK <= high < 2**16 - 0.5:
        levels = np.rint(levels).astype(np.int32)
        grey = _top_byte(levels, 8 if levels.max() < 256 else _bits_in_use(levels, picture))
    elif picture.mode.startswith("I;16"):
        (bits, *_) = tags.get(ExifTags.Base.BitsPerSample, (16,))
        grey = _top_byte(levels, _bits_in_use(levels, picture) if managed and bits == 16 else bits)
    elif picture.mode == "I" and low >= 0 and 255 < high < 2**16:
        grey = _top_byte(levels, _bits_in_use(levels, picture) if managed else 16)
    else:
        grey = array_to_8_bits(levels, managed)
    white_is_zero = tags.get(ExifTags.Base.PhotometricInterpretation) == 0
    return _like(picture, 255 - grey if white_is_zero else grey)


def colour_to_8_bits(picture: Image.Image, file: str | os.PathLike[str]) -> Image.Image:
    """Rescale a dark picture from a 16-bit colour `file`, of which Pillow keeps the high bytes."""
    if picture.format not in ("PNG", "TIFF", "PPM") or picture.mode not in ("RGB", "RGBA"):
        return picture
    try:
        again = Image.open(file)
    except OSError:  # a picture that was never a file, or is no longer
        return picture
    with again:
        layout = str(again.tile[:1] and again.tile[0].args)
        if again.size != picture.size or not re.search(r";16|'RGB', 65535", layout):
            return picture
        pixels = np.array(picture)
        if pixels[..., :3].max() >= 64:
            return picture
        is_planar = getattr(again, "tag_v2", {}).get(ExifTags.Base.PlanarConfiguration) == 2
        if is_planar or not re.search("RGB[AX]?;16", layout):
            raise ValueError("it is 16-bit but nearly black, so its range is unclear; use 8 bits")
        # Read in the opposite byte order, the same file gives its low bytes.
        again.tile = [tile._replace(args=_swap_bytes(tile.args)) for tile in again.tile]
        levels = pixels[..., :3].astype(np.uint16) << 8 | np.asarray(again)[..., :3]
    pixels[..., :3] = _top_byte(levels, _bits_in_use(levels, picture))
    return _like(picture, pixels)


def _swap_bytes(arguments: str | tuple | None) -> tuple:
    mode, *rest = arguments if isinstance(arguments, tuple) else (arguments,)
    return (mode[:-1] + _OTHER_BYTE[mode[-1]], *rest)


def _bits_in_use(levels: np.ndarray, picture: Image.Image | None = None) -> int:
    """Give the depth of a sensor's values in 16-bit storage, and warn if it is an assumption."""
    stated = np.max(getattr(picture, "tag_v2", {}).get(ExifTags.Base.MaxSampleValue, 0))
    is_stated = levels.max() <= stated < 2**16 - 1
    bits = next(bits for bits in _SENSOR_BITS if (stated if is_stated else levels.max()) < 2**bits)
    if is_stated or bits == 16:
        return bits
    # A colour profile describes the whole range, and so do 8-bit levels that were widened.
    has_profile = picture is not None and picture.info.get("icc_profile")
    if has_profile or not (levels % 257).any() or not (levels % 256).any():
        return 16
    warnings.warn(
        f"Read a 16-bit picture as {bits}-bit data, because its values stay under {2**bits:,}. If "
        "it is only dark, or brightness must compare between pictures, scale them to 8 bits first.",
        stacklevel=1,
    )
    return bits


def _top_byte(levels: np.ndarray, bits: int) -> np.ndarray:
    return (levels >> (bits - 8)).astype(np.uint8)


def _like(picture: Image.Image, pixels: np.ndarray) -> Image.Image:
    result = Image.fromarray(pixels)
    result.info["icc_profile"] = picture.info.get("icc_profile")
    return result
