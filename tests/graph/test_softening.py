import numpy as np
import pytest
import torch
from sklearn.metrics import log_loss

from crckit.graph.collaborator import Collaborator
from tests import tiny
from tests.collaborative.formulas import classes


def test_a_head_that_was_fitted_on_flattering_rows_is_made_less_sure():
    head = tiny.head("hiergat", fine_tune=False).fit(*classes([30] * 4, 16, spread=0.5))
    (X, y), (queries, truth) = (classes([50] * 4, 16, seed=seed, spread=4) for seed in (1, 2))
    before = head.predict_proba(queries)

    head.calibrate(torch.tensor(X).float(), y)

    after = head.predict_proba(queries)
    assert 0.25 <= head.softening_ < 0.6
    assert log_loss(truth, after) < 0.9 * log_loss(truth, before)
    np.testing.assert_array_equal(after.argmax(1), before.argmax(1))


@pytest.mark.parametrize(
    ("unseen", "expected"),
    [("spared", (27, 3, 30)), ("stopping", (27, 3, 27)), ("validation", (15, 15, 15))],
)
def test_the_rows_that_calibrate_are_not_yet_in_the_dictionary(
    photos, monkeypatch, unseen, expected
):
    def softening(member, summaries, targets):
        counts.extend([len(member.classifier.classifier_.atom_rows_), len(targets)])
        return 0.7

    counts, X, y = [], tiny.regions().fit_transform(photos[0]), photos[1]
    monkeypatch.setattr(Collaborator, "softening", softening)
    head = tiny.head("hiergat", max_epochs=1, early_stopping=unseen == "stopping")

    if unseen == "validation":
        head.fit(X[::2], y[::2], X_val=X[1::2], y_val=y[1::2])
    else:
        head.fit(X, y)

    assert (*counts, len(head.collaborator_.classifier.classifier_.atom_rows_)) == expected
    assert head.softening_ == 0.7
