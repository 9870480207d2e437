import pytest
import timm
import torch
from sklearn.pipeline import make_pipeline

import crckit
from crckit import HierGATClassifier, RegionFeatures, XceptionRegions, load_images


def tunes(extractor, head, images, labels):
    model = make_pipeline(extractor, head).fit(images, labels)
    before, after = (next(step.backbone_.parameters()) for step in model)
    assert not torch.equal(before, after)
    return model


@pytest.mark.parametrize("from_file", [False, True])
def test_xception_trains_end_to_end(photos, tmp_path, from_file):
    file = tmp_path / "xception.pth" if from_file else None
    if file:
        torch.save(timm.create_model("legacy_xception").state_dict(), file)
    head = HierGATClassifier.paper(max_epochs=1) if file else HierGATClassifier(max_epochs=1)
    images, labels = photos[0][::4], photos[1][::4]

    model = tunes(XceptionRegions(weights=file), head, images, labels)

    assert model.predict_proba(images[:2]).shape == (2, 3)


def test_vgg19_trains_through_a_metric_wider_than_the_data(photos):
    extractor = crckit.VGG19Features(weights=None, image_size=224)
    model = tunes(extractor, crckit.DMLCRCClassifier(max_epochs=1), photos[0][::3], photos[1][::3])

    assert model.transform(photos[0][:2]).shape == (2, 4096)


def test_dinov2_trains_end_to_end(pets):
    (images, labels), (tests, truth) = (load_images(pets / part) for part in ("train", "test"))

    model = tunes(RegionFeatures(), HierGATClassifier(max_epochs=2), images[:80:4], labels[:80:4])

    assert model.score(tests[:80:2], truth[:80:2]) > 0.85


def test_fine_tuning_beats_the_probe(pets):
    # Ten breeds, half the usual size and two epochs keep this under a minute.
    training, testing = (
        [values[:200] for values in load_images(pets / part)] for part in ("train", "test")
    )
    extractor = RegionFeatures(backbone="resnet18.a1_in1k", image_size=112)
    probe = make_pipeline(extractor, crckit.ProbeClassifier()).fit(*training)

    model = tunes(extractor, HierGATClassifier(max_epochs=2, head_dim=64), *training)

    assert model.score(*testing) > probe.score(*testing)
