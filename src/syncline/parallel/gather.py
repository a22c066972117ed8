"""Gathers Python values from all ranks. torch's `all_gather_object` would unpickle whatever arrives."""

from typing import Any

import torch
from torch import Tensor

from syncline import peers


def gather_values(value: Any, group: Any, device: torch.device) -> list[Any]:
    """Each rank's value, in rank order. Every rank of the group must call this."""
    message = torch.frombuffer(bytearray(peers.signed(value)), dtype=torch.uint8)
    sizes = _gather(torch.tensor([len(message)], device=device), group).flatten().tolist()
    padded = torch.zeros(max(sizes), dtype=torch.uint8, device=device)
    padded[: len(message)] = message
    rows = _gather(padded, group).cpu().numpy()
    return [peers.verified(row[:size].tobytes()) for row, size in zip(rows, sizes, strict=True)]


def _gather(own: Tensor, group: Any) -> Tensor:
    rows = own.new_zeros(group.size(), len(own))
    group.allgather([list(rows)], [own]).wait()
    return rows
