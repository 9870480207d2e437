"""Shield crckit's arithmetic from the global torch settings of the program that calls it."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch


class _ProcessSettings:
    """Settings that threads share: the first to enter changes them, and the last puts them back."""

    def __init__(self) -> None:
        self._lock, self._undo, self._n_inside = threading.Lock(), ExitStack(), 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._n_inside:
                self._undo.callback(torch.set_default_dtype, torch.get_default_dtype())
                torch.set_default_dtype(torch.float32)
                _turn_off_tf32(self._undo)
            self._n_inside += 1

    def __exit__(self, *_: Any) -> None:
        with self._lock:
            self._n_inside -= 1
            if not self._n_inside:
                self._undo.close()


_process_settings = _ProcessSettings()


@contextmanager
def standard_torch() -> Iterator[None]:
    """Make float32 tensors on the CPU, with gradients, no autocast, and exact float32 products."""
    with _process_settings, ExitStack() as undo:
        if torch.get_default_device().type != "cpu":  # entering it slows every operation
            undo.enter_context(torch.device("cpu"))
        undo.enter_context(torch.inference_mode(False))
        undo.enter_context(torch.enable_grad())
        for kind in filter(torch.is_autocast_enabled, ("cpu", "cuda", "mps")):
            undo.enter_context(torch.autocast(kind, enabled=False))
        yield


def _turn_off_tf32(undo: ExitStack) -> None:
    """It is cuDNN's default, and its 10-bit fractions would part a GPU from a CPU.

    torch has an older and a newer interface to it, and refuses to read the older while they
    disagree. So the older, which sets both, goes first.
    """
    backends: Any = torch.backends
    cudnn, cpu = backends.cudnn, backends.mkldnn
    operations = backends.cuda.matmul, cudnn.conv, cudnn.rnn, cpu.matmul, cpu.conv
    for operation in operations:
        undo.callback(_set_precision, operation, operation.fp32_precision)
    for operation in cudnn.conv, cudnn.rnn:  # the older can then be read, if it is on
        _set_precision(operation, "tf32")
    with suppress(RuntimeError):
        if cudnn.allow_tf32:
            undo.callback(setattr, cudnn, "allow_tf32", True)
            cudnn.allow_tf32 = False
    with suppress(RuntimeError):
        if (level := torch.get_float32_matmul_precision()) != "highest":
            undo.callback(torch.set_float32_matmul_precision, level)
            torch.set_float32_matmul_precision("highest")
    for operation in operations:
        if operation.fp32_precision != "none":
            _set_precision(operation, "ieee")


def _set_precision(operation: Any, precision: str) -> None:
    if operation.fp32_precision != precision:  # or it would stop following its parent's setting
        operation.fp32_precision = precision
