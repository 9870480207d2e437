"""Fine-tuning through scikit-learn's own tools."""

import gc
import pickle
import weakref
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.ensemble import VotingClassifier
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import crckit
from tests import tiny


def changed_stages(model):
    pairs = zip(model[0].backbone_.stages(), model[-1].backbone_.stages(), strict=True)
    return [not all(map(torch.equal, before, after, strict=False)) for before, after in pairs]


@pytest.mark.parametrize("name", tiny.TRAINABLE)
def test_a_head_tunes_its_own_copy_of_the_backbone(photos, name):
    extractor = tiny.regions(cache=None).fit()
    before = np.array(extractor.transform(photos[0]))

    model = make_pipeline(extractor, tiny.head(name)).fit(*photos)

    assert model[-1].fine_tuned_ and all(changed_stages(model))
    assert model.score(*photos) > 0.9
    np.testing.assert_array_equal(extractor.transform(photos[0]), before)
    assert all(parameter.grad is None for parameter in model[-1].backbone_.parameters())
    tuned = model.decision_function(photos[0])
    model[-1].backbone_ = extractor.backbone_
    assert not np.allclose(model.decision_function(photos[0]), tuned, atol=1e-3)


@pytest.mark.parametrize("name", tiny.TRAINABLE)
def test_tuning_learns_what_the_frozen_features_lack(name):
    labels = np.arange(96) % 2
    images = np.random.default_rng(0).integers(60, 190, (96, 16, 16, 3), dtype=np.uint8)
    images[labels == 1, :, :, 2] += 60
    torch.manual_seed(0)
    colour_blind = torch.nn.Conv2d(3, 8, 2)
    colour_blind.weight.data[:, 2] = 0

    def score(fine_tune):
        head = tiny.head(name, fine_tune=fine_tune, max_epochs=6, backbone_lr_scale=10.0)
        model = make_pipeline(tiny.regions(backbone=colour_blind, image_size=14), head)
        return model.fit(images[:48], labels[:48]).score(images[48:], labels[48:])

    assert score(False) < 0.7 and score(True) > 0.9


@pytest.mark.parametrize("name", tiny.HEADS)
def test_a_prediction_depends_on_its_image_alone(photos, name):
    images = photos[0]
    model = make_pipeline(tiny.regions(precision="auto"), tiny.head(name)).fit(*photos)
    together = model.predict_proba(images)

    np.testing.assert_allclose(model.predict_proba(images[::-1])[::-1], together, atol=1e-5)
    np.testing.assert_allclose(model.predict_proba(images[4:5]), together[4:5], atol=1e-5)
    np.testing.assert_array_equal(model.predict(images), model.classes_[together.argmax(1)])
    restored = pickle.loads(pickle.dumps(model))
    np.testing.assert_allclose(restored.predict_proba(images), together, atol=1e-6)
    assert str(images[0]).encode() not in pickle.dumps(model)


def test_trainable_stages_leaves_the_first_ones_alone(photos):
    model = make_pipeline(tiny.regions(), tiny.head("hiergat", trainable_stages=2))
    model.set_params(regionfeatures__backbone="test_convnext").fit(*photos)

    *early, next_to_last, last = changed_stages(model)
    assert next_to_last and last and early and not any(early)


def tuned_change(photos, network, name):
    model = make_pipeline(tiny.whole(backbone=network), tiny.head("linear")).fit(*photos)
    before, after = (n.get_parameter(name).detach() for n in (network, model[-1].backbone_.network))
    return float((after - before).norm() / before.norm())


def vit(**options):
    torch.manual_seed(0)
    return timm.create_model("test_vit", num_classes=0, img_size=64, depth=2, **options)


def test_layers_that_the_user_froze_stay_frozen(photos):
    network = vit()
    network.blocks[1].attn.requires_grad_(False)

    assert tuned_change(photos, network, "blocks.1.attn.qkv.weight") == 0
    assert tuned_change(photos, network, "blocks.1.mlp.fc1.weight") > 0
    with pytest.warns(UserWarning, match="require gradients"):
        head = tiny.head("linear").fit(
            tiny.whole(backbone=network.requires_grad_(False)).transform(photos[0]), photos[1]
        )
    assert not head.fine_tuned_


def test_drop_path_acts_while_tuning_and_a_class_token_does_not_set_the_rate(photos):
    variants = {}, {"drop_path_rate": 0.5}, {"class_token": False, "global_pool": "avg"}
    plain, dropped, pooled = (
        tuned_change(photos, vit(**options), "blocks.1.mlp.fc1.weight") for options in variants
    )

    assert dropped != plain and plain / 2 < pooled < plain * 2


@pytest.mark.parametrize("drop_path_rate", [0, 0.3])
def test_a_search_gives_the_same_models_whatever_n_jobs(photos, drop_path_rate):
    torch.manual_seed(0)
    network = timm.create_model("resnet10t", drop_path_rate=drop_path_rate)
    model = make_pipeline(tiny.regions(backbone=network), tiny.head("hiergat"))
    grid = {"hiergatclassifier__n_clusters": [2], "regionfeatures__n_layers": [1, 2]}
    serial, parallel = (
        GridSearchCV(model, grid, cv=2, scoring="neg_log_loss", n_jobs=n_jobs).fit(*photos)
        for n_jobs in (1, 2)
    )

    assert parallel.best_estimator_[-1].fine_tuned_
    np.testing.assert_array_equal(*(s.cv_results_["mean_test_score"] for s in (serial, parallel)))


@pytest.mark.parametrize("name", ["hiergat", "dml-crc"])
def test_a_dropped_model_frees_its_backbone(photos, name):
    model = make_pipeline(tiny.regions(precision="bfloat16"), tiny.head(name)).fit(*photos)
    model.predict(photos[0])
    backbone = weakref.ref(model[-1].backbone_)

    gc.disable()  # a search must not wait for the cycle collector to get its memory back
    try:
        del model
        assert backbone() is None
    finally:
        gc.enable()


def test_wrappers_keep_fine_tuning(photos):
    graph = make_pipeline(tiny.regions(), tiny.head("hiergat"))
    heads = VotingClassifier([(n, tiny.head(n)) for n in ("linear", "crc")], voting="soft")
    voting = make_pipeline(tiny.regions(), heads).fit(*photos)
    calibrated = CalibratedClassifierCV(graph, cv=2).fit(*photos)

    assert voting[-1].estimators_[0].fine_tuned_ and voting.score(*photos) > 0.9
    assert calibrated.calibrated_classifiers_[0].estimator[-1].fine_tuned_
    assert calibrated.score(*photos) > 0.9
    assert cross_val_score(graph, *photos, cv=2).mean() > 0.8
    assert clone(graph).set_output(transform="pandas").fit(*photos)[-1].fine_tuned_


def test_a_tuned_head_feeds_the_next_step(photos):
    model = make_pipeline(tiny.whole(), tiny.head("linear"), crckit.CRCClassifier()).fit(*photos)

    assert model.score(*photos) > 0.9
    assert not np.allclose(model[:2].transform(photos[0]), model[0].transform(photos[0]))


def test_fine_tuning_is_never_lost_in_silence(photos, recwarn):
    def fit(fine_tune):
        head = tiny.head("linear", fine_tune=fine_tune)
        return make_pipeline(tiny.whole(), StandardScaler(), head).fit(*photos)[-1]

    assert not fit(False).fine_tuned_ and not recwarn
    with pytest.warns(UserWarning, match="cannot fine-tune"):
        assert not fit("auto").fine_tuned_
    with pytest.raises(ValueError, match="plain array"):
        fit(True)


def test_a_tuned_head_refuses_other_features(photos):
    features = tiny.whole().fit_transform(photos[0])
    head = tiny.head("linear").fit(features, photos[1])

    with pytest.raises(ValueError, match="plain array"):
        head.predict(np.asarray(features))
    with pytest.raises(ValueError, match="different extractor"):
        head.predict(tiny.whole(random_state=1).transform(photos[0]))


@pytest.mark.parametrize("name", tiny.HEADS)
@pytest.mark.parametrize(
    "rows", [[0, 1, 2, 10, 11, 12, 20, 21, 22], [0, 1, 2, 10, 11, 12], [0, 10], [0, 1, 10]]
)
def test_very_few_images_are_enough(photos, name, rows):
    images, labels = photos[0][rows], photos[1][rows]
    model = make_pipeline(tiny.regions(), tiny.head(name)).fit(images, labels)

    np.testing.assert_allclose(model.predict_proba(images).sum(1), 1)
    assert set(model.predict(images)) <= set(labels)


def test_every_unreadable_file_is_named_before_training(photos, tmp_path):
    bad = [tmp_path / "cut.jpg", tmp_path / "empty.jpg"]
    bad[0].write_bytes(Path(photos[0][0]).read_bytes()[:-400])
    bad[1].touch()
    model = make_pipeline(tiny.regions(), tiny.head("hiergat"))

    with pytest.raises(ValueError, match=r"cut\.jpg.*empty\.jpg"):
        model.fit([*photos[0], *bad], [*photos[1], "cardinal", "cardinal"])
