import numpy as np
import pytest
import torch
from sklearn.pipeline import make_pipeline
from torch import nn
from torch.nn import functional as F

from crckit import clear_cache
from crckit.training.checkpoint import keeping_checkpoints
from extractors.features.augment import resample, within
from extractors.networks import attention
from extractors.networks.backbone import Backbone
from extractors.networks.regions import Zoom
from tests import tiny


def brightness():
    """A network whose cells show only what is brighter than mid-grey."""
    layer = nn.Conv2d(3, 4, 4, 4, bias=False)
    nn.init.ones_(layer.weight)
    return nn.Sequential(layer, nn.ReLU())


def spot(left, top, side=12):
    picture = np.zeros((73, 73, 3), np.uint8)
    picture[top : top + side, left : left + side] = 255
    return picture


@pytest.mark.parametrize(("left", "top"), [(12, 40), (45, 14)])
def test_the_zoom_centres_on_what_stands_out(left, top):
    features = tiny.regions(backbone=brightness()).transform([spot(left, top)])

    (crop,) = features.zoom_crops()

    np.testing.assert_allclose(crop[:, 2], 2 * (np.array([left, top]) + 6) / 73 - 1, atol=0.03)
    np.testing.assert_allclose(crop[:, :2], Zoom().least_side * np.eye(2))


def test_a_zoom_stays_inside_the_picture_and_centres_on_a_blank_one():
    corner, blank = (
        tiny.regions(backbone=brightness()).transform([spot(0, 0), spot(0, 0, 0)]).zoom_crops()
    )

    np.testing.assert_allclose(corner[:, 2] - corner.diagonal(), -1, atol=1e-6)
    np.testing.assert_allclose(blank, Zoom().most_side * np.eye(2, 3), atol=1e-6)


def test_salient_regions_ignore_the_background():
    def whole_box(pooling, side):
        extractor = tiny.regions(backbone=brightness(), pooling=pooling, zoom=False)
        return float(extractor.transform([spot(20, 20, side)]).view("regions")[0, -1, 0])

    assert whole_box("salient", 12) == pytest.approx(whole_box("salient", 24), rel=0.02)
    assert whole_box("mean", 12) == pytest.approx(whole_box("mean", 24) / 4, rel=0.02)


def test_a_transformers_saliency_is_its_class_tokens_last_attention():
    backbone = tiny.regions(backbone="test_vit").fit().backbone_
    pixels, last, seen = 255 * torch.rand(2, 64, 64, 3), backbone.network.blocks[-1].attn, []
    found = backbone(pixels).saliency

    last.fused_attn = False
    with last.attn_drop.register_forward_hook(lambda _, __, output: seen.append(output)):
        backbone(pixels)
    last.fused_attn = True

    torch.testing.assert_close(found, F.normalize(seen[0][:, :, 0, 1:].mean(1), p=1))


def test_the_last_layer_lies_on_the_glance_and_the_others_on_the_zoom(photos):
    features, glance = (tiny.regions(zoom=on).transform(photos[0][:3]) for on in (True, False))
    n_last = features.layer_sizes[-1]
    close = resample(features.pixels()[0], features.zoom_crops(), 64, "bicubic")

    found = features.view("regions")

    torch.testing.assert_close(found[:, -n_last:], glance.view("regions")[:, -n_last:])
    torch.testing.assert_close(found[:, :-n_last], glance.encoder(close, "regions")[:, :-n_last])
    assert torch.equal(features.view("whole"), glance.view("whole"))


def test_layouts_and_whole_vectors_share_one_pass(photos, counts):
    for regions in (5, 9):
        tiny.regions(regions=regions).transform(photos[0]).view("regions")
    tiny.whole().transform(photos[0]).view("whole")

    assert counts["encoded"] == len(photos[0])


def test_a_users_boxes_stay_plain_means_of_the_picture():
    layout = tiny.regions(regions=[[(0, 0, 0.5, 1)], [(0, 0, 1, 1)]]).layout()

    assert (layout.pooling, layout.zoom) == ("mean", None)


def test_a_zoom_needs_a_layer_to_lie_on():
    with pytest.raises(ValueError, match="two layers"):
        tiny.regions(n_layers=1, zoom=True).fit()


def test_a_head_reads_the_looks_that_it_was_fitted_on_or_refuses(photos):
    plain = tiny.regions(pooling="mean", zoom=False).transform(photos[0])
    zoomed = tiny.regions().transform(photos[0])
    on_plain, on_zoomed = (tiny.head("pcrc").fit(each, photos[1]) for each in (plain, zoomed))

    np.testing.assert_array_equal(on_plain.predict_proba(zoomed), on_plain.predict_proba(plain))
    with pytest.raises(ValueError, match="different extractor"):
        on_zoomed.predict(plain)


def test_a_crop_within_a_frame_is_the_crop_of_its_pixels():
    ramp = torch.arange(40.0)
    picture = (ramp[:, None] + 3 * ramp)[None, :, :, None].expand(1, -1, -1, 3)
    frame = torch.tensor([[[0.5, 0, 0.3], [0, 0.7, -0.2]]])
    crop = torch.tensor([[[-0.6, 0.1, 0.1], [0.1, 0.6, -0.2]]])

    expected = resample(resample(picture, frame, 40), crop, 8)

    torch.testing.assert_close(resample(picture, within(frame, crop), 8), expected)


def test_plain_products_give_the_fused_kernels_attention(monkeypatch):
    monkeypatch.setattr(attention, "_has_amx", lambda: False)
    parts = torch.randn(3, 2, 4, 9, 8, generator=torch.Generator().manual_seed(0))

    with attention.Attention():
        found = F.scaled_dot_product_attention(*parts.bfloat16())

    expected = F.scaled_dot_product_attention(*parts)
    torch.testing.assert_close(found.float(), expected, atol=0.03, rtol=0)


def test_a_users_augmentation_replaces_ours(photos):
    def losses(augment):
        head = tiny.head("linear", augment=augment)
        return [r["loss"] for r in make_pipeline(tiny.whole(), head).fit(*photos)[-1].history_]

    assert losses(lambda picture: picture) == pytest.approx(losses(False), rel=1e-3)
    assert losses(lambda picture: 255 - picture[:, :30])[0] > 2 * losses(False)[0]
    with pytest.raises(ValueError, match="uint8"):
        losses(lambda picture: picture / 255)


def test_a_checkpoint_is_resumed_only_under_the_same_augmentation(photos, tmp_path):
    def fit(shift):
        head = tiny.head("linear", augment=lambda picture: picture + shift, checkpoint=tmp_path)
        make_pipeline(tiny.whole(), head.set_params(max_epochs=1)).fit(*photos)
        return len(list(tmp_path.iterdir()))

    with keeping_checkpoints():
        assert [fit(1), fit(1), fit(2)] == [1, 1, 2]


@pytest.fixture
def passes(monkeypatch):
    """The size of each batch that goes through a backbone, from an empty cache."""
    sizes, forward = [], Backbone.forward
    monkeypatch.setattr(Backbone, "forward", lambda *it: sizes.append(len(it[1])) or forward(*it))
    clear_cache()
    return sizes


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_regions_take_up_the_glance_of_the_whole_vectors(photos, passes, precision):
    images = photos[0][:8]
    expected = tiny.regions(cache=None, precision=precision).transform(images).view("regions")
    features = tiny.regions(precision=precision).transform(images)
    features[:6].view("whole")
    passes.clear()

    assert torch.equal(features.view("regions"), expected)
    assert sum(passes) == 4 + 2 * 4  # the second batch lacks some glances


def test_the_zoom_crops_need_no_second_pass_without_a_cache(photos, passes):
    features = tiny.regions(cache=None).transform(photos[0][:4])
    expected = features.zoom_crops()
    features = features[::-1]
    features.view("regions")
    passes.clear()

    assert torch.equal(features.zoom_crops(), expected.flip(0)) and not passes
