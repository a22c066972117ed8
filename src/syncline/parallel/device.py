"""Getting small values to and from a device without waiting for it, and how much room it has."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def upload(values: Any, device: torch.device) -> Tensor:
    """As int64. A plain copy to a GPU would first wait for everything queued on it."""
    tensor = torch.as_tensor(values, dtype=torch.int64, device="cpu")
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def download(tensor: Tensor) -> Callable[[], Tensor]:
    """Starts a copy to the host. The function that it gives waits for that, and not for what is queued later."""
    if not tensor.is_cuda:
        return lambda: tensor
    copy = tensor.to("cpu", non_blocking=True)
    copied = torch.cuda.current_stream(tensor.device).record_event()

    def arrival() -> Tensor:
        copied.synchronize()
        return copy

    return arrival


def free_cached_memory(device: torch.device) -> tuple[int, int]:
    """Leaves what torch's allocator holds unused to other processes. Gives the GPU's free and total bytes."""
    torch.cuda.synchronize(device)  # a block that another stream has used is held until that is done
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)


def spare_gpu_bytes(device: torch.device) -> int:
    """What is free, with what torch's allocator holds unused."""
    unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + unused
