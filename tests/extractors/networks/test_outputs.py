from collections import namedtuple
from types import SimpleNamespace

import pytest
import timm
import torch
from torch import nn

from extractors.networks.encoder import Encoder
from extractors.networks.regions import make_layout
from extractors.networks.weights import load_backbone

Pair = namedtuple("Pair", ["features", "logits"])
PIXELS = torch.rand(2, 32, 32, 3, generator=torch.Generator().manual_seed(0)) * 255


class Packing(nn.Module):
    """Returns what ``pack`` makes of a map, its tokens, and a token for the whole picture."""

    def __init__(self, pack, patch=(8, 8)):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.pack = nn.Conv2d(3, 6, patch, patch), pack

    def forward(self, images):
        feature_map = self.embed(images)
        tokens = feature_map.flatten(2).mT
        return self.pack(feature_map, tokens, tokens.square().mean(1, keepdim=True))


def joined(*tokens):
    return torch.cat(tokens, dim=1)


def attention(tokens):
    return (tokens @ tokens.mT).softmax(2)[:, None].expand(-1, 2, -1, -1)


WITHOUT_TOKEN = {
    "tokens": lambda m, t, c: t,
    "channels last": lambda m, t, c: m.permute(0, 2, 3, 1),
    "channels before tokens": lambda m, t, c: t.mT,
    "by columns": lambda m, t, c: m.mT.flatten(2).mT,
    "pyramid": lambda m, t, c: [m.repeat_interleave(2, 2).repeat_interleave(2, 3), m],
    "map and pooled map": lambda m, t, c: (m, m.mean((2, 3), keepdim=True)),
    "map and scores": lambda m, t, c: (m, c[:, 0, :3]),
    "scores as wide as the map": lambda m, t, c: Pair(m, c[:, 0]),
    "tokens and their mean": lambda m, t, c: (t, t.mean(1)),
    "dict with oddments": lambda m, t, c: {"out": m, "loss": m.sum(), "masks": None, "n": 1},
}
WITH_TOKEN = {
    "first": lambda m, t, c: joined(c, t),
    "last": lambda m, t, c: joined(t, c),
    "with nine registers": lambda m, t, c: joined(c, -c.expand(-1, 9, -1), t),
    "apart": lambda m, t, c: (c[:, 0], t),
    "with attention": lambda m, t, c: (joined(c, t), attention(t)),
    "nested": lambda m, t, c: (joined(c, t), c[:, 0], (2 * t, 3 * t), (attention(t),)),
    "object": lambda m, t, c: SimpleNamespace(last_hidden_state=joined(c, t), early=2 * t),
    "named": lambda m, t, c: {"last_hidden_state": joined(-c, t), "pooler_output": c[:, 0]},
}


@pytest.mark.parametrize("patch", [(8, 8), (16, 16), (4, 16), (8, 4)])
@pytest.mark.parametrize("name", WITHOUT_TOKEN | WITH_TOKEN)
def test_the_map_is_found_however_it_is_packed(name, patch):
    backbone = load_backbone(Packing((WITHOUT_TOKEN | WITH_TOKEN)[name], patch), None, 32, 0)
    images = ((PIXELS - backbone.shift) * backbone.scale).permute(0, 3, 1, 2)
    _, tokens, token = Packing(lambda *parts: parts, patch)(images)

    whole, cells, *_ = backbone(PIXELS)

    assert backbone.map_shape == (32 // patch[0], 32 // patch[1])
    assert backbone.has_class_token == (name in WITH_TOKEN)
    torch.testing.assert_close(cells, tokens)
    torch.testing.assert_close(whole, token[:, 0] if name in WITH_TOKEN else tokens.mean(1))


@pytest.mark.parametrize(
    "pack",
    [
        lambda m, t, c: c[:, 0],
        lambda m, t, c: m.mean((2, 3), keepdim=True),
        lambda m, t, c: c * torch.arange(1, 17)[:, None],
    ],
    ids=["vector", "pooled map", "tokens without a place"],
)
def test_regions_are_refused_without_a_map(pack):
    backbone = load_backbone(Packing(pack), None, 32, 0)

    assert Encoder(backbone, None)(PIXELS, "whole").shape == (2, 6)
    with pytest.raises(ValueError, match=r"'Packing'.*GlobalFeatures"):
        Encoder(backbone, make_layout(52, 3))


@pytest.mark.parametrize(
    ("pack", "message"),
    [
        (lambda m, t, c: {"loss": m.sum()}, "must return maps"),
        (lambda m, t, c: (c[:, 0], c[:, 0, :3]), "several vectors"),
    ],
)
def test_an_output_that_cannot_be_read_is_refused(pack, message):
    with pytest.raises(ValueError, match=message):
        load_backbone(Packing(pack), None, 32, 0)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("test_convnext", None),
        ("test_mambaout", None),
        ("pit_ti_distilled_224", None),
        ("efficientvim_m1", None),
        ("coat_lite_tiny", None),
        ("test_vit", {"patch_size": (24, 96)}),
        ("test_vit", {"patch_size": 96, "reg_tokens": 8}),
    ],
)
def test_the_cells_of_timm_networks_follow_the_picture(name, options):
    torch.manual_seed(0)
    network = timm.create_model(name, img_size=192, **options) if options else name
    backbone = load_backbone(network, None, 192, 0)
    pixels = torch.full((5, 192, 192, 3), 128.0)
    for corner, (top, left) in enumerate([(0, 0), (0, 128), (128, 0), (128, 128)], 1):
        pixels[corner, top : top + 64, left : left + 64] = torch.rand(64, 64, 3).round() * 255
    quarters = [(left, top, left + 0.5, top + 0.5) for top in (0, 0.5) for left in (0, 0.5)]

    regions = Encoder(backbone, make_layout(quarters, 1))(pixels, "regions")

    moved = (regions[1:] - regions[0])[..., : backbone.n_channels].norm(dim=2)
    shares = moved / moved.sum(1, keepdim=True)  # of each corner's effect
    assert shares.argmax(0).tolist() == [0, 1, 2, 3]


def test_an_encoder_without_a_head_gives_the_mean_of_its_map():
    network = timm.create_model("qwen3_vit_88m_enc", depth=1)

    whole, cells, *_ = load_backbone(network, None, 32, 0)(PIXELS)

    assert cells.shape[1] == 4
    torch.testing.assert_close(whole, cells.mean(1))


@pytest.mark.parametrize("name", ["pit_ti_224", "test_vit", "test_resnet"])
def test_a_pass_reads_no_value_and_stays_on_its_device(name):
    backbone = load_backbone(timm.create_model(name), None, 224 if "pit" in name else 160, 0)
    size = backbone.preprocessing.image_size

    encoding = backbone.to("meta")(torch.empty(2, size, size, 3, device="meta"))

    assert encoding.cells.shape[2] == backbone.n_channels
