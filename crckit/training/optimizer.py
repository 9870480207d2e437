"""A fused optimiser with a learning rate for each stage, and its schedule."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from crckit.training.recipe import Recipe
from extractors.networks.encoder import Encoder

WARM_UP_SHARE = 0.1
SGD_MOMENTUM = 0.9
_FIRST_LOSS_SCALE = 1024.0  # torch's 65,536 would cost a short fit its first steps
# Under backbone_lr_scale="auto", a stage's share of the learning rate over its weights' RMS.
CONVOLUTIONAL_PACE = 2.0
TRANSFORMER_PACE = 0.2
FIRST_STAGE_SHARE = 0.25  # of the last stage's pace: early features are general already

type Groups = list[tuple[list[nn.Parameter], float]]


def parameter_groups(
    head: nn.Module, encoder: Encoder | None, recipe: Recipe, boldness: float
) -> Groups:
    """Pair the trainable parameters with their shares of the recipe's learning rate."""
    groups: Groups = [(list(head.parameters()), 1.0)]
    if encoder is not None:
        stages = encoder.backbone.stages()
        decays = np.geomspace(1, FIRST_STAGE_SHARE, len(stages))[::-1].tolist()
        pace = TRANSFORMER_PACE if encoder.backbone.is_transformer else CONVOLUTIONAL_PACE
        for stage, decay in zip(stages, decays, strict=True):
            share = recipe.backbone_lr_scale
            if share == "auto":
                share = boldness * pace * decay * _typical_weight(stage)
            groups.append((stage, float(share)))
    return [([p for p in parameters if p.requires_grad], share) for parameters, share in groups]


def _typical_weight(stage: list[nn.Parameter]) -> float:
    # Adam's step ignores the size of the weights, which differs tenfold between checkpoints.
    matrices = [p.detach() for p in stage if p.ndim > 1] or [p.detach() for p in stage]
    return math.sqrt(
        sum(p.square().sum().item() for p in matrices) / sum(map(Tensor.numel, matrices))
    )


class ScheduledOptimizer:
    """Learning rates live in one tensor on the device, where a replayed CUDA graph sees them."""

    def __init__(
        self,
        groups: Groups,
        recipe: Recipe,
        device: torch.device,
        precision: torch.dtype,
        is_replayed: bool,
    ) -> None:
        self.recipe = recipe
        self.parameters = [parameter for parameters, _ in groups for parameter in parameters]
        options: list[dict[str, Any]] = []
        shares = []
        for parameters, share in groups:
            for decayed in (True, False):  # biases and gains do not decay
                if chosen := [p for p in parameters if (p.ndim > 1) == decayed]:
                    options.append(
                        {"params": chosen, "weight_decay": recipe.weight_decay * decayed}
                    )
                    shares.append(share)
        self._shares = torch.tensor(shares, device=device)
        self._rates = torch.zeros_like(self._shares)
        if recipe.optimizer == "sgd":
            self._optimizer: Any = torch.optim.SGD(options, momentum=SGD_MOMENTUM, fused=True)
            for parameter in self.parameters:  # a skipped first step would leave these unset
                self._optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
        else:
            self._optimizer = torch.optim.AdamW(options, fused=True, capturable=is_replayed)
        is_half = precision == torch.float16
        self._scaler = torch.amp.GradScaler(device.type, _FIRST_LOSS_SCALE, enabled=is_half)
        self._one = torch.ones((), device=device)
        self._link_rates()

    def loss_scale(self) -> Tensor:
        """The factor that :meth:`step` expects on gradients. Small ones vanish in float16."""
        return self._scaler.scale(self._one)

    def set_progress(self, step: int, n_steps: int) -> float:
        """Set the learning rates for ``step``, and give the head's."""
        rate = float(self.recipe.learning_rate)
        if self.recipe.schedule == "cosine":
            warm_up = (step + 1) / (WARM_UP_SHARE * n_steps)
            rate *= min(warm_up, (1 + math.cos(math.pi * step / n_steps)) / 2)
        torch.mul(self._shares, rate, out=self._rates)
        return rate

    def step(self, gradients: dict[Tensor, Tensor]) -> None:
        for parameter in self.parameters:
            gradient = gradients[parameter]
            # The fused kernels walk raw memory, so the two layouts must match.
            if gradient.stride() != parameter.stride():
                gradient = torch.empty_like(parameter).copy_(gradient)
            parameter.grad = gradient
        self._scaler.step(self._optimizer)  # skipped if a scaled gradient overflowed
        self._scaler.update()
        self._optimizer.zero_grad()

    def state_dict(self) -> dict[str, Any]:
        return self._optimizer.state_dict() | {"scaler": self._scaler.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take the moments alone: the settings belong to this device, not to the saving one."""
        self._optimizer.load_state_dict(self._optimizer.state_dict() | {"state": state["state"]})
        if state.get("scaler"):
            self._scaler.load_state_dict(state["scaler"])
        self._link_rates()

    def _link_rates(self) -> None:
        for group, rate in zip(self._optimizer.param_groups, self._rates, strict=True):
            group["lr"] = rate
