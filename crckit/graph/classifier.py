"""The scikit-learn estimator of hierarchical graph attention."""

from collections.abc import Sequence
from typing import Any, ClassVar, Self

from torch import Tensor

from crckit.base.checks import check_count, check_number, check_option
from crckit.base.head import LAYER_SIZES
from crckit.graph.network import HierGAT, Trace
from crckit.graph.objective import GraphObjective, automatic_anchor
from crckit.training.head import TrainableHead
from extractors.networks.encoder import View
from extractors.runtime.devices import placed
from extractors.runtime.parameters import estimator, parameter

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
    attention_dropout: float = parameter(
        "float", "The share of the attention's edges that each step drops.", default=0.2
    )
    architecture: str = parameter(
        '"refined" or "paper"',
        "The paper's model loses to a linear probe; HierGAT says what the refined one adds.",
        default="refined",
    )
    anchor: float | str = parameter(
        'float or "auto"',
        "How strongly fine-tuning holds an image's features to its frozen ones; 0 lets them go. "
        '"auto" is up to 4 when the frozen features are good and photos are few, and 0 for the '
        "paper's architecture.",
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
        check_number("anchor", self.anchor, zero=True, also=("auto",))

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
            architecture=self.architecture,
        )

    def initialize(
        self, module: HierGAT, features: Tensor, targets: Tensor, weights: Tensor
    ) -> None:
        odds = module.initialize(features, targets, weights) if module.is_refined else 0
        automatic = automatic_anchor(odds, len(targets) / len(self.classes_))
        anchor = automatic if self.anchor == "auto" else float(self.anchor)
        self.anchor_ = anchor if self.fine_tuned_ else 0.0

    def get_state(self) -> dict[str, Any]:
        return super().get_state() | {"anchor": self.anchor_}

    def set_state(self, state: dict[str, Any]) -> None:
        super().set_state(state)
        self.anchor_ = state["anchor"]

    def trace(self, features: Tensor) -> Trace:
        """Look inside the fitted module, for a batch that :meth:`map_batches` gives."""
        return placed(self.module_, features.device, features.dtype).trace(features)

    def region_votes(self, features: Tensor) -> Tensor:
        """Give each region's part of the graph's logits: (n, n_regions, n_classes)."""
        return placed(self.module_, features.device, features.dtype).region_votes(features)

    def objective(self, module: HierGAT) -> GraphObjective:
        return GraphObjective(module, self.label_smoothing, self.anchor_)
