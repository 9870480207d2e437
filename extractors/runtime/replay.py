"""Record a function as a CUDA graph, and replay it without Python's overhead."""

import functools
import threading
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# Recording, and the test before it, change what the whole process may do.
_recording = threading.RLock()


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all graphs, since cuBLAS keeps a workspace for every stream that it has seen."""
    return torch.cuda.Stream(device)


class Replay:
    """Run one function on tensors whose shapes never change.

    The first two calls are real: one sets things up, such as an optimiser's state, and one shows
    whether the function can be recorded. A result is overwritten by the next call.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._inputs: list[Tensor] = []
        self._graph: torch.cuda.CUDAGraph | None = None
        self._result: Any = None
        self._n_calls = 0
        self._waits_for_host = False

    def __call__(self, function: Callable, *inputs: Tensor) -> Any:
        if not self._inputs:
            self._inputs = [torch.empty_like(values, device=self._device) for values in inputs]
        for fixed, values in zip(self._inputs, inputs, strict=True):
            fixed.copy_(values, non_blocking=True)
        self._n_calls += 1
        with torch.cuda.device(self._device):
            if self._waits_for_host:
                return function(*self._inputs)
            if self._n_calls <= 2:
                return self._warm_up(function)
            self._graph = self._graph or self._record(function)
            self._graph.replay()
        return self._result

    def _warm_up(self, function: Callable) -> Any:
        stream = _side_stream(self._device)
        with _recording, warnings.catch_warnings(record=True, action="always") as caught:
            mode = torch.cuda.get_sync_debug_mode()
            stream.wait_stream(torch.cuda.current_stream())
            torch.cuda.set_sync_debug_mode("warn" if self._n_calls == 2 else mode)
            try:
                with torch.cuda.stream(stream):
                    result = function(*self._inputs)
            finally:
                torch.cuda.set_sync_debug_mode(mode)
                torch.cuda.current_stream().wait_stream(stream)
        if any("called a synchronizing" in str(warning.message) for warning in caught):
            self._waits_for_host = True
            warnings.warn(
                "The backbone or head reads values back from the GPU, so it runs without a CUDA "
                "graph, more slowly.",
                stacklevel=2,
            )
        return result

    def _record(self, function: Callable) -> torch.cuda.CUDAGraph:
        graph, stream = torch.cuda.CUDAGraph(), _side_stream(self._device)
        with _recording, torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            self._result = function(*self._inputs)
        return graph
