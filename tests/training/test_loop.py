import random
import sys

import numpy as np
import pytest
import torch
from sklearn.pipeline import make_pipeline

import crckit
from crckit.training.objective import Objective
from crckit.training.optimizer import ScheduledOptimizer
from crckit.training.step import Shards, Step
from tests import tiny
from tests.collaborative.formulas import classes


def fitted(photos, name="hiergat", **parameters):
    return make_pipeline(tiny.regions(), tiny.head(name, **parameters)).fit(*photos)


def fail_at_step(monkeypatch, number, error):
    """Give a list that counts the steps taken."""
    step, taken = Step.__call__, []

    def counted(self, *batch):
        taken.append(None)
        if len(taken) == number:
            raise error
        step(self, *batch)

    monkeypatch.setattr(Step, "__call__", counted)
    return taken


@pytest.mark.parametrize("name", ["hiergat", "dml-crc"])
def test_a_seed_decides_the_model_and_leaves_the_global_state(photos, name):
    def states():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    before = states()
    first, again, other = (
        fitted(photos, name, random_state=seed).predict_proba(photos[0]) for seed in (3, 3, None)
    )

    np.testing.assert_array_equal(first, again)
    assert not np.array_equal(first, other)
    assert states() == before


@pytest.mark.parametrize("name", ["hiergat", "dml-crc"])
def test_an_interrupted_fit_resumes_to_the_same_model(photos, tmp_path, monkeypatch, name):
    expected = fitted(photos, name, max_epochs=3).predict_proba(photos[0])
    steps = fail_at_step(monkeypatch, 10, KeyboardInterrupt)  # four steps make an epoch
    with pytest.raises(KeyboardInterrupt):
        fitted(photos, name, max_epochs=3, checkpoint=tmp_path)

    resumed = fitted(photos, name, max_epochs=3, checkpoint=tmp_path)

    assert len(steps) == 10 + 4 and not list(tmp_path.iterdir())
    np.testing.assert_array_equal(resumed.predict_proba(photos[0]), expected)


def test_a_resumed_fit_holds_out_the_same_rows(photos, tmp_path, monkeypatch):
    expected = fitted(photos, "dml-crc", max_epochs=3).predict_proba(photos[0])
    fail_at_step(monkeypatch, 10, KeyboardInterrupt)
    with pytest.raises(KeyboardInterrupt):
        fitted(photos, "dml-crc", max_epochs=3, checkpoint=tmp_path)
    another_split = None, np.array([0, 1, 10, 11, 20, 21])  # as other rounding could give
    monkeypatch.setattr("crckit.training.head.hold_out_with_copies", lambda *_: another_split)

    resumed = fitted(photos, "dml-crc", max_epochs=3, checkpoint=tmp_path)

    np.testing.assert_array_equal(resumed.predict_proba(photos[0]), expected)


def test_a_damaged_checkpoint_of_the_right_length_is_not_used(photos, tmp_path, monkeypatch):
    fail_at_step(monkeypatch, 6, KeyboardInterrupt)
    with pytest.raises(KeyboardInterrupt):
        fitted(photos, checkpoint=tmp_path)
    (file,) = tmp_path.iterdir()
    content = file.read_bytes()
    weights = torch.load(file)["modules"]["0.module.assign.weight"].numpy().tobytes()
    file.write_bytes(content.replace(weights, bytes(len(weights))))

    with pytest.raises(ValueError, match="damaged"):
        fitted(photos, checkpoint=tmp_path)


def test_a_failure_after_the_last_epoch_keeps_the_training(photos, tmp_path, monkeypatch):
    steps = fail_at_step(monkeypatch, 0, None)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("crckit.collaborative.dml.MetricSearch", lambda *_: 1 / 0)
        fitted(photos, "dml-crc", checkpoint=tmp_path)
    n_steps = len(steps)

    assert fitted(photos, "dml-crc", checkpoint=tmp_path).score(*photos) > 0.9
    assert len(steps) == n_steps and not list(tmp_path.iterdir())


def test_a_checkpoint_needs_a_fixed_seed(photos, tmp_path):
    with pytest.raises(ValueError, match="integer random_state"):
        fitted(photos, "dml-crc", checkpoint=tmp_path, random_state=None)


def test_an_interrupted_refit_keeps_the_earlier_model(photos, monkeypatch):
    model = fitted(photos)
    expected = model.predict_proba(photos[0])
    fail_at_step(monkeypatch, 2, KeyboardInterrupt)

    with pytest.raises(KeyboardInterrupt):
        model.fit(photos[0][:20], photos[1][:20])

    np.testing.assert_array_equal(model.predict_proba(photos[0]), expected)


@pytest.mark.parametrize("name", ["hiergat", "linear", "dml-crc"])
def test_a_loss_that_diverges_says_what_to_change(photos, name):
    with pytest.raises(ValueError, match="Lower learning_rate"):
        fitted(photos, name, learning_rate=1e20, optimizer="sgd")


def test_running_out_of_gpu_memory_says_what_to_change(photos, monkeypatch):
    fail_at_step(monkeypatch, 1, torch.OutOfMemoryError())
    with pytest.raises(torch.OutOfMemoryError, match=r"batch_size \(now 8\)"):
        fitted(photos)


def graph_head_on(monkeypatch, n_cores, n_threads, **parameters):
    monkeypatch.setattr("joblib.cpu_count", lambda: n_cores)
    monkeypatch.setattr("crckit.training.step._MIN_SHARD_PARAMETERS", 1)
    monkeypatch.setattr(torch, "get_num_threads", lambda: n_threads)
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    return tiny.head("hiergat", batch_size=30, collaborative_share=0, **parameters)


def test_a_head_shared_between_cores_is_the_same_on_any_number_of_threads(monkeypatch):
    X, y = classes([20, 20, 20], 24)
    one, three = (
        graph_head_on(monkeypatch, 3, n, fine_tune=False, layer_sizes=[2, 1]).fit(X, y)
        for n in (1, 3)
    )

    np.testing.assert_array_equal(one.predict_proba(X), three.predict_proba(X))


def test_shards_add_up_to_the_gradient_of_the_whole_batch(photos, monkeypatch):
    def weights(n_cores):
        options = {"noise": 0, "attention_dropout": 0, "optimizer": "sgd", "learning_rate": 0.1}
        head = graph_head_on(monkeypatch, n_cores, 2, **options)
        make_pipeline(tiny.regions(), head).fit(*photos)
        return [part.state_dict() for part in (head.module_, head.backbone_)]

    torch.testing.assert_close(weights(4), weights(1), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("n_cores", [2, 8, 16, 64, 192])
def test_tuning_uses_a_machine_of_any_size(monkeypatch, n_cores):
    monkeypatch.setattr("joblib.cpu_count", lambda: n_cores)
    monkeypatch.setattr(torch, "get_num_threads", lambda: n_cores)
    monkeypatch.setattr("crckit.training.step.workers", lambda n_workers, each: n_workers * each)
    network, head = torch.nn.Linear(1024, 1024), Objective(torch.nn.Linear(2, 2))

    assert Shards.of(network, head, 32, 1, torch.device("cpu")).workers() == n_cores


@pytest.mark.parametrize("optimizer", ["adamw", "sgd"])
def test_float16_skips_a_step_that_overflows_and_unscales_the_others(optimizer):
    def trained(precision, gradients):
        weights = torch.nn.Parameter(torch.ones(2, 2))
        recipe = tiny.head("linear", optimizer=optimizer, schedule="constant", learning_rate=0.1)
        scheduled = ScheduledOptimizer([([weights], 1.0)], recipe, weights.device, precision, False)
        scheduled.set_progress(0, 1)
        for value in gradients:
            scheduled.step({weights: torch.full((2, 2), value) * scheduled.loss_scale()})
        return weights, float(scheduled.loss_scale())

    weights, scale = trained(torch.float16, [np.inf, 0.5, -2.0])

    torch.testing.assert_close(weights, trained(torch.float32, [0.5, -2.0])[0])
    assert scale == 512


def test_the_schedule_warms_up_and_decays():
    X, y = classes([8, 8], 5)
    history = tiny.head("linear", fine_tune=False, max_epochs=30).fit(X, y).history_
    rates = [record["learning_rate"] for record in history]

    assert rates[0] < rates[1] < rates[2] and rates[3:] == sorted(rates[3:], reverse=True)
    assert rates[-1] < 1e-5 < 9e-4 < max(rates) <= 1e-3


def test_early_stopping_keeps_the_best_epoch():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(100, 40)), rng.integers(0, 2, 100)
    options = {"fine_tune": False, "early_stopping": True, "schedule": "constant"}
    head = tiny.head("hiergat", max_epochs=100, learning_rate=0.03, **options).fit(X, y)
    best = 1 + np.argmin([record["validation_loss"] for record in head.history_])
    shorter = tiny.head("hiergat", max_epochs=int(best), learning_rate=0.03, **options).fit(X, y)

    assert len(head.history_) == best + 3 < 100
    np.testing.assert_array_equal(head.predict_proba(X), shorter.predict_proba(X))


@pytest.mark.parametrize("name", ["hiergat", "linear"])
def test_class_weights_favour_the_small_class(name):
    X, y = classes([200, 10], 6, spread=2)
    queries = classes([1, 300], 6, seed=1, spread=2)
    plain, balanced = (
        tiny.head(name, fine_tune=False, class_weight=weight).fit(X, y).score(*queries)
        for weight in (None, "balanced")
    )
    assert balanced > plain + 0.2


@pytest.mark.parametrize("name", ["hiergat", "linear"])
def test_the_default_does_not_ignore_small_classes(name):
    X, y = classes([30, 3] * 8, 128, spread=1.5)
    queries = classes([40] * 16, 128, seed=1, spread=1.5)
    plain, weighted = (
        tiny.head(name, fine_tune=False, **weighting).fit(X, y).score(*queries)
        for weighting in ({"class_weight": None}, {})
    )
    assert weighted > plain + 0.03


@pytest.mark.parametrize(
    ("is_terminal", "verbose", "shown"), [(1, "auto", 1), (0, "auto", 0), (0, 1, 1), (1, 0, 0)]
)
def test_the_bar_shows_where_someone_watches(monkeypatch, is_terminal, verbose, shown):
    from extractors.runtime.progress import progress_bar

    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    with progress_bar(verbose, 1, "Training", "step") as bar:
        assert bar.disable != shown


def test_a_head_of_ones_own_needs_one_method(photos):
    class TwoLayers(crckit.TrainableHead):
        def build_module(self, shape, n_classes):
            layers = torch.nn.Linear(shape[0], 16), torch.nn.ReLU(), torch.nn.Linear(16, n_classes)
            return torch.nn.Sequential(*layers)

    head = TwoLayers(batch_size=8, learning_rate=0.01)
    assert make_pipeline(tiny.whole(), head).fit(*photos).score(*photos) > 0.9
    assert head.fine_tuned_
