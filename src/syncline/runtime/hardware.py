"""Finds out what the ranks will run on."""

from contextlib import suppress
from pathlib import Path

import psutil
import torch

from syncline.config.schema import Config
from syncline.errors import InputError
from syncline.topology.resolve import Hardware

ASSUMED_GPU_BYTES = 80 * 2**30


def find_hardware(config: Config, needs_device: bool) -> Hardware:
    """Without `needs_device`, `device: cuda` needs no GPU, and one of a common size is assumed."""
    if config.device != "cpu" and torch.cuda.is_available():
        return Hardware(torch.cuda.get_device_properties(0).total_memory, _host_bytes())
    if config.device != "cuda":
        return Hardware(None, _host_bytes())
    if needs_device:
        raise InputError(
            "device=cuda, but torch finds no GPU. Use device=cpu, or install a CUDA build of torch."
        )
    return Hardware(ASSUMED_GPU_BYTES, _host_bytes(), is_assumed=True)


def _host_bytes() -> int:
    """The machine's memory, or its container's limit."""
    limits = [psutil.virtual_memory().total]
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):  # no such version of cgroups, or no limit
            limits.append(int(Path("/sys/fs/cgroup", name).read_text(encoding="ascii")))
    return min(limits)
