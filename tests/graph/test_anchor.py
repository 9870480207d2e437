import numpy as np
import pytest
import torch
from sklearn.pipeline import make_pipeline

from crckit import HierGAT
from tests import tiny


def test_an_anchor_keeps_features_near_the_frozen_ones(photos):
    def drift(anchor):
        head = tiny.head("hiergat", anchor=anchor, max_epochs=6, augment=False, early_stopping=True)
        frozen = tiny.regions(backbone="test_vit", zoom=False).fit_transform(photos[0])
        tuned = frozen.with_backbone(head.fit(frozen, photos[1]).backbone_)
        before, after = (head.module_.summarise(x.view("regions")) for x in (frozen, tuned))
        return (after - before).norm()

    assert drift(100) < 0.5 * drift(0)


@pytest.mark.parametrize("parameters", [{"fine_tune": False}, {"architecture": "paper"}])
def test_frozen_heads_and_the_papers_have_no_anchor(photos, parameters):
    model = make_pipeline(tiny.regions(), tiny.head("hiergat", **parameters)).fit(*photos)

    assert model[-1].anchor_ == 0


@pytest.mark.parametrize("step", [1, 10])  # ten photos of each class, then one
def test_a_few_photos_of_easy_classes_get_a_firm_anchor(photos, step):
    images, labels = (part[::step] for part in photos)

    model = make_pipeline(tiny.regions(), tiny.head("hiergat")).fit(images, labels)

    assert model[-1].anchor_ >= 1


def test_the_anchor_weakens_with_poor_features_and_many_photos():
    def anchor(per_class, contrast):
        labels = np.arange(2 * per_class) % 2
        images = np.random.default_rng(0).integers(100, size=(len(labels), 8, 8, 3), dtype=np.uint8)
        images[labels == 1, :, :, 0] += contrast
        extractor = tiny.regions(backbone=torch.nn.Conv2d(3, 32, 4), image_size=8)
        head = tiny.head("hiergat", max_epochs=1, batch_size=64)
        return make_pipeline(extractor, head).fit(images, labels)[-1].anchor_

    torch.manual_seed(0)
    assert anchor(20, contrast=100) == pytest.approx(9 / 4)  # eight held out, all right
    assert anchor(20, contrast=0) < 0.6
    assert anchor(200, contrast=100) == pytest.approx(4 * 20 / 200)


def test_the_probes_odds_are_those_of_unseen_rows():
    rng = np.random.default_rng(0)
    targets = torch.arange(2200) % 40
    signal = 0.2 * rng.normal(size=(40, 1, 256))[targets]
    regions = torch.tensor(signal + rng.normal(size=signal.shape), dtype=torch.float32)
    torch.manual_seed(0)
    model = HierGAT(256, [1], 40, head_dim=2)

    odds = model.initialize(regions[:200], targets[:200], torch.ones(200))

    right = model.probe(model.summarise(regions[200:])).argmax(1) == targets[200:]
    assert odds / (1 + odds) == pytest.approx(right.numpy().mean(), abs=0.15)


def test_the_probes_odds_leave_out_a_class_of_no_weight():
    targets = torch.arange(300) % 3
    torch.manual_seed(0)
    regions = (4 * torch.eye(64)[targets] + torch.randn(300, 64) / 4)[:, None]
    model = HierGAT(64, [1], 3, head_dim=2)

    assert model.initialize(regions, targets, 1.5 * (targets > 0)) > 20
