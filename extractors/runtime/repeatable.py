"""Random draws and CPU threads that give the same numbers on every run."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch

_CPU = torch.device("cpu")
_generator_lock = threading.RLock()  # torch's global generator is shared between threads
# What a shard of a batch draws from, since threads would take turns at the global one in no order.
own_generator: ContextVar[torch.Generator | None] = ContextVar("own_generator", default=None)


def reseed(seed: int, device: torch.device = _CPU) -> None:
    """Seed the CPU and ``device`` alone; ``torch.manual_seed`` would seed every GPU."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)
    elif device.type == "mps":
        torch.mps.manual_seed(seed)


@contextmanager
def seeded(seed: int, device: torch.device = _CPU) -> Iterator[None]:
    """Draw from ``seed`` inside the block, and leave the global random state as it was."""
    gpus = [] if device.type == "cpu" else [device.index]
    with _generator_lock, torch.random.fork_rng(gpus, device_type=device.type):
        reseed(seed, device)
        yield


class _Inline(Executor):
    def submit(self, task: Callable, /, *args: Any, **kwargs: Any) -> Future:
        future: Future = Future()
        future.set_result(task(*args, **kwargs))
        return future


@contextmanager
def single_threaded() -> Iterator[None]:
    """Run each of torch's CPU operations on one thread.

    An operation that is split between threads sums in an order that depends on their number, and
    joblib changes that number with ``n_jobs``.
    """
    n_threads = torch.get_num_threads()
    if n_threads == 1:
        yield
        return
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(n_threads)


@contextmanager
def workers(n_workers: int, n_threads: int = 1) -> Iterator[Executor]:
    """Run whole pieces of work side by side, each on ``n_threads``. The caller keeps one."""
    with single_threaded():
        if n_workers * n_threads <= 1:
            yield _Inline()
            return
        pool = ThreadPoolExecutor(
            n_workers, initializer=torch.set_num_threads, initargs=(n_threads,)
        )
        try:
            yield pool
        finally:
            pool.shutdown(cancel_futures=True)
