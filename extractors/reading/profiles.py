"""Convert from a picture's embedded ICC profile to sRGB, which backbones were trained on."""

import io
import warnings
from functools import lru_cache

import numpy as np
from PIL import Image, ImageCms

_MODES = {"RGB ": "RGB", "GRAY": "L", "CMYK": "CMYK"}  # by a profile's colour space
_PROBE_LEVELS = np.arange(0, 256, 15, dtype=np.uint8)


def to_srgb(rgb: Image.Image, source: Image.Image) -> Image.Image:
    """Correct `rgb`, the plain conversion of `source`; give `rgb` itself if it is right already."""
    profile = source.info.get("icc_profile")
    if not profile or not isinstance(profile, bytes) or source.mode == "LAB":
        return rgb
    is_grey = Image.getmodebase(source.mode) == "L" and not source.mode.startswith("P")
    mode = "CMYK" if source.mode == "CMYK" else "L" if is_grey else "RGB"
    try:
        transform = _transform(profile, mode)
    except (OSError, ValueError) as error:
        warnings.warn(
            f"Ignored a damaged colour profile ({error}), and read the picture as sRGB.",
            stacklevel=1,
        )
        return rgb
    if transform is None:
        return rgb
    if is_grey:  # a table of the 256 levels
        return rgb.point(_table(transform))
    return transform.apply(source if mode == "CMYK" else rgb)


@lru_cache(maxsize=32)
def _transform(content: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Give None for sRGB, and for a profile left over from another mode, which viewers ignore."""
    profile = ImageCms.ImageCmsProfile(io.BytesIO(content))
    if _MODES.get(profile.profile.xcolor_space) != mode:
        return None
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB"))
    # LittleCMS's shortcut is coarse in the shadows of a grey profile.
    flags = ImageCms.Flags.NOOPTIMIZE if mode == "L" else ImageCms.Flags.NONE
    transform = ImageCms.ImageCmsTransform(profile, srgb, mode, "RGB", flags=flags)
    if mode == "CMYK":
        return transform
    colours = np.stack(np.meshgrid(*[_PROBE_LEVELS] * 3), axis=-1).reshape(1, -1, 3)
    probe = Image.fromarray(colours).convert(mode)
    change = np.asarray(transform.apply(probe), int) - np.asarray(probe.convert("RGB"))
    return transform if np.abs(change).max() > 1 else None


def _table(transform: ImageCms.ImageCmsTransform) -> list[int]:
    levels = Image.frombytes("L", (256, 1), bytes(range(256)))
    return np.asarray(transform.apply(levels))[0].T.ravel().tolist()
