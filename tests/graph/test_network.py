import pytest
import torch

from benchmarks.literal import EdgeAttention, mincut_pool
from crckit import HierGAT, HierGATClassifier, XceptionRegions
from crckit.graph.conditioner import Conditioner
from crckit.graph.layers import GraphAttention, mincut_loss


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def edge_attention(ours, nodes):
    n_heads, head_dim, _ = ours.score.shape
    oracle = EdgeAttention(nodes.shape[2], n_heads, head_dim, ours.concat).eval()
    oracle.project, oracle.bias = ours.project, ours.bias
    oracle.u.data, oracle.v.data = ours.score.data.unbind(-1)
    edges = torch.ones(nodes.shape[1], nodes.shape[1]).nonzero().T
    return torch.stack([oracle(graph, edges) for graph in nodes])


def adjacency(layer_sizes):
    return torch.block_diag(*(torch.ones(size, size) for size in layer_sizes))


@pytest.mark.parametrize("concat", [True, False])
def test_attention_equals_the_edge_list_form(concat):
    ours, nodes = GraphAttention(7, 3, 5, concat, 0.2).eval(), torch.randn(2, 6, 7)
    ours.bias.data.normal_()

    torch.testing.assert_close(ours(nodes), edge_attention(ours, nodes))


def test_the_pooling_losses_equal_the_adjacency_form():
    logits = 2 * torch.randn(3, 9, 4)
    _, expected = mincut_pool(torch.zeros(3, 9, 1), adjacency((4, 3, 2)), logits)

    ours = mincut_loss(logits.softmax(2), (4, 3, 2)).mean()

    torch.testing.assert_close(ours, expected)


def test_the_papers_model_equals_the_literal_layers():
    model = HierGAT(7, (4, 3), 5, head_dim=6, n_clusters=3, architecture="paper").eval()
    regions = torch.randn(2, 7, 7)
    layers = map(edge_attention, model.attention, regions.split([4, 3], dim=1), strict=False)
    nodes = torch.nn.functional.elu(torch.cat(list(layers), dim=1))
    clusters, _ = mincut_pool(nodes, adjacency((4, 3)), model.assign(nodes))

    expected = (model.readout.value(clusters) * model.readout.gate(clusters).sigmoid()).sum(1)

    torch.testing.assert_close(model(regions), expected)


@pytest.mark.parametrize(("n_clusters", "expected"), [(8, 30_577_656), (9, 30_577_656 + 1537)])
def test_the_papers_model_has_the_described_size(n_clusters, expected):
    encoder = XceptionRegions(weights=None).transform([torch.zeros(8, 8)]).encoder
    head = HierGAT(2048, encoder.layer_sizes, 100, n_clusters=n_clusters, architecture="paper")

    assert sum(p.numel() for module in (encoder, head) for p in module.parameters()) == expected


def test_the_conditioner_damps_what_varies_within_a_class():
    targets = torch.arange(400) % 2
    vectors = torch.randn(400, 50) * torch.tensor([1.0, 8.0, *[1.0] * 48])
    vectors[:, 0] += 16 * targets - 8  # as wide as the second feature, but it tells the class
    conditioner = Conditioner(50)

    conditioner.fit(vectors[:, None], vectors, targets)

    telling, nuisance = conditioner(vectors).std(0)[:2]
    assert nuisance < 0.5 * telling


def test_the_conditioner_spares_directions_that_few_samples_show_by_chance():
    torch.manual_seed(0)
    vectors, conditioner = torch.randn(20, 500), Conditioner(500)

    conditioner.fit(vectors[:, None], vectors, torch.arange(20) // 2)

    assert conditioner.damping.max() < 0.4


def test_the_conditioner_takes_classes_of_one_sample():
    regions, conditioner = torch.rand(3, 2, 200), Conditioner(200)

    conditioner.fit(regions, regions.mean(1), torch.arange(3))

    torch.testing.assert_close(
        conditioner(regions).norm(dim=2), torch.ones(3, 2), atol=0.05, rtol=0
    )


def test_five_samples_a_class_give_confidence_near_the_accuracy():
    y = torch.arange(2000) % 40
    X = (0.5 * torch.randn(40, 256)[y] + torch.randn(2000, 256)).numpy()
    head = HierGATClassifier(fine_tune=False).fit(X[:200], y[:200].numpy())

    confidence = head.predict_proba(X[200:]).max(1).mean()

    assert confidence == pytest.approx(head.score(X[200:], y[200:].numpy()), abs=0.1)
