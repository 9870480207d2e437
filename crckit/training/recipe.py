"""The training parameters that all trainable heads share."""

from dataclasses import dataclass
from numbers import Integral
from os import PathLike
from typing import Any

from crckit.base.checks import check_count, check_number, check_option


@dataclass(kw_only=True, eq=False, repr=False)
class Recipe:
    """How a head and its backbone are trained. :class:`TrainableHead` documents each field."""

    fine_tune: bool | str = "auto"
    trainable_stages: int | None = None
    max_epochs: int = 8
    batch_size: int = 32
    learning_rate: float = 1e-3
    backbone_lr_scale: float | str = "auto"
    weight_decay: float = 0.01
    optimizer: str = "adamw"
    schedule: str = "cosine"
    augment: bool = True
    flip: bool = True
    label_smoothing: float = 0.0
    class_weight: Any = "auto"
    early_stopping: bool = False
    validation_fraction: float = 0.1
    n_iter_no_change: int = 3
    checkpoint: str | PathLike[str] | None = None
    random_state: Any = 0
    verbose: bool | int | str = "auto"

    def check_recipe(self) -> None:
        check_option("fine_tune", self.fine_tune, "auto", True, False)
        check_option("optimizer", self.optimizer, "adamw", "sgd")
        check_option("schedule", self.schedule, "cosine", "constant")
        for name in ("augment", "flip", "early_stopping"):
            check_option(name, getattr(self, name), True, False)
        for name in ("max_epochs", "batch_size", "n_iter_no_change"):
            check_count(name, getattr(self, name))
        check_count("trainable_stages", self.trainable_stages, 0, also=(None,))
        check_count("verbose", self.verbose, 0, also=("auto",))
        check_number("learning_rate", self.learning_rate)
        check_number("backbone_lr_scale", self.backbone_lr_scale, also=("auto",))
        check_number("weight_decay", self.weight_decay, zero=True)
        check_number("label_smoothing", self.label_smoothing, zero=True, below=1)
        check_number("validation_fraction", self.validation_fraction, below=1)
        if not isinstance(self.checkpoint, str | PathLike | None):
            raise ValueError(f"checkpoint must be a folder or None; got {self.checkpoint!r}.")
        if self.checkpoint is not None and not isinstance(self.random_state, Integral):
            raise ValueError(
                "checkpoint needs an integer random_state, so that a resumed fit holds out the "
                f"same rows; got {self.random_state!r}."
            )
