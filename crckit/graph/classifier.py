"""The scikit-learn estimator of hierarchical graph attention."""

import warnings
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from crckit.base.checks import check_count, check_number, check_option
from crckit.base.head import LAYER_SIZES
from crckit.collaborative.dml import MAX_KERNEL_ROWS
from crckit.graph.collaborator import Collaborator
from crckit.graph.network import ARCHITECTURES, HierGAT, Parts, Trace, regions_of, textures_of
from crckit.graph.objective import GraphObjective, automatic_anchor
from crckit.graph.texture import TextureMember, weigh_texture
from crckit.training.head import TrainableHead
from crckit.training.tuning import OUR_FRAMES
from extractors.features.lazy_array import ImageFeatures
from extractors.networks.encoder import View
from extractors.runtime.devices import placed
from extractors.runtime.parameters import estimator, parameter

_COLLABORATIVE_SHARE = 0.5
_SWITCH = '"auto" or bool'
_PAPER: dict[str, Any] = {
    "architecture": "paper",
    "optimizer": "sgd",
    "learning_rate": 1e-5,
    "backbone_lr_scale": 1.0,
    "schedule": "constant",
    "weight_decay": 0.0,
    "label_smoothing": 0.0,
    "batch_size": 8,
    "max_epochs": 200,
    "flip": False,
    "class_weight": None,
}


@estimator
class HierGATClassifier(TrainableHead):
    """Hierarchical graph attention over an image's regions (Wharton, Behera and Bera, 2021).

    Each layer of regions is a complete graph with its own attention. The regions are then pooled
    into clusters, which vote for the classes through a gate. Behind an extractor the backbone is
    fine-tuned too; :class:`TrainableHead` lists the other attributes.

    Attributes
    ----------
    anchor_ : float
        0 if the backbone was frozen.
    collaborative_share_, texture_share_ : float
    softening_ : float
        The factor on a tuned head's logits, but for the texture's; at most 1.

    Examples
    --------
    >>> from sklearn.datasets import load_digits
    >>> X, y = load_digits(return_X_y=True)
    >>> head = HierGATClassifier(head_dim=16, fine_tune=False).fit(X[::2], y[::2])
    >>> head.score(X[1::2], y[1::2]) > 0.9
    True
    """

    view: ClassVar[View] = "regions"
    starts_on_device = True

    n_heads: int = parameter("int", "Attention heads in each layer.", default=3)
    head_dim: int = parameter("int", "The width of each attention head.", default=512)
    n_clusters: int = parameter("int", "Clusters that the regions are pooled into.", default=8)
    aggregation: str = parameter(
        '"concat" or "mean"', "How the attention heads are combined.", default="concat"
    )
    attention: bool = parameter(
        "bool", "False leaves each region to itself; n_clusters=1 turns off pooling.", default=True
    )
    attention_dropout: float = parameter(
        "float", "The share of the attention's edges that each step drops.", default=0.2
    )
    architecture: str = parameter(
        '"refined" or "paper"',
        'What "auto" means in the next eight parameters: on, or off as in the paper, whose model '
        "loses to a linear probe.",
        default="refined",
    )
    conditioning: bool | str = parameter(
        _SWITCH,
        "Centre the regions, damp what varies within a class, and give them one length.",
        default="auto",
    )
    noise: float | str = parameter(
        'float or "auto"',
        "The deviation of the noise that training adds to each channel, over a region's length.",
        default="auto",
    )
    skip: bool | str = parameter(
        _SWITCH, "Let each region keep its own vector through the attention.", default="auto"
    )
    average: bool | str = parameter(
        _SWITCH, "Divide the clusters' sums by the number of regions.", default="auto"
    )
    probe: bool | str = parameter(
        _SWITCH, "Average the graph's logits with a built-in linear probe's.", default="auto"
    )
    collaborative_share: float | str = parameter(
        'float or "auto"',
        "The share of DML-CRC on the mean of the regions, beside the graph and probe; below 1. "
        f'"auto" is {_COLLABORATIVE_SHARE} for up to {MAX_KERNEL_ROWS:,} rows, and then 0.',
        default="auto",
    )
    texture_share: float | str = parameter(
        'float or "auto"',
        "The share of the final logits that comes from the picture's texture, below 1. "
        '"auto" is chosen on held-out rows. Plain arrays and your own boxes have no texture, so '
        "there it is 0.",
        default="auto",
    )
    anchor: float | str = parameter(
        'float or "auto"',
        "How strongly fine-tuning holds an image's features to its frozen ones; 0 lets them go. "
        '"auto" is up to 4 when the frozen features are good and photos are few, and 0 without '
        "the probe, which judges them.",
        default="auto",
    )
    layer_sizes: Sequence[int] | None = parameter(*LAYER_SIZES, default=None)

    @classmethod
    def paper(cls, **parameters: Any) -> Self:
        """The paper's model and recipe: SGD at 1e-5 for 200 epochs, in batches of 8."""
        return cls(**(_PAPER | parameters))

    def check_parameters(self) -> None:
        super().check_parameters()
        for name in ("n_heads", "head_dim", "n_clusters"):
            check_count(name, getattr(self, name))
        check_option("aggregation", self.aggregation, "concat", "mean")
        check_option("architecture", self.architecture, "refined", "paper")
        check_number("attention_dropout", self.attention_dropout, zero=True, below=1)
        check_option("attention", self.attention, True, False)
        for name in ("conditioning", "skip", "average", "probe"):
            check_option(name, getattr(self, name), "auto", True, False)
        for name in ("anchor", "noise"):
            check_number(name, getattr(self, name), zero=True, also=("auto",))
        for name in ("collaborative_share", "texture_share"):
            check_number(name, getattr(self, name), zero=True, below=1, also=("auto",))

    def widen(self, features: ImageFeatures) -> ImageFeatures:
        share = self.texture_share
        is_on = self.architecture == "refined" if share == "auto" else share
        return features.with_texture() if is_on else features

    def build_module(self, shape: tuple[int, ...], n_classes: int) -> HierGAT:
        return HierGAT(
            shape[1],
            self.layer_sizes_,
            n_classes,
            n_heads=self.n_heads,
            head_dim=self.head_dim,
            n_clusters=self.n_clusters,
            aggregation=self.aggregation,
            attention_dropout=self.attention_dropout,
            **self._parts()._asdict(),
        )

    def _parts(self) -> Parts:
        given = {name: getattr(self, name) for name in Parts._fields}
        chosen = {name: value for name, value in given.items() if value != "auto"}
        return ARCHITECTURES[self.architecture]._replace(**chosen)

    def _is_as_fitted(self) -> bool:
        return super()._is_as_fitted() and self._parts() == self.module_.parts

    def initialize(
        self, module: HierGAT, features: Tensor, targets: Tensor, weights: Tensor
    ) -> float:
        odds = module.initialize(features, targets, weights)
        self.texture_ = self._texture_member(features, targets, weights)
        automatic = automatic_anchor(odds, len(targets) / len(self.classes_))
        anchor = automatic if self.anchor == "auto" else float(self.anchor)
        self.anchor_ = anchor if self.fine_tuned_ else 0.0
        self.softening_ = 1.0
        if self.fine_tuned_:  # its DML-CRC is fitted after the last epoch
            self.collaborator_: Collaborator | None = None
        return odds

    def _texture_member(
        self, features: Tensor, targets: Tensor, weights: Tensor
    ) -> TextureMember | None:
        textures, is_automatic = self.set_aside(features), self.texture_share == "auto"
        if not textures.shape[1]:
            if self.texture_share and not is_automatic:
                raise ValueError(
                    f"texture_share={self.texture_share!r} needs a texture, which only an "
                    "extractor's own layout of regions has. Put the head straight after one."
                )
            return None
        share, sharpness = weigh_texture(textures, self.summarise(features), targets, weights)
        share = share if is_automatic else float(self.texture_share)
        return TextureMember.fit(share, sharpness, textures, targets, weights) if share else None

    def set_aside(self, features: Tensor) -> Tensor:
        return textures_of(features, self.layer_sizes_)

    def learn_again(self, aside: Tensor, targets: Tensor, weights: Tensor) -> None:
        if old := self.texture_:  # tuned rows would flatter a new share and sharpness
            self.texture_ = TextureMember.fit(old.share, old.sharpness, aside, targets, weights)

    def summarise(self, features: Tensor) -> Tensor:
        """Give the mean of the regions, in which the last layer counts as much as the others."""
        features, n_last = regions_of(features, self.layer_sizes_), self.layer_sizes_[-1]
        last = features[:, -n_last:].mean(1)
        return (last + features[:, :-n_last].mean(1)) / 2 if self.layer_sizes_[1:] else last

    def learn_from_summaries(
        self, summaries: Tensor, targets: np.ndarray, sample_weight: Any, device: torch.device
    ) -> None:
        share = self.collaborative_share
        if share == "auto":
            is_on = self.architecture == "refined" and len(targets) <= MAX_KERNEL_ROWS
            share = _COLLABORATIVE_SHARE * is_on
        self.collaborator_ = None
        if share:
            own = {key: getattr(self, key) for key in ("class_weight", "random_state", "verbose")}
            data = summaries, self.classes_[targets], sample_weight
            self.collaborator_ = Collaborator.fit(float(share), *data, device=device, **own)

    def calibrate(self, summaries: Tensor, targets: np.ndarray) -> None:
        if self.collaborator_:
            self.softening_ = self.collaborator_.softening(summaries, targets)

    @property
    def collaborative_share_(self) -> float:
        return self.collaborator_.share if self.collaborator_ else 0.0

    @property
    def texture_share_(self) -> float:
        return self.texture_.share if self.texture_ else 0.0

    def logits(self, features: Tensor) -> Tensor:
        return self._blended(super().logits(features), features)

    def _blended(self, logits: Tensor, features: Tensor) -> Tensor:
        if self.collaborator_:
            logits = self.softening_ * self.collaborator_.blend(logits, self.summarise(features))
        if not self.texture_:
            return logits
        if (textures := self.set_aside(features)).shape[1]:
            return placed(self.texture_, textures.device, textures.dtype).blend(logits, textures)
        if features.any():  # MAPIE predicts a row of zeros to see that a head is fitted
            warnings.warn(
                "A plain array holds no texture, so the head predicts without that member. Give "
                "it the extractor's own output, or fit it with texture_share=0.",
                skip_file_prefixes=OUR_FRAMES,
            )
        return logits

    def embed(self, features: Tensor) -> Tensor:
        """Give the graph's representation: the mean of the regions after attention."""
        return self.trace(features).nodes.mean(1)

    @property
    def _n_features_out(self) -> int:
        return self.module_.assign.in_features

    def get_state(self) -> dict[str, Any]:
        state = super().get_state()
        member = self.collaborator_ and self.collaborator_.state()
        return state | {
            "anchor": self.anchor_,
            "softening": self.softening_,
            "collaborator": member,
            "texture": self.texture_ and self.texture_.state(),
        }

    def set_state(self, state: dict[str, Any]) -> None:
        super().set_state(state)
        self.anchor_, self.softening_ = state["anchor"], state["softening"]
        member = state["collaborator"]
        self.collaborator_ = member and Collaborator.restore(**member)
        self.texture_ = state["texture"] and TextureMember.restore(
            len(self.classes_), **state["texture"]
        )

    def trace(self, features: Tensor) -> Trace:
        """Look inside the fitted module, for a batch that :meth:`map_batches` gives."""
        return placed(self.module_, features.device, features.dtype).trace(features)

    def objective(self, module: HierGAT) -> GraphObjective:
        texture = self.texture_ if self.fine_tuned_ else None
        return GraphObjective(module, self.label_smoothing, self.anchor_, self._blended, texture)
