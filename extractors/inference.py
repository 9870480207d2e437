"""Run a frozen backbone over a stream of decoded images."""

import itertools
from collections import deque
from collections.abc import Generator, Iterable
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor

from extractors.backbone import Backbone, Encoding
from extractors.devices import autocast, exact_float32, explain_out_of_memory, placed
from extractors.repeatable import workers

AUTO_BATCH_SIZES = {"cpu": 4, "cuda": 64}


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
    backbone: Backbone, pixels: Iterable[tuple[int, Tensor]], runtime: Runtime
) -> Generator[tuple[int, Encoding], None, None]:
    """Turn ``(row, pixels)`` pairs into ``(row, encoding)`` pairs, each on the CPU.

    Kernels are chosen by shape and round differently, so every batch is padded to one size. An
    image's features then never depend on the images beside it.
    """
    device, batch_size = runtime.device, runtime.batch_size

    def run(rows: tuple[int, ...], images: tuple[Tensor, ...]) -> list[tuple[int, Encoding]]:
        batch = backbone.crop_centre(torch.stack(images).to(device))
        batch = torch.cat([batch, batch[:1].expand(batch_size - len(batch), -1, -1, -1)])
        with torch.no_grad(), autocast(device, runtime.precision):
            whole, cells = (values[: len(rows)] for values in network(batch))
        whole, cells = whole.float().cpu(), cells.to(runtime.precision).cpu()
        return [(row, Encoding(whole[i], cells[i])) for i, row in enumerate(rows)]

    n_workers = torch.get_num_threads() if device.type == "cpu" else 2  # 2 hide the transfers
    remedy = f"Lower the extractor's batch_size (now {batch_size}) or image_size."
    stream = iter(pixels)
    running: deque[Future] = deque()
    with explain_out_of_memory(remedy), exact_float32(), workers(n_workers) as pool:
        network = placed(backbone, device, runtime.precision)
        while batch := list(itertools.islice(stream, batch_size)):
            running.append(pool.submit(run, *zip(*batch, strict=True)))
            if len(running) > 2 * n_workers:
                yield from running.popleft().result()
        while running:
            yield from running.popleft().result()
