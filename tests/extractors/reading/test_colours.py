"""Colour profiles and deep pixels, against the formulas that define them."""

import struct
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageCms

from extractors.reading.decoding import decode, decode_all, preview
from extractors.reading.images import UnreadableImagesError, as_images, digest
from extractors.reading.profiles import to_srgb

GREY = np.arange(256, dtype=np.uint8).reshape(16, 16)
PIXELS = np.dstack([GREY, GREY.T, 255 - GREY])
SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
SRGB_PRIMARIES = [(0.4361, 0.2225, 0.0139), (0.3851, 0.7169, 0.0971), (0.1431, 0.0606, 0.7141)]
D50 = (0.9642, 1, 0.8249)


def fixed(*values):
    return np.rint(np.array(values) * 2**16).astype(">i4").tobytes()


def profile(kind, space, connection, tags):
    """Assemble a version 2 ICC profile."""
    table, data = len(tags).to_bytes(4), b""
    for name, value in tags.items():
        table += name + (132 + 12 * len(tags) + len(data)).to_bytes(4) + len(value).to_bytes(4)
        data += value
    header = bytearray(128)
    header[:4] = (128 + len(table + data)).to_bytes(4)
    header[8], header[12:24], header[36:40] = 2, kind + space + connection, b"acsp"
    header[68:80] = fixed(*D50)
    return bytes(header) + table + data


def linear_rgb():
    """Linear light, with sRGB's red and green primaries exchanged."""
    green, red, blue = (b"XYZ \0\0\0\0" + fixed(*primary) for primary in SRGB_PRIMARIES)
    curves = dict.fromkeys([b"rTRC", b"gTRC", b"bTRC"], b"curv" + bytes(8))
    return profile(
        b"mntr", b"RGB ", b"XYZ ", {b"rXYZ": red, b"gXYZ": green, b"bXYZ": blue} | curves
    )


def linear_grey():
    return profile(b"mntr", b"GRAY", b"XYZ ", {b"kTRC": b"curv" + bytes(8)})


def grey_press():
    """A press on which any mixture of inks without black has a lightness of 50."""
    ramp, grid = bytes(range(256)), bytes([128, 128, 128, 0, 128, 128]) * 8
    table = b"mft1\0\0\0\0\4\3\2\0" + fixed(*np.eye(3).ravel()) + ramp * 4 + grid + ramp * 3
    return profile(b"scnr", b"CMYK", b"Lab ", {b"A2B0": table})


def encoded(linear):
    light = linear / 255
    return 255 * np.where(light <= 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)


def seen(image, managed=True):
    (pixels,) = decode_all(as_images([image]), 16, "nearest", managed)
    return pixels.astype(int)


def save(path, pixels, mode=None, **options):
    Image.fromarray(pixels).convert(mode or Image.fromarray(pixels).mode).save(path, **options)
    return path


def both_ways(path, managed=True):
    """The pixels of a file, which a PIL image of it must give too, however often it is passed."""
    with Image.open(path) as picture:
        for _ in range(2):
            np.testing.assert_array_equal(seen(picture, managed), seen(path, managed))
    return seen(path, managed)


@pytest.mark.parametrize(
    ("name", "mode"), [("a.png", "RGB"), ("a.png", "RGBA"), ("a.png", "P"), ("a.tif", "RGB")]
)
def test_an_rgb_profile_is_applied(tmp_path, name, mode):
    path = save(tmp_path / name, PIXELS, mode, icc_profile=linear_rgb())
    stored = both_ways(path, managed=False)

    np.testing.assert_array_equal(stored, Image.fromarray(PIXELS).convert(mode).convert("RGB"))
    np.testing.assert_allclose(both_ways(path), encoded(stored[..., [1, 0, 2]]), atol=2)
    np.testing.assert_array_equal(preview(path, 16), seen(path))


@pytest.mark.parametrize(
    ("levels", "mode"), [(GREY, "L"), (GREY, "LA"), (GREY.astype(np.uint16) * 256 + 9, None)]
)
def test_a_grey_profile_is_applied(tmp_path, levels, mode):
    path = save(tmp_path / "a.png", levels, mode, icc_profile=linear_grey())
    np.testing.assert_allclose(both_ways(path), encoded(np.dstack([GREY] * 3)), atol=1)


@pytest.mark.parametrize("suffix", ["jpg", "tif"])
def test_a_cmyk_profile_is_applied(tmp_path, suffix):
    path = save(tmp_path / f"a.{suffix}", PIXELS, "CMYK", icc_profile=grey_press())
    np.testing.assert_allclose(both_ways(path), encoded(np.float64(255 * 0.1842)), atol=2)


@pytest.mark.parametrize(
    ("mode", "content"),
    [("L", linear_rgb()), ("RGB", linear_grey()), ("RGB", grey_press()), ("CMYK", SRGB)],
    ids=["rgb on grey", "grey on rgb", "cmyk on rgb", "rgb on cmyk"],
)
def test_a_profile_for_another_mode_is_ignored(tmp_path, mode, content):
    path = save(tmp_path / "a.tif", PIXELS, mode, icc_profile=content)
    np.testing.assert_array_equal(both_ways(path), seen(path, managed=False))


@pytest.mark.parametrize("length", [5, 128, 240])
def test_a_damaged_profile_is_ignored_and_reported(tmp_path, length):
    path = save(tmp_path / "a.png", PIXELS, icc_profile=linear_rgb()[:length])
    with pytest.warns(UserWarning, match="damaged colour profile"):
        np.testing.assert_array_equal(both_ways(path), PIXELS)


def test_srgb_is_not_converted():
    picture = Image.fromarray(PIXELS)
    picture.info["icc_profile"] = SRGB
    assert to_srgb(picture, picture) is picture


def test_digests_differ_if_either_conversion_does():
    tagged = Image.fromarray(PIXELS)
    tagged.info["icc_profile"] = linear_rgb()
    images = as_images([tagged, PIXELS, seen(tagged).astype(np.uint8)])
    assert len(set(map(digest, images))) == 3


@pytest.mark.parametrize("bits", [8, 10, 12, 14])
@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_a_sensors_bits_in_a_16_bit_file(tmp_path, suffix, bits):
    levels = GREY.astype(np.uint16) << (bits - 8)
    path = save(tmp_path / f"a.{suffix}", levels)

    with pytest.warns(UserWarning, match=f"as {bits}-bit"):
        np.testing.assert_array_equal(both_ways(path)[..., 0], GREY)
    np.testing.assert_array_equal(seen(path, managed=False)[..., 0], levels >> 8)


@given(st.integers(256, 2**16 - 1))
@pytest.mark.filterwarnings("ignore:Read a 16-bit")
def test_deep_levels_keep_their_order_and_ignore_their_neighbours(peak):
    levels = np.linspace(0, peak, 256).astype(np.uint16).reshape(16, 16)
    image, _ = as_images([levels, np.full((5, 5), 2**16 - 1, np.uint16)])
    grey = decode(image, 16, "nearest")[..., 0].ravel().astype(int)

    assert (np.diff(grey) >= 0).all() and grey[-1] >= 64
    assert [image] == as_images([levels])
    np.testing.assert_array_equal(seen(levels, managed=False)[..., 0], levels >> 8)


@pytest.mark.filterwarnings("error")
def test_a_dark_picture_stays_dark_where_the_file_shows_its_range(tmp_path):
    dark = (GREY // 8).astype(np.uint16)
    widened = save(tmp_path / "a.png", dark * 257)
    stated = save(tmp_path / "a.tif", dark * 16, tiffinfo={ExifTags.Base.MaxSampleValue: 4095})
    for path in (widened, stated):
        np.testing.assert_array_equal(both_ways(path)[..., 0], dark)


def save_48_bits(path, levels):
    if path.suffix == ".tif":  # a grey TIFF of three times the width, relabelled
        content = save(path, levels.reshape(16, 48), tiffinfo={277: 1}).read_bytes()
        for tag, kind, old, new in [(256, 4, 48, 16), (262, 3, 1, 2), (277, 3, 1, 3)]:
            entries = (struct.pack("<HHII", tag, kind, 1, value) for value in (old, new))
            content = content.replace(*entries)
    else:
        rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in levels)
        header = struct.pack(">IIBB3x", 16, 16, 16, 2)
        content = b"\x89PNG\r\n\x1a\n"
        for chunk in (b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND"):
            content += (len(chunk) - 4).to_bytes(4) + chunk + zlib.crc32(chunk).to_bytes(4)
    path.write_bytes(content)
    return path


@pytest.mark.parametrize("bits", [8, 12])
@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_a_sensors_bits_in_a_16_bit_colour_file(tmp_path, suffix, bits):
    levels = PIXELS.astype(np.uint16) << (bits - 8)
    path = save_48_bits(tmp_path / f"a.{suffix}", levels)

    with pytest.warns(UserWarning, match=f"as {bits}-bit"):
        np.testing.assert_array_equal(both_ways(path), PIXELS)
    np.testing.assert_array_equal(seen(path, managed=False), levels >> 8)


def test_a_nearly_black_16_bit_ppm_is_refused(tmp_path):
    (tmp_path / "a.ppm").write_bytes(b"P6 16 16 65535 " + PIXELS.astype(">u2").tobytes())
    with pytest.raises(UnreadableImagesError, match="16-bit but nearly black"):
        seen(tmp_path / "a.ppm")


@pytest.mark.parametrize("scale", [1 / 255, 1, 257])
@pytest.mark.filterwarnings("error")
def test_float_tiffs(tmp_path, scale):
    path = save(tmp_path / "a.tif", GREY * np.float32(scale))
    np.testing.assert_array_equal(both_ways(path)[..., 0], GREY)


@pytest.mark.parametrize(("low", "high"), [(0, 2.5), (-40, 200), (0, 1e6), (0, np.nan)])
def test_floats_of_no_known_range_are_refused(tmp_path, low, high):
    path = save(tmp_path / "a.tif", np.float32([[low, high]]))
    with pytest.raises(UnreadableImagesError, match=r"ambiguous range|NaN"):
        seen(path)
