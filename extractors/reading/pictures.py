"""Turn a PIL image into what a viewer shows: upright, opaque, 8-bit sRGB."""

import os

from PIL import ExifTags, Image

from extractors.reading.levels import colour_to_8_bits, grey_to_8_bits
from extractors.reading.profiles import to_srgb
from extractors.reading.repairs import without_end_marker

MAX_PIXELS = 150_000_000
BACKGROUND = "white"

_TURN_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def check_size(width: int, height: int) -> None:
    """Refuse an image with no pixels, or with more than `MAX_PIXELS`."""
    if width * height == 0:
        raise ValueError(f"it has no pixels ({width} x {height})")
    if width * height > MAX_PIXELS:
        raise ValueError(
            f"too large ({width} x {height}), scale it down to the limit of {MAX_PIXELS:,} pixels"
        )


def loaded(picture: Image.Image) -> Image.Image:
    """Decode a picture that Pillow has only opened. Lost pixels are an error."""
    check_size(*picture.size)
    try:
        picture.load()  # the TIFF reader turns the picture, and drops the tag, as it loads
    except OSError:
        file = getattr(picture, "fp", None)
        if picture.format != "JPEG" or file is None:
            raise
        file.seek(0)
        if (whole := without_end_marker(file.read())) is None:
            raise
        return whole
    return picture


def upright_rgb(picture: Image.Image, managed: bool, file: str | os.PathLike[str]) -> Image.Image:
    """Convert a `loaded` picture, which came from `file`; give it back if nothing needs doing.

    Unless `managed`, its colour profile is ignored and 16-bit levels always run to 65,535.
    """
    turn = _turn(picture)
    if picture.mode.startswith(("I", "F")):
        picture = grey_to_8_bits(picture, managed)
    elif managed:
        picture = colour_to_8_bits(picture, file)
    if picture.has_transparency_data:
        foreground = picture.convert("LA" if picture.mode == "La" else "RGBA")
        rgb = Image.new("RGB", picture.size, BACKGROUND)
        rgb.paste(foreground, mask=foreground)
    else:
        rgb = picture if picture.mode == "RGB" else picture.convert("RGB")
    if managed:
        rgb = to_srgb(rgb, picture)
    return rgb if turn is None else rgb.transpose(turn)


def _turn(picture: Image.Image) -> Image.Transpose | None:
    # ImageOps.exif_transpose also rewrites the metadata, which can fail on a malformed tag.
    try:
        return _TURN_UPRIGHT.get(picture.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # damaged EXIF raises errors of many types; viewers show what is stored
        return None
