import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import nn

import crckit
from crckit import EvidenceDisplay, RegionsDisplay
from tests import tiny
from tests.conftest import COLOURS

SIDE, MARK = 73, 16  # 73 is the tiny extractor's decoded size


class PlugIn(crckit.Head):
    """It has no votes, and no gradient passes through it."""

    view = "regions"

    def learn(self, features, targets, device):
        self.model_ = make_pipeline(StandardScaler(), LogisticRegression())
        self.model_.fit(features.view("regions").amax(1).numpy(), targets)

    def logits(self, features):
        return torch.as_tensor(self.model_.decision_function(features.amax(1).numpy()))


@pytest.fixture(scope="module")
def marked():
    """Noise with one small mark of the class's colour; the labels; each mark's top and left."""
    rng, labels = np.random.default_rng(0), np.tile(list(COLOURS), 22)
    pictures = rng.integers(110, 140, (len(labels), SIDE, SIDE, 3), dtype=np.uint8)
    corners = rng.integers(5, SIDE - 5 - MARK, (len(labels), 2))
    for picture, label, (top, left) in zip(pictures, labels, corners, strict=True):
        picture[top : top + MARK, left : left + MARK] = COLOURS[label]
    return pictures, labels, corners


def hidden(pictures, centres, rng):
    """Cover a square of another size, and with another filling, than the display's."""
    pictures = pictures.copy()
    for picture, (top, left) in zip(pictures, (centres - 12).clip(0, SIDE - 24), strict=True):
        picture[top : top + 24, left : left + 24] = rng.integers(110, 140, (24, 24, 3))
    return pictures


@pytest.mark.parametrize(
    "head",
    [
        tiny.head("hiergat", fine_tune=False, random_state=0),
        tiny.head("hiergat", fine_tune=True, max_epochs=1, random_state=0),
        tiny.head("pcrc"),
        tiny.head("crc"),
        PlugIn(),
    ],
    ids=["graph", "tuned graph", "pcrc", "crc", "plug-in"],
)
def test_hiding_the_hottest_area_hurts_more_than_hiding_a_random_one(marked, head):
    pictures, labels, corners = marked
    model = make_pipeline(tiny.regions(), head).fit(pictures[6:], labels[6:])
    new, rng = pictures[:6], np.random.default_rng(0)

    display = EvidenceDisplay.from_estimator(model, new, n_windows=4)

    def confidence(centres):
        probabilities = model.predict_proba(hidden(new, centres, rng))
        return probabilities[range(6), np.searchsorted(model.classes_, display.predicted)].mean()

    hottest = np.column_stack(np.divmod(display.heat.reshape(6, -1).argmax(1), SIDE))
    random = np.mean([confidence(rng.integers(12, SIDE - 12, (6, 2))) for _ in range(4)])
    assert confidence(hottest) < random - 0.2
    assert np.median(np.abs(hottest - corners[:6] - MARK / 2).max(1)) < MARK * 0.75
    np.testing.assert_array_equal(display.predicted, model.predict(new))
    np.testing.assert_allclose(display.confidence, model.predict_proba(new).max(1))


def test_a_regions_evidence_is_the_heat_in_its_box(marked, counts):
    pictures, labels, _ = marked
    halves = tiny.regions(regions=[(0, 0, 0.5, 1), (0.5, 0, 1, 1)])
    model = make_pipeline(halves, tiny.head("pcrc")).fit(pictures, labels)
    counts.clear()

    for _ in range(2):
        display = EvidenceDisplay.from_estimator(model, pictures[:1], n_windows=2)

    expected = [display.heat[0, 4:69, 4:37].mean(), display.heat[0, 4:69, 36:69].mean()]
    np.testing.assert_allclose(display.evidence, [expected])
    assert counts["encoded"] == 2 * 4  # the covered copies stay out of the cache
    for n_windows in (1, 33):
        with pytest.raises(ValueError, match="n_windows"):
            EvidenceDisplay.from_estimator(model, pictures[:1], n_windows=n_windows)


def test_evidence_keeps_a_photos_shape_and_needs_no_regions(photos):
    labels = np.char.add(photos[1], r" $\broken$")
    model = make_pipeline(tiny.whole(), tiny.head("crc")).fit(photos[0], labels)

    display = EvidenceDisplay.from_estimator(model, photos[0][0], n_windows=2)

    assert display.evidence.shape == (1, 1)
    assert display.axes_[0, 0].get_aspect() == pytest.approx(48 / 56)
    with pytest.raises(TypeError, match="with regions"):
        RegionsDisplay.from_estimator(model, photos[0][0])


def test_every_region_is_drawn_in_its_layer(photos):
    display = RegionsDisplay.from_estimator(tiny.regions(regions=52, n_layers=3), photos[0][0])
    outlines = [sum(not box.get_fill() for box in ax.patches) for ax in display.axes_.flat]

    assert outlines == [25, 22, 5]
    _, ax = plt.subplots()
    assert display.plot(ax).figure_ is ax.figure


@pytest.mark.parametrize("zoom", [True, False])
def test_a_box_is_drawn_on_the_pixels_that_it_pools(zoom):
    # Red counts the columns and green the rows, so a region's mean colour is its centre.
    columns, rows = np.meshgrid(*2 * [np.linspace(0.5, 255.5, SIDE * 2 + 1)[1::2]])
    picture = np.dstack([columns, rows, 0 * rows]).astype(np.uint8)
    picture[10:30, 40:60, 2] = 255
    extractor = crckit.RegionFeatures(
        nn.AvgPool2d(2), image_size=64, pooling="mean", zoom=zoom, precision="float32"
    )
    features = extractor.fit_transform([picture])
    style = features.encoder.backbone.preprocessing
    centres = (features.view("regions")[0].numpy() * style.std + style.mean)[:, :2]

    display = RegionsDisplay.from_estimator(extractor, picture)

    drawn = [box.get_center() for ax in display.axes_.flat for box in ax.patches[:-1]]
    np.testing.assert_allclose(drawn, centres, atol=0.015)
    assert len(display.frames) == 1 + zoom and display.saliency is None


def test_a_tuned_models_regions_follow_its_own_backbone(photos):
    head = tiny.head("hiergat", fine_tune=True, max_epochs=1, random_state=0)
    model = make_pipeline(tiny.regions(), head).fit(*photos)
    frozen = model[0].transform(photos[0][:1])

    shown = RegionsDisplay.from_estimator(model, photos[0][0]).saliency.reshape(1, 2, -1)

    np.testing.assert_array_equal(shown, frozen.with_backbone(head.backbone_).saliency())
    assert not np.array_equal(shown, frozen.saliency())
