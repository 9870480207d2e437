import numpy as np
import pytest
import sklearn
import torch
from sklearn.metrics import log_loss
from sklearn.pipeline import make_pipeline

import crckit
from tests import tiny
from tests.collaborative.formulas import classes
from tests.training.test_loop import fail_at_step


@pytest.fixture
def split(photos):
    images, labels = photos
    return images[::2], labels[::2], images[1::2], labels[1::2]


def test_a_validation_set_is_scored_and_changes_nothing():
    (X, y), (X_val, y_val) = classes([20] * 3, 8, spread=2), classes([9] * 3, 8, seed=1, spread=2)
    plain = tiny.head("hiergat", fine_tune=False, max_epochs=6, learning_rate=0.1).fit(X, y)

    head = sklearn.clone(plain).fit(X, y, X_val=X_val, y_val=y_val)

    probabilities, last = head.predict_proba(X_val), head.history_[-1]
    np.testing.assert_array_equal(probabilities, plain.predict_proba(X_val))
    np.testing.assert_allclose(head.held_out_.probabilities, probabilities, atol=1e-6)
    assert last["validation_loss"] == pytest.approx(log_loss(y_val, probabilities), rel=1e-4)
    assert last["validation_accuracy"] == head.score(X_val, y_val)
    assert len(head.history_) == 6 and plain.held_out_ is None


def test_early_stopping_follows_the_validation_set():
    X, y = classes([20] * 3, 8)
    head = tiny.head("linear", fine_tune=False, early_stopping=True, max_epochs=50)

    head.fit(X, y, X_val=X, y_val=(y + 1) % 3)

    best = min(record["validation_loss"] for record in head.history_)
    assert len(head.history_) < 50 and head.held_out_.method == "validation set"
    assert log_loss((y + 1) % 3, head.predict_proba(X)) == pytest.approx(best, rel=1e-4)


def test_rows_held_out_for_early_stopping_are_kept(tmp_path):
    head = tiny.head("linear", fine_tune=False, early_stopping=True).fit(*classes([20] * 3, 8))
    crckit.save(head, tmp_path / "model")

    held_out = crckit.load(tmp_path / "model").held_out_

    best = min(head.history_, key=lambda record: record["validation_loss"])
    assert len(held_out.targets) == 6 and held_out.method == "held-out rows"
    assert held_out.accuracy == pytest.approx(best["validation_accuracy"])


def test_raw_images_and_routed_ones_give_the_same_tuned_model(split):
    images, labels, X_val, y_val = split
    raw, routed = (make_pipeline(tiny.whole(), tiny.head("linear")) for _ in range(2))

    raw.fit(images, labels, linearheadclassifier__X_val=X_val, linearheadclassifier__y_val=y_val)
    with sklearn.config_context(enable_metadata_routing=True):
        routed.fit(images, labels, X_val=X_val, y_val=y_val)

    assert raw[-1].fine_tuned_ and raw[-1].history_ == routed[-1].history_
    assert raw[-1].history_[-1]["validation_accuracy"] == raw.score(X_val, y_val)
    np.testing.assert_allclose(raw[-1].held_out_.probabilities, raw.predict_proba(X_val), atol=1e-6)
    assert len(raw[-1].familiarity_.unseen) == 15


def test_a_tuned_graph_heads_texture_counts_in_each_epochs_score(split):
    images, labels, X_val, y_val = split
    # At this rate the backbone stays put, so solving the texture again changes nothing.
    head = tiny.head("hiergat", learning_rate=1e-9, texture_share=0.9, collaborative_share=0)

    head.fit(tiny.regions().fit_transform(images), labels, X_val=X_val, y_val=y_val)

    expected = log_loss(y_val, head.held_out_.probabilities)
    assert head.fine_tuned_
    assert head.history_[-1]["validation_loss"] == pytest.approx(expected, rel=0.01)


def test_training_photos_do_not_count_as_held_out(photos, split):
    head = tiny.head("linear", fine_tune=False)
    with pytest.warns(UserWarning, match="15 of the 30 photos in X_val"):
        head.fit(tiny.whole().fit_transform(split[0]), split[1], X_val=photos[0], y_val=photos[1])

    assert len(head.held_out_.targets) == 15


@pytest.mark.parametrize(
    ("X_val", "y_val", "message"),
    [
        (np.eye(4), None, "go together"),
        (np.eye(4), [0, 1], "y_val has 2 labels for 4"),
        (np.eye(4), [0, 1, 1, 7], r"y_val has 1 class.*\[7\]"),
        (np.eye(3), [0, 1, 1], "X_val is not like X.*3 features"),
    ],
)
def test_a_bad_validation_set_is_refused(X_val, y_val, message):
    with pytest.raises(ValueError, match=message):
        tiny.head("linear").fit(np.eye(4), [0, 0, 1, 1], X_val=X_val, y_val=y_val)


@pytest.mark.parametrize("changed", ["sample_weight", "y_val"])
def test_a_checkpoint_is_not_resumed_with_other_input(changed, tmp_path, monkeypatch):
    X, y = classes([8, 8], 5)
    head = tiny.head("linear", fine_tune=False, checkpoint=tmp_path)
    given = {"sample_weight": 1 + y, "X_val": X, "y_val": y}
    steps = fail_at_step(monkeypatch, 3, KeyboardInterrupt)  # two steps make an epoch
    with pytest.raises(KeyboardInterrupt):
        head.fit(X, y, **given)

    head.fit(X, y, **given | {changed: given[changed][::-1]})

    assert len(steps) == 3 + 4


def test_spared_rows_train_the_head_but_not_the_backbone():
    objective = crckit.Objective(layer := torch.nn.Linear(3, 2))
    objective.spare_backbone(torch.tensor([False, True, False]))
    features = torch.ones(2, 3, requires_grad=True)

    losses = objective(features, torch.tensor([0, 0]), torch.tensor([1, 2]))

    downward, own = torch.autograd.grad(losses[0], [features, layer.weight], retain_graph=True)
    assert own.all() and not downward.any()
    assert torch.autograd.grad(losses[1], features)[0][1].all()


def test_a_backbone_that_memorises_its_photos_does_not_mark_new_ones():
    def pictures(n_per_class, seed):
        X, y = classes([n_per_class] * 5, 192, seed=seed, spread=4)
        return (128 + 10 * X).clip(0, 255).astype(np.uint8).reshape(-1, 8, 8, 3), y

    with torch.random.fork_rng():
        torch.manual_seed(0)
        backbone = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(192, 32))
    extractor = crckit.GlobalFeatures(backbone, image_size=8, precision="float32")
    head = crckit.LinearHeadClassifier(augment=False, learning_rate=0.01, backbone_lr_scale=1)
    (images, labels), (new, _) = pictures(80, 0), pictures(100, 1)

    model = make_pipeline(extractor, head.set_params(max_epochs=20)).fit(images, labels)

    scores = model.score_samples(new)
    assert np.mean(scores < np.quantile(model.score_samples(images), 0.15)) > 0.35
    assert 0.005 < np.mean(scores < head.familiar_threshold_) < 0.12
