"""Cross-validate candidates photo by photo, so that their differences have paired errors."""

import argparse
import time
from dataclasses import dataclass, field
from typing import Any

import joblib
import numpy as np
import pandas as pd
from sklearn.base import clone
from sklearn.model_selection import StratifiedKFold, cross_val_predict
from sklearn.pipeline import Pipeline


@dataclass
class Experiment:
    """Each seed has its own folds, which all candidates share."""

    images: Any
    labels: Any
    arguments: argparse.Namespace
    _results: dict[str, tuple[np.ndarray, float]] = field(default_factory=dict)

    def row(self, model: Pipeline, reference: Pipeline) -> dict[str, float]:
        """Give accuracy in percent, and its gain over ``reference`` with the standard error."""
        (ranks, seconds), (theirs, _) = self._ranks(model), self._ranks(reference)
        gains = 100 * ((ranks == 0).mean(0) - (theirs == 0).mean(0))
        return {
            "accuracy": 100 * (ranks == 0).mean(),
            "gain": gains.mean(),
            "error": gains.std(ddof=1) / np.sqrt(len(gains)),
            "top 5": 100 * (ranks < 5).mean(),
            "seconds": seconds,
        }

    def _ranks(self, model: Pipeline) -> tuple[np.ndarray, float]:
        """Give each label's place in its prediction, (n_seeds, n_photos), and a fold's time."""
        name = joblib.hash([(type(step), step.get_params()) for _, step in model.steps])
        if name not in self._results:
            start, n_seeds = time.perf_counter(), self.arguments.seeds
            ranks = np.array([self._ranks_for(clone(model), seed) for seed in range(n_seeds)])
            seconds = (time.perf_counter() - start) / (n_seeds * self.arguments.folds)
            self._results[name] = ranks, seconds
        return self._results[name]

    def _ranks_for(self, model: Pipeline, seed: int) -> np.ndarray:
        if "random_state" in model[-1].get_params():
            model[-1].set_params(random_state=seed)
        folds = StratifiedKFold(self.arguments.folds, shuffle=True, random_state=seed)
        found = cross_val_predict(model, self.images, self.labels, cv=folds, method="predict_proba")
        targets = np.unique(self.labels, return_inverse=True)[1]
        return ((-found).argsort(1, stable=True) == targets[:, None]).argmax(1)


def show(title: str, rows: list[dict[str, Any]]) -> None:
    print(f"\n{title}\n{pd.DataFrame(rows).round(1).to_string(index=False)}", flush=True)
