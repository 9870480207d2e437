"""The backbone under one linear layer."""

from torch import Tensor

from crckit.training.head import TrainableHead
from crckit.training.probe import Probe
from extractors.runtime.parameters import documented


@documented
class LinearHeadClassifier(TrainableHead):
    """One linear layer on the normalised whole-image vector: both papers' baseline.

    The layer starts as the logistic regression of the frozen features, so that the first steps of
    fine-tuning do not bend a good backbone towards a random head (Kumar et al., 2022).
    :class:`TrainableHead` lists the attributes.

    Examples
    --------
    >>> from sklearn.datasets import load_digits
    >>> X, y = load_digits(return_X_y=True)
    >>> LinearHeadClassifier(fine_tune=False).fit(X[::2], y[::2]).score(X[1::2], y[1::2]) > 0.9
    True
    """

    starts_on_device = True

    def build_module(self, shape: tuple[int, ...], n_classes: int) -> Probe:
        return Probe(shape[0], n_classes)

    def initialize(
        self, module: Probe, features: Tensor, targets: Tensor, weights: Tensor
    ) -> float:
        return module.fit(features, targets, weights).odds
