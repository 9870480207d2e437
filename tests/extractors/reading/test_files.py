"""Image files as cameras and editors write them decode like clean RGB."""

import io
import pickle
import struct
import threading
import zlib
from unittest.mock import Mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageFile

from extractors.reading import decoding
from extractors.reading.decoding import decode, decode_all, preview
from extractors.reading.images import UnreadableImagesError, as_images

# Four flat blocks: no flip or turn maps them onto themselves, and every format keeps them.
COLOURS = np.uint8([[[200, 60, 60], [60, 200, 60]], [[60, 60, 200], [180, 180, 90]]])
PIXELS = COLOURS.repeat(32, axis=0).repeat(48, axis=1)
GREY = PIXELS[..., 0]
# How a camera stores an upright picture under each EXIF orientation.
STORED = {
    1: PIXELS,
    2: PIXELS[:, ::-1],
    3: PIXELS[::-1, ::-1],
    4: PIXELS[::-1],
    5: PIXELS.swapaxes(0, 1),
    6: np.rot90(PIXELS),
    7: PIXELS[::-1, ::-1].swapaxes(0, 1),
    8: np.rot90(PIXELS, -1),
}


def square(image):
    return decode(as_images([image])[0], 16, "bilinear")


def assert_looks_like(image, pixels):
    assert np.abs(square(image).astype(int) - square(pixels)).mean() < 2.5


def save(path, pixels=PIXELS, **options):
    Image.fromarray(pixels).save(path, **options)
    return path


def save_truncated(path, **options):
    noise = np.random.default_rng(0).integers(0, 256, (96, 96, 3), dtype=np.uint8)
    data = save(path, noise, **options).read_bytes()
    path.write_bytes(data[: len(data) * 2 // 3])
    return path


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
@pytest.mark.parametrize("orientation", STORED)
def test_exif_orientation(tmp_path, orientation, suffix):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    path = save(tmp_path / f"a.{suffix}", STORED[orientation], exif=exif)

    assert_looks_like(path, PIXELS)
    with Image.open(path) as picture:
        assert_looks_like(picture, PIXELS)
        assert_looks_like(picture, PIXELS)  # the first call left it as it was
    small = preview(path, 48)
    assert (small.size, small.mode, dict(small.getexif())) == ((48, 32), "RGB", {})


@pytest.mark.parametrize(
    ("name", "mode", "file_format"),
    [
        ("cmyk.jpg", "CMYK", None),
        ("cmyk.tif", "CMYK", None),
        ("palette.png", "P", None),
        ("opaque.png", "RGBA", None),
        ("a.webp", "RGB", None),
        ("a.bmp", "RGB", None),
        ("a.gif", "P", None),
        ("a.jp2", "RGB", None),
        ("a.ppm", "RGB", None),
        ("A.JPG", "RGB", None),
        ("really a png.jpg", "RGB", "PNG"),
        ("mésange 雀.jpg", "RGB", None),
    ],
)
def test_formats_modes_and_names(tmp_path, name, mode, file_format):
    picture = Image.fromarray(PIXELS).convert(mode, palette=Image.Palette.ADAPTIVE)
    picture.save(tmp_path / name, file_format)
    assert_looks_like(tmp_path / name, PIXELS)


@pytest.mark.parametrize("mode", Image.MODES)
def test_every_pil_mode_gives_writable_rgb(mode):
    pixels = square(Image.new(mode, (6, 5)))
    assert (pixels.shape, pixels.dtype, pixels.flags.writeable) == ((16, 16, 3), np.uint8, True)


@pytest.mark.parametrize(
    ("mode", "colour", "options", "expected"),
    [
        ("RGBA", (255, 0, 0, 0), {}, 255),
        ("RGBA", (0, 0, 0, 128), {}, 127),
        ("LA", (0, 128), {}, 127),
        ("P", 0, {"transparency": 0}, 255),
        ("RGB", (1, 2, 3), {"transparency": (1, 2, 3)}, 255),
    ],
)
def test_transparency_is_composited_on_white(tmp_path, mode, colour, options, expected):
    Image.new(mode, (9, 9), colour).save(tmp_path / "a.png", **options)
    assert (square(tmp_path / "a.png") == expected).all()


@pytest.mark.parametrize(
    ("suffix", "dtype"), [("png", "<u2"), ("tif", "<u2"), ("tif", ">u2"), ("pgm", "<u2")]
)
def test_16_bit_grey_is_scaled_not_clipped(tmp_path, suffix, dtype):
    path = save(tmp_path / f"a.{suffix}", (GREY.astype(int) * 257).astype(dtype))
    np.testing.assert_array_equal(square(path), square(GREY))


def test_16_bit_tiff_where_white_is_zero(tmp_path):
    tags = {ExifTags.Base.PhotometricInterpretation: 0}
    path = save(tmp_path / "a.tif", GREY.astype(np.uint16) * 257, tiffinfo=tags)
    np.testing.assert_array_equal(square(path), square(255 - GREY))


def test_an_animation_gives_its_first_frame(tmp_path):
    later = [Image.new("RGB", (96, 64))]
    assert_looks_like(save(tmp_path / "a.gif", save_all=True, append_images=later), PIXELS)


@pytest.mark.parametrize("orientation", [1, 6])
def test_heic(tmp_path, orientation):
    pillow_heif = pytest.importorskip("pillow_heif")
    picture = Image.fromarray(STORED[orientation])
    exif = picture.getexif()
    exif[ExifTags.Base.Orientation] = orientation
    heif = pillow_heif.from_bytes("RGB", picture.size, picture.tobytes())
    heif.save(tmp_path / "a.heic", quality=95, exif=exif.tobytes())
    assert_looks_like(tmp_path / "a.heic", PIXELS)


def test_heic_names_the_missing_extra(tmp_path, monkeypatch):
    monkeypatch.setattr(decoding, "HeifImageFile", Mock(side_effect=ImportError))
    (tmp_path / "a.heic").write_bytes(b"\0\0\0\x18ftypheic\0\0\0\0mif1heic")
    with pytest.raises(UnreadableImagesError, match=r"a\.heic.*crckit\[heif\]"):
        square(tmp_path / "a.heic")


def test_50_megapixel_photo(tmp_path):
    Image.fromarray(GREY).resize((8688, 5792), Image.Resampling.NEAREST).save(tmp_path / "a.jpg")
    assert_looks_like(tmp_path / "a.jpg", GREY)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [12_500, 60_000])  # under, then over, Pillow's own limit
def test_too_many_pixels_are_refused_from_the_header(tmp_path, side):
    path = save(tmp_path / "huge.png")
    data = bytearray(path.read_bytes())
    data[16:24] = struct.pack(">II", side, side)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    path.write_bytes(data)
    with pytest.raises(UnreadableImagesError, match=r"huge\.png: too large.*150,000,000"):
        square(path)


def test_bad_files_are_named_in_one_error(tmp_path):
    good = save(tmp_path / "good.jpg")
    bad = [save_truncated(tmp_path / f"cut.{kind}") for kind in ("jpg", "png", "webp", "bmp")]
    bad += [save_truncated(tmp_path / "progressive.jpg", progressive=True)]
    for name, content in [("empty.jpg", b""), ("page.jpg", b"<html>Not found</html>")]:
        bad.append(tmp_path / name)
        bad[-1].write_bytes(content)
    settings = Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES

    squares = decode_all(as_images([good, bad[0], *[good] * 150, *bad[1:]]), 8, "bicubic")
    next(squares)
    with pytest.raises(UnreadableImagesError, match=r"7 image.*truncated") as caught:
        next(squares)

    message = str(pickle.loads(pickle.dumps(caught.value)))
    assert all(str(path) in message for path in bad)
    assert str(good) not in message
    assert settings == (Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES)


def test_truncated_files_behind_pil_images_are_all_named(tmp_path):
    a, b = save_truncated(tmp_path / "a.jpg"), save_truncated(tmp_path / "b.jpg")
    with (
        Image.open(a) as first,
        Image.open(b) as second,
        pytest.raises(UnreadableImagesError, match=r"a\.jpg.*b\.jpg"),
    ):
        as_images([first, second])


def test_an_error_for_many_bad_files_is_short(tmp_path):
    paths = [tmp_path / f"{number}.jpg" for number in range(1200)]
    with pytest.raises(FileNotFoundError, match=r"1,200 image.*0\.jpg.*1,190 more") as missing:
        as_images(paths)
    for path in paths:
        path.touch()
    with pytest.raises(UnreadableImagesError, match=r"1,200 image.*0\.jpg") as unreadable:
        list(decode_all(paths, 8, "box"))
    assert max(len(str(missing.value)), len(str(unreadable.value))) < 1800


@pytest.mark.parametrize(
    "options", [{}, {"progressive": True}, {"optimize": True}, {"restart_marker_blocks": 1}]
)
def test_a_jpeg_may_lose_its_end_marker_and_nothing_more(tmp_path, options):
    noise = np.random.default_rng(0).integers(0, 256, (20, 20, 3), dtype=np.uint8)
    path = save(tmp_path / "a.jpg", noise, quality=30, **options)
    content, expected = path.read_bytes(), square(path)

    for lost in (1, 2):
        path.write_bytes(content[:-lost])
        np.testing.assert_array_equal(square(path), expected)
        with Image.open(path) as picture:
            np.testing.assert_array_equal(square(picture), expected)
    for length in range(content.index(b"\xff\xda"), len(content) - 3):
        path.write_bytes(content[:length])
        with pytest.raises(UnreadableImagesError):
            square(path)


@pytest.mark.parametrize(("suffix", "lost"), [("png", 12), ("gif", 1)])
def test_other_end_markers(tmp_path, suffix, lost):
    path = save(tmp_path / f"a.{suffix}")
    path.write_bytes(path.read_bytes()[:-lost])
    assert_looks_like(path, PIXELS)


@pytest.mark.filterwarnings("ignore::UserWarning:PIL")
@pytest.mark.parametrize("file_format", ["JPEG", "PNG", "WEBP", "AVIF"])
@settings(max_examples=40)
@given(position=st.integers(0, 40), value=st.sampled_from([0, 2, 7, 255]))
def test_damaged_exif_never_loses_the_picture(tmp_path_factory, file_format, position, value):
    exif, file = Image.Exif(), io.BytesIO()
    exif[ExifTags.Base.XResolution], exif[ExifTags.Base.ResolutionUnit] = 72.0, 2
    content = bytearray(save(file, format=file_format, exif=exif).getvalue())
    content[content.index(b"MM\0*") + position] = value
    path = tmp_path_factory.getbasetemp() / "garbled"
    path.write_bytes(content)
    assert_looks_like(path, PIXELS)


def test_the_orientation_outlives_damage_to_another_tag(tmp_path):
    tags = struct.pack(">HHIH2xHHI4x", 274, 3, 1, 6, 282, 2, 1)  # the resolution is empty text
    path = save(
        tmp_path / "a.jpg", STORED[6], exif=b"Exif\0\0MM\0*\0\0\0\x08\0\2" + tags + bytes(4)
    )
    assert_looks_like(path, PIXELS)


def test_decode_all_keeps_the_order():
    images = as_images([np.full((5, 5), level, np.uint8) for level in range(256)])
    assert [pixels[0, 0, 0] for pixels in decode_all(images, 2, "nearest")] == list(range(256))


def test_decode_all_reads_a_bounded_way_ahead_and_leaves_no_threads(monkeypatch):
    calls = []
    monkeypatch.setattr(decoding, "decode", lambda *arguments: calls.append(arguments))
    threads = set(threading.enumerate())

    squares = decode_all(as_images([PIXELS]) * 10_000, 8, "bicubic")
    next(squares)
    squares.close()

    assert 1 <= len(calls) <= 129
    assert set(threading.enumerate()) <= threads


@pytest.mark.parametrize(
    ("size", "interpolation", "message"), [(8, "cubic", "bicubic"), (0, "box", "at least 1")]
)
def test_bad_settings_are_not_blamed_on_the_file(tmp_path, size, interpolation, message):
    with pytest.raises(ValueError, match=message) as caught:
        list(decode_all([save(tmp_path / "a.png")], size, interpolation))
    assert not isinstance(caught.value, UnreadableImagesError)
