"""What fine-tuning must know of a network: its stages, its kind, and what stays in eval mode."""

import itertools
import re
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
lazy from timm.models import group_parameters


def stage_names(network: Any) -> list[list[str]]:
    """Group the names of the parameters that want gradients, from input to output."""
    parameters = dict(network.named_parameters())
    if hasattr(network, "group_matcher"):
        try:
            matcher = network.group_matcher(coarse=True)
        except AssertionError, NotImplementedError:  # RDNet groups by block alone
            matcher = network.group_matcher()
        stages = list(group_parameters(network, matcher).values())
        if len(stages) > 1 and all(parameters[name].ndim < 2 for name in stages[-1]):
            stages[-2:] = [stages[-2] + stages[-1]]  # a final normalisation is no stage
    else:
        stages = _top_level_groups(list(parameters))
    tunable = ([name for name in stage if parameters[name].requires_grad] for stage in stages)
    return [stage for stage in tunable if stage]


def _top_level_groups(names: list[str]) -> list[list[str]]:
    """Group names by their first part that is not common to all."""
    owners = {name: tuple(name.split(".")[:-1]) for name in names}
    levels = zip(*owners.values(), strict=False)
    depth = 1 + len(list(itertools.takewhile(lambda parts: len(set(parts)) == 1, levels)))
    groups: dict[tuple[str, ...], list[str]] = {}
    for name, owner in owners.items():
        groups.setdefault(owner[:depth], []).append(name)
    return list(groups.values())


class Operations(TorchFunctionMode):
    """Counts the torch functions that are called inside a ``with`` block."""

    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[str] = Counter()

    def __torch_function__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        self.counts[getattr(func, "__name__", "").strip("_")] += 1
        return func(*args, **kwargs or {})

    def show_a_transformer(self) -> bool:
        """Whether the network mixes its tokens by attention, or by anything but convolution."""

        def count(pattern: str) -> int:
            return sum(n for name, n in self.counts.items() if re.search(pattern, name))

        products, norms = count("matmul|bmm|einsum"), count("layer_norm|rms_norm")
        # Written out, attention takes two products for each softmax. A CNN's gates take fewer.
        attention = count("attention") + (products // 2 if products > count("softmax") else 0)
        if attention:
            return attention > 1 or norms > 0  # one alone is a CNN's pooling, as in CLIP's ResNets
        return count("^linear") > 3 * count("^conv") and (norms > 0 or count("^conv") < 2)


def set_training(network: nn.Module, exempt: set[str]) -> None:
    """Put every layer in training mode, but for ``exempt`` and those with running statistics."""
    network.train()
    for name, layer in network.named_modules():
        buffers = (key for key, _ in layer.named_buffers(recurse=False))
        if name in exempt or any(key.startswith("running_") for key in buffers):
            layer.training = False  # not eval(), which would reach a dropout inside the layer


def layers_to_exempt(network: nn.Module, form: Callable[[], Any]) -> set[str]:
    """Find the layers whose training mode changes ``form()``, or statistics that they keep."""
    names = [name for name, _ in network.named_modules()]
    network.eval()
    expected = form()
    saved = {name: values.clone() for name, values in network.named_buffers()}
    saved = {name: saved[name] for name in saved.keys() & network.state_dict().keys()}
    found, pending = set(), [names]
    while pending:  # by halves
        suspects = pending.pop()
        set_training(network, set(names) - set(suspects))
        is_same = form() == expected
        for name, values in saved.items():
            is_same &= torch.equal(network.get_buffer(name), values)
            network.get_buffer(name).copy_(values)
        if not is_same and (half := len(suspects) // 2):
            pending += [suspects[:half], suspects[half:]]
        elif not is_same:
            found.add(suspects[0])
    return found
