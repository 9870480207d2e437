"""Folders as they come off a disk or out of an archive."""

from pathlib import Path

import pytest

from extractors.reading.datasets import find_images, load_images

pytestmark = pytest.mark.filterwarnings("error")


def create(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def listing(root):
    images, labels = load_images(root)
    names = [Path(image).relative_to(root).as_posix() for image in images]
    return dict(zip(names, labels, strict=True))


def test_paths_are_absolute_sorted_and_labelled_by_the_top_folder(tmp_path, monkeypatch):
    create(tmp_path, "NA/2024/may/b.JPG", "NA/a.heic", "007/z.png", "007/雀.webp")
    monkeypatch.chdir(tmp_path)

    images, labels = load_images(".")

    names = ["007/z.png", "007/雀.webp", "NA/a.heic", "NA/2024/may/b.JPG"]
    assert images.tolist() == [str(tmp_path / name) for name in names]
    assert labels.tolist() == ["007", "007", "NA", "NA"]


def test_system_clutter_is_ignored_without_a_word(tmp_path):
    create(tmp_path, "crow/a.jpg", ".DS_Store", "crow/._a.jpg", "crow/Thumbs.db")
    create(tmp_path, "__MACOSX/crow/a.jpg", ".ipynb_checkpoints/a.jpg")
    create(tmp_path, "crow/.ipynb_checkpoints/a-checkpoint.jpg")
    assert listing(tmp_path) == {"crow/a.jpg": "crow"}
    assert find_images([tmp_path]) == [tmp_path / "crow/a.jpg"]


@pytest.mark.parametrize("name", ["crow/clip.mov", "crow/.trashed.jpg", "loose.jpg", "docs/a.txt"])
def test_other_skipped_files_are_reported(tmp_path, name):
    create(tmp_path, "crow/a.jpg", name)
    with pytest.warns(UserWarning, match=f"Skipped.*{Path(name).name}"):
        assert listing(tmp_path) == {"crow/a.jpg": "crow"}


def test_an_empty_class_is_reported(tmp_path):
    create(tmp_path, "crow/a.jpg", "raven/.DS_Store")
    with pytest.warns(UserWarning, match="Skipped.*raven"):
        assert listing(tmp_path) == {"crow/a.jpg": "crow"}


@pytest.mark.parametrize(
    "splits",
    [
        ("train", "test"),
        ("Train", "valid", "extra"),
        ("seg_train", "seg_test"),
        ("train", "test1"),
        ("train2017", "val2014"),
        ("train_images", "test"),
        ("TrainingData", "Test set (v2)"),
        ("train", "public_test"),
        ("train", "unlabeled"),
        ("TRAIN", "TEST_SIMPLE"),
        ("asl_alphabet_train", "test", "extras"),
    ],
)
def test_splits_are_not_classes(tmp_path, splits):
    create(tmp_path, *(f"{split}/crow/a.jpg" for split in splits))
    with pytest.raises(ValueError, match=f"one split at a time, such as .*{splits[0]}"):
        load_images(tmp_path)


def test_a_train_can_be_a_class(tmp_path):
    create(tmp_path, "train/a.jpg", "bus/a.jpg", "test_tube/a.jpg")
    assert set(listing(tmp_path).values()) == {"train", "bus", "test_tube"}


def test_numbered_classes_are_not_splits(tmp_path):
    create(tmp_path, "test1/a.jpg", "test2/a.jpg")
    assert set(listing(tmp_path).values()) == {"test1", "test2"}


def test_a_tables_options_are_refused_for_a_folder(tmp_path):
    create(tmp_path, "crow/a.jpg")
    with pytest.raises(ValueError, match="are for tables"):
        load_images(tmp_path, split="train")


def test_a_wrapper_folder_is_pointed_out(tmp_path):
    create(tmp_path, "birds/crow/a.jpg", "birds/raven/a.jpg")
    with pytest.warns(UserWarning, match="one class, 'birds'"):
        load_images(tmp_path)


def test_links_are_followed_but_not_in_circles(tmp_path):
    create(tmp_path, "photos/crow/a.jpg", "elsewhere/b.jpg")
    (tmp_path / "photos/raven").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "photos/crow/up").symlink_to(tmp_path)
    with pytest.warns(UserWarning, match="Skipped 1.*up"):
        assert listing(tmp_path / "photos") == {"crow/a.jpg": "crow", "raven/b.jpg": "raven"}


def test_one_folder_linked_as_two_classes_is_refused(tmp_path):
    create(tmp_path, "crow/a.jpg")
    (tmp_path / "raven").symlink_to(tmp_path / "crow")
    with pytest.raises(ValueError, match=r"more than one label.*'crow'.*'raven'"):
        load_images(tmp_path)


def test_a_broken_link_to_an_image_is_named(tmp_path):
    create(tmp_path, "crow/a.jpg")
    (tmp_path / "crow/b.jpg").symlink_to(tmp_path / "gone.jpg")
    with pytest.raises(FileNotFoundError, match=r"b\.jpg"):
        load_images(tmp_path)


@pytest.mark.parametrize(
    ("name", "source", "error", "message"),
    [
        ("a.jpg", ".", ValueError, "no class folders"),
        ("crow/a.cr2", ".", ValueError, "No images"),
        ("a.jpg", "a.jpg", ValueError, "neither a folder"),
        ("a.xlsx", "a.xlsx", ValueError, "CSV UTF-8"),
        ("a.jpg", "typo", FileNotFoundError, "typo does not exist"),
    ],
)
def test_a_wrong_source_names_the_cause(tmp_path, name, source, error, message):
    create(tmp_path, name)
    with pytest.raises(error, match=message):
        load_images(tmp_path / source)


def test_find_images_keeps_files_as_given_and_searches_folders(tmp_path, monkeypatch):
    create(tmp_path, "scan", "new/b.jpg", "new/deep/a.png", "new/notes.txt")
    monkeypatch.chdir(tmp_path)
    with pytest.warns(UserWarning, match=r"notes\.txt"):
        found = find_images(["scan", "new"])
    assert found == [Path("scan"), Path("new/b.jpg"), Path("new/deep/a.png")]


def test_find_images_refuses_missing_paths_and_empty_folders(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"gone\.jpg.*lost"):
        find_images([tmp_path / "gone.jpg", tmp_path / "lost"])
    with pytest.raises(ValueError, match="No images"):
        find_images([tmp_path])
