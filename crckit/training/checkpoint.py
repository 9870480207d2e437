"""The state of an unfinished fit, kept on disk so that the same fit can resume."""

from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch

from extractors.runtime.files import replacing


class Checkpoint:
    """One file in ``folder``, named after the fit, so that a search's fits never collide."""

    def __init__(self, folder: str | PathLike[str], fit_name: str) -> None:
        self.path = Path(folder).expanduser().absolute() / f"{fit_name}.checkpoint"
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self._held: list[int] = []

    def keep_holding(self, held: np.ndarray) -> np.ndarray:
        """Give the rows that an unfinished fit held out, or else ``held``, and remember them.

        The choice follows the features, which another device or precision rounds differently.
        """
        state = self.read()
        self._held = state["held"] if state else held.tolist()
        return np.array(self._held, dtype=int)

    def read(self) -> dict[str, Any] | None:
        if not self.path.exists():
            return None
        try:
            return torch.load(self.path, map_location="cpu", weights_only=True)
        except Exception as error:  # the zip reader and the unpickler raise many kinds
            raise ValueError(f"{self.path} is damaged. Delete it to train afresh.") from error

    def write(self, state: dict[str, Any]) -> None:
        with replacing(self.path) as partial:
            torch.save({**state, "held": self._held}, partial)

    def remove(self) -> None:
        self.path.unlink(missing_ok=True)
