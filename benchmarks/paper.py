"""Xception with the graph head, beside the paper written literally and a tuned timm loop.

It is meant for a GPU, and takes the better part of an hour on a CPU.
"""

from functools import partial
from pathlib import Path
from typing import Any

import torch
from sklearn.pipeline import make_pipeline
from torch import Tensor
from torch.nn import functional as F
from torch.utils.data import DataLoader

import crckit
from benchmarks import peers
from benchmarks.literal import LiteralModel
from benchmarks.photos import CALLS, XCEPTION, sample
from benchmarks.timing import Run, report, share_of_limit, timed
from crckit.training.replay import ReplayedStep
from extractors.reading.decoding import preview
from extractors.runtime.devices import autocast, resolve_precision


def train(make: Any, photos: Any, batch_size: int, epochs: int, device: str, tuned: bool) -> Any:
    layout = torch.channels_last if tuned else torch.contiguous_format
    model = make().to(device, memory_format=layout)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=tuned)
    options: dict[str, Any] = {"num_workers": torch.get_num_threads(), "persistent_workers": True}
    dataset = peers.Photos(*photos, training=True)
    loader = DataLoader(dataset, batch_size, True, pin_memory=device == "cuda", **options)
    for images, targets in (batch for _ in range(epochs) for batch in loader):
        with torch.autocast(device, torch.bfloat16, enabled=tuned):
            logits = model(images.to(device, memory_format=layout, non_blocking=True))
            loss = F.cross_entropy(logits, targets.to(device, non_blocking=True))
        (loss + getattr(model, "penalty", 0)).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.eval()


def bare_seconds(batch_size: int, device: str, training: bool) -> float:
    """Time the backbone alone, at crckit's precision, on a batch that is already on the device."""
    network = peers.timm_model(XCEPTION).eval().to(device, memory_format=torch.channels_last)
    images = torch.rand(batch_size, 224, 224, 3, device=device).permute(0, 3, 1, 2)
    precision = resolve_precision("auto", images.device)

    def step() -> None:
        with torch.set_grad_enabled(training), autocast(images.device, precision):
            total = network(images).sum()
        if training:
            torch.autograd.grad(total, list(network.parameters()))

    call = ReplayedStep(step, images.device) if images.is_cuda else step
    return timed(call, CALLS).seconds


def run(data: Path, device: str, n_classes: int = 37, per_class: int = 20, epochs: int = 8) -> None:
    photos = sample(data / "train", n_classes, per_class)
    for batch_size in (8, 32):
        head = crckit.HierGATClassifier(batch_size=batch_size, max_epochs=epochs)
        model = make_pipeline(crckit.XceptionRegions(weights=None, device=device), head)
        ours = timed(partial(model.fit, *photos))
        loop = partial(train, photos=photos, batch_size=batch_size, epochs=epochs, device=device)
        literal = timed(
            partial(loop, lambda: LiteralModel(peers.timm_model(XCEPTION), n_classes), tuned=False)
        )
        linear = timed(partial(loop, partial(peers.timm_model, XCEPTION, n_classes), tuned=True))
        work = f"Fine-tuning Xception and the graph head, batch {batch_size}"
        rate = f"{epochs * len(photos[0]) / ours.seconds:.0f} images/s; "
        n_steps = epochs * len(photos[0]) / batch_size
        rate += share_of_limit(n_steps * bare_seconds(batch_size, device, training=True), ours)
        report(work, "the literal model", literal, ours, rate)
        report(work, "timm, linear head, bfloat16", linear, ours, rate)

    picture = preview(Path(photos[0][0]), 256)
    transform = peers.Photos([]).transform
    model.set_params(xceptionregions__batch_size=1, xceptionregions__cache=None)

    @torch.inference_mode()
    def literal_call() -> Tensor:
        return literal.result(transform(picture)[None].to(device)).softmax(1).cpu()

    calls: list[Run] = [
        timed(f, CALLS) for f in (literal_call, lambda: model.predict_proba([picture]))
    ]
    limit = share_of_limit(bare_seconds(1, device, training=False), calls[1])
    report("One decoded image to probabilities", "the literal model", calls[0], calls[1], limit)
