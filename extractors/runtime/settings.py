"""Shield crckit's arithmetic from the global torch settings of the program that calls it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch


@contextmanager
def standard_torch() -> Iterator[None]:
    """Make float32 tensors on the CPU, with gradients, no autocast, and exact float32 products.

    cuDNN's default, TF32, has 10-bit fractions that would part a GPU from a CPU.
    """
    backends: Any = torch.backends
    with ExitStack() as undo:
        if (dtype := torch.get_default_dtype()) != torch.float32:
            undo.callback(torch.set_default_dtype, dtype)
            torch.set_default_dtype(torch.float32)
        if torch.get_default_device().type != "cpu":  # entering it slows every operation
            undo.enter_context(torch.device("cpu"))
        undo.enter_context(torch.inference_mode(False))
        undo.enter_context(torch.enable_grad())
        for kind in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            undo.enter_context(torch.autocast(kind, enabled=False))
        cpu = backends.mkldnn
        for operation in (backends.cuda.matmul, backends.cudnn.conv, cpu.matmul, cpu.conv):
            if (precision := operation.fp32_precision) in ("tf32", "bf16"):
                undo.callback(setattr, operation, "fp32_precision", precision)
                operation.fp32_precision = "ieee"
        yield
