import pickle

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline, make_union
from sklearn.preprocessing import StandardScaler

from crckit import GlobalFeatures, ImageFeatures
from tests import tiny


def test_selecting_rows_computes_nothing(photos, counts):
    features = tiny.regions().fit_transform(photos[0])

    for chosen in (features[:5], features[[1, 2], ...], features[photos[1] == "cardinal", :]):
        assert isinstance(chosen, ImageFeatures)
    assert features.shape[0] == 30 and not counts


@pytest.mark.parametrize("key", [3, -1, slice(2, 9, 3), [4, 0, 4], (slice(None), 2), (1, 2)])
def test_indexing_equals_an_arrays(photos, key):
    extractor = tiny.regions()
    expected = np.asarray(extractor.transform(photos[0]))[key]

    np.testing.assert_array_equal(extractor.transform(photos[0])[key], expected)


def test_features_are_a_snapshot(photos, photo_folder, monkeypatch, tmp_path):
    extractor = tiny.regions(cache=None)
    expected = np.asarray(extractor.fit_transform([photo_folder / "cardinal/0.jpg"]))
    monkeypatch.chdir(photo_folder)
    features = extractor.fit_transform(["cardinal/0.jpg"])

    monkeypatch.chdir(tmp_path)
    extractor.set_params(image_size=32, regions=7).fit()

    np.testing.assert_array_equal(features, expected)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(features)), expected)


def test_nothing_in_place_reaches_the_features_or_the_cache(photos):
    features = tiny.regions().fit_transform(photos[0])
    expected = np.array(features)

    StandardScaler(copy=False).fit_transform(features)
    features.view("regions").zero_()
    np.array(features).fill(0)

    np.testing.assert_array_equal(features, expected)
    np.testing.assert_array_equal(tiny.regions().fit_transform(photos[0]), expected)


def test_extractors_feed_any_estimator(photos):
    union = make_union(tiny.whole(), tiny.regions())
    assert (
        make_pipeline(union, StandardScaler(), LogisticRegression()).fit(*photos).score(*photos)
        == 1
    )
    assert (
        len(make_pipeline(tiny.whole(), LogisticRegression()).fit(*photos).predict(photos[0])) == 30
    )


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_an_images_features_do_not_depend_on_its_neighbours(photos, precision):
    extractor = tiny.regions(cache=None, precision=precision).fit()
    together = np.asarray(extractor.transform(photos[0]))

    np.testing.assert_array_equal(extractor.transform(photos[0][::-1]), together[::-1])
    for rows in ([7], [8], [2, 9]):
        np.testing.assert_array_equal(extractor.transform(photos[0][rows]), together[rows])


class Watcher(torch.nn.Module):
    """Gives the size of its batch if it is ``swayed`` by it, as some kernels' rounding is."""

    sizes = []  # noqa: RUF012 (shared with the extractor's copies)

    def __init__(self, swayed):
        super().__init__()
        self.swayed = swayed

    def forward(self, images):
        self.sizes.append(len(images))
        return images[:, :, 0, 0] + self.swayed * len(images)


@pytest.mark.parametrize(("swayed", "expected"), [(False, 1), (True, 4)])
def test_a_lone_image_skips_the_padding_only_where_that_changes_nothing(photos, swayed, expected):
    extractor = GlobalFeatures(Watcher(swayed), image_size=16, device="cpu", cache=None).fit()
    together = np.asarray(extractor.transform(photos[0]))

    for row in range(3):
        np.testing.assert_array_equal(extractor.transform(photos[0][[row]]), together[[row]])
    assert Watcher.sizes[-1] == expected
