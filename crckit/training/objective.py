"""What the training loop minimises."""

from torch import Tensor, nn
from torch.nn import functional as F


class Objective(nn.Module):
    """Cross-entropy on a module that maps features to logits. Subclass it for another loss.

    On a GPU, ``forward`` and ``after_step`` are recorded once and replayed, so they should keep
    their shapes and read no values back to Python. Buffers change in place. An objective that
    cannot sets ``replayable`` to False. ``shardable`` lets a CPU's cores share a batch:
    ``forward`` must then treat each row alone, change nothing, and draw from ``own_generator``.
    """

    replayable = True
    shardable = False

    def __init__(self, module: nn.Module, label_smoothing: float = 0.0) -> None:
        super().__init__()
        self.module = module
        self.label_smoothing = label_smoothing

    def forward(self, features: Tensor, targets: Tensor, rows: Tensor) -> Tensor:
        """Give the loss of each of the training ``rows``."""
        return self.cross_entropy(self.logits(features), targets)

    def logits(self, features: Tensor) -> Tensor:
        """Classify rows that are not being trained on."""
        return self.module(features)

    def cross_entropy(self, logits: Tensor, targets: Tensor) -> Tensor:
        smoothing = self.label_smoothing
        return F.cross_entropy(logits.float(), targets, reduction="none", label_smoothing=smoothing)

    def spare_backbone(self, is_spared: Tensor) -> None:
        """Pass no gradient down to the backbone from the training rows that are marked."""

        def detach_some(_: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            features, targets, rows = inputs
            chosen = is_spared[rows].view(-1, *[1] * (features.ndim - 1))
            return features.detach().where(chosen, features), targets, rows

        self.register_forward_pre_hook(detach_some)

    def start_from(self, frozen: Tensor) -> None:
        """See the training rows' frozen view. Only a head that overrides ``initialize`` has one."""

    def before_step(self, step: int, n_steps: int) -> None:
        """Do work that is not recorded. ``step`` counts from 0 to each epoch's ``n_steps``."""

    def after_step(self, features: Tensor, rows: Tensor) -> None:
        """See the batch's detached features."""
