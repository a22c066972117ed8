"""Master weights in the compute dtype, rounded once for all of a call's micro-batches."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

_copies: dict[int, Tensor] = {}  # by the weight's id


def rounded(weight: Tensor, dtype: torch.dtype) -> Tensor:
    copy = _copies.get(id(weight))
    return copy if copy is not None and copy.dtype == dtype else weight.to(dtype)


@contextmanager
def rounding_once(weights: Iterable[Tensor], dtype: torch.dtype, room: float) -> Iterator[None]:
    """The weights must not change meanwhile. Those beyond `room` bytes are rounded at each use."""
    kept = []
    try:
        for weight in weights:
            if weight.dtype != dtype and (size := weight.numel() * dtype.itemsize) <= room:
                _copies[id(weight)], room = weight.detach().to(dtype), room - size
                kept.append(weight)
        yield
    finally:
        for weight in kept:
            del _copies[id(weight)]
