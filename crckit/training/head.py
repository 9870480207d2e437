"""The base class of heads that learn by gradient descent and can fine-tune their backbone."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any

import joblib
import numpy as np
import torch
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import Tags
from torch import Tensor, nn

from crckit.base.copies import hold_out_with_copies
from crckit.base.head import Head
from crckit.base.inputs import Features
from crckit.base.labels import class_weights
from crckit.training.checkpoint import Checkpoint
from crckit.training.loop import Examples, Loop, count_steps
from crckit.training.objective import Objective
from crckit.training.recipe import Recipe
from crckit.training.tuning import (
    ready_for_training,
    training_precision,
    will_fine_tune,
    with_own_backbone,
)
from extractors.features.lazy_array import ImageFeatures
from extractors.networks.backbone import Backbone
from extractors.reading.images import digest
from extractors.runtime.devices import placed
from extractors.runtime.progress import progress_bar
from extractors.runtime.repeatable import seeded, single_threaded
from extractors.transformers import draw_seed


@dataclass(kw_only=True, eq=False, repr=False)
class TrainableHead(ClassNamePrefixFeaturesOutMixin, TransformerMixin, Recipe, Head):
    """A head that trains a torch module and, behind an extractor, its own copy of the backbone.

    A subclass names its ``view`` and writes :meth:`build_module`. It may also override
    :meth:`initialize`, :meth:`objective` and :meth:`embed`.

    Parameters
    ----------
    fine_tune : "auto" or bool, default="auto"
        ``"auto"`` tunes the backbone when it follows an extractor, and warns on a plain array.
        ``True`` makes a plain array an error. ``False`` trains the head alone.
    trainable_stages : int or None, default=None
        Tune only this many of the backbone's last stages (blocks, in a transformer).
    max_epochs : int, default=8
    batch_size : int, default=32
        The most images in a step; the batches of an epoch are made equal.
    learning_rate : float, default=1e-3
        The head's peak rate. The backbone's is this times ``backbone_lr_scale``.
    backbone_lr_scale : float or "auto", default="auto"
        ``"auto"`` sets it for each stage from the size of its weights, lower in a transformer.
    weight_decay : float, default=0.01
    optimizer : "adamw" or "sgd", default="adamw"
        SGD has momentum 0.9.
    schedule : "cosine" or "constant", default="cosine"
        ``"cosine"`` warms up over the first tenth of the steps.
    augment, flip : bool, default=True
        Rotate, zoom and shift pictures at random while fine-tuning; and mirror them too.
    label_smoothing : float, default=0.0
    class_weight : "auto", "balanced", dict or None, default="auto"
        ``"auto"`` weights a class of n rows by ``1 + 100 / n``: small classes count about equally,
        and large ones by their size. The DML heads read it as :class:`CollaborativeHead` does.
    early_stopping : bool, default=False
        Hold out about ``validation_fraction`` of the rows, with their near-copies; stop when their
        loss has not fallen for ``n_iter_no_change`` epochs, and keep the best epoch.
    validation_fraction : float, default=0.1
    n_iter_no_change : int, default=3
    checkpoint : folder or None, default=None
        Save each epoch here. The same fit on the same data resumes from it, then deletes it.
    random_state : int, RandomState or None, default=0
    verbose : "auto" or bool, default="auto"
        ``"auto"`` shows a progress bar in a terminal or notebook, but not in a parallel search.
    device
        See :class:`Head`.

    Attributes
    ----------
    module_ : torch.nn.Module
        Maps the head's view to logits.
    fine_tuned_ : bool
    backbone_ : torch.nn.Module or None
        The tuned copy of the backbone.
    history_ : list of dict
        Each epoch's ``loss`` and ``learning_rate``; with early stopping, ``validation_loss`` and
        ``validation_accuracy`` too. The losses are weighted by class.
    """

    @abstractmethod
    def build_module(self, shape: tuple[int, ...], n_classes: int) -> nn.Module:
        """Make an untrained module from a batch of views, each of ``shape``, to logits."""

    def initialize(self, module: Any, features: Tensor, targets: Tensor, weights: Tensor) -> None:
        """Give ``module`` a good start from the frozen view of all the training rows."""

    def objective(self, module: Any) -> Objective:
        """What to minimise."""
        return Objective(module, self.label_smoothing)

    def embed(self, features: Tensor) -> Tensor:
        """Map a batch of the head's view to the vectors that :meth:`transform` gives."""
        return features.mean(1) if self.view == "regions" else features

    def check_parameters(self) -> None:
        super().check_parameters()
        self.check_recipe()

    def learn(self, features: Features, targets: np.ndarray, device: torch.device) -> None:
        self.fine_tuned_ = will_fine_tune(self, features)
        self.module_: Any = self._train(features, targets, device, self.early_stopping)[0]

    def logits(self, features: Tensor) -> Tensor:
        return placed(self.module_, features.device, features.dtype)(features)

    def transform(self, X: Any) -> np.ndarray:
        """Give a vector for each row from the tuned backbone, for another estimator to use."""
        return self.map_batches(X, self.embed)

    @property
    def _n_features_out(self) -> int:
        return self.n_features_in_ // (sum(self.layer_sizes_) if self.view == "regions" else 1)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def _train(
        self, features: Features, targets: np.ndarray, device: torch.device, hold_out: bool
    ) -> tuple[Any, np.ndarray]:
        """Set ``backbone_`` and ``history_``; give the module and the rows held out from it."""
        seed = draw_seed(self.random_state)
        weights = class_weights(self._class_weight(), self.classes_, targets)[targets]
        labels = torch.as_tensor(targets), torch.as_tensor(weights, dtype=torch.float32)
        checkpoint = self._checkpoint(features, targets)

        encoder = None
        if self.fine_tuned_ and isinstance(features, ImageFeatures):
            features = ready_for_training(features.decoded(), seed)
            encoder = with_own_backbone(features, self.trainable_stages).encoder
        frozen = self._frozen_view(features, encoder is None or hold_out or self._initializes())
        held = self._held_rows(frozen, targets, seed, checkpoint) if hold_out else np.arange(0)
        kept = np.setdiff1d(np.arange(len(targets)), held)
        values, positions = frozen, torch.arange(len(targets))
        if encoder is not None and isinstance(features, ImageFeatures):
            values, positions = features.pixels()
        training, validation = (
            Examples(values, positions[rows], *(part[rows] for part in labels))
            for rows in (kept, held)
        )

        n_steps = self.max_epochs * count_steps(len(kept), self.batch_size)
        bar = progress_bar(self.verbose, n_steps, type(self).__name__, "step")
        with bar, seeded(seed, device):
            with single_threaded():
                module = self.build_module(features.view_shape(self.view), len(self.classes_))
                objective = self._start(module, frozen, kept, training)
            del frozen
            precision = training_precision(features, device)
            loop = Loop(self, objective, encoder, self.view, device, precision, seed, checkpoint)
            loop.run(training, validation if self.early_stopping else None, bar)

        self.history_ = loop.history
        self.backbone_: Backbone | None = None if encoder is None else encoder.backbone
        if self.backbone_ is not None:
            self.backbone_.freeze()
        if checkpoint:
            checkpoint.remove()
        return module.requires_grad_(False), held

    def _held_rows(
        self, frozen: Tensor, targets: np.ndarray, seed: int, checkpoint: Checkpoint | None
    ) -> np.ndarray:
        vectors = frozen.mean(1) if self.view == "regions" else frozen
        _, held = hold_out_with_copies(vectors, targets, self.validation_fraction, seed)
        if self.early_stopping and not len(held):
            raise ValueError(
                "early_stopping needs a class with two samples or more, not copies of one, to "
                "hold out."
            )
        return checkpoint.keep_holding(held) if checkpoint else held

    def _start(self, module: Any, frozen: Tensor, kept: np.ndarray, rows: Examples) -> Objective:
        if not self._initializes():
            return self.objective(module)
        frozen = frozen if len(kept) == len(frozen) else frozen[kept]
        self.initialize(module, frozen, rows.targets, rows.weights)
        objective = self.objective(module)
        objective.start_from(frozen)
        return objective

    def _class_weight(self) -> Any:
        return self.class_weight

    def _initializes(self) -> bool:
        return type(self).initialize is not TrainableHead.initialize

    def _frozen_view(self, features: Features, needed: bool) -> Tensor:
        frozen = features.view(self.view).float() if needed else torch.empty(0)
        if not isinstance(features, ImageFeatures) and not frozen.norm(dim=-1).isfinite().all():
            raise ValueError("X holds values too large for float32, in which heads train.")
        return frozen

    def _checkpoint(self, features: Features, targets: np.ndarray) -> Checkpoint | None:
        """Name the fit by everything that decides its result."""
        if self.checkpoint is None:
            return None
        data: Any = features
        if isinstance(features, ImageFeatures):
            data = features.encoder.fingerprint, [digest(image) for image in features.images]
        parameters = self.get_params() | dict.fromkeys(["checkpoint", "verbose", "device"])
        name = joblib.hash((parameters, data, targets, self.classes_))
        return Checkpoint(self.checkpoint, f"{type(self).__name__}-{name}")

    def _checked_features(self, X: Any) -> Features:
        features = super()._checked_features(X) if self._accepts(X) else None
        if features is None:
            raise ValueError(
                f"This {type(self).__name__} fine-tuned its backbone, so it needs its extractor's "
                "output, not a plain array, which would hold the untuned features."
            )
        if isinstance(features, ImageFeatures) and self.backbone_ is not None:
            return features.with_backbone(self.backbone_)
        return features

    def _accepts(self, X: Any) -> bool:
        return isinstance(X, ImageFeatures) or not getattr(self, "fine_tuned_", False)
