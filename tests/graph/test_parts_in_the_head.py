import pickle

import numpy as np
import pytest
import torch
from sklearn.pipeline import make_pipeline
from timm.models.vision_transformer import VisionTransformer

import crckit
from crckit.graph import classifier
from tests import tiny


def head(**parameters):
    return tiny.head("hiergat", **{"fine_tune": False, "texture_share": 0.9} | parameters)


@pytest.fixture(scope="module")
def transformer():
    torch.manual_seed(0)
    return tiny.regions(backbone=VisionTransformer(64, embed_dim=16, depth=2, num_heads=2))


@pytest.mark.parametrize(
    ("parameters", "expected"),
    [
        ({}, 64),
        ({"fine_tune": "auto", "trainable_stages": 0}, 64),
        ({"fine_tune": True}, 0),
        ({"architecture": "paper"}, 0),
        ({"texture_share": 0}, 0),
    ],
)
def test_a_frozen_transformer_has_parts_by_default(photos, transformer, parameters, expected):
    assert make_pipeline(transformer, head(**parameters)).fit(*photos)[-1].n_parts_ == expected


def test_a_convolutional_network_and_many_photos_have_none(photos, transformer, monkeypatch):
    assert make_pipeline(tiny.regions(), head()).fit(*photos)[-1].n_parts_ == 0
    monkeypatch.setattr(classifier, "MAX_KERNEL_ROWS", len(photos[1]) - 1)
    assert make_pipeline(transformer, head()).fit(*photos)[-1].n_parts_ == 0


@pytest.mark.parametrize("fine_tune", [False, True])
def test_they_change_the_predictions_and_are_saved(photos, tmp_path, fine_tune):
    model, without = (
        make_pipeline(tiny.regions(), head(fine_tune=fine_tune, n_parts=n)).fit(*photos)
        for n in (4, 0)
    )
    crckit.save(model, tmp_path / "model")
    expected = model.predict_proba(photos[0])

    assert model.score(*photos) > 0.9
    assert not np.allclose(expected, without.predict_proba(photos[0]), rtol=0.01)
    for restored in crckit.load(tmp_path / "model"), pickle.loads(pickle.dumps(model)):
        np.testing.assert_allclose(restored.predict_proba(photos[0]), expected, atol=1e-6)


def test_a_validation_set_is_read_through_the_same_parts(photos):
    features, labels = tiny.regions().fit_transform(photos[0]), np.asarray(photos[1])

    fitted = head(n_parts=4).fit(features[::2], labels[::2], None, features[1::2], labels[1::2])

    expected = fitted.predict_proba(features[1::2])
    np.testing.assert_allclose(fitted.held_out_.probabilities, expected, atol=1e-6)


def test_photos_of_weight_zero_do_not_shape_them(photos):
    features, labels = tiny.regions().fit_transform(photos[0]), np.asarray(photos[1])
    weights = 1 - np.arange(len(labels)) % 2

    weighted = head(n_parts=4).fit(features, labels, sample_weight=weights)
    dropped = head(n_parts=4).fit(features[::2], labels[::2])

    torch.testing.assert_close(weighted.parts_.centres, dropped.parts_.centres)


@pytest.mark.parametrize(
    ("n_parts", "message"), [(4, "needs a texture"), (-1, "at least 0"), (257, "at most 256")]
)
def test_parts_that_cannot_be_had_are_refused(n_parts, message):
    with pytest.raises(ValueError, match=message):
        tiny.head("hiergat", fine_tune=False, n_parts=n_parts).fit(np.eye(8), np.arange(8) % 2)
