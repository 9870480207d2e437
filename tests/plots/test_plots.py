import io
from xml.etree import ElementTree

import matplotlib.pyplot as plt
import numpy as np
import pytest
from sklearn.pipeline import make_pipeline

import crckit
from tests import tiny


@pytest.fixture
def photos(photos):
    return photos[0], np.char.add(photos[1], r" $\broken$")  # matplotlib's formula syntax


def fitted(photos, name, **parameters):
    return make_pipeline(tiny.regions(), tiny.head(name, **parameters)).fit(*photos)


def test_the_graphs_insides_have_its_shape(photos, monkeypatch):
    model = fitted(photos, "hiergat", n_clusters=4, n_heads=2, early_stopping=True)

    head = model[-1]
    votes = head.map_batches(model[0].transform(photos[0]), lambda batch: head.trace(batch).votes)
    by_class = (votes - votes.mean(2, keepdims=True)).reshape(3, 10, 4, 3).mean(1)
    monkeypatch.setattr(head, "_rows_at_once", lambda: 7)

    found = crckit.ClusterDisplay.from_estimator(model, *photos).votes

    np.testing.assert_allclose(found, by_class.diagonal(axis1=0, axis2=2), atol=1e-5)
    embedding = crckit.EmbeddingDisplay.from_estimator(model, *photos, max_images=12)
    assert embedding.points.shape == (2, 2, 12, 2)


def test_a_training_photo_is_rebuilt_from_its_own_class(photos):
    model = fitted(photos, "crc")
    display = crckit.RebuildDisplay.from_estimator(
        model, photos[0][[3, 25]], photos[0], n_samples=2
    )

    np.testing.assert_array_equal(display.labels[:, 0], photos[1][[3, 25]])
    with pytest.raises(ValueError, match="fitted on 30 images"):
        crckit.RebuildDisplay.from_estimator(model, photos[0][:1], photos[0][:5])


def test_wrong_labels_are_the_worst_mistakes(photos):
    model, labels = fitted(photos, "crc"), photos[1].copy()
    assert not len(crckit.MistakesDisplay.from_estimator(model, *photos).rows)
    labels[[2, 28]] = labels[[28, 2]]

    assert set(crckit.MistakesDisplay.from_estimator(model, photos[0], labels).rows) == {2, 28}


def test_a_plot_names_the_head_that_it_needs(photos):
    with pytest.raises(TypeError, match="HierGATClassifier"):
        crckit.ClusterDisplay.from_estimator(fitted(photos, "crc"), *photos)


@pytest.mark.parametrize(
    ("name", "shown"),
    [
        ("$5 or $6", "$5 or $6"),
        (r"\$a^$ $", r"\$a^$ $"),
        ("a\x00\x1b\uffff", r"a\x00\x1b\uffff"),
        ("m\udce9sange", r"m\udce9sange"),
        ("_other", "_other"),
    ],
)
def test_a_name_stays_text_in_an_svg(name, shown):
    names = np.array([name, "crow"])
    for display in (
        crckit.ClusterDisplay(np.eye(2), names),
        crckit.EmbeddingDisplay(np.eye(2)[None, None], names),
    ):
        svg = io.BytesIO()
        with plt.rc_context({"svg.fonttype": "none"}):
            display.plot().figure_.savefig(svg, format="svg")
        assert shown in ElementTree.fromstring(svg.getvalue()).itertext()
