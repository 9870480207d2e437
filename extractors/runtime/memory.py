"""How much memory is free, and what to say when it runs out."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import torch

_MPS_IS_FULL = "MPS backend out of memory"  # in a plain RuntimeError
_MEMBERSHIPS, _CONTROL_GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# By the controller's name in Linux's two versions: the limit, the usage, and its reclaimable part.
_COUNTERS = {
    "": ("memory.max", "memory.current", "inactive_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


def host_memory() -> tuple[int, int]:
    """Give the free and total bytes, within the limit of any container or batch job."""
    machine = psutil.virtual_memory()
    free, total = machine.available, machine.total
    for folder, limit, usage, reclaimable in _limited_groups():
        used = 0
        with suppress(OSError):
            used = int((folder / usage).read_text())
            counts = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
            used -= int(counts.get(reclaimable, 0))
        free, total = min(free, max(0, limit - used)), min(total, limit)
    return free, total


@functools.cache
def _limited_groups() -> list[tuple[Path, int, str, str]]:
    found = []
    for line in _MEMBERSHIPS.read_text().splitlines() if _MEMBERSHIPS.exists() else ():
        _, controller, name = line.split(":", 2)
        group = Path(name.lstrip("/"))
        for level in (group, *group.parents) if controller in _COUNTERS else ():
            folder = _CONTROL_GROUPS / controller / level
            limit, usage, reclaimable = _COUNTERS[controller]
            with suppress(OSError, ValueError):  # a group without a limit says "max"
                found.append((folder, int((folder / limit).read_text()), usage, reclaimable))
    return [group for group in found if group[1] < psutil.virtual_memory().total]


def free_memory(device: torch.device) -> int:
    """Bytes that can still be allocated on ``device``. MPS shares the host's memory."""
    if device.type == "cuda":
        idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + idle
    return host_memory()[0]


@contextmanager
def explain_out_of_memory(remedy: str) -> Iterator[None]:
    """Say what to change when the GPU runs out of memory."""
    try:
        yield
    except RuntimeError as error:
        if not isinstance(error, torch.OutOfMemoryError) and _MPS_IS_FULL not in str(error):
            raise
        raise torch.OutOfMemoryError(f"The GPU ran out of memory. {remedy}") from error
