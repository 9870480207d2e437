"""Run a frozen backbone over a stream of decoded images."""

import itertools
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from extractors.features.looks import look
from extractors.networks.backbone import Backbone, Encoding
from extractors.networks.regions import Zoom
from extractors.runtime.devices import autocast, placed
from extractors.runtime.memory import explain_out_of_memory
from extractors.runtime.repeatable import single_threaded, workers

AUTO_BATCH_SIZES = {"cpu": 4, "cuda": 64}

type Batch = list[tuple[int, Tensor]]  # each image's row and pixels

_padding_verdicts: WeakKeyDictionary[Backbone, dict[tuple, bool]] = WeakKeyDictionary()


@dataclass(frozen=True)
class Runtime:
    """An extractor's settings, resolved for this machine."""

    device: torch.device
    precision: torch.dtype
    batch_size: int
    cache: Path | Literal["memory"] | None
    verbose: bool | int | str

    @property
    def cache_name(self) -> str:
        """Everything here that changes the features' rounding."""
        return f"{self.device.type}-{str(self.precision).removeprefix('torch.')}-{self.batch_size}"


def encode(
    backbone: Backbone, pixels: Iterable[tuple[int, Tensor]], runtime: Runtime, zoom: Zoom | None
) -> Generator[tuple[int, Encoding]]:
    """Turn ``(row, pixels)`` pairs into each row's looks, on the CPU.

    Kernels are chosen by shape and round differently, so batches are padded to one size, unless
    that is seen to change nothing. An image's features then never depend on the images beside it.
    """
    stream = iter(pixels)
    batches = iter(lambda: list(itertools.islice(stream, runtime.batch_size)), [])
    remedy = f"Lower the extractor's batch_size (now {runtime.batch_size}) or image_size."
    with explain_out_of_memory(remedy):
        network = placed(backbone, runtime.device, runtime.precision)
        run = partial(_run, network, runtime, zoom)
        first = next(batches, [])
        if 0 < len(first) < runtime.batch_size and _needs_no_padding(network, runtime, zoom):
            for image in first:
                yield from run([image], 1)
        elif first:
            yield from _run_side_by_side(run, itertools.chain([first], batches), runtime)


def _run_side_by_side(
    run: Callable, batches: Iterable[Batch], runtime: Runtime
) -> Iterator[tuple[int, Encoding]]:
    n_workers = torch.get_num_threads() if runtime.device.type == "cpu" else 2
    running: deque[Future] = deque()
    with workers(n_workers) as pool:
        for batch in batches:
            running.append(pool.submit(run, batch, runtime.batch_size))
            if len(running) > 2 * n_workers:
                yield from running.popleft().result()
        while running:
            yield from running.popleft().result()


def _run(
    network: Backbone, runtime: Runtime, zoom: Zoom | None, batch: Batch, padded_size: int
) -> list[tuple[int, Encoding]]:
    rows, images = zip(*batch, strict=True)
    pixels = torch.stack(images).to(runtime.device)
    pixels = torch.cat([pixels, pixels[:1].expand(padded_size - len(rows), -1, -1, -1)])
    with torch.no_grad(), autocast(runtime.device, runtime.precision):
        whole, cells, saliency = look(network, pixels, zoom)
    whole, cells, saliency = whole.float().cpu(), cells.to(runtime.precision).cpu(), saliency.cpu()
    return [(row, Encoding(whole[i], cells[i], saliency[i])) for i, row in enumerate(rows)]


def _needs_no_padding(network: Backbone, runtime: Runtime, zoom: Zoom | None) -> bool:
    """Test once whether a lone image, on every thread of a CPU, gives the bits of a full batch."""
    if runtime.device.type != "cpu":
        return False
    if network not in _padding_verdicts:  # the test would slow a one-off prediction, so it waits
        _padding_verdicts[network] = {}
        return False
    verdicts, key = _padding_verdicts[network], (runtime.cache_name, zoom, torch.get_num_threads())
    if key not in verdicts:
        side, generator = network.preprocessing.decoded_size, torch.Generator().manual_seed(0)
        noise = [(0, torch.randint(256, (side, side, 3), generator=generator, dtype=torch.uint8))]
        ((_, alone),) = _run(network, runtime, zoom, noise, 1)
        with single_threaded():
            ((_, padded),) = _run(network, runtime, zoom, noise, runtime.batch_size)
        verdicts[key] = all(map(torch.equal, alone, padded, strict=False))
    return verdicts[key]
