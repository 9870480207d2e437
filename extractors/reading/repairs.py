"""Open files whose pixels are whole, but whose metadata or end marker is not."""

import io
import re
import zlib
from collections.abc import Iterator

from PIL import Image

_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_PNG_METADATA = (b"eXIf", b"iCCP", b"iTXt", b"tEXt", b"zTXt")
_START = b"\xff\xd8"
_JFIF_72_DPI = b"\xff\xe0\0\x10JFIF\0\x01\x01\x01\0\x48\0\x48\0\0"
_FILLER_BYTES = 4096  # enough to get past the blocks that lie beyond the picture's edge
_END = b"\xff\xd9"
_START_OF_SCAN = b"\xff\xda"
# A scan's header: its length, its components, its first and last coefficient, and the lowest bit.
_SCAN = re.compile(rb"\xff\xda\0(?:\x08\x01.{2}|\x0a\x02.{4}|\x0c\x03.{6}|\x0e\x04.{8})...", re.S)


def past_metadata(content: bytes) -> bytes:
    """Change a file so that damaged metadata does not stop Pillow from opening it."""
    if content.startswith(_START):  # given a resolution, Pillow does not look for one in the EXIF
        return _START + _JFIF_72_DPI + content.removeprefix(_START)
    if content.startswith(_PNG_SIGNATURE):
        return _PNG_SIGNATURE + b"".join(_sound_chunks(content))
    if content[4:11] == b"ftypavi":  # AVIF keeps its orientation elsewhere
        return content.replace(b"Exif", b"skip", 1)
    return content


def _sound_chunks(png: bytes) -> Iterator[bytes]:
    start = len(_PNG_SIGNATURE)
    while start < len(png):
        chunk = png[start : start + 12 + int.from_bytes(png[start : start + 4])]
        if chunk[4:8] not in _PNG_METADATA or zlib.crc32(chunk[4:-4]) == int.from_bytes(chunk[-4:]):
            yield chunk
        start += len(chunk)


def without_end_marker(content: bytes) -> Image.Image | None:
    """Decode a JPEG whose data just stops, or give None if any of the picture is missing.

    A decoder makes up whatever an early end marker leaves out. So two kinds of filler go before
    the marker: if the pictures agree, no pixel came from the filler.
    """
    content = content.removesuffix(b"\xff")
    pictures = []
    for filler, first in ((b"\x49", 0), (b"\xb6", 4)):
        # Restart markers lead the decoder into the filler if the data stops just before one.
        ending = b"".join(
            filler * _FILLER_BYTES + bytes([0xFF, 0xD0 + (first + n) % 8]) for n in range(8)
        )
        file = io.BytesIO(content + ending + _END)
        pictures.append(Image.open(file, formats=["JPEG"]))
        first_scan = content.rfind(_START_OF_SCAN, 0, file.tell())  # past any thumbnail
    # A progressive file can also stop between two scans.
    scans = _SCAN.findall(content, first_scan)
    finished = sum(scan[4] * (scan[-2] - scan[-3] + 1) for scan in scans if scan[-1] % 16 == 0)
    one, other = pictures
    is_whole = finished >= 64 * len(one.getbands()) and one.tobytes() == other.tobytes()
    return one if is_whole else None
