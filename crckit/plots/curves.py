"""Training curves, and the results of a sweep."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from matplotlib.ticker import MaxNLocator
from sklearn.utils.validation import check_is_fitted

from crckit.base.pipelines import find_step
from crckit.plots.display import Display, plain
from crckit.training.head import TrainableHead

_PANELS = {
    "Loss": ["loss", "validation_loss"],
    "Accuracy": ["validation_accuracy"],
    "Learning rate": ["learning_rate"],
}
_MAX_CANDIDATES = 40


@dataclass(eq=False, repr=False)
class TrainingCurveDisplay(Display):
    """Each epoch's loss and learning rate; with early stopping, the validation scores too."""

    history: pd.DataFrame

    panel_size = (4.0, 3.2)

    @classmethod
    def from_estimator(cls, estimator: Any, *, ax: Any = None) -> Self:
        """Draw the ``history_`` of a model's trainable head."""
        head = find_step(estimator, TrainableHead)
        check_is_fitted(head)
        if not head.history_:
            raise ValueError(f"This {type(head).__name__} was frozen, so it ran no epochs.")
        return cls(pd.DataFrame(head.history_).set_index("epoch")).plot(ax)

    def _panels(self) -> dict[str, list[str]]:
        found = {title: [c for c in names if c in self.history] for title, names in _PANELS.items()}
        return {title: columns for title, columns in found.items() if columns}

    def _grid(self) -> tuple[int, int]:
        return 1, len(self._panels())

    def _draw(self, axes: np.ndarray) -> None:
        for ax, (title, columns) in zip(axes.flat, self._panels().items(), strict=True):
            for column in columns:
                part, colour = (
                    ("validation", "C1") if "validation" in column else ("training", "C0")
                )
                ax.plot(self.history[column], marker=".", color=colour, label=part)
            ax.set(xlabel="Epoch", ylabel=title)
            ax.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes[0, 0].legend()


@dataclass(eq=False, repr=False)
class SweepDisplay(Display):
    """A search's candidates from best to worst, with the spread over folds and the time to fit.

    ``results`` has the columns ``score``, ``std`` and ``fit_time``, and a named row for each.
    """

    results: pd.DataFrame
    score_name: str = "Score"

    def __post_init__(self) -> None:
        self.panel_size = 4.8, 1.2 + 0.28 * min(len(self.results), _MAX_CANDIDATES)

    @classmethod
    def from_estimator(cls, search: Any, *, metric: str | None = None, ax: Any = None) -> Self:
        """Draw a fitted search; with several scorers, its ``metric`` or the refitted one."""
        if not hasattr(search, "cv_results_"):
            raise TypeError(f"This plot needs a fitted search; got {type(search).__name__}.")
        table = pd.DataFrame(search.cv_results_)
        metric = metric or (search.refit if getattr(search, "multimetric_", False) else "score")
        if f"mean_test_{metric}" not in table:
            names = [c.removeprefix("mean_test_") for c in table if c.startswith("mean_test_")]
            raise ValueError(f"metric must be one of {names}; got {metric!r}.")
        columns = {f"mean_test_{metric}": "score", f"std_test_{metric}": "std"}
        results = table.rename(columns=columns | {"mean_fit_time": "fit_time"})
        results.index = pd.Index(map(_candidate_name, table["params"]))
        return cls(results[["score", "std", "fit_time"]], str(metric).capitalize()).plot(ax)

    @classmethod
    def from_comparison(cls, table: pd.DataFrame, *, ax: Any = None) -> Self:
        """Draw what :func:`compare` gave."""
        results = table.rename(columns={"accuracy": "score", "accuracy_std": "std"})
        return cls(results[["score", "std", "fit_time"]], "Accuracy").plot(ax)

    def _grid(self) -> tuple[int, int]:
        return 1, 2

    def _draw(self, axes: np.ndarray) -> None:
        scores, times = axes.flat
        shown = self.results.sort_values("score", ascending=False, kind="stable")[:_MAX_CANDIDATES]
        rows = np.arange(len(shown))
        scores.errorbar(shown["score"], rows, xerr=shown["std"], fmt="o", capsize=3)
        scores.set_yticks(rows, [plain(name, 70) for name in shown.index], fontsize=9)
        scores.set_xlabel(f"{plain(self.score_name)} ± standard deviation")
        if len(shown) < len(self.results):
            scores.set_title(f"The best {len(shown)} of {len(self.results)}", fontsize=10)
        times.barh(rows, shown["fit_time"], height=0.6, color="0.6")
        times.set(xlabel="Seconds to fit", yticks=[])
        for ax in (scores, times):
            ax.set_ylim(len(shown) - 0.5, -0.5)
            ax.grid(axis="x", alpha=0.3)


def _candidate_name(parameters: dict[str, Any]) -> str:
    text = ", ".join(f"{name.rpartition('__')[2]}={value}" for name, value in parameters.items())
    return " ".join(text.split())  # an estimator's repr runs over several lines
