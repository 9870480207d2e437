import numpy as np
import pytest

from crckit import CRCClassifier, ProCRCClassifier
from crckit.collaborative import screening

HEADS = [
    CRCClassifier(alpha=0.1, rule="residual"),
    CRCClassifier(alpha=0.1, rule="regularized", class_weight="balanced", fit_intercept=True),
    ProCRCClassifier(alpha=0.1, gamma=0.01),
]


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("most_contenders", [0, 1])
@pytest.mark.parametrize("separation", [0.1, 1])
def test_predict_finds_the_class_of_the_best_score(monkeypatch, head, most_contenders, separation):
    rng = np.random.default_rng(0)
    y = rng.integers(60, size=3000)  # classes of many sizes
    X = (separation * rng.normal(size=(60, 400))[y] + rng.normal(size=(3000, 400))).astype("f4")
    X[-1] = 0
    screened, screen = [], screening._screen
    monkeypatch.setattr(screening, "_screen", lambda *given: screened.append(1) or screen(*given))
    monkeypatch.setattr(screening, "_MOST_CONTENDERS", most_contenders)

    predicted = head.set_params(device="cpu").fit(X[:2000], y[:2000]).predict(X[2000:])

    assert screened
    np.testing.assert_array_equal(predicted, head.decision_function(X[2000:]).argmax(1))
