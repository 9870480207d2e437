"""The plain recipe: how a practised user fine-tunes with timm."""

import time
from typing import Any

import torch
from timm.optim import create_optimizer_v2
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, RandomSampler

from benchmarks import peers


def plain_model(name: str, n_classes: int) -> Any:
    return peers.timm_model(name, n_classes, **{"drop_path_rate": 0.1} if "vit" in name else {})


def plain_optimizer(model: Any, is_transformer: bool) -> torch.optim.Optimizer:
    rate, layer_decay = (1e-4, 0.8) if is_transformer else (1e-3, None)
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
) -> float:
    """Train a model that is on a GPU, and give the images a second of the second half.

    ``reduced`` is bfloat16 and channels last. One pass of the loader serves every epoch, so that
    it never stalls between them.
    """
    dataset = peers.Photos(*photos, training=True)
    sampler = RandomSampler(dataset, num_samples=epochs * len(dataset))
    loader = DataLoader(
        dataset, peers.BATCH_SIZE, sampler=sampler, drop_last=True, pin_memory=True, **peers.WORKERS
    )
    rates = [group["lr"] for group in optimizer.param_groups]
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rates, len(loader))
    layout = torch.channels_last if reduced else torch.contiguous_format
    half = len(loader) // 2
    for step, (images, targets) in enumerate(loader):
        if step == half:
            torch.cuda.synchronize()
            start = time.perf_counter()
        with torch.autocast("cuda", torch.bfloat16, enabled=reduced):
            logits = model(images.to("cuda", memory_format=layout, non_blocking=True))
            loss = F.cross_entropy(logits, targets.cuda(non_blocking=True), label_smoothing=0.1)
        (loss + getattr(model, "penalty", 0)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if step == len(loader) - 1:  # before the workers are shut down
            torch.cuda.synchronize()
            seconds = time.perf_counter() - start
    return (len(loader) - half) * peers.BATCH_SIZE / seconds
