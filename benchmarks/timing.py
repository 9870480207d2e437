"""Time a piece of work, and print it beside its baseline."""

import functools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

import crckit

HEADER = "| Work | Baseline | Its time | crckit | Ratio | Check |\n|---|---|---|---|---|---|"
_SLOW_SECONDS = 5


class Run(NamedTuple):
    seconds: float
    result: Any


def timed(work: Callable[[], Any], repeats: int = 1) -> Run:
    """Give the best of ``repeats`` runs, each from an empty cache. Slow work runs just once."""
    runs = []
    for _ in range(repeats):
        crckit.clear_cache()
        start = time.perf_counter()
        result = work()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        runs.append(Run(time.perf_counter() - start, result))
        if runs[-1].seconds > _SLOW_SECONDS:
            break
    return min(runs, key=lambda run: run.seconds)


@functools.cache
def matrix_rate(device: str, side: int = 4096) -> float:
    """Measure the floating-point operations a second of the quickest float32 product."""
    matrix = torch.rand(side // 2, side, device=device)
    return side**3 / 2 / timed(lambda: matrix @ matrix.T, 5).seconds


def share_of_limit(least_seconds: float, ours: Run) -> str:
    return f"limit {least_seconds:.3g} s, reached {least_seconds / ours.seconds:.0%}"


def report(work: str, baseline: str, theirs: Run, ours: Run, check: str) -> None:
    ratio = theirs.seconds / ours.seconds
    times = f"{theirs.seconds:.3g} s | {ours.seconds:.3g} s | {ratio:.1f}×"
    print(f"| {work} | {baseline} | {times} | {check} |", flush=True)
