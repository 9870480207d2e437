import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from sklearn.datasets import load_wine
from sklearn.dummy import DummyClassifier
from sklearn.model_selection import GridSearchCV, KFold, cross_val_score
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from torch import nn

from crckit import GlobalFeatures, compare
from crckit.base.folds import find_copies, make_folds
from extractors.reading.images import as_images
from tests import tiny
from tests.collaborative.formulas import classes

NEAREST = KNeighborsClassifier(1)


def on_rows(X, y, **options):
    return compare([NEAREST], X, y, extractor="passthrough", **options)


def scenes(count):
    rng = np.random.default_rng(0)
    coarse = rng.integers(20, 235, (count, 6, 6, 3), dtype=np.uint8)
    return [Image.fromarray(pixels).resize((100, 100), Image.BICUBIC) for pixels in coarse]


@pytest.fixture(scope="module")
def bursts(tmp_path_factory):
    """Each of 30 scenes as it is, smaller, and shifted, with labels that say nothing."""
    folder, paths = tmp_path_factory.mktemp("bursts"), []
    for scene in scenes(30):
        for frame in (scene, scene.resize((50, 50)), scene.crop((2, 1, 100, 99))):
            paths.append(folder / f"{len(paths)}.jpg")
            frame.save(paths[-1], quality=70)
    return paths, np.arange(90) // 3 % 2


@pytest.mark.parametrize("way", ["shared", "own", "search", "features"])
def test_bursts_stay_in_one_fold_and_cost_one_extraction(bursts, counts, way):
    order = np.random.default_rng(0).permutation(90)
    images, labels = np.array(bursts[0])[order], bursts[1][order]
    own = make_pipeline(tiny.whole(), NEAREST)
    head, images, extractor = {
        "shared": (NEAREST, images, tiny.whole()),
        "own": (own, images, "passthrough"),
        "search": (GridSearchCV(own, {}, cv=2), images, "passthrough"),
        "features": (NEAREST, tiny.whole().transform(images), "passthrough"),
    }[way]

    table = compare([head], images, labels, extractor=extractor, cv=3)

    assert table["accuracy"].item() < 0.75 and counts["encoded"] == 90
    assert table["near_copies"].item() == table.attrs["n_near_copies"] == 90
    found = sorted(sorted(order[rows]) for rows in table.attrs["near_copies"])
    assert found == np.arange(90).reshape(30, 3).tolist()


def test_copies_of_photos_are_found_under_different_labels(bursts):
    copies = find_copies(as_images(bursts[0]), np.arange(90) % 2, None, None)

    np.testing.assert_array_equal(copies, np.arange(90) // 3)


def test_features_find_copies_that_thumbnails_miss():
    class Symmetric(nn.Module):
        def forward(self, images):
            return nn.functional.avg_pool2d(images + images.flip(3), 2).flatten(1)

    images = scenes(20)
    images = as_images([*images, images[0].transpose(Image.FLIP_LEFT_RIGHT)])
    extractor = GlobalFeatures(Symmetric(), image_size=28, precision="float32", cache=None)

    assert find_copies(images, np.arange(21) % 2, None, None).tolist() == [*range(21)]
    assert find_copies(images, np.arange(21) % 2, extractor, None).tolist() == [*range(20), 0]


def test_bursts_of_features_do_not_flatter_random_labels():
    rng = np.random.default_rng(0)
    sources = rng.permutation(np.arange(60).repeat(4))
    X = rng.normal(size=(60, 40))[sources] + 0.05 * rng.normal(size=(240, 40))

    table = on_rows(X, sources % 2)

    assert table["accuracy"].item() < 0.7 and table["near_copies"].item() == 240


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("is_coarse", [False, True])
def test_a_table_without_copies_gets_scikit_learns_folds(is_coarse):
    X, y = load_wine(return_X_y=True)
    X = X[:, :3] > X[:, :3].mean(0) if is_coarse else X

    table = on_rows(X, y)

    assert table["near_copies"].item() == 0 and table.attrs["near_copies"] == []
    assert [*table.attrs["fold_accuracy"].values()] == [cross_val_score(NEAREST, X, y).tolist()]


def test_features_with_gaps_are_searched_too():
    X, y = classes([10, 10], 8)
    X[0, 0] = np.nan

    table = compare([DummyClassifier()], np.r_[X, X[:1]], np.r_[y, y[:1]], extractor="passthrough")

    assert table.attrs["near_copies"] == [[0, 20]]


@pytest.mark.filterwarnings("ignore:.*(too few samples|copies in other groups)")
@given(st.integers(0, 99), st.integers(2, 5), st.booleans())
def test_every_row_is_tested_once_and_never_after_its_copies_or_group(seed, cv, is_grouped):
    rng = np.random.default_rng(seed)
    labels, groups = rng.integers(3, size=60), rng.integers(12, size=60)
    copies = np.unique(rng.integers(200, size=60), return_inverse=True)[1]

    folds = make_folds(labels, labels, groups if is_grouped else None, cv, copies)

    assert len(folds) == cv and sorted(np.hstack([test for _, test in folds])) == [*range(60)]
    for train, test in folds:
        assert not set(copies[train]) & set(copies[test])
        assert not is_grouped or not set(groups[train]) & set(groups[test])


def test_a_copy_that_joins_groups_is_explained_and_left_out_of_training():
    labels, groups, copies = np.arange(18) // 9, np.arange(18) % 3, np.r_[0, :17]

    with pytest.warns(
        UserWarning, match=r"copies in other groups \(rows \[0, 1\]\).*3 groups into 2"
    ):
        folds = make_folds(labels, labels, groups, 3, copies)

    assert sorted((*set(groups[test]), len(train)) for train, test in folds) == [
        (0, 11),
        (1, 11),
        (2, 12),
    ]


def test_groups_that_are_copies_of_each_other_are_refused():
    X, y = classes([5, 5], 16)

    with pytest.raises(ValueError, match="copies in other groups"):
        on_rows(np.r_[X, X], np.r_[y, y], groups=np.arange(20) // 10, cv=2)


def test_a_users_own_folds_are_kept_with_a_warning():
    X, y = classes([5, 5], 16)

    with pytest.warns(UserWarning, match="tests 20 samples after training on their near-copies"):
        table = on_rows(np.r_[X, X], np.r_[y, y], cv=KFold(2))

    assert table["accuracy"].item() == 1


def test_small_classes_are_named():
    X, y = classes([8, 2, 3], 16)
    names = np.array(["crow", "robin", "wren"])[y]

    with pytest.warns(UserWarning, match=r"2 of 3 classes .* cv=4.*'robin': 2, 'wren': 3") as said:
        on_rows(X, names, cv=4)
    assert len(said) == 1
    with pytest.raises(ValueError, match=r"3 of 3 classes .* cv=9.*'robin': 2.*Lower cv"):
        on_rows(X, names, cv=9)
    with pytest.warns(UserWarning, match=r"cv=9 when near-copies count as one.*'robin': 2"):
        on_rows(X.repeat(5, axis=0), names.repeat(5), cv=9)
