"""Whether a job fits in memory."""

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil
import torch

from .errors import SettingError

_MEMBERSHIP, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def require(device: torch.device, size: float, what: str, remedy: str = "") -> None:
    """Refuse `what` if its `size` in bytes is more than the device can hold."""
    limit = capacity(device)
    if size > limit:
        raise SettingError(
            f"{what} would need about {size / 1e9:,.1f} GB of memory, and this process may use "
            f"{limit / 1e9:,.1f} GB on {device}{remedy and f'; {remedy}'}."
        )


def capacity(device: torch.device) -> float:
    """Return the bytes of memory that this process may use on `device`.

    It differs between machines, so it may refuse a job, but must never choose how one is done.
    """
    if device.type == "cuda":
        return float(torch.cuda.get_device_properties(device).total_memory)
    limits = [*_process_limits(), *_group_limits(), *_worker_limit()]
    return float(min([psutil.virtual_memory().total, *limits]))


def _process_limits() -> Iterator[int]:
    """Yield what is left under `ulimit -v` and `ulimit -d`, past which an allocation fails.

    Torch's libraries alone take a large part of such a limit, so what is held already counts.
    """
    if not psutil.LINUX:  # macOS does not enforce these limits, and Windows has none
        return
    process = psutil.Process()
    held = process.memory_info()
    for kind, used in ((psutil.RLIMIT_AS, held.vms), (psutil.RLIMIT_DATA, held.data)):
        if (limit := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
            yield max(limit - used, 0)


def _group_limits() -> Iterator[int]:
    """Yield the limits of the process's control groups, and of all the groups above them.

    SLURM limits a job, and runs it some levels further down; psutil and Dask look at no such level.
    """
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else ():
        _, controllers, path = line.split(":", 2)
        if not controllers:  # version 2
            root, name = _GROUPS, "memory.max"
        elif "memory" in controllers.split(","):
            root, name = _GROUPS / "memory", "memory.limit_in_bytes"
        else:
            continue
        group = PurePosixPath(path.lstrip("/"))
        for level in (group, *group.parents):
            with contextlib.suppress(OSError, ValueError):  # a level that a container hides; "max"
                yield int((root / level / name).read_text())


def _worker_limit() -> Iterator[int]:
    """Yield the limit past which Dask kills this process, if it is one of its workers."""
    if (distributed := sys.modules.get("distributed")) is None:
        return
    try:
        worker = distributed.get_worker()
    except ValueError:  # Dask is imported, but this is none of its tasks
        return
    if worker.memory_manager.memory_limit:
        yield worker.memory_manager.memory_limit
