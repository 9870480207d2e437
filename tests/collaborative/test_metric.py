import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.datasets import load_wine
from sklearn.pipeline import make_pipeline

import crckit
from crckit import CollaborativeLayer, DMLCRCClassifier, DMLProCRCClassifier
from tests import tiny
from tests.collaborative import formulas
from tests.collaborative.formulas import power

KINDS = [DMLCRCClassifier, DMLProCRCClassifier]


def left_out_codes(X, sigma, alpha):
    white, codes = X @ power(sigma, -0.5), np.zeros((len(X), len(X)))
    for i, others in enumerate(~np.eye(len(X), dtype=bool)):
        system = white[others] @ white[others].T + alpha * np.eye(len(X) - 1)
        codes[i, others] = np.linalg.solve(system, white[others] @ white[i])
    return codes


@given(st.sampled_from(KINDS), st.integers(2, 40), st.integers(0, 5), st.integers(0, 99))
def test_the_metric_is_positive_definite_and_its_cost_falls(kind, n_features, n_copies, seed):
    X, y = formulas.classes([5, 7, 4], n_features, seed)
    X[:, 0] = 0  # a singular scatter
    X, y = np.vstack([X, X[:n_copies]]), np.append(y, y[:n_copies])

    head = kind(fine_tune=False, metric="residual").fit(X, y)

    np.testing.assert_array_equal(head.metric_, head.metric_.T)
    assert np.linalg.eigvalsh(head.metric_).min() > 0
    assert (np.diff(head.objective_history_) <= 1e-9).all()
    assert head.n_iter_ == len(head.objective_history_) >= 1
    assert np.isfinite(head.predict_proba(X)).all()


def test_the_metric_is_stationary():
    X, y = formulas.classes([15, 15, 15], 6, spread=3)
    options = {
        "metric": "residual",
        "alpha": 0.5,
        "metric_penalty": 2.0,
        "metric_share": 1,
        "tol": 1e-10,
        "max_iter": 200,
    }
    head = DMLCRCClassifier(fine_tune=False, **options).fit(X, y)
    X, sigma, inverse = formulas.unit(X), head.metric_, np.linalg.inv(head.metric_)
    codes = left_out_codes(X, sigma, 0.5)
    residuals = X - codes @ X
    scatter = residuals.T @ residuals

    np.testing.assert_allclose(inverse @ scatter @ inverse, 2 * 2.0 * sigma, atol=1e-7)
    cost = np.trace(inverse @ scatter) + 0.5 * np.sum(codes**2) + 2.0 * np.sum(sigma**2)
    assert head.objective_history_[-1] == pytest.approx(cost)
    np.testing.assert_allclose(head.transform(X), X @ power(sigma, -0.5), atol=1e-9)


@pytest.mark.parametrize(
    ("kind", "base"), [(KINDS[0], crckit.CRCClassifier), (KINDS[1], crckit.ProCRCClassifier)]
)
def test_without_the_metric_it_is_its_base(kind, base):
    X, y = formulas.classes([9, 6, 12], 8)
    ours = kind(fine_tune=False, metric_share=0, **base().get_params()).fit(X, y)

    np.testing.assert_array_equal(ours.predict_proba(X), base().fit(X, y).predict_proba(X))


@pytest.mark.parametrize("metric", ["residual", "discriminant"])
def test_the_whole_metric_is_crc_in_the_learned_space(metric):
    X, y = formulas.classes([9, 6, 12], 20)
    head = DMLCRCClassifier.paper(fine_tune=False, alpha=0.1, metric=metric).fit(X, y)
    white = head.transform(X)

    expected = crckit.CRCClassifier.paper(alpha=0.1).fit(white, y).decision_function(white)

    np.testing.assert_allclose(head.decision_function(X), expected, rtol=1e-8)


@pytest.mark.parametrize("seed", range(2))
def test_validation_refuses_a_metric_that_would_do_harm(seed):
    def drowned(size):
        X, y = formulas.classes([size] * 6, 30, seed + size)
        X[:, :5] += 40 * np.random.default_rng(seed + size).normal(size=(len(y), 5))
        return X, y

    def score(share):
        head = DMLCRCClassifier(
            fine_tune=False, kernel="rbf", metric="residual", metric_share=share
        )
        return head.fit(*drowned(40)).score(*drowned(200))

    assert score(1) + 0.05 < score(0) == score("auto")


@pytest.mark.parametrize("metric", ["residual", "discriminant"])
@pytest.mark.parametrize("share", [1, "auto"])
@pytest.mark.parametrize("kind", KINDS)
def test_the_chosen_alpha_gives_the_same_model_under_a_metric(kind, share, metric):
    X, y = load_wine(return_X_y=True)
    X = (X - X.mean(0)) / X.std(0)
    head = kind(fine_tune=False, metric=metric, metric_share=share)
    expected = head.fit(X, y).predict_proba(X)

    found = head.set_params(alpha=head.alpha_).fit(X, y).predict_proba(X)

    np.testing.assert_allclose(found, expected, atol=1e-9)


@pytest.mark.parametrize("n_features", [4, 20])
@pytest.mark.parametrize(("rule", "gamma"), [("residual", 0.0), ("probabilistic", 0.05)])
def test_the_layer_is_the_formula_after_whitening_and_passes_gradcheck(n_features, rule, gamma):
    X, y = formulas.classes([4, 3, 3], n_features)
    sigma = np.cov(np.random.default_rng(0).normal(size=(n_features, 50)))
    atoms, targets, metric = (
        torch.tensor(X, requires_grad=True),
        torch.tensor(y),
        torch.tensor(sigma),
    )
    layer = CollaborativeLayer(0.3, gamma, rule)

    for matrix, white in ((None, X), (metric, X @ power(sigma, -0.5))):
        expected = formulas.scores(white, y, white[:3] / 2, 0.3, rule, gamma)
        scores = layer.bind(atoms, targets, matrix)(atoms[:3] / 2)
        np.testing.assert_allclose(scores.detach(), expected, rtol=1e-8)
    assert torch.autograd.gradcheck(
        lambda rows: layer.bind(rows, targets, metric)(rows[:3], torch.arange(3)),
        atoms,
        fast_mode=True,
    )


@pytest.mark.parametrize("n_features", [4, 20])
def test_autograd_equals_the_analytic_gradients(n_features):
    X, y = formulas.classes([4, 3, 3], n_features)
    sigma = np.cov(np.random.default_rng(0).normal(size=(n_features, 50)))
    atoms, inverse = torch.tensor(X, requires_grad=True), np.linalg.inv(sigma)
    layer = CollaborativeLayer(0.3).bind(atoms, torch.tensor(y), torch.tensor(sigma))

    query = np.ones(n_features)
    code = np.linalg.solve(X @ inverse @ X.T + 0.3 * np.eye(10), X @ inverse @ query)
    (found,) = torch.autograd.grad(layer.cost(torch.tensor(query[None])), atoms, retain_graph=True)
    np.testing.assert_allclose(found, -2 * np.outer(code, inverse @ (query - code @ X)), atol=1e-8)

    rest = np.eye(10) - left_out_codes(X, sigma, 0.3)
    (found,) = torch.autograd.grad(layer.cost(atoms, torch.arange(10)).sum(), atoms)
    np.testing.assert_allclose(found, 2 * rest.T @ (rest @ X) @ inverse, atol=1e-8)


def test_the_validation_score_is_near_chance_on_random_labels():
    pictures = np.random.default_rng(0).integers(256, size=(40, 8, 8, 3), dtype=np.uint8)
    images, labels = np.tile(pictures, (2, 1, 1, 1)), np.arange(80) % 4  # each one twice
    head = tiny.head("dml-crc", max_epochs=4, validation_fraction=0.4, augment=False)

    model = make_pipeline(tiny.whole(), head).fit(images, labels)

    assert head.validation_score_ < 0.6 < model.score(images, labels)
    assert len(head.familiarity_.unseen) == len(head.held_rows_)  # which set its threshold


@pytest.mark.parametrize("name", ["dml-crc", "dml-procrc"])
def test_the_probe_tunes_the_backbone_on_photos_without_classmates(photos, name):
    def moves(**options):
        head = tiny.head(name, weight_decay=0, **options)
        model = make_pipeline(tiny.whole(), head).fit(photos[0][::10], photos[1][::10])
        return not torch.equal(*(next(step.backbone_.parameters()) for step in model))

    assert moves()
    assert not moves(probe=False)


def test_the_papers_loss_has_no_probe(photos):
    def history(probe):
        head = DMLCRCClassifier.paper(max_epochs=1, probe=probe, random_state=0)
        return make_pipeline(tiny.whole(), head).fit(*photos)[-1].history_

    assert history(True) == history(False)


def test_a_solve_too_large_for_memory_is_refused_before_tuning(monkeypatch):
    images, labels = np.zeros((3000, 8, 8, 3), np.uint8), np.arange(3000) % 2
    monkeypatch.setattr("crckit.collaborative.solvers.free_memory", lambda device: 10**6)
    monkeypatch.delattr("crckit.training.head.TrainableHead._train")

    with pytest.raises(MemoryError, match="kernel='linear'"):
        make_pipeline(tiny.whole(), tiny.head("dml-crc")).fit(images, labels)


@pytest.mark.parametrize("loss", ["discriminative", "reconstruction"])
def test_the_dictionary_comes_from_the_final_backbone(photos, loss):
    head = tiny.head("dml-crc", loss=loss, metric_share=0, fit_intercept=False)
    model = make_pipeline(tiny.whole(), head).fit(*photos)
    tuned = model[0].transform(photos[0]).with_backbone(head.backbone_).view("whole")

    rows = head.classifier_.coders_[0].training_rows()[head.classifier_.atom_rows_.argsort()]

    np.testing.assert_allclose(rows, formulas.unit(tuned), atol=1e-6)
    assert hasattr(head, "validation_score_") and not hasattr(head, "loo_score_")
