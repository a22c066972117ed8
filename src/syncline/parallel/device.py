"""Getting small values onto a device without waiting for it, and saying what to lower when it is full."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from syncline.errors import RunError


def upload(values: Any, device: torch.device) -> Tensor:
    """As int64. A plain copy to a GPU would first wait for everything queued on it."""
    tensor = torch.as_tensor(values, dtype=torch.int64, device="cpu")
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


@contextmanager
def out_of_memory(doing: str, advice: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        on_gpu = isinstance(error, torch.OutOfMemoryError)
        if not (on_gpu or isinstance(error, MemoryError) or "can't allocate memory" in str(error)):
            raise
        raise RunError(f"The {'GPU' if on_gpu else 'host'} ran out of memory {doing}. {advice}") from error
