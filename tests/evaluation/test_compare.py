import shutil

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.dummy import DummyClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score, log_loss, top_k_accuracy_score
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC

import crckit
from crckit import CRCClassifier, compare, evaluate
from crckit.base.folds import corrected_p_value
from crckit.evaluation.scores import Evaluation
from tests import tiny
from tests.collaborative.formulas import classes


def test_by_default_every_head_runs_frozen_on_one_extraction(photos, counts):
    table = compare(None, *photos, extractor=tiny.regions(), cv=2)

    assert len(table) == 8 and not table["fine_tuned"].any()
    assert table.notna().all(axis=None) and table["accuracy"].min() > 0.7
    assert counts == {"decoded": 30, "encoded": 30}


def test_the_table_agrees_with_cross_val_score():
    X, y = classes([20, 20, 20], 6, spread=2)
    heads = [CRCClassifier(alpha=1), CRCClassifier(alpha=100), LinearSVC(), KNeighborsClassifier(1)]

    table = compare(heads, X, y, extractor="passthrough", cv=4, top_k=3)

    assert list(table.index[:3]) == [
        "CRCClassifier(alpha=1)",
        "CRCClassifier(alpha=100)",
        "LinearSVC",
    ]
    for head, (_, row) in zip(heads, table.iterrows(), strict=True):
        scores = cross_val_score(head, X, y, cv=4)
        assert (row["accuracy"], row["accuracy_std"]) == pytest.approx(
            (scores.mean(), scores.std(ddof=1))
        )
    assert (table["top_3_accuracy"] == 1).all() and np.isnan(table["log_loss"]["LinearSVC"])
    assert table["p_value"][table["accuracy"].idxmax()] == 1


def test_the_paired_test_is_nadeau_and_bengios():
    differences = np.array([0.02, 0.01, 0.03, 0.0, 0.02])
    statistic = stats.ttest_1samp(differences, 0).statistic * np.sqrt(0.2 / (0.2 + 0.25))

    assert corrected_p_value(differences, 0.25) == pytest.approx(2 * stats.t.sf(statistic, 4))


def test_other_classifiers_get_the_whole_image_and_tuning_is_marked(photos):
    heads = {
        "logistic": LogisticRegression(),
        "tuned": tiny.head("linear"),
        "wrapped": CalibratedClassifierCV(tiny.head("linear"), cv=2),
        "stacked": make_pipeline(tiny.head("linear"), CRCClassifier()),
    }
    table = compare(heads, *photos, extractor=tiny.regions(), cv=2)
    alone = make_pipeline(tiny.whole(), LogisticRegression())

    assert table["fine_tuned"].tolist() == [False, True, True, True]
    expected = -cross_val_score(alone, *photos, cv=2, scoring="neg_log_loss").mean()
    assert table["log_loss"]["logistic"] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("groups", [None, np.arange(60) // 2])
@pytest.mark.parametrize("own_extractor", [False, True])
def test_copies_of_a_photo_stay_in_one_fold(photos, tmp_path, groups, own_extractor):
    copies = [shutil.copy(image, tmp_path / f"{i}.jpg") for i, image in enumerate(photos[0])]
    labels = np.tile(np.random.default_rng(0).permutation(photos[1]), 2)
    extractor, head = tiny.whole(), KNeighborsClassifier(1)
    if own_extractor:
        extractor, head = "passthrough", make_pipeline(extractor, head)

    table = compare([head], [*photos[0], *copies], labels, extractor=extractor, groups=groups)

    assert table["accuracy"].item() < 0.7  # a leak would give 1


def test_a_search_round_a_pipeline_gets_what_the_pipeline_gets(photos):
    scaled = make_pipeline(StandardScaler(), CRCClassifier(alpha=1))
    search = GridSearchCV(scaled, {"crcclassifier__alpha": [1]}, cv=2)

    table = compare([scaled, search], *photos, extractor=tiny.regions(), cv=2)

    assert table["log_loss"].nunique() == 1


def test_a_plug_in_is_found_by_name(photos, tmp_path, monkeypatch):
    (tmp_path / "mine-1.dist-info").mkdir()
    (tmp_path / "mine-1.dist-info/METADATA").write_text("Name: mine\nVersion: 1\n")
    (tmp_path / "mine-1.dist-info/entry_points.txt").write_text(
        "[crckit.heads]\nnearest = sklearn.neighbors:KNeighborsClassifier\n"
        "[crckit.extractors]\ntiny = tests.tiny:whole\n"
    )
    monkeypatch.syspath_prepend(tmp_path)

    assert compare(["nearest"], *photos, extractor="tiny", cv=2)["accuracy"].item() > 0.7
    with pytest.raises(ValueError, match="dml-procrc, nearest"):
        compare(["farthest"], *photos)


def test_scores_equal_scikit_learns():
    X, y = classes([30, 10, 20, 15], 5, spread=2)
    model = LogisticRegression().fit(X, y)
    probabilities = model.predict_proba(X)

    result = evaluate(model, X, y)

    assert result.log_loss == pytest.approx(log_loss(y, probabilities))
    assert result.balanced_accuracy == pytest.approx(balanced_accuracy_score(y, model.predict(X)))
    assert result.top_k_accuracy(2) == pytest.approx(top_k_accuracy_score(y, probabilities, k=2))


def test_an_unknown_label_is_a_mistake():
    probabilities = np.array([[0.9, 0.1], [0.1, 0.9], [0.3, 0.7]])
    result = Evaluation(np.array(["a", "z", "b"]), np.array(["a", "b"]), probabilities)

    assert result.accuracy == result.top_k_accuracy(2) == pytest.approx(2 / 3)
    assert result.unknown_labels == ["z"] and result.worst_mistakes(5).tolist() == [1]
    assert result.calibration_error == pytest.approx((0.8 + 0.3) / 3)


def test_balanced_accuracy_shows_a_head_that_ignores_a_small_class():
    X, y = np.arange(40.0)[:, None], np.repeat(["common", "rare"], [36, 4])

    row = compare([DummyClassifier()], X, y, extractor="passthrough", cv=2).iloc[0]

    assert (row["accuracy"], row["balanced_accuracy"]) == pytest.approx((0.9, 0.5))


def test_a_text_column_does_not_hide_a_tables_copies():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(40, 12)).repeat(3, 0)).rename(columns=str)
    numbers = make_column_transformer(("passthrough", list(table)))

    result = crckit.compare(
        ["crc"], table.assign(site="north"), (np.arange(40) % 2).repeat(3), extractor=numbers
    )

    assert result["near_copies"].item() == 120 and result["accuracy"].item() < 0.75
