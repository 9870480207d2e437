"""What the displays share."""

import math
import textwrap
from abc import ABC, abstractmethod
from typing import Any, Self

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes

from extractors.reading.images import as_images, is_one_image
from extractors.reading.messages import printable

PAGE_WIDTH = 8.4  # inches; text of 9 points can then be read at 800 pixels


class Display(ABC):
    """Holds what was computed, so that :meth:`plot` can draw it again.

    Attributes
    ----------
    figure_ : matplotlib.figure.Figure
    axes_ : ndarray of Axes, of shape (n_rows, n_columns)
    """

    panel_size = (3.0, 3.4)  # inches

    @abstractmethod
    def _grid(self) -> tuple[int, int]: ...

    @abstractmethod
    def _draw(self, axes: np.ndarray) -> None: ...

    def plot(self, ax: Any = None) -> Self:
        """Draw on a new figure, or on ``ax``: an Axes for each panel, or one to divide."""
        n_rows, n_columns = self._grid()
        width, height = self.panel_size
        if ax is None:
            size = n_columns * width, n_rows * height
            _, ax = plt.subplots(n_rows, n_columns, figsize=size, layout="constrained")
        elif isinstance(ax, Axes) and n_rows * n_columns > 1 and (area := ax.get_subplotspec()):
            ax.set_axis_off()
            ax = area.subgridspec(n_rows, n_columns).subplots()
        if np.size(ax) != n_rows * n_columns:
            raise ValueError(f"ax must hold {n_rows} × {n_columns} Axes; got {np.size(ax)}.")
        self.axes_ = np.reshape(ax, (n_rows, n_columns))
        self.figure_ = self.axes_[0, 0].figure
        self._draw(self.axes_)
        return self


def wrapped_grid(n_panels: int, most_columns: int) -> tuple[int, int]:
    n_rows = max(1, math.ceil(n_panels / most_columns))
    return n_rows, max(1, math.ceil(n_panels / n_rows))


def plain(text: Any, width: int = 200) -> str:
    """Wrap a user's text, and keep it from being read as a formula or from breaking an SVG."""
    return textwrap.fill(printable(text), width, break_long_words=False).replace("$", r"\$")


def show_picture(ax: Axes, picture: Any, title: str, colour: str = "black") -> None:
    ax.imshow(picture)
    ax.set_title(title, fontsize=9, color=colour)
    ax.set_axis_off()


def few_images(images: Any, most: int) -> Any:
    """Accept one picture or several, and refuse more than a figure can show."""
    images = as_images([images] if is_one_image(images) else images)
    if len(images) > most:
        raise ValueError(f"This plot shows up to {most} images; got {len(images)}. Pass fewer.")
    return images
