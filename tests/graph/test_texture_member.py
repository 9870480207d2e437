from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import normalize

import crckit
from crckit.graph.texture import TextureMember, _kept, _sample, weigh_texture
from tests import tiny


def rows(targets, signal, seed, width=200):
    generator = torch.Generator().manual_seed(seed)
    means = torch.randn(int(targets.max()) + 1, width, generator=generator)
    return signal * means[targets] + torch.randn(len(targets), width, generator=generator)


@given(st.integers(0, 1000), st.sampled_from([5, 30, 80]))
def test_it_is_weighted_ridge_regression_for_any_shape(seed, width):
    targets = torch.arange(30) % 3
    textures, weights = rows(targets, 1, seed, width), 0.5 + targets / 2
    unit = normalize(textures)
    prepared = np.column_stack([normalize(unit - unit.mean(0)), np.ones(30)])
    ridge = Ridge(0.1, fit_intercept=False).fit(prepared, np.eye(3)[targets], weights.numpy())

    found = TextureMember.fit(0.5, 1.0, textures, targets, weights)(textures)

    np.testing.assert_allclose(found, ridge.predict(prepared), atol=1e-3)


@pytest.mark.parametrize("n_copies", [1, 3])
@pytest.mark.parametrize(("own", "others", "least", "most"), [(0.3, 0, 0.7, 0.9), (0, 0.3, 0, 0.3)])
def test_the_share_goes_to_what_tells_the_classes_apart(own, others, least, most, n_copies):
    targets = torch.arange(100) % 5
    parts = rows(targets, own, 0), rows(targets, others, 1), targets, torch.ones(100)

    share, sharpness = weigh_texture(*(part.repeat_interleave(n_copies, 0) for part in parts))

    assert least <= share <= most
    assert sharpness > 3 if own else share * sharpness < 1


@pytest.mark.parametrize(("n_classes", "each"), [(14, 40), (1000, 2), (1000, 50), (100, 500)])
def test_a_sample_keeps_ten_rows_of_its_classes_or_all(n_classes, each):
    targets = np.arange(n_classes * each) % n_classes

    sizes = np.unique(targets[_sample(targets)], return_counts=True)[1]

    assert sizes.min() >= min(each, 10)
    assert sizes.sum() == min(len(targets), 2048)


def test_a_sample_keeps_each_classs_part_of_the_weight():
    targets = torch.tensor([0] * 9000 + [1] * 100)
    weights, some = torch.where(targets == 0, 1.0, 45.0), _sample(targets.numpy())

    totals = targets[some].bincount(_kept(weights, targets, some))

    assert totals[0] / totals[1] == pytest.approx(2, rel=1e-3)


def test_blank_textures_do_not_drown_the_other_members():
    targets = torch.arange(30) % 3

    _, sharpness = weigh_texture(torch.zeros(30, 8), rows(targets, 1, 0), targets, torch.ones(30))

    assert sharpness <= 100


def test_a_file_whose_member_has_other_classes_is_refused():
    state = TextureMember(0.5, 1, torch.zeros(4), torch.zeros(5, 1)).state()

    with pytest.raises(ValueError, match="does not fit"):
        TextureMember.restore(3, **state)


def test_the_same_boxes_without_a_texture_are_refused(photos):
    extractor = tiny.regions().fit()
    head = tiny.head("hiergat", fine_tune=False).fit(extractor.transform(photos[0]), photos[1])
    extractor.layout_ = replace(extractor.layout_, has_texture=False)

    with pytest.raises(ValueError, match="different extractor"):
        head.predict(extractor.transform(photos[0]))


def test_one_photo_of_each_class_gives_it_no_share():
    targets = torch.arange(20)

    assert weigh_texture(rows(targets, 1, 0), rows(targets, 1, 1), targets, torch.ones(20))[0] == 0


@pytest.mark.parametrize("fine_tune", [False, True])
def test_it_changes_the_predictions_and_is_saved(photos, tmp_path, fine_tune):
    def fitted(share):
        head = tiny.head("hiergat", fine_tune=fine_tune, texture_share=share)
        return make_pipeline(tiny.regions(), head).fit(*photos)

    model = fitted(0.9)
    crckit.save(model, tmp_path / "model")
    found = crckit.load(tmp_path / "model").predict_proba(photos[0])

    assert model[-1].texture_share_ == 0.9
    assert model.score(*photos) > 0.9
    np.testing.assert_allclose(found, model.predict_proba(photos[0]), atol=1e-6)
    assert not np.allclose(found, fitted(0).predict_proba(photos[0]), atol=1e-3)


def test_a_plain_array_is_predicted_by_the_other_members_with_a_warning(photos):
    features = tiny.regions().fit_transform(photos[0])
    with_it, without = (
        tiny.head("hiergat", fine_tune=False, texture_share=share).fit(features, photos[1])
        for share in (0.5, 0)
    )

    with pytest.warns(UserWarning, match="holds no texture"):
        found = with_it.predict_proba(np.asarray(features))

    np.testing.assert_allclose(found, without.predict_proba(features), atol=1e-5)


def test_a_share_that_is_asked_for_needs_a_texture():
    head = tiny.head("hiergat", fine_tune=False, texture_share=0.5)

    with pytest.raises(ValueError, match="needs a texture"):
        head.fit(np.eye(8), np.arange(8) % 2)
