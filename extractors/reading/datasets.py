"""List the images, and their labels, in a folder of classes or in a table."""

import os
import re
import unicodedata
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from extractors.reading.images import IMAGE_SUFFIXES, require_files
from extractors.reading.tables import read_table

_CLUTTER = re.compile(
    r"\._.*|\.ds_store|\.ipynb_checkpoints|\.git|\.gitkeep|\.localized|__macosx|__pycache__"
    r"|thumbs\.db|desktop\.ini|icon\r|@eadir|\$recycle\.bin|system volume information",
    re.IGNORECASE,
)
_SPLIT_WORD = re.compile(
    r"(?<![a-z])(train(ing)?|test(ing)?|val(id(ation)?)?|dev|eval)(set)?(?![a-z])"
)
_NOT_TABLES = (".xlsx", ".xls", ".ods", ".numbers", ".zip", ".tar", ".gz", ".tgz", *IMAGE_SUFFIXES)
_NAMES_IN_WARNING = 20


def load_images(source: str | os.PathLike[str]) -> tuple[np.ndarray, np.ndarray]:
    """List the images and labels in a folder of classes, or in a table. No image is opened.

    Parameters
    ----------
    source : str or path
        A folder with a subfolder per class, each searched to any depth. Or a CSV or TSV file
        with a column of paths, relative to that file, and a column of labels.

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
        If a label is missing or ambiguous, or the folder holds splits instead of classes.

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
    if path.is_dir():
        pairs = _read_classes(path.resolve(), skipped)
    elif path.name.lower().endswith(_NOT_TABLES):
        raise ValueError(
            f"{path} is neither a folder of classes nor a CSV or TSV table. Save a workbook as "
            '"CSV UTF-8", unpack an archive, or pass the folder that holds the class folders.'
        )
    else:
        pairs = read_table(path)
    require_files(image for image, _ in pairs)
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
        If paths do not exist. All are named.
    ValueError
        If a folder holds no image.
    """
    images: list[Path] = []
    skipped: list[Path] = []
    for given in [paths] if isinstance(paths, str | os.PathLike) else paths:
        path = Path(given).expanduser()
        found = list(_walk(path, skipped)) if path.is_dir() else [path]
        if not found:
            raise _no_images_error(path)
        images += found
    require_files(images)
    _warn_of_skipped(skipped)
    return images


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
    """Refuse names that differ only in a split's word: a lone "train" may be the vehicle."""
    by_pattern = defaultdict(list)
    for folder in folders:
        pattern, count = _SPLIT_WORD.subn("/", folder.name.lower())
        if count:
            by_pattern[pattern].append(folder)
    for splits in by_pattern.values():
        if len(splits) > 1:
            example = max(splits, key=lambda split: "train" in split.name.lower())
            raise ValueError(
                f"{root} holds the splits {', '.join(repr(split.name) for split in splits)}, not "
                f"classes. Pass one split at a time, such as {example}. If they really are "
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
        elif entry.name.lower().endswith(IMAGE_SUFFIXES):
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
        " and ".join(f"{image} as {label!r}" for image, label in dict.fromkeys(listings))
        for listings in repeats
        if len({label for _, label in listings}) > 1
    ]
    if conflicts:
        raise ValueError(
            f"{len(conflicts)} file(s) have more than one label: {'; '.join(conflicts)}. "
            "Keep one label for each."
        )
    if repeats:
        names = _abridge([listings[0][0] for listings in repeats])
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
            f"{_abridge(groups)}. Spell them alike if they are one class.",
            stacklevel=3,
        )


def _warn_of_skipped(skipped: list[Path]) -> None:
    if skipped:
        warnings.warn(
            f"Skipped {len(skipped)} item(s) that are not images, or are hidden, empty, outside a "
            f"class folder or a link back to a parent: {_abridge(skipped)}.",
            stacklevel=3,
        )


def _no_images_error(folder: Path) -> ValueError:
    return ValueError(
        f"No images in {folder}. Their names must end in {', '.join(IMAGE_SUFFIXES)}."
    )


def _abridge(items: list[Path] | list[str]) -> str:
    rest = len(items) - _NAMES_IN_WARNING
    names = ", ".join(map(str, items[:_NAMES_IN_WARNING]))
    return f"{names} and {rest} more" if rest > 0 else names
