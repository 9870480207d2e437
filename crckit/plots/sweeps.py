"""The charts that a sweep is drawn as, and the choice between them."""

import math
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import NullLocator
from matplotlib.transforms import ScaledTranslation

from crckit.plots.display import PAGE_WIDTH, plain, wrapped_grid

_MAX_LINES = 4
_MAX_TICKS = 8
_MAX_CELLS = 12  # to a side of a heat map, each with its figures
_MAX_ROWS = 40
_LOG_BELOW = 0.4  # values whose median is under this share of the largest go on a log axis
_SPREAD = "± standard deviation"
_SECONDS = "Seconds to fit"


def varied_parameters(table: pd.DataFrame) -> pd.DataFrame:
    """Tabulate what differs between a search's candidates, as numbers or as text."""
    found = pd.DataFrame(
        [{k: _value(v) for k, v in row.items()} for row in table["params"]], dtype=object
    )
    if "n_resources" in table:  # successive halving scores a candidate again in each round
        found["n_resources"] = table["n_resources"]
    found = found.loc[:, found.nunique(dropna=False) > 1]
    short = pd.Index([name.rpartition("__")[2] for name in found])
    return found.set_axis(short.where(~short.duplicated(keep=False), found.columns), axis=1)


def _value(value: Any) -> Any:
    is_number = isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)
    return value if is_number else " ".join(str(value).split())


class Scale:
    """One parameter's values along an axis: numbers in order, then any others as they came."""

    def __init__(self, values: pd.Series) -> None:
        found = list(values.dropna().unique())
        numbers = sorted(value for value in found if not isinstance(value, str))
        self.levels = numbers + [value for value in found if isinstance(value, str)]
        self.name, self.is_numeric = plain(values.name), len(numbers) == len(found)
        self.labels = [plain(v if isinstance(v, str) else f"{v:.4g}", 24) for v in self.levels]
        self.ranks = values.map({v: i for i, v in enumerate(self.levels)}).to_numpy(float)
        self.places = values.to_numpy(float) if self.is_numeric else self.ranks

    def __len__(self) -> int:
        return len(self.levels)

    def label(self, ax: Axes) -> None:
        ticks = np.unique(self.places[~np.isnan(self.places)])
        if self.is_numeric and ticks[0] > 0 and np.median(ticks) < _LOG_BELOW * ticks[-1]:
            ax.set_xscale("log")
        if not self.is_numeric or len(self) <= _MAX_TICKS:
            is_crowded = sum(map(len, self.labels)) > 30
            slant: dict[str, Any] = {"rotation": 30, "ha": "right"} if is_crowded else {}
            ax.set_xticks(ticks, self.labels, **slant)
            ax.xaxis.set_minor_locator(NullLocator())
        ax.margins(x=0.08 if self.is_numeric else 0.5 / len(self))
        ax.set_xlabel(self.name)
        ax.grid(alpha=0.3)

    def plot(self, ax: Axes, rows: np.ndarray, y: Any, spread: Any = None, **style: Any) -> None:
        """Draw ``y`` for some rows, joined only if there are values between theirs."""
        rows = rows[self.places[rows].argsort()]
        errors = None if spread is None else spread.to_numpy()[rows]
        style = {"marker": "o", "linestyle": "-" if self.is_numeric else "none"} | style
        ax.errorbar(self.places[rows], y.to_numpy()[rows], errors, capsize=3, **style)


@dataclass
class Lines:
    """Score and time against one parameter, with a line for each value of any second."""

    results: pd.DataFrame
    score_name: str
    across: Scale
    series: Scale | None = None

    grid = 1, 2
    panel_size = PAGE_WIDTH / 2, 3.6

    def draw(self, axes: np.ndarray) -> None:
        (scores, times), results = axes.flat, self.results
        labels = self.series.labels if self.series else [""]
        ranks = self.series.ranks if self.series else np.zeros(len(results))
        for rank, label in enumerate(labels):
            rows = np.flatnonzero(ranks == rank)
            # A few points aside, so that one line's bars do not hide another's.
            aside = ScaledTranslation(
                (rank - (len(labels) - 1) / 2) / 16, 0, scores.figure.dpi_scale_trans
            )
            self.across.plot(scores, rows, results["score"], results["std"])
            for artist in scores.containers[-1].get_children():
                artist.set_transform(scores.transData + aside)
            self.across.plot(times, rows, results["fit_time"], label=label)
        scores.set_ylabel(f"{self.score_name} {_SPREAD}")
        times.set(ylabel=_SECONDS, ylim=(0, 1.1 * results["fit_time"].max()))
        for ax in (scores, times):
            self.across.label(ax)
        if self.series:
            times.legend(times.containers, labels, title=self.series.name, fontsize=9)


@dataclass
class HeatMap:
    results: pd.DataFrame
    score_name: str
    across: Scale
    down: Scale

    grid = 1, 1

    @property
    def panel_size(self) -> tuple[float, float]:
        return PAGE_WIDTH, 1.2 + 0.5 * min(len(self.down), _MAX_CELLS)

    def draw(self, axes: np.ndarray) -> None:
        ax, across, down = axes[0, 0], self.across, self.down
        rows, columns = down.ranks.astype(int), across.ranks.astype(int)
        scores = np.full((len(down), len(across)), np.nan)
        scores[rows, columns] = self.results["score"]
        image = ax.imshow(scores, aspect="auto", origin="lower")
        ax.figure.colorbar(image, ax=ax, label=f"{self.score_name} {_SPREAD}", pad=0.02)
        for axis, scale in (ax.xaxis, across), (ax.yaxis, down):
            step = 1 + (len(scale) - 1) // _MAX_CELLS
            axis.set_ticks(range(0, len(scale), step), scale.labels[::step])
            axis.set_label_text(scale.name)
        if max(scores.shape) > _MAX_CELLS:
            return
        for row, column, std in zip(rows, columns, self.results["std"], strict=True):
            score = scores[row, column]
            text = "failed" if np.isnan(score) else f"{score:.3f}\n±{std:.3f}"
            colour = "white" if image.norm(score) < 0.5 else "black"
            weight = "bold" if score == self.results["score"].max() else "normal"
            ax.text(column, row, text, ha="center", va="center", size=9, c=colour, weight=weight)


@dataclass
class Profiles:
    """A panel for each parameter: the best candidate at each value, and the rest in grey."""

    results: pd.DataFrame
    score_name: str
    scales: list[Scale]

    @property
    def grid(self) -> tuple[int, int]:
        return wrapped_grid(len(self.scales), 3)

    @property
    def panel_size(self) -> tuple[float, float]:
        return PAGE_WIDTH / self.grid[1], 3.2

    def draw(self, axes: np.ndarray) -> None:
        scores = self.results["score"].reset_index(drop=True)
        for ax, scale in zip(axes.flat, self.scales, strict=False):
            ax.plot(scale.places, scores, ".", color="0.65", label="others")
            best = scores.fillna(-np.inf).groupby(scale.ranks).idxmax().to_numpy()
            # A random search tries each value once, so a line through them would show only noise.
            joined = {"linestyle": "none"} if len(scale) > _MAX_TICKS else {}
            scale.plot(ax, best, scores, self.results["std"], label="best at this value", **joined)
            scale.label(ax)
            ax.sharey(axes[0, 0])
        for ax in axes.flat[len(self.scales) :]:
            ax.set_axis_off()
        for ax in axes[:, 0]:
            ax.set_ylabel(f"{self.score_name} {_SPREAD}")
        axes[0, 0].legend(fontsize=9)


class Ranking:
    """Rows that lie on no axis, from best to worst; under a heading for each extractor."""

    grid = 1, 2

    def __init__(self, results: pd.DataFrame, score_name: str) -> None:
        self.score_name, self.n_rows = score_name, len(results)
        shown = results.sort_values("score", ascending=False, kind="stable")[:_MAX_ROWS]
        if shown.index.nlevels > 1:
            groups = dict(list(shown.groupby(level=0, sort=False)))
        else:
            groups = {None: shown}
        self.labels: list[str] = []
        headings = []
        for name, group in groups.items():
            if name is not None:
                headings.append(len(self.labels))
                self.labels.append(plain(name, 36))
            self.labels += [plain(row, 36) for row in group.index.get_level_values(-1)]
        self.shown = pd.concat(groups.values())
        self.is_heading = np.isin(range(len(self.labels)), headings)
        heights = np.array([1 + 0.6 * label.count("\n") for label in self.labels])
        self.places, self.height = heights.cumsum() - heights / 2, heights.sum()
        self.panel_size = PAGE_WIDTH / 2, 1.2 + 0.28 * self.height

    def draw(self, axes: np.ndarray) -> None:
        (scores, times), shown, places = axes.flat, self.shown, self.places[~self.is_heading]
        scores.errorbar(shown["score"], places, xerr=shown["std"], fmt="o", capsize=3)
        notes = [f"The best {len(shown)} of {self.n_rows}"] * (len(shown) < self.n_rows)
        if "within_noise" in shown and (is_worse := ~shown["within_noise"].to_numpy()).any():
            hollow: dict[str, Any] = {"color": "C0", "markerfacecolor": "white", "zorder": 3}
            scores.plot(shown["score"][is_worse], places[is_worse], "o", **hollow)
            notes.append("Hollow: below the best, beyond noise")
        scores.set_title("\n".join(notes), fontsize=9)
        scores.set_yticks(self.places, self.labels, fontsize=9)
        for label, is_heading in zip(scores.get_yticklabels(), self.is_heading, strict=True):
            label.set_fontweight("bold" if is_heading else "normal")
        scores.set_xlabel(f"{self.score_name} {_SPREAD}")
        bars = times.barh(places, shown["fit_time"], height=0.6, color="0.6")
        times.bar_label(bars, fmt="%.3g", padding=2, fontsize=9)
        times.margins(x=0.35)
        times.set(xlabel=_SECONDS, yticks=[])
        for ax in (scores, times):
            ax.set_ylim(self.height, 0)
            ax.tick_params(left=False)
            ax.locator_params(axis="x", nbins=5)  # the names leave these panels narrow
            ax.grid(axis="x", alpha=0.3)


def chart_for(
    results: pd.DataFrame, parameters: pd.DataFrame | None, score_name: str
) -> Lines | HeatMap | Profiles | Ranking:
    if parameters is None or parameters.empty:
        return Ranking(results, score_name)
    scales = [Scale(values) for _, values in parameters.items()]
    if len(scales) > 2 or parameters.isna().any(axis=None) or parameters.duplicated().any():
        return Profiles(results, score_name, scales)
    across, *others = sorted(scales, key=len, reverse=True)
    if not others:
        fits = across.is_numeric or len(across) <= _MAX_TICKS
        return Lines(results, score_name, across) if fits else Ranking(results, score_name)
    (second,) = others
    if second.is_numeric and not across.is_numeric and len(across) <= _MAX_LINES:
        across, second = second, across
    if len(second) <= _MAX_LINES:
        return Lines(results, score_name, across, second)
    if len(results) == len(across) * len(second):
        return HeatMap(results, score_name, across, second)
    return Profiles(results, score_name, scales)
