"""The training parameters that all trainable heads share."""

from collections.abc import Callable
from numbers import Integral
from os import PathLike
from typing import Any

from crckit.base.checks import check_count, check_number, check_option
from crckit.base.head import CLASS_WEIGHT
from extractors.runtime.parameters import estimator, parameter


@estimator
class Recipe:
    """How a head and its backbone are trained."""

    fine_tune: bool | str = parameter(
        '"auto" or bool',
        '"auto" tunes the backbone when the head follows an extractor, and warns on a plain array. '
        "True makes a plain array an error. False trains the head alone.",
        default="auto",
    )
    trainable_stages: int | None = parameter(
        "int or None",
        "Tune only this many of the backbone's last stages (blocks, in a transformer). Layers "
        "that you froze in your own module always stay frozen.",
        default=None,
    )
    max_epochs: int = parameter("int", "Passes over the training rows.", default=8)
    batch_size: int = parameter(
        "int", "The most images in a step; the batches of an epoch are made equal.", default=32
    )
    learning_rate: float = parameter(
        "float",
        "The head's peak rate. The backbone's is this times backbone_lr_scale.",
        default=1e-3,
    )
    backbone_lr_scale: float | str = parameter(
        'float or "auto"',
        '"auto" sets it for each stage from the size of its weights: lower in a transformer, and '
        "higher in a convolutional network whose frozen features are poor.",
        default="auto",
    )
    batch_statistics: bool | str = parameter(
        '"auto" or bool',
        "Let batch normalisation follow the batches while it is tuned, and measure its statistics "
        'again at the end. "auto" does so when the frozen features are poor and photos are enough.',
        default="auto",
    )
    weight_decay: float = parameter("float", "Biases and gains do not decay.", default=0.01)
    optimizer: str = parameter('"adamw" or "sgd"', "SGD has momentum 0.9.", default="adamw")
    schedule: str = parameter(
        '"cosine" or "constant"',
        '"cosine" warms up over the first tenth of the steps.',
        default="cosine",
    )
    augment: bool | Callable = parameter(
        "bool or callable",
        "Rotate, zoom and shift pictures at random while fine-tuning. Or your own transform, such "
        "as torchvision's, from one uint8 tensor of shape (3, height, width) to another.",
        default=True,
    )
    flip: bool = parameter("bool", "Let augmentation mirror pictures too.", default=True)
    label_smoothing: float = parameter(
        "float", "The share of each label that is spread over all the classes.", default=0.0
    )
    class_weight: Any = parameter(*CLASS_WEIGHT, default="auto")
    early_stopping: bool = parameter(
        "bool",
        "Stop when the loss of held-out rows has stopped falling, and keep the best epoch.",
        default=False,
    )
    validation_fraction: float = parameter(
        "float", "About this share of the rows is held out, with their near-copies.", default=0.1
    )
    n_iter_no_change: int = parameter(
        "int", "Epochs without a better held-out loss before an early stop.", default=3
    )
    checkpoint: str | PathLike[str] | None = parameter(
        "folder or None",
        "Save each epoch here. The same fit on the same data resumes from it, then deletes it.",
        default=None,
    )
    random_state: Any = parameter(
        "int, RandomState or None",
        "Seeds the head's weights, the batches, augmentation and the held-out rows.",
        default=0,
    )
    verbose: bool | int | str = parameter(
        '"auto" or bool',
        '"auto" shows a progress bar in a terminal or notebook, but not in a parallel search.',
        default="auto",
    )

    def check_recipe(self) -> None:
        for name in ("fine_tune", "batch_statistics"):
            check_option(name, getattr(self, name), "auto", True, False)
        check_option("optimizer", self.optimizer, "adamw", "sgd")
        check_option("schedule", self.schedule, "cosine", "constant")
        if not callable(self.augment):
            check_option("augment", self.augment, True, False)
        for name in ("flip", "early_stopping"):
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
