"""Where tensors live and at what precision."""

import copy
import multiprocessing
import re
import warnings
from weakref import WeakKeyDictionary

import torch
from torch import nn

type Device = str | torch.device

DEVICE_NAMES = '"auto", "cpu", "cuda", "cuda:N" or "mps"'
PRECISION_NAMES = '"auto", "float32", "bfloat16" or "float16"'

_GPU_NAME = re.compile(r"(cuda|mps)(?::(0|[1-9][0-9]*))?")
_PRECISIONS = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_placed_copies: WeakKeyDictionary[nn.Module, dict] = WeakKeyDictionary()


def resolve_device(device: Device) -> torch.device:
    """Turn a ``device`` parameter into a device that exists on this machine."""
    name = str(device)
    if name == "auto":
        usable = [n for n in range(torch.cuda.device_count()) if _can_run(n)]
        if not usable:
            return resolve_device("mps" if torch.mps.device_count() else "cpu")
        # A parent numbers its worker processes in turn, so they spread over the GPUs.
        if numbers := multiprocessing.current_process()._identity:
            return torch.device("cuda", usable[numbers[-1] % len(usable)])
        current = torch.cuda.current_device()
        return torch.device("cuda", current if current in usable else usable[0])
    if name == "cpu":
        return torch.device("cpu")
    if not (found := _GPU_NAME.fullmatch(name)):
        raise ValueError(f"device must be {DEVICE_NAMES}, got {device!r}.")
    kind, index = found.groups()
    if _is_missing_gpu(name):
        raise ValueError(
            f"device={name!r} was asked for, but torch sees {getattr(torch, kind).device_count()} "
            f"{kind.upper()} devices. Use device='auto' or device='cpu'."
        )
    return torch.device(kind, torch.cuda.current_device() if name == "cuda" else int(index or 0))


def solver_device(device: torch.device) -> torch.device:
    """Where to compute beside a backbone on ``device``: the CPU for MPS, which has no float64."""
    return torch.device("cpu") if device.type == "mps" else device


def _can_run(index: int) -> bool:
    """Whether this build of torch holds kernels for a GPU, or code to compile them from."""
    if not torch.cuda.is_available():
        return False
    major, minor = torch.cuda.get_device_capability(index)
    builds = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    if not builds or any(  # AMD's builds have other names
        (int(a), int(b)) <= (major, minor) and (kind == "compute" or int(a) == major)
        for kind, a, b in builds
    ):
        return True
    warnings.warn(
        f"This build of torch cannot run cuda:{index}, of compute capability {major}.{minor}, so "
        "device='auto' passes it over. Install a build that can, or set device='cpu'.",
        stacklevel=1,
    )
    return False


def device_after_loading(device: Device) -> Device:
    """Keep a fitted model's ``device``, unless it names a GPU that this machine lacks."""
    if not _is_missing_gpu(str(device)):
        return device
    warnings.warn(f"This machine has no {device} device; using device='auto'.", stacklevel=3)
    return "auto"


def _is_missing_gpu(name: str) -> bool:
    found = _GPU_NAME.fullmatch(name)
    return found is not None and int(found[2] or 0) >= getattr(torch, found[1]).device_count()


def resolve_precision(precision: str, device: torch.device) -> torch.dtype:
    """Turn a ``precision`` parameter into a dtype. "auto" is 16 bits where they are quicker."""
    if precision == "auto":
        return _quickest_precision(device)
    if str(precision) not in _PRECISIONS:
        raise ValueError(f"precision must be {PRECISION_NAMES}, got {precision!r}.")
    return _PRECISIONS[precision]


def _quickest_precision(device: torch.device) -> torch.dtype:
    if device.type == "cpu":
        return torch.bfloat16 if torch.cpu.get_capabilities().get("avx512_bf16") else torch.float32
    if device.type == "mps":
        return torch.float16
    # Tensor cores came with compute capability 7, and took bfloat16 from 8.
    major, _ = torch.cuda.get_device_capability(device)
    return torch.bfloat16 if major >= 8 else torch.float16 if major == 7 else torch.float32


def autocast(device: torch.device, precision: torch.dtype) -> torch.autocast:
    """Run products and convolutions at ``precision``."""
    # A CUDA graph would replay the cached casts of weights that have since moved.
    dtype = precision if precision.itemsize == 2 else None
    return torch.autocast(device.type, dtype, enabled=dtype is not None, cache_enabled=False)


def placed[ModuleT: nn.Module](
    module: ModuleT, device: torch.device, dtype: torch.dtype
) -> ModuleT:
    """Give a finished float32 CPU module ready to predict on ``device`` in ``dtype``.

    Fitted models stay on the CPU so that their pickles open anywhere. Each copy is made once and
    lives as long as the original.
    """
    if device.type == "cpu" and dtype == torch.float32:
        return module
    copies = _placed_copies.setdefault(module, {})
    if (device, dtype) not in copies:
        moved = copy.deepcopy(module).to(device)
        for layer in moved.modules():
            # In 16 bits, cast ahead of time only what autocast would cast on each call.
            if dtype.itemsize > 2 or type(layer) in (nn.Conv2d, nn.Linear):
                layer.to(dtype)
        copies[device, dtype] = moved
    return copies[device, dtype]
