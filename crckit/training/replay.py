"""Record a training step as a CUDA graph, and replay it without Python's overhead."""

import functools
import warnings
from collections.abc import Callable

import torch
from torch import Tensor

WARM_UP_STEPS = 3  # these create the optimiser's state and let cuDNN choose its kernels


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all fits, since cuBLAS keeps a workspace for every stream that it has seen."""
    return torch.cuda.Stream(device)


class ReplayedStep:
    """Call ``step`` on tensors whose shapes never change. It must return nothing."""

    def __init__(self, step: Callable[..., None], device: torch.device) -> None:
        self._step = step
        self._device = device
        self._stream = _side_stream(device)
        self._inputs: list[Tensor] = []
        self._graph: torch.cuda.CUDAGraph | None = None
        self._n_calls = 0
        self._waits_for_host = False

    def __call__(self, *inputs: Tensor) -> None:
        if not self._inputs:
            self._inputs = [torch.empty_like(values, device=self._device) for values in inputs]
        for fixed, values in zip(self._inputs, inputs, strict=True):
            fixed.copy_(values, non_blocking=True)
        self._n_calls += 1
        with torch.cuda.device(self._device):
            if self._waits_for_host:
                self._step(*self._inputs)
            elif self._n_calls <= WARM_UP_STEPS:
                self._warm_up()
            else:
                self._graph = self._graph or self._record()
                self._graph.replay()

    def _warm_up(self) -> None:
        """Take a real step, and in the last one learn whether it can be recorded."""
        mode = torch.cuda.get_sync_debug_mode()
        self._stream.wait_stream(torch.cuda.current_stream())
        with warnings.catch_warnings(record=True, action="always") as caught:
            torch.cuda.set_sync_debug_mode("warn" if self._n_calls == WARM_UP_STEPS else mode)
            try:
                with torch.cuda.stream(self._stream):
                    self._step(*self._inputs)
            finally:
                torch.cuda.set_sync_debug_mode(mode)
        torch.cuda.current_stream().wait_stream(self._stream)
        if any("called a synchronizing" in str(warning.message) for warning in caught):
            self._waits_for_host = True
            warnings.warn(
                "The backbone or head reads values back from the GPU, so its training step runs "
                "without a CUDA graph, more slowly.",
                stacklevel=2,
            )

    def _record(self) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"):
            self._step(*self._inputs)
        return graph
