"""What the self-contained HTML pages share."""

import base64
import io
from os import PathLike
from pathlib import Path
from typing import Any

import jinja2

from extractors.reading.decoding import preview
from extractors.reading.images import ImageSource
from extractors.reading.messages import printable
from extractors.runtime.files import replacing, writable_path

_THUMBNAIL_SIDE = 320


def check_page_name(path: str | PathLike[str]) -> None:
    if (suffix := Path(path).suffix.lower()) not in ("", ".html", ".htm"):
        raise ValueError(f"The report is a web page, not {suffix}. Name it .html.")


def page_path(path: str | PathLike[str], images: list[ImageSource]) -> Path:
    """Check, before any work, that a page can be written and would replace no photo."""
    file = writable_path(path)
    if file.exists() and any(isinstance(image, Path) and file.samefile(image) for image in images):
        raise ValueError(f"{path} is one of the photos. Write the report to another file.")
    return file


def write_page(file: Path, template: str, **values: Any) -> None:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("crckit.evaluation", "."),
        autoescape=True,
        # A macro gives markup, whose values have been through here already.
        finalize=lambda value: value if hasattr(value, "__html__") else printable(value),
        trim_blocks=True,
        lstrip_blocks=True,
    )
    page = templates.get_template(template).render(values)
    with replacing(file) as partial:
        partial.write_text(page, encoding="utf-8")


def thumbnail(image: ImageSource) -> str:
    content = io.BytesIO()
    preview(image, _THUMBNAIL_SIDE).save(content, "JPEG", quality=85)
    return base64.b64encode(content.getvalue()).decode()


def file_name(image: ImageSource, row: int) -> str:
    """The file and its folder alone, since the page is likely to be shared."""
    return "/".join(image.parts[-2:]) if isinstance(image, Path) else f"image {row}"
