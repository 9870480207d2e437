"""Run a frozen backbone over a stream of decoded images."""

import itertools
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from extractors.features.looks import look
from extractors.features.packing import PackedConvolutions
from extractors.networks.backbone import Backbone, Encoding
from extractors.networks.regions import Zoom
from extractors.runtime.devices import autocast, placed
from extractors.runtime.memory import explain_out_of_memory
from extractors.runtime.repeatable import single_threaded, workers

AUTO_BATCH_SIZES = {"cpu": 4, "cuda": 64, "mps": 16}


class Picture(NamedTuple):
    row: int
    pixels: Tensor
    glance: Encoding | None = None  # from an earlier pass, with its axis of looks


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
    backbone: Backbone, pictures: Iterable[Picture], runtime: Runtime, zoom: Zoom | None
) -> Generator[tuple[int, Encoding]]:
    """Turn pictures into each row's looks, on the CPU.

    Kernels are chosen by shape and round differently, so batches are padded to one size, unless
    that is seen to change nothing. An image's features then never depend on the images beside it.
    """
    stream = iter(pictures)
    batches = iter(lambda: list(itertools.islice(stream, runtime.batch_size)), [])
    remedy = f"Lower the extractor's batch_size (now {runtime.batch_size}) or image_size."
    with explain_out_of_memory(remedy):
        network = placed(backbone, runtime.device, runtime.precision)
        run = partial(_run, network, runtime, zoom, _kernels(network, runtime))
        if runtime.precision == torch.float16:
            run = partial(_run_within_range, run, backbone, runtime, zoom)
        first = next(batches, [])
        if 0 < len(first) < runtime.batch_size and _needs_no_padding(network, runtime, zoom, run):
            for image in first:
                yield from run([image], 1)
        elif first:
            yield from _run_side_by_side(run, itertools.chain([first], batches), runtime)


def _kernels(network: Backbone, runtime: Runtime) -> AbstractContextManager:
    uses_onednn = runtime.device.type == "cpu" and torch.backends.mkldnn.is_available()
    gains = uses_onednn and runtime.precision == torch.float32 and not network.is_transformer
    return PackedConvolutions() if gains else nullcontext()


def _run_side_by_side(
    run: Callable, batches: Iterable[list[Picture]], runtime: Runtime
) -> Iterator[tuple[int, Encoding]]:
    # torch's MPS backend is not safe on several threads.
    n_workers = {"cpu": torch.get_num_threads(), "cuda": 2, "mps": 1}[runtime.device.type]
    running: deque[Future] = deque()
    with workers(n_workers) as pool:
        for batch in batches:
            running.append(pool.submit(run, batch, runtime.batch_size))
            if len(running) > 2 * n_workers:
                yield from running.popleft().result()
        while running:
            yield from running.popleft().result()


def _run(
    network: Backbone,
    runtime: Runtime,
    zoom: Zoom | None,
    kernels: AbstractContextManager,
    batch: list[Picture],
    padded_size: int,
) -> list[tuple[int, Encoding]]:
    def padded(values: Tensor) -> Tensor:
        values = values.to(runtime.device)
        return torch.cat([values, values[:1].expand(padded_size - len(batch), *values.shape[1:])])

    rows, images, glances = zip(*batch, strict=True)
    glance = None
    if all(glances):
        glance = Encoding(*(padded(torch.cat(parts)) for parts in zip(*glances, strict=True)))
    with torch.no_grad(), autocast(runtime.device, runtime.precision), kernels:
        whole, cells, *others = look(network, padded(torch.stack(images)), zoom, glance)
    parts = [part.cpu() for part in (whole.float(), cells.to(runtime.precision), *others)]
    return [(row, Encoding(*(part[i] for part in parts))) for i, row in enumerate(rows)]


def _run_within_range(
    run: Callable,
    backbone: Backbone,
    runtime: Runtime,
    zoom: Zoom | None,
    batch: list[Picture],
    padded_size: int,
) -> list[tuple[int, Encoding]]:
    """Run each picture that overflows float16 again, alone and in float32."""
    found, exact = run(batch, padded_size), replace(runtime, precision=torch.float32)
    for place, (row, pixels, _) in enumerate(batch):
        if not all(part.isfinite().all() for part in found[place][1]):
            network = placed(backbone, exact.device, exact.precision)
            (found[place],) = _run(network, exact, zoom, nullcontext(), [Picture(row, pixels)], 1)
    return found


def _needs_no_padding(
    network: Backbone, runtime: Runtime, zoom: Zoom | None, run: Callable
) -> bool:
    """Test once whether a lone image, on every thread of a CPU, gives the bits of a full batch."""
    if runtime.device.type != "cpu":
        return False
    if network not in _padding_verdicts:  # the test would slow a one-off prediction, so it waits
        _padding_verdicts[network] = {}
        return False
    verdicts, key = _padding_verdicts[network], (runtime.cache_name, zoom, torch.get_num_threads())
    if key not in verdicts:
        side, generator = network.preprocessing.decoded_size, torch.Generator().manual_seed(0)
        pixels = torch.randint(256, (side, side, 3), generator=generator, dtype=torch.uint8)
        noise = [Picture(0, pixels)]
        ((_, alone),) = run(noise, 1)
        with single_threaded():
            ((_, padded),) = run(noise, runtime.batch_size)
        verdicts[key] = all(map(torch.equal, alone, padded, strict=False))
    return verdicts[key]
