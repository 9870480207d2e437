"""Training curves, and the results of a sweep."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, PercentFormatter
from sklearn.utils.validation import check_is_fitted

from crckit.base.held_out import HeldOut
from crckit.base.pipelines import find_step
from crckit.plots import sweeps
from crckit.plots.display import PAGE_WIDTH, Display, plain
from crckit.training.head import TrainableHead

_PANELS: dict[str, dict[str, str | None]] = {
    "Held-out accuracy": {"validation_accuracy": "each epoch"},
    "Loss": {"loss": "training", "validation_loss": "held out"},
    "Learning rate": {"learning_rate": None},
}
_NOTHING_HELD_OUT = "To see accuracy on held-out photos,\nfit with X_val or early_stopping=True."


@dataclass(eq=False, repr=False)
class TrainingCurveDisplay(Display):
    """Each epoch's held-out accuracy if there is any, its losses and its learning rate.

    Training accuracy is never shown. ``held_out`` scores the finished head, which may hold more
    than the network that the epochs trained. Early stopping went back to ``kept_epoch``.
    """

    history: pd.DataFrame
    held_out: HeldOut | None = None
    kept_epoch: int | None = None

    def __post_init__(self) -> None:
        self.panel_size = PAGE_WIDTH / len(self._panels()), 3.2

    @classmethod
    def from_estimator(cls, estimator: Any, *, ax: Any = None) -> Self:
        """Draw the ``history_`` of a model's trainable head."""
        head = find_step(estimator, TrainableHead)
        check_is_fitted(head)
        if not head.history_:
            raise ValueError(f"This {type(head).__name__} was frozen, so it ran no epochs.")
        history = pd.DataFrame(head.history_).set_index("epoch")
        has_stopped = head.early_stopping and "validation_loss" in history
        kept = int(history["validation_loss"].idxmin()) if has_stopped else None
        return cls(history, head.held_out_, kept).plot(ax)

    def _panels(self) -> list[str]:
        return [title for title, lines in _PANELS.items() if lines.keys() & set(self.history)]

    def _grid(self) -> tuple[int, int]:
        return 1, len(self._panels())

    def _draw(self, axes: np.ndarray) -> None:
        for ax, title in zip(axes.flat, self._panels(), strict=True):
            for column, label in _PANELS[title].items():
                if column in self.history:
                    colour = "C0" if column.startswith("validation") else "0.5"
                    ax.plot(self.history[column], marker=".", color=colour, label=label)
            ax.set_title(title, fontsize=11)
            ax.set_xlabel("Epoch")
            ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
            ax.grid(alpha=0.3)
        if "validation_accuracy" in self.history:
            self._mark_the_result(axes[0, 0])
            axes[0, 1].legend(fontsize=9)
        else:
            note = _NOTHING_HELD_OUT
            if self.held_out is not None:
                note = (
                    f"Finished head: {self.held_out.accuracy:.1%} right\n({self.held_out.method})"
                )
            axes[0, 0].legend(fontsize=9, title=note, title_fontsize=9)

    def _mark_the_result(self, ax: Axes) -> None:
        ax.yaxis.set_major_formatter(PercentFormatter(1))
        if self.held_out is not None:
            accuracy = self.held_out.accuracy
            ax.axhline(accuracy, color="C1", linestyle="--", label=f"finished head: {accuracy:.1%}")
        if self.kept_epoch is not None:
            ax.axvline(self.kept_epoch, color="black", linestyle=":", label="epoch kept")
        ax.legend(fontsize=9)


@dataclass(eq=False, repr=False)
class SweepDisplay(Display):
    """A search's score against its parameters, or a comparison's rows from best to worst.

    One parameter gives a line, beside the time to fit. A second gives a line for each of its
    values, or a heat map if it has over four. Any other search gets a panel for each parameter,
    with the best candidate at each value.

    Attributes
    ----------
    results : DataFrame
        A named row for each candidate, with its ``score``, ``std`` and ``fit_time``; from a
        comparison, ``within_noise`` too.
    score_name : str
    parameters : DataFrame or None
        A column for each parameter that varies, NaN where a candidate does not set it.
    """

    results: pd.DataFrame
    score_name: str = "Score"
    parameters: pd.DataFrame | None = None

    def __post_init__(self) -> None:
        self._chart = sweeps.chart_for(self.results, self.parameters, plain(self.score_name))
        self.panel_size = self._chart.panel_size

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
        parameters = sweeps.varied_parameters(table)
        name = str(metric).replace("_", " ").capitalize()
        return cls(results[["score", "std", "fit_time"]], name, parameters).plot(ax)

    @classmethod
    def from_comparison(cls, table: pd.DataFrame, *, ax: Any = None) -> Self:
        """Draw what :func:`compare` gave, with each extractor's rows together."""
        results = table.rename(columns={"accuracy": "score", "accuracy_std": "std"})
        return cls(results.filter(["score", "std", "fit_time", "within_noise"]), "Accuracy").plot(
            ax
        )

    def _grid(self) -> tuple[int, int]:
        return self._chart.grid

    def _draw(self, axes: np.ndarray) -> None:
        self._chart.draw(axes)


def _candidate_name(parameters: dict[str, Any]) -> str:
    text = ", ".join(f"{name.rpartition('__')[2]}={value}" for name, value in parameters.items())
    return " ".join(text.split())  # an estimator's repr runs over several lines
