from types import SimpleNamespace

import numpy as np
import pytest
from sklearn.datasets import load_iris
from sklearn.dummy import DummyClassifier
from sklearn.model_selection import GridSearchCV, ParameterGrid

import crckit
from crckit import SweepDisplay, TrainingCurveDisplay
from tests import tiny

X, y = load_iris(return_X_y=True)


def swept(grid, score):
    """Draw a search in which each candidate scored ``score(**parameters)``."""
    candidates = list(ParameterGrid(grid))
    results = {"params": candidates, "mean_test_score": [score(**c) for c in candidates]}
    results |= {"std_test_score": 0.1, "mean_fit_time": 1.0}
    return SweepDisplay.from_estimator(SimpleNamespace(cv_results_=results))


def curves(ax):
    return [np.asarray(bars.lines[0].get_xydata(), float).tolist() for bars in ax.containers]


def texts(labels):
    return [label.get_text() for label in labels]


def test_a_score_is_drawn_against_its_parameter_with_error_bars():
    search = GridSearchCV(crckit.CRCClassifier(), {"alpha": [10, 0.01, 1000]}, cv=2).fit(X, y)
    scores, spread = (search.cv_results_[f"{n}_test_score"][[1, 0, 2]] for n in ("mean", "std"))

    display = SweepDisplay.from_estimator(search)

    ax = display.axes_[0, 0]
    np.testing.assert_allclose(curves(ax), [np.c_[[0.01, 10, 1000], scores]])
    bars = np.array(ax.containers[0].lines[2][0].get_segments())[:, :, 1]
    np.testing.assert_allclose(bars, np.c_[scores - spread, scores + spread])
    assert (ax.get_xlabel(), ax.get_xscale()) == ("alpha", "log")
    assert list(display.results.index) == ["alpha=10", "alpha=0.01", "alpha=1000"]


def test_a_second_parameter_gives_lines_along_the_numeric_one():
    grid = {"kind": [None, "$a^$", True], "size": [2, 1], "fixed": [0]}
    display = swept(grid, lambda kind, size, fixed: size + 10 * grid["kind"].index(kind))

    assert curves(display.axes_[0, 0]) == [[[1, 1 + k], [2, 2 + k]] for k in (0, 10, 20)]
    assert texts(display.axes_[0, 1].get_legend().texts) == ["None", r"\$a^\$", "True"]


def test_two_long_lists_give_a_heat_map_that_marks_failures():
    grid = {"a": [5, 4, 3, 2, 1, 0], "b": ["auto", 3, 2, 1, 0]}
    ax = swept(grid, lambda a, b: np.nan if b == "auto" else a + 10 * b).axes_[0, 0]

    np.testing.assert_array_equal(
        ax.images[0].get_array()[:4], np.add.outer([0, 10, 20, 30], range(6))
    )
    assert texts(ax.get_yticklabels()) == ["0", "1", "2", "3", "auto"]
    assert texts(ax.texts).count("failed") == 6


def test_more_parameters_get_a_panel_each_with_the_best_at_each_value():
    display = swept({"a": [1, 2], "b": [1, 2], "c": [1, 2]}, lambda a, b, c: 100 * a - 10 * b + c)

    assert [curves(ax) for ax in display.axes_.flat] == [
        [[[1, 92], [2, 192]]],
        [[[1, 192], [2, 182]]],
        [[[1, 191], [2, 192]]],
    ]


def test_separate_grids_are_not_mixed():
    grids = [{"x__size": [1, 2]}, {"y__size": [[3], [4, 5]]}]
    display = swept(grids, lambda x__size=0, y__size=(): x__size + sum(y__size))

    assert [ax.get_xlabel() for ax in display.axes_.flat] == ["x__size", "y__size"]
    assert [curves(ax) for ax in display.axes_.flat] == [[[[1, 1], [2, 2]]], [[[0, 3], [1, 9]]]]


@pytest.mark.parametrize("names", ["a", "abcdefghij"])
def test_candidates_that_fit_no_axis_are_ranked(names):
    ax = swept({"name": list(names)}, lambda name: ord(name)).axes_[0, 0]

    assert texts(ax.get_yticklabels()) == [f"name={name}" for name in reversed(names)]


def test_a_comparison_groups_its_extractors_and_marks_real_gaps(photos):
    heads = {"guess": DummyClassifier(), "crc": "crc"}
    extractors = {"regions": tiny.regions(), "whole": tiny.whole()}
    table = crckit.compare(heads, *photos, extractor=extractors, cv=3)

    ax = SweepDisplay.from_comparison(table).axes_[0, 0]

    assert texts(ax.get_yticklabels()) == ["regions", "crc", "guess", "whole", "crc", "guess"]
    np.testing.assert_array_equal(ax.lines[-1].get_ydata(), ax.get_yticks()[[2, 5]])
    one = SweepDisplay.from_comparison(table.loc["whole"]).axes_[0, 0]
    assert texts(one.get_yticklabels()) == ["crc", "guess"]


def test_the_training_curve_leads_with_held_out_accuracy():
    head = tiny.head("hiergat", fine_tune=False, max_epochs=3, early_stopping=True, random_state=0)
    head.fit(X[::2], y[::2], X_val=X[1::2], y_val=y[1::2])

    ax = TrainingCurveDisplay.from_estimator(head).axes_[0, 0]

    epochs, finished, kept = ax.lines
    assert list(epochs.get_ydata()) == [epoch["validation_accuracy"] for epoch in head.history_]
    assert finished.get_ydata()[0] == pytest.approx(head.score(X[1::2], y[1::2]))
    assert kept.get_xdata()[0] == min(head.history_, key=lambda e: e["validation_loss"])["epoch"]


def test_without_held_out_rows_no_accuracy_is_drawn():
    axes = TrainingCurveDisplay.from_estimator(
        tiny.head("hiergat", fine_tune=False).fit(X, y)
    ).axes_[0]

    assert [ax.get_title() for ax in axes] == ["Loss", "Learning rate"]
    assert "X_val" in axes[0].get_legend().get_title().get_text()
