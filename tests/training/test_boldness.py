import numpy as np
import pytest
import torch
from sklearn.pipeline import make_pipeline
from torch import nn

from crckit.training.optimizer import CONVOLUTIONAL_PACE
from tests import tiny
from tests.training.test_loop import fail_at_step


def pictures(n_images, contrast):
    labels = np.arange(n_images) % 2
    images = np.random.default_rng(0).integers(100, size=(n_images, 8, 8, 3), dtype=np.uint8)
    images[labels == 1, :, :, 0] += contrast
    return images, labels


def network():
    torch.manual_seed(0)
    layers = nn.Sequential(nn.Conv2d(3, 32, 4), nn.BatchNorm2d(32), nn.ReLU())
    layers[1].running_var.fill_(2)
    return layers


def tuned(data, name="linear", backbone=None, **parameters):
    extractor = tiny.regions(backbone=backbone or network(), image_size=8)
    return make_pipeline(extractor, tiny.head(name, **{"batch_size": 32} | parameters)).fit(*data)


@pytest.mark.parametrize("name", ["hiergat", "linear", "dml-crc"])
@pytest.mark.parametrize(
    ("n_images", "contrast", "least", "most", "follows"),
    [(320, 100, 1, 1, False), (120, 0, 2, 3, False), (320, 0, 9, 20, True)],
)
def test_a_backbone_moves_further_when_its_features_are_poor(
    name, n_images, contrast, least, most, follows
):
    options = {"max_epochs": 1, "batch_size": n_images, "schedule": "constant", "weight_decay": 0}
    head = tuned(pictures(n_images, contrast), name, **options)[-1]

    before, after = network(), head.backbone_.network
    step = (after[0].weight - before[0].weight).abs().max().item()  # Adam's first is its rate
    usual = head.learning_rate * CONVOLUTIONAL_PACE * before[0].weight.square().mean().sqrt().item()
    assert least <= head.boldness_ <= most
    assert step == pytest.approx(head.boldness_ * usual / 4, rel=0.01)  # the first of two stages
    assert torch.equal(after[1].running_var, before[1].running_var) != follows


@pytest.mark.parametrize(
    "parameters", [{"batch_statistics": False}, {"backbone_lr_scale": 0.1}, {"batch_size": 8}]
)
def test_statistics_stay_fixed_if_asked_or_under_ones_own_rate_or_small_batches(parameters):
    head = tuned(pictures(320, 0), max_epochs=1, **parameters)[-1]

    assert head.boldness_ <= 3 and (head.backbone_.network[1].running_var == 2).all()


def test_turning_to_the_batches_statistics_keeps_what_the_backbone_computes():
    images, labels = pictures(96, 30)
    model = tuned((images, labels), batch_statistics=True, learning_rate=1e-9)
    frozen = model[0].transform(images)

    after = frozen.with_backbone(model[-1].backbone_).view("whole")

    assert (model[-1].backbone_.network[1].running_var < 1).all()
    torch.testing.assert_close(after, frozen.view("whole"), atol=0.01, rtol=0)


def test_a_layer_that_runs_twice_or_has_no_bias_keeps_its_statistics():
    backbone = network()
    backbone.extend([backbone[1], nn.BatchNorm2d(32, bias=False)])[-1].running_var.fill_(2)

    after = tuned(pictures(64, 0), backbone=backbone, batch_statistics=True)[-1].backbone_.network

    assert all((after[place].running_var == 2).all() for place in (1, -1))


def test_no_piece_of_a_batch_is_too_small_for_statistics(monkeypatch):
    monkeypatch.setattr("joblib.cpu_count", lambda: 9)
    monkeypatch.setattr("crckit.training.step._MIN_SHARD_PARAMETERS", 1)
    backbone, sizes = network(), set()
    backbone[1].register_forward_pre_hook(
        lambda layer, inputs: sizes.add(len(inputs[0])) if layer.training else None
    )

    tuned(pictures(73, 0), backbone=backbone, batch_statistics=True, batch_size=128)

    assert sizes == {8, 9, 73}
    with pytest.raises(ValueError, match="batches of 8 photos or more; got batch_size=4"):
        tuned(pictures(73, 0), batch_statistics=True, batch_size=4)


def test_a_frozen_layer_keeps_its_statistics():
    backbone = network()
    backbone[1].requires_grad_(False)

    head = tuned(pictures(64, 0), backbone=backbone, batch_statistics=True)[-1]

    assert (head.backbone_.network[1].running_var == 2).all()


def test_final_statistics_are_the_training_pictures_and_a_photo_is_predicted_alone():
    images, labels = pictures(96, 30)
    model = tuned((images, labels), batch_statistics=True, learning_rate=0.05)
    backbone = model[-1].backbone_
    seen = []
    backbone.network[0].register_forward_hook(lambda *call: seen.append(call[2]))

    backbone(backbone.crop_centre(model[0].transform(images).pixels()[0]))

    norm = backbone.network[1]
    torch.testing.assert_close(norm.running_mean, seen[0].mean((0, 2, 3)), atol=1e-4, rtol=0)
    torch.testing.assert_close(norm.running_var, seen[0].var((0, 2, 3)), atol=0, rtol=0.05)
    np.testing.assert_array_equal(model.predict_proba(images[:1]), model.predict_proba(images)[:1])


@pytest.mark.parametrize("early_stopping", [False, True])
def test_a_fit_that_follows_its_batches_resumes_exactly(tmp_path, monkeypatch, early_stopping):
    data = pictures(64, 30)
    options = {"batch_statistics": True, "max_epochs": 3, "early_stopping": early_stopping}
    expected = tuned(data, "hiergat", **options).predict_proba(data[0])
    fail_at_step(monkeypatch, 4, KeyboardInterrupt)
    with pytest.raises(KeyboardInterrupt):
        tuned(data, "hiergat", checkpoint=tmp_path, **options)

    resumed = tuned(data, "hiergat", checkpoint=tmp_path, **options)

    np.testing.assert_array_equal(resumed.predict_proba(data[0]), expected)
