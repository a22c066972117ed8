"""Expert parallelism: tokens travel to the rank that holds their expert, and the results travel back."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from syncline.parallel.mesh import Axis
from syncline.shards.box import split_evenly


class Dispatch:
    """One round trip. Every ep rank must make one and call both methods, with however few rows."""

    def __init__(self, counts: Tensor, ep: Axis) -> None:
        """`counts` [all experts] is how many rows this rank has for each."""
        self._ep = ep
        self.counts = counts  # the rows that `send` gives each of this rank's experts
        if ep.size == 1:
            return
        experts = [len(split_evenly(len(counts), ep.size, index)) for index in range(ep.size)]
        held = experts[ep.index]
        incoming = _all_to_all(counts, experts, [held] * ep.size, ep).view(ep.size, held)
        self.counts = incoming.sum(0)
        sent = torch.stack([part.sum() for part in counts.split(experts)])
        self._sent, self._received = torch.stack([sent, incoming.sum(1)]).tolist()
        # Rows arrive by rank and then by expert, and the products want them by expert.
        arrivals = torch.arange(held, device=counts.device).repeat(ep.size)
        arrivals = arrivals.repeat_interleave(incoming.flatten(), output_size=sum(self._received))
        self._order = arrivals.argsort(stable=True)

    def send(self, rows: Tensor) -> Tensor:
        """This rank's rows, sorted by expert -> all ranks' rows for this rank's experts, sorted by expert."""
        if self._ep.size == 1:
            return rows
        return _Exchange.apply(rows, self._sent, self._received, self._ep).index_select(0, self._order)

    def bring_back(self, rows: Tensor) -> Tensor:
        """Undoes `send`."""
        if self._ep.size == 1:
            return rows
        rows = rows.index_select(0, self._order.argsort())
        return _Exchange.apply(rows, self._received, self._sent, self._ep)


def _all_to_all(rows: Tensor, sent: list[int], received: list[int], ep: Axis) -> Tensor:
    arrived = rows.new_empty((sum(received), *rows.shape[1:]))
    dist.all_to_all_single(arrived, rows.contiguous(), received, sent, ep.group)
    return arrived


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, sent: list[int], received: list[int], ep: Axis) -> Tensor:
        ctx.way_back = received, sent, ep
        return _all_to_all(rows, sent, received, ep)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return _all_to_all(grad, *ctx.way_back), None, None, None
