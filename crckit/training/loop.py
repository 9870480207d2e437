"""The loop over epochs that every trainable head shares."""

import copy
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from tqdm.auto import tqdm

from crckit.training.boldness import Boldness
from crckit.training.checkpoint import Checkpoint
from crckit.training.objective import Objective
from crckit.training.optimizer import ScheduledOptimizer, parameter_groups
from crckit.training.recipe import Recipe
from crckit.training.statistics import LEAST_BATCH, measuring, rebasing
from crckit.training.step import Shards, Step
from extractors.features.pixels import to_device_if_it_fits
from extractors.networks.encoder import Encoder, View
from extractors.runtime.devices import solver_device
from extractors.runtime.memory import explain_out_of_memory
from extractors.runtime.repeatable import reseed
from extractors.runtime.replay import Replay

_STEPS_BETWEEN_CHECKS = 20  # reading the loss makes the host wait for the device
_IMAGES_TO_MEASURE = 128


@dataclass
class Examples:
    """Labelled rows of ``values``, which holds pictures or frozen features."""

    values: Tensor
    positions: Tensor  # (n,) each row's place in `values`
    targets: Tensor  # (n,)
    weights: Tensor  # (n,)
    zooms: Tensor | None = None  # (n, 2, 3) where the frozen backbone takes its second look

    @classmethod
    def of(cls, inputs: Any, targets: np.ndarray, weights: np.ndarray) -> Examples:
        """Take the pictures of ImageFeatures, or a tensor of frozen features."""
        is_frozen = isinstance(inputs, Tensor)
        values, positions = (inputs, torch.arange(len(targets))) if is_frozen else inputs.pixels()
        return cls(values, positions, torch.as_tensor(targets), torch.as_tensor(weights).float())

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, rows: np.ndarray) -> Examples:
        return Examples(self.values, *(part[rows] for part in self._by_row()))

    def near(self, device: torch.device) -> Examples:
        values = to_device_if_it_fits(self.values, device)
        return Examples(values, *(part.to(values.device) for part in self._by_row()))

    def take(self, rows: Tensor) -> tuple[Tensor, ...]:
        positions, *others = (part[rows] for part in self._by_row())
        return self.values.index_select(0, positions), *others

    def sample(self, batch_size: int) -> Iterator[tuple[Tensor, ...]]:
        """Give equal batches of random rows, enough to measure statistics on."""
        rows = torch.randperm(len(self))[:_IMAGES_TO_MEASURE]
        return map(self.take, rows.tensor_split(count_steps(len(rows), batch_size)))

    def _by_row(self) -> list[Tensor]:
        zooms = [] if self.zooms is None else [self.zooms]
        return [self.positions, self.targets, self.weights, *zooms]


@dataclass
class Loop:
    """Minimise ``objective``, and train ``encoder`` beneath it if there is one."""

    recipe: Recipe
    objective: Objective
    encoder: Encoder | None
    view: View
    boldness: Boldness
    backbone_device: torch.device
    precision: torch.dtype
    seed: int
    checkpoint: Checkpoint | None = None
    history: list[dict[str, float]] = field(default_factory=list)

    def run(self, training: Examples, validation: Examples | None, bar: tqdm) -> None:
        """Train in place, and leave the modules on the CPU."""
        recipe, device = self.recipe, solver_device(self.backbone_device)
        n_steps = count_steps(len(training), recipe.batch_size)
        batch_size = math.ceil(len(training) / n_steps)
        modules = nn.ModuleList(filter(None, [self.objective, self.encoder]))
        least_images = LEAST_BATCH if self.boldness.norms else 1
        shards = Shards.of(
            self.encoder, self.objective, batch_size, least_images, self.backbone_device
        )
        remedy = f"Lower the head's batch_size (now {recipe.batch_size}) or trainable_stages."
        with explain_out_of_memory(remedy), shards.workers() as pool:
            self.objective.to(device)
            modules[1:].to(self.backbone_device)
            training = training.near(device)
            groups = parameter_groups(self.objective, self.encoder, recipe, self.boldness.factor)
            is_replayed = device.type == "cuda" and self.objective.replayable
            is_replayed &= not callable(recipe.augment)
            optimizer = ScheduledOptimizer(groups, recipe, device, self.precision, is_replayed)
            loss = torch.zeros((), device=device)
            step = Step(
                self.objective,
                self.encoder,
                self.view,
                optimizer,
                self.precision,
                pool,
                shards,
                self.boldness.norms,
                loss,
            )
            call = partial(Replay(device), step) if is_replayed else step
            if step.norms:
                step.show(training.sample(batch_size), rebasing)
            best = self._resume(modules, optimizer)
            bar.update(len(self.history) * n_steps)
            while len(self.history) < recipe.max_epochs and not self._has_stalled():
                record = self._epoch(step, call, training, (n_steps, batch_size), bar)
                is_last = len(self.history) + 1 == recipe.max_epochs
                if step.norms and (is_last or validation is not None):
                    step.show(training.sample(batch_size), measuring)
                if validation is not None:
                    record |= self._validate(step, validation, batch_size)
                self.history.append(record)
                if recipe.early_stopping and self._epochs_since_best() == 0:
                    best = copy.deepcopy(modules.state_dict())
                self._keep(modules, optimizer, best)
            if best is not None:
                modules.load_state_dict(best)
        modules.cpu().eval()
        self._require_finite(*(parameter.sum() for parameter in modules.parameters()))

    def _epoch(
        self, step: Step, call: Callable, training: Examples, shape: tuple[int, int], bar: tqdm
    ) -> dict[str, float]:
        epoch, n_steps = len(self.history), shape[0]
        # A resumed fit then draws the same numbers.
        reseed(self.seed + 1 + epoch, self.backbone_device)
        # Batches have one size, which a CUDA graph needs: the last is filled from the first.
        order = torch.randperm(len(training)).repeat(2)[: math.prod(shape)].view(shape)
        step.set_training(True)
        step.total_loss.zero_()
        for index, rows in enumerate(order.to(training.values.device)):
            done, total = epoch * n_steps + index, self.recipe.max_epochs * n_steps
            rate = step.optimizer.set_progress(done, total)
            self.objective.before_step(index, n_steps)
            call(rows, *training.take(rows))
            if (index + 1) % _STEPS_BETWEEN_CHECKS == 0 or index + 1 == n_steps:
                self._require_finite(step.total_loss)
                loss = step.total_loss.item() / (index + 1)
                bar.set_postfix(epoch=epoch + 1, loss=f"{loss:.3g}", refresh=False)
            bar.update()
        return {"epoch": epoch + 1, "loss": loss, "learning_rate": rate}

    def _validate(self, step: Step, validation: Examples, batch_size: int) -> dict[str, float]:
        step.set_training(False)
        batches = torch.arange(len(validation)).split(batch_size)
        logits = torch.cat([step.logits(validation.take(b)[0]) for b in batches])
        logits, targets = logits.float().cpu(), validation.targets
        losses = F.cross_entropy(logits, targets, reduction="none") * validation.weights
        self._require_finite(losses.sum())
        return {
            "validation_loss": losses.mean().item(),
            "validation_accuracy": (logits.argmax(1) == targets).double().mean().item(),
        }

    def _epochs_since_best(self) -> int:
        losses = [record["validation_loss"] for record in self.history]
        return len(losses) - 1 - losses.index(min(losses))

    def _has_stalled(self) -> bool:
        may_stop = self.recipe.early_stopping and bool(self.history)
        return may_stop and self._epochs_since_best() >= self.recipe.n_iter_no_change

    def _require_finite(self, *values: Tensor) -> None:
        if not all(value.isfinite() for value in values):
            raise diverged(self.recipe)

    def _resume(self, modules: nn.Module, optimizer: ScheduledOptimizer) -> dict[str, Any] | None:
        state = self.checkpoint.state if self.checkpoint else {}
        if "modules" not in state:
            return None
        modules.load_state_dict(state.pop("modules"))
        optimizer.load_state_dict(state.pop("optimizer"))
        self.history = state["history"]
        return state.pop("best")

    def _keep(self, modules: nn.Module, optimizer: ScheduledOptimizer, best: Any) -> None:
        if self.checkpoint:
            states = {"modules": modules.state_dict(), "optimizer": optimizer.state_dict()}
            self.checkpoint.write(**states, history=self.history, best=best)


def count_steps(n_rows: int, batch_size: int) -> int:
    return math.ceil(n_rows / batch_size)


def diverged(recipe: Recipe) -> ValueError:
    return ValueError(
        f"The training loss became NaN or infinite. Lower learning_rate (now "
        f"{recipe.learning_rate:g}), or set the extractor's precision to 'float32'."
    )
