"""Master weights in the compute dtype, rounded once for all of a call's micro-batches if the GPU has room."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from syncline.parallel.device import spare_gpu_bytes

_SPARE_SHARE = 0.1  # activations may take half of what is spare, and the head's temporaries some more
_copies: dict[int, Tensor] = {}  # by the weight's id


def rounded(weight: Tensor, dtype: torch.dtype) -> Tensor:
    copy = _copies.get(id(weight))
    return copy if copy is not None and copy.dtype == dtype else weight.to(dtype)


@contextmanager
def rounding_once(model: nn.Module, dtype: torch.dtype, device: torch.device) -> Iterator[None]:
    """The weights must not change meanwhile. Those that there is no room for are rounded at each use."""
    room, kept = _SPARE_SHARE * spare_gpu_bytes(device) if device.type == "cuda" else 0, []
    try:
        for weight in model.parameters():
            if (
                weight.ndim == 2
                and weight.dtype != dtype
                and (size := weight.numel() * dtype.itemsize) <= room
            ):
                _copies[id(weight)], room = weight.detach().to(dtype), room - size
                kept.append(weight)
        yield
    finally:
        for weight in kept:
            del _copies[id(weight)]
