import numpy as np
import pytest
import safetensors.torch
import timm
import torch
from torch import nn

from crckit import GlobalFeatures, RegionFeatures, VGG19Features, XceptionRegions
from tests import tiny


@pytest.mark.parametrize(
    ("extractor", "regions", "whole"),
    [
        (XceptionRegions(weights=None), (52, 2048), 2048),
        (VGG19Features(weights=None), (1, 4096), 4096),
        (RegionFeatures(weights=None), (52, 768), 384),
        (RegionFeatures("swin_tiny_patch4_window7_224", weights=None), (52, 768), 768),
    ],
)
def test_each_family_gives_both_views(photos, extractor, regions, whole):
    features = extractor.fit_transform(photos[0][:1])

    assert features.view("regions").shape == (1, *regions)
    assert features.view("whole").shape == (1, whole)


@pytest.mark.parametrize("suffix", [".pth", ".safetensors"])
def test_a_weights_file_is_what_runs(photos, tmp_path, suffix):
    network, file = timm.create_model("test_resnet"), tmp_path / f"weights{suffix}"
    (torch.save if suffix == ".pth" else safetensors.torch.save_file)(network.state_dict(), file)

    from_file = tiny.whole(weights=file).fit_transform(photos[0][:3])
    from_module = tiny.whole(backbone=network).fit_transform(photos[0][:3])

    np.testing.assert_allclose(from_file, from_module, rtol=1e-5)


def test_weights_of_another_network_are_refused(tmp_path):
    torch.save(timm.create_model("test_vit").state_dict(), tmp_path / "other.pth")
    with pytest.raises(ValueError, match="does not hold weights"):
        tiny.whole(weights=tmp_path / "other.pth").fit()


@pytest.mark.parametrize(
    ("name", "source"), [("test_resnet", "Hugging Face Hub"), ("legacy_xception", "github.com")]
)
def test_a_failed_download_names_its_source_and_the_ways_out(monkeypatch, name, source):
    create = timm.create_model

    def offline(name, pretrained=False, **options):
        if pretrained:
            raise ConnectionError("no route")
        return create(name, **options)

    monkeypatch.setattr(timm, "create_model", offline)
    with pytest.raises(OSError, match=rf"{source}.*weights=.*RegionFeatures\(\)"):
        GlobalFeatures(name).fit()


def test_a_misspelt_backbone_gets_a_suggestion():
    with pytest.raises(ValueError, match="Did you mean 'resnet18'"):
        GlobalFeatures("resnet_18").fit()


def test_a_plain_module_serves_and_is_left_alone(photos):
    module = nn.Sequential(nn.Conv2d(3, 4, 8, stride=8), nn.BatchNorm2d(4))

    assert np.asarray(tiny.regions(backbone=module).fit_transform(photos[0])).shape == (30, 20)
    assert module.training and module[0].weight.requires_grad


def test_random_weights_follow_the_seed(photos):
    first, again, other = (tiny.whole(random_state=s).fit_transform(photos[0]) for s in (1, 1, 2))

    np.testing.assert_array_equal(first, again)
    assert not np.allclose(first, other)


def test_bfloat16_stays_close_to_float32(photos):
    exact, fast = (
        tiny.regions(precision=precision).fit_transform(photos[0])
        for precision in ("float32", "bfloat16")
    )
    assert np.linalg.norm(fast - exact) < 0.03 * np.linalg.norm(exact)


@pytest.mark.parametrize(
    "bad", [{"device": "gpu"}, {"precision": "half"}, {"batch_size": 0}, {"image_size": 10**5}]
)
def test_a_bad_parameter_is_named(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        tiny.whole(**bad).fit()
