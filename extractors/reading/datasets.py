"""List the images, and their labels, in a folder of classes or in a table."""

import os
import re
import unicodedata
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from extractors.reading.images import IMAGE_SUFFIXES, require_files
from extractors.reading.locating import is_image_name
from extractors.reading.messages import abridge
from extractors.reading.splits import split_of, splits_among
from extractors.reading.tables import Column, read_table

_CLUTTER = re.compile(
    r"\._.*|\.ds_store|\.ipynb_checkpoints|\.git|\.gitkeep|\.localized|__macosx|__pycache__"
    r"|thumbs\.db|desktop\.ini|icon\r|@eadir|\$recycle\.bin|system volume information",
    re.IGNORECASE,
)
_NOT_TABLES = (".xlsx", ".xls", ".ods", ".numbers", ".zip", ".tar", ".gz", ".tgz", *IMAGE_SUFFIXES)


def load_images(
    source: str | os.PathLike[str],
    *,
    path_column: Column | None = None,
    label_column: Column | Sequence[Column] | None = None,
    root: str | os.PathLike[str] | None = None,
    split: str | Sequence[str] | None = None,
    split_column: Column | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """List the images and labels in a folder of classes, or in a table. No image is opened.

    Parameters
    ----------
    source : str or path
        A folder with a subfolder per class, each searched to any depth. Or a text table
        with a column of paths or ids, and a column of labels. The other parameters are for tables.
    path_column, label_column, split_column : str or int, optional
        A name in the header, or a number from 1. By default each is found by its name and values.
        A list of label columns is read as one-hot.
    root : str or path, optional
        The folder that the paths are relative to; by default the table's. If no picture is there,
        its subfolders are searched.
    split : str or list of str, optional
        Keep the rows of these splits. A table that holds several splits needs it.

    Returns
    -------
    images : ndarray of str, shape (n_images,)
        Absolute paths: sorted by name for a folder, in the order of the rows for a table.
    labels : ndarray of str, shape (n_images,)
        The class of each image, as text: ``007`` and ``NA`` stay as they are.

    Raises
    ------
    FileNotFoundError
        If `source`, or an image that it lists, does not exist.
    ValueError
        If a label is missing or ambiguous, or several splits would be merged.

    Warns
    -----
    UserWarning
        If files are skipped or repeated, or labels differ only in case, spaces or apostrophes.

    Examples
    --------
    >>> images, labels = load_images("photos/")  # doctest: +SKIP
    """
    path = _existing(source)
    skipped: list[Path] = []
    label_columns, splits = _listed(label_column), list(map(str, _listed(split)))
    if path.is_dir():
        if label_columns or splits or (path_column, root, split_column) != (None, None, None):
            raise ValueError(
                f"{path} is a folder, and columns, a root and a split are for tables. "
                "Pass the table, or the folder of the split that you want."
            )
        pairs = _read_classes(path.resolve(), skipped)
        require_files(image for image, _ in pairs)
    elif path.name.lower().endswith(_NOT_TABLES):
        raise ValueError(
            f"{path} is neither a folder of classes nor a CSV or TSV table. Save a workbook as "
            '"CSV UTF-8", unpack an archive, or pass the folder that holds the class folders.'
        )
    else:
        folder = path.parent.resolve() if root is None else Path(root).expanduser().resolve()
        if not folder.is_dir():
            raise FileNotFoundError(f"root must be the pictures' folder, but {folder} is not one.")
        pairs = read_table(path, folder, path_column, label_columns, split_column, splits)
        way_out = "Give the pictures' folder as root= (--root), correct these paths"
        require_files((image for image, _ in pairs), way_out)
    _warn_of_skipped(skipped)
    # macOS stores an accent apart from its letter; the two spellings are one class.
    pairs = _drop_repeats([(image, unicodedata.normalize("NFC", label)) for image, label in pairs])
    labels = [label for _, label in pairs]
    _warn_of_lookalikes(labels)
    return np.array([str(image) for image, _ in pairs]), np.array(labels)


def find_images(paths: Iterable[str | os.PathLike[str]]) -> list[Path]:
    """List unlabelled images, skipping what `load_images` skips.

    Parameters
    ----------
    paths : iterable of str or path
        Files, which are kept whatever their names, and folders, which are searched to any depth.

    Returns
    -------
    list of Path
        In the order given, each folder's sorted by name. Relative paths stay relative.

    Raises
    ------
    FileNotFoundError
        If paths do not exist. A broken link in a folder is listed, and fails when it is read.
    ValueError
        If a folder holds no image.
    """
    images: list[Path] = []
    skipped: list[Path] = []
    given = [Path(path).expanduser() for path in _listed(paths)]
    for path in given:
        found = list(_walk(path, skipped)) if path.is_dir() else [path]
        if not found:
            raise _no_images_error(path)
        images += found
    require_files([*(path for path in given if not path.is_dir()), *filter(Path.exists, images)])
    _warn_of_skipped(skipped)
    return images


def _listed(value: Any) -> list[Any]:
    if isinstance(value, Iterable) and not isinstance(value, str):
        return list(value)
    return [] if value is None else [value]


def _existing(source: str | os.PathLike[str]) -> Path:
    if not isinstance(source, str | os.PathLike) or source == "":
        raise ValueError(f"source must be the path of a folder or a table, got {source!r:.80}.")
    path = Path(source).expanduser().absolute()
    if not path.exists():
        raise FileNotFoundError(
            f"{path} does not exist. Pass a folder with a subfolder per class, or a CSV or TSV."
        )
    return path


def _read_classes(root: Path, skipped: list[Path]) -> list[tuple[Path, str]]:
    folders, loose = _list_folder(root, skipped, (root,))
    _refuse_splits(root, folders)
    pairs = []
    for folder in folders:
        images = list(_walk(folder, skipped, (root,)))
        pairs += [(image, folder.name) for image in images]
        if not images:
            skipped.append(folder)
    if not pairs and loose:
        raise ValueError(
            f"{root} holds images but no class folders. Put each class in a subfolder, "
            "or pass a CSV or TSV table of paths and labels."
        )
    if not pairs:
        raise _no_images_error(root)
    skipped += loose
    if len({label for _, label in pairs}) == 1:
        only = root / pairs[0][1]
        if all(image.parent != only for image, _ in pairs):
            warnings.warn(
                f"{root} has one class, {only.name!r}. If the folders inside it are the classes, "
                f"pass {only} instead.",
                stacklevel=3,
            )
    return pairs


def _refuse_splits(root: Path, folders: list[Path]) -> None:
    if splits := splits_among(folder.name for folder in folders):
        example = max(splits, key=lambda name: split_of(name) == "train")
        raise ValueError(
            f"{root} holds the splits {abridge(map(repr, splits))}, not classes. Pass one split at "
            f"a time, such as {root / example}, or the table that labels it. If they really are "
            "classes, list the images in a table."
        )


def _walk(folder: Path, skipped: list[Path], above: tuple[Path, ...] = ()) -> Iterator[Path]:
    above = (*above, folder.resolve())
    folders, images = _list_folder(folder, skipped, above)
    yield from images
    for subfolder in folders:
        yield from _walk(subfolder, skipped, above)


def _list_folder(
    folder: Path, skipped: list[Path], above: tuple[Path, ...]
) -> tuple[list[Path], list[Path]]:
    """Return the subfolders and the images. `above` holds the real paths of the way down."""
    folders, images = [], []
    with os.scandir(folder) as listing:
        entries = sorted(listing, key=lambda entry: entry.name)
    for entry in entries:
        path = folder / entry.name
        if _CLUTTER.fullmatch(entry.name):
            continue
        if entry.name.startswith(".") or (entry.is_symlink() and _loops_back(path, above)):
            skipped.append(path)
        elif entry.is_dir():
            folders.append(path)
        elif is_image_name(entry.name):
            images.append(path)
        else:
            skipped.append(path)
    return folders, images


def _loops_back(link: Path, above: tuple[Path, ...]) -> bool:
    target = os.path.realpath(link)
    return any(folder.is_relative_to(target) for folder in above)


def _drop_repeats(pairs: list[tuple[Path, str]]) -> list[tuple[Path, str]]:
    """Keep each file once, as a repeat would fall on both sides of a split."""
    by_file = defaultdict(list)
    for image, label in pairs:
        by_file[os.path.realpath(image)].append((image, label))
    repeats = [listings for listings in by_file.values() if len(listings) > 1]
    conflicts = [
        abridge((f"{image} as {label!r}" for image, label in dict.fromkeys(listings)), " and ")
        for listings in repeats
        if len({label for _, label in listings}) > 1
    ]
    if conflicts:
        raise ValueError(
            f"{len(conflicts):,} file(s) have more than one label: {abridge(conflicts, '; ')}. "
            "Keep one label for each."
        )
    if repeats:
        names = abridge([listings[0][0] for listings in repeats])
        warnings.warn(
            f"Kept one of each file that is listed more than once: {names}.", stacklevel=3
        )
    return [listings[0] for listings in by_file.values()]


def _warn_of_lookalikes(labels: list[str]) -> None:
    spellings = defaultdict(list)
    for label in dict.fromkeys(labels):
        spellings[re.sub(r"[\s'’‘]", "", label.casefold())].append(repr(label))
    if groups := [" and ".join(group) for group in spellings.values() if len(group) > 1]:
        warnings.warn(
            f"Labels that differ only in case, spaces or apostrophes count as separate classes: "
            f"{abridge(groups)}. Spell them alike if they are one class.",
            stacklevel=3,
        )


def _warn_of_skipped(skipped: list[Path]) -> None:
    if skipped:
        warnings.warn(
            f"Skipped {len(skipped):,} item(s) that are not images, or are hidden, empty, outside "
            f"a class folder or a link back to a parent: {abridge(skipped)}.",
            stacklevel=3,
        )


def _no_images_error(folder: Path) -> ValueError:
    return ValueError(
        f"No images in {folder}. Their names must end in {', '.join(IMAGE_SUFFIXES)}."
    )
