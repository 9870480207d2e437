"""The plain recipe: how a practised user fine-tunes with timm."""

import time
from typing import Any

import numpy as np
import torch
from sklearn.base import BaseEstimator, ClassifierMixin
from timm.optim import create_optimizer_v2
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, RandomSampler

from benchmarks import peers
from extractors.runtime.devices import resolve_device, resolve_precision


def plain_model(name: str, n_classes: int, size: int = 224) -> Any:
    return peers.timm_model(
        name, n_classes, size, **{"drop_path_rate": 0.1} if "vit" in name else {}
    )


def plain_optimizer(model: Any, is_transformer: bool, pace: float = 1) -> torch.optim.Optimizer:
    rate, layer_decay = (1e-4 * pace, 0.8) if is_transformer else (1e-3 * pace, None)
    optimizer = create_optimizer_v2(model, "adamw", rate, 0.05, layer_decay=layer_decay, fused=True)
    head = set(model.get_classifier().parameters())
    for group in optimizer.param_groups:
        boost = 10 if is_transformer and head & set(group["params"]) else 1
        group["lr"] = rate * boost * group.pop("lr_scale", 1)
    return optimizer


def train(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    photos: tuple[Any, Any],
    epochs: int,
    reduced: bool = True,
    size: int = 224,
) -> float:
    """Train a model where it is, and give the images a second of the second half.

    ``reduced`` is channels last, and bfloat16 where the hardware has it. One pass of the loader
    serves every epoch, so that it never stalls between them.
    """
    dataset, device = (
        peers.Photos(*photos, training=True, size=size),
        next(model.parameters()).device,
    )
    sampler = RandomSampler(dataset, num_samples=epochs * len(dataset))
    loader = DataLoader(
        dataset,
        peers.BATCH_SIZE,
        sampler=sampler,
        drop_last=True,
        pin_memory=device.type == "cuda",
        **peers.WORKERS,
    )
    rates = [group["lr"] for group in optimizer.param_groups]
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rates, len(loader))
    layout = torch.channels_last if reduced else torch.contiguous_format
    half = len(loader) // 2
    for step, (images, targets) in enumerate(loader):
        if step == half:
            _wait_for(device)
            start = time.perf_counter()
        with _autocast(device, reduced):
            logits = model(images.to(device, memory_format=layout, non_blocking=True))
            loss = F.cross_entropy(
                logits, targets.to(device, non_blocking=True), label_smoothing=0.1
            )
        (loss + getattr(model, "penalty", 0)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if step == len(loader) - 1:  # before the workers are shut down
            _wait_for(device)
            seconds = time.perf_counter() - start
    return (len(loader) - half) * peers.BATCH_SIZE / seconds


def _wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize()


def _autocast(device: torch.device, reduced: bool) -> torch.autocast:
    is_native = resolve_precision("auto", device) == torch.bfloat16
    return torch.autocast(device.type, torch.bfloat16, enabled=reduced and is_native)


class PlainRecipe(ClassifierMixin, BaseEstimator):
    """The recipe as an estimator of paths. ``pace`` multiplies its usual learning rate."""

    def __init__(
        self, backbone: str, epochs: int, pace: float = 1, random_state: int = 0, size: int = 224
    ) -> None:
        self.backbone, self.epochs, self.pace = backbone, epochs, pace
        self.random_state, self.size = random_state, size

    def fit(self, paths: Any, labels: Any) -> PlainRecipe:
        torch.manual_seed(self.random_state)
        self.classes_, targets = np.unique(labels, return_inverse=True)
        self.model_ = plain_model(self.backbone, len(self.classes_), self.size)
        self.model_.to(resolve_device("auto"), memory_format=torch.channels_last)
        optimizer = plain_optimizer(self.model_, "vit" in self.backbone, self.pace)
        train(self.model_, optimizer, (paths, targets), self.epochs, size=self.size)
        return self

    def predict_proba(self, paths: Any) -> np.ndarray:
        model, device = self.model_.eval(), resolve_device("auto")
        loader = DataLoader(peers.Photos(paths, size=self.size), peers.BATCH_SIZE, **peers.WORKERS)
        with torch.inference_mode(), _autocast(device, True):
            logits = torch.cat([model(images.to(device)) for images, _ in loader])
        return logits.double().softmax(1).cpu().numpy()

    def predict(self, paths: Any) -> np.ndarray:
        return self.classes_[self.predict_proba(paths).argmax(1)]
