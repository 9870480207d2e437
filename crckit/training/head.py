"""The base class of heads that learn by gradient descent and can fine-tune their backbone."""

from abc import abstractmethod
from typing import Any, ClassVar, Self

import numpy as np
import torch
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import Tags
from torch import Tensor, nn

from crckit.base.copies import hold_out_with_copies
from crckit.base.familiarity import Familiarity
from crckit.base.head import Head
from crckit.base.held_out import HeldOut
from crckit.base.inputs import Features, chunks
from crckit.base.labels import class_weights
from crckit.base.state import fits, restore_module
from crckit.training.boldness import Boldness
from crckit.training.checkpoint import Checkpoint, keeping_checkpoints
from crckit.training.loop import Examples, Loop, count_steps
from crckit.training.objective import Objective
from crckit.training.recipe import Recipe
from crckit.training.tuning import (
    ready_for_training,
    training_precision,
    will_fine_tune,
    with_own_backbone,
)
from crckit.training.validation import Validation, validation_set
from extractors.features.lazy_array import ImageFeatures
from extractors.features.pixels import to_device_if_it_fits
from extractors.networks.backbone import Backbone
from extractors.networks.weights import restore_backbone
from extractors.runtime.devices import placed
from extractors.runtime.parameters import estimator
from extractors.runtime.progress import progress_bar
from extractors.runtime.repeatable import seeded, single_threaded
from extractors.transformers import draw_seed

_SPARED_SHARE, _MOST_SPARED = 0.1, 100  # of the photos train the head but not the backbone


@estimator
class TrainableHead(ClassNamePrefixFeaturesOutMixin, TransformerMixin, Recipe, Head):
    """A head that trains a torch module and, behind an extractor, its own copy of the backbone.

    A subclass names its ``view`` and writes :meth:`build_module`. It may also override
    :meth:`initialize`, :meth:`objective` and :meth:`embed`. ``initialize`` is given CPU tensors,
    unless the class sets ``starts_on_device``.

    Attributes
    ----------
    module_ : torch.nn.Module
        Maps the head's view to logits.
    fine_tuned_ : bool
    backbone_ : torch.nn.Module or None
        The tuned copy of the backbone.
    boldness_ : float
        From 1 to 20, the factor on a convolutional backbone's automatic learning rates.
    history_ : list of dict
        Each epoch's ``loss`` and ``learning_rate``; with ``X_val`` or early stopping,
        ``validation_loss`` and ``validation_accuracy`` too. The losses are weighted by class.
        After the last epoch, a tuned graph head fits its DML-CRC and solves its texture member
        again, which shows only in ``held_out_``.
    """

    starts_on_device: ClassVar[bool] = False
    takes_sample_weight = True

    @abstractmethod
    def build_module(self, shape: tuple[int, ...], n_classes: int) -> nn.Module:
        """Make an untrained module from a batch of views, each of ``shape``, to logits."""

    def initialize(
        self, module: Any, features: Tensor, targets: Tensor, weights: Tensor
    ) -> float | None:
        """Give ``module`` a good start from the frozen view of all the training rows.

        It may return the start's odds of being right on unseen rows, which set ``boldness_``.
        """
        return None

    def objective(self, module: Any) -> Objective:
        """What to minimise."""
        return Objective(module, self.label_smoothing)

    def learn_from_summaries(
        self, summaries: Tensor, targets: np.ndarray, sample_weight: Any, device: torch.device
    ) -> None:
        """Fit whatever needs the training rows' summaries from the final backbone."""

    def set_aside(self, features: Tensor) -> Tensor:
        """Keep what :meth:`learn_again` needs of a batch of the head's view, beside its summary."""
        return features.new_empty(len(features), 0)

    def learn_again(self, aside: Tensor, targets: Tensor, weights: Tensor) -> None:
        """Fit a part of the head again, to what was set aside from the tuned backbone."""

    def calibrate(self, summaries: Tensor, targets: np.ndarray) -> None:
        """Correct a tuned head's confidence, on rows that the backbone has not learned from."""

    def embed(self, features: Tensor) -> Tensor:
        """Map a batch of the head's view to the vectors that :meth:`transform` gives."""
        return self.summarise(features)

    def check_parameters(self) -> None:
        super().check_parameters()
        self.check_recipe()

    def fit(
        self, X: Any, y: Any, sample_weight: Any = None, X_val: Any = None, y_val: Any = None
    ) -> Self:
        """Fit to labels of any type, and tune the backbone if ``X`` is an extractor's output.

        Only the ratios of ``sample_weight`` matter, and a row of weight zero is left out.
        ``X_val`` and ``y_val`` are scored after each epoch, serve early stopping and fill
        ``held_out_``. Behind an extractor, ``X_val`` may be the images themselves.
        """
        if (X_val is None) != (y_val is None):
            raise ValueError("X_val and y_val go together, but only one of them was given.")
        with keeping_checkpoints():
            return self._all_or_nothing(
                lambda head: head._fit(X, y, sample_weight, X_val, y_val), start_afresh=True
            )

    def get_metadata_routing(self) -> Any:
        requests = super().get_metadata_routing()
        requests.fit.add_auto_request("X_val", "y_val")
        return requests

    def learn(self, features: Features, targets: np.ndarray, device: torch.device) -> None:
        self.fine_tuned_ = will_fine_tune(self, features)
        if self.fine_tuned_ and isinstance(features, ImageFeatures):
            features = features.decoded()
        hold_out = self.early_stopping and self.validation_ is None
        self.module_, unseen = self._train(features, targets, device, hold_out)
        if self.fine_tuned_:
            self._learn_from_tuned(features, targets, unseen, hold_out, device)
        if hold_out:
            self._keep_held_out(features[unseen], targets[unseen], device, "held-out rows")

    def logits(self, features: Tensor) -> Tensor:
        return placed(self.module_, features.device, features.dtype)(features)

    def transform(self, X: Any) -> np.ndarray:
        """Give a vector for each row from the tuned backbone, for another estimator to use."""
        return self.map_batches(X, self.embed)

    def get_state(self) -> dict[str, Any]:
        state = super().get_state()
        state["backbone"] = self.backbone_ and self.backbone_.state()
        if hasattr(self, "module_"):
            state["module"] = self.module_.state_dict()
            if not self._is_as_fitted():
                name = type(self).__name__
                raise ValueError(f"The {name}'s parameters have changed since fit. Fit it again.")
        return state | {"history": self.history_, "boldness": self.boldness_}

    def set_state(self, state: dict[str, Any]) -> None:
        super().set_state(state)
        if "module" in state:
            self.module_ = restore_module(self._new_module, state["module"])
        self.backbone_: Backbone | None = state["backbone"] and restore_backbone(state["backbone"])
        self.fine_tuned_, self.history_ = self.backbone_ is not None, state["history"]
        self.boldness_ = state["boldness"]

    def _is_as_fitted(self) -> bool:
        return fits(self._new_module, self.module_.state_dict())

    def _new_module(self) -> nn.Module:
        return self.build_module(self._view_shape(), len(self.classes_))

    @property
    def _n_features_out(self) -> int:
        return self._view_shape()[-1]

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def _fit(
        self, X: Any, y: Any, sample_weight: Any = None, X_val: Any = None, y_val: Any = None
    ) -> None:
        device, (features, targets) = self._device_for(X), self._take_rows(X, y, sample_weight)
        self.backbone_, self.boldness_ = None, 1.0
        own = None if X_val is None else validation_set(self, X, X_val, y_val)
        self.validation_: Validation | None = own
        self._learn(features, targets, device)
        del self.validation_
        if own and len(own.fresh):
            fresh = own.features[own.fresh]
            if self.backbone_ is not None:
                summaries = self._summaries(fresh)
                self.calibrate(summaries, own.targets[own.fresh])
                self.familiarity_ = self.familiarity_ and self.familiarity_.tried_on(summaries)
            self._keep_held_out(fresh, own.targets[own.fresh], device, "validation set")

    def _learn_from_tuned(
        self,
        features: Features,
        targets: np.ndarray,
        unseen: np.ndarray,
        hold_out: bool,
        device: torch.device,
    ) -> None:
        batches = chunks(self._as_seen(features), self.view)
        parts = [(self.summarise(batch), self.set_aside(batch).clone()) for batch in batches]
        summaries, aside = map(torch.cat, zip(*parts, strict=True))
        self._use_summaries(summaries, targets, unseen, hold_out, device)
        rows = np.setdiff1d(np.arange(len(targets)), unseen if hold_out else [])
        weights = torch.as_tensor(self._weights(targets)[1][rows]).float()
        with single_threaded():
            self.learn_again(aside[rows], torch.as_tensor(targets[rows]), weights)

    def _weights(self, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Give each class's weight, and each row's."""
        own = self.sample_weight_
        by_class = class_weights(self.class_weight, self.classes_, targets, own)
        return by_class, by_class[targets] * (1 if own is None else own)

    def _use_summaries(
        self,
        summaries: Tensor,
        targets: np.ndarray,
        unseen: np.ndarray,
        hold_out: bool,
        device: torch.device,
    ) -> None:
        self.familiarity_ = Familiarity.of(summaries, targets, unseen if self.fine_tuned_ else None)

        def learn(rows: np.ndarray) -> None:
            weights = None if self.sample_weight_ is None else self.sample_weight_[rows]
            self.learn_from_summaries(summaries[rows], targets[rows], weights, device)

        learn(np.setdiff1d(np.arange(len(targets)), unseen))
        if self.fine_tuned_ and len(unseen):
            self.calibrate(summaries[unseen], targets[unseen])
            if not hold_out:
                learn(np.arange(len(targets)))

    def _keep_held_out(
        self, features: Features, targets: np.ndarray, device: torch.device, method: str
    ) -> None:
        probabilities = self._map(self._as_seen(features), device, self._probabilities)
        self.held_out_ = HeldOut(probabilities, targets, method)

    def _train(
        self, features: Features, targets: np.ndarray, device: torch.device, hold_out: bool
    ) -> tuple[Any, np.ndarray]:
        """Set ``backbone_`` and ``history_``; give the module and the rows kept from the backbone.

        With ``hold_out`` those rows are kept from the module too.
        """
        seed, own = draw_seed(self.random_state), self.validation_
        by_class, weights = self._weights(targets)
        checkpoint = Checkpoint.of(self, features, targets, own)

        encoder = None
        if self.fine_tuned_ and isinstance(features, ImageFeatures):
            features = ready_for_training(features.decoded(), seed)
            encoder = with_own_backbone(features, self.trainable_stages).encoder
        # A tuned backbone flatters its own photos, so the familiar threshold needs some others.
        spares = encoder is not None and not hold_out and not (own and len(own.fresh))
        frozen = self._frozen_view(
            features, not encoder or hold_out or spares or self._initializes()
        )
        unseen = np.arange(0)
        if hold_out or spares:
            unseen = self._unseen_rows(frozen, targets, hold_out, seed, checkpoint)
        if encoder is None:
            self._use_summaries(self.summarise(frozen), targets, unseen, hold_out, device)
        held = unseen if hold_out else np.arange(0)
        kept = np.setdiff1d(np.arange(len(targets)), held)
        everything = Examples.of(features if encoder else frozen, targets, weights)
        if encoder and encoder.zoom(self.view) and isinstance(features, ImageFeatures):
            everything.zooms = features.zoom_crops()
        training, validation = everything[kept], everything[held] if self.early_stopping else None
        if own:
            values = own.features if encoder else self._frozen_view(own.features, True)
            validation = Examples.of(values, own.targets, by_class[own.targets])
            validation = validation[own.fresh] if len(own.fresh) else validation

        n_steps = self.max_epochs * count_steps(len(kept), self.batch_size)
        bar = progress_bar(self.verbose, n_steps, type(self).__name__, "step")
        backbone_device = self._backbone_device(features) if encoder else device
        with bar, seeded(seed, backbone_device):
            with single_threaded():
                module = self._new_module()
                frozen = frozen[torch.as_tensor(kept)] if len(held) else frozen
                objective, odds = self._start(module, frozen, training, device)
            del frozen
            if spares:
                objective.spare_backbone(torch.as_tensor(np.isin(kept, unseen), device=device))
            if checkpoint:  # as with the held rows
                odds = checkpoint.state.setdefault("odds", odds)
            boldness = Boldness.of(self, encoder.backbone if encoder else None, odds, targets[kept])
            hardware = backbone_device, training_precision(features, backbone_device)
            loop = Loop(self, objective, encoder, self.view, boldness, *hardware, seed, checkpoint)
            loop.run(training, validation, bar)

        self.history_, self.boldness_ = loop.history, boldness.factor
        self.backbone_ = None if encoder is None else encoder.backbone
        if self.backbone_ is not None:
            self.backbone_.freeze()
        return module.requires_grad_(False), unseen

    def _unseen_rows(
        self,
        frozen: Tensor,
        targets: np.ndarray,
        hold_out: bool,
        seed: int,
        checkpoint: Checkpoint | None,
    ) -> np.ndarray:
        spared = min(_SPARED_SHARE, _MOST_SPARED / len(targets))
        fraction = self.validation_fraction if hold_out else spared
        _, held = hold_out_with_copies(self.summarise(frozen), targets, fraction, seed)
        if self.early_stopping and self.validation_ is None and not len(held):
            raise ValueError(
                "early_stopping needs a class with two samples or more, not copies of one, to "
                "hold out."
            )
        if checkpoint:  # the choice follows the features, which another device rounds differently
            return np.array(checkpoint.state.setdefault("held", held.tolist()), dtype=int)
        return held

    def _start(
        self, module: Any, frozen: Tensor, rows: Examples, device: torch.device
    ) -> tuple[Objective, float | None]:
        if not self._initializes():
            return self.objective(module), None
        frozen = to_device_if_it_fits(frozen, device) if self.starts_on_device else frozen
        labels = (part.to(frozen.device) for part in (rows.targets, rows.weights))
        odds = self.initialize(module.to(frozen.device), frozen, *labels)
        objective = self.objective(module)
        objective.start_from(frozen)
        return objective, odds

    def _initializes(self) -> bool:
        return type(self).initialize is not TrainableHead.initialize

    def _frozen_view(self, features: Features, needed: bool) -> Tensor:
        frozen = features.view(self.view).float() if needed else torch.empty(0)
        if not isinstance(features, ImageFeatures) and not frozen.norm(dim=-1).isfinite().all():
            raise ValueError("X holds values too large for float32, in which heads train.")
        return frozen

    def _checked_features(self, X: Any) -> Features:
        is_tuned = getattr(self, "fine_tuned_", False)
        # Zeros come from no backbone: MAPIE predicts a row of them to see that a head is fitted.
        if is_tuned and not isinstance(X, ImageFeatures) and np.any(np.asarray(X) != 0):
            raise ValueError(
                f"This {type(self).__name__} fine-tuned its backbone, so it needs its extractor's "
                "output, not a plain array, which would hold the untuned features."
            )
        return super()._checked_features(X)

    def _as_seen(self, features: Features) -> Features:
        if isinstance(features, ImageFeatures) and self.backbone_ is not None:
            return features.with_backbone(self.backbone_)
        return features
