"""The memory of the machine that this process runs on."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil


class Machine(NamedTuple):
    host_bytes: int
    gpu_bytes: int | None = None  # of its smallest GPU; None if torch finds none
    claims_gpus: bool = False  # Ray counts some on it, whatever torch finds
    address: str = ""  # on a Ray cluster


def this_machine(gpus: int) -> Machine:
    """Looks at the first `gpus` GPUs, as far as there are any."""
    if not gpus:
        return Machine(_host_bytes())
    import torch  # a Ray task that looks at no GPU needn't wait for it

    seen = range(min(gpus, torch.cuda.device_count()) if torch.cuda.is_available() else 0)
    sizes = (torch.cuda.get_device_properties(index).total_memory for index in seen)
    return Machine(_host_bytes(), min(sizes, default=None))


def _host_bytes() -> int:
    """The machine's memory, or its container's limit."""
    limits = [psutil.virtual_memory().total]
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):  # no such version of cgroups, or no limit
            limits.append(int(Path("/sys/fs/cgroup", name).read_text(encoding="ascii")))
    return min(limits)
