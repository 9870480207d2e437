import numpy as np
import pytest
from sklearn.datasets import load_digits, make_circles

import crckit
from crckit import HierGATClassifier

X, y = load_digits(n_class=4, return_X_y=True)
X, y = X[:120], y[:120]
ALL_ON = {"conditioning": True, "noise": 0.04, "skip": True, "average": True, "probe": True}
ALL_ON |= {"collaborative_share": 0.5}


def fitted(labels=y, **parameters):
    small = {"fine_tune": False, "layer_sizes": (3, 1), "head_dim": 8, "max_epochs": 2}
    return HierGATClassifier(**small | parameters).fit(X, labels)


@pytest.fixture(scope="module")
def usual():
    return fitted().decision_function(X)


def test_the_switches_lead_from_the_paper_to_the_defaults(usual):
    all_off = {name: type(value)() for name, value in ALL_ON.items()}

    np.testing.assert_array_equal(
        fitted(architecture="paper", **ALL_ON).decision_function(X), usual
    )
    np.testing.assert_array_equal(
        fitted(**all_off).decision_function(X), fitted(architecture="paper").decision_function(X)
    )


@pytest.mark.parametrize("name", [*ALL_ON, "attention"])
def test_each_switch_changes_the_model_and_is_saved(usual, name, tmp_path):
    head = fitted(**{name: type(ALL_ON.get(name, True))()})
    crckit.save(head, tmp_path / "model")

    found = crckit.load(tmp_path / "model").decision_function(X)

    assert not np.array_equal(found, usual)
    np.testing.assert_allclose(found, head.decision_function(X), atol=1e-6)


def test_a_switch_that_is_thrown_after_the_fit_stops_the_save(tmp_path):
    with pytest.raises(ValueError, match="changed since fit"):
        crckit.save(fitted().set_params(skip=False), tmp_path / "model")


def test_without_attention_a_region_ignores_the_others():
    def first_nodes(head, rows):
        return head.map_batches(rows, lambda batch: head.trace(batch).nodes[:, 0])

    changed = np.hstack([X[:, :16], X[::-1, 16:]])
    alone, attending = fitted(attention=False), fitted()

    np.testing.assert_array_equal(first_nodes(alone, changed), first_nodes(alone, X))
    assert not np.allclose(first_nodes(attending, changed), first_nodes(attending, X))


def test_transform_gives_what_the_graph_has_learned():
    by_parity, by_size = fitted(y % 2), fitted(y // 2)

    assert (
        by_parity.transform(X).shape
        == (len(X), len(by_parity.get_feature_names_out()))
        == (120, 24)
    )
    assert not np.allclose(by_parity.transform(X), by_size.transform(X))


def test_the_collaborative_member_finds_curved_boundaries():
    points, labels = make_circles(400, noise=0.05, factor=0.5, random_state=0)

    def score(share):
        head = HierGATClassifier(
            fine_tune=False, head_dim=2, max_epochs=1, collaborative_share=share
        )
        return head.fit(points[:200], labels[:200]).score(points[200:], labels[200:])

    assert score(0) < 0.8 < 0.95 < score("auto")


def test_rows_held_out_for_early_stopping_stay_out_of_the_collaborative_member():
    head = fitted(
        np.random.default_rng(0).permutation(y), early_stopping=True, validation_fraction=0.4
    )

    assert head.held_out_.accuracy < 0.5
