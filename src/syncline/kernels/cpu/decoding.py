"""Calls the kernel of decoding.c."""

from array import array
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from syncline.kernels import PagedBatch
from syncline.kernels.cpu.build import call
from syncline.kernels.cpu.paged import attention_fields, window_of

_MOST_LANES = 16


class Layer:
    """`weights` are in the order of the struct. Some may be None. The others must be dense, and stay where they are."""

    def __init__(
        self, weights: Sequence[Any], heads: Sequence[int], window: int | None, *figures: float
    ) -> None:
        """`heads` are the numbers of query and KV heads, and their width. `figures` are the kernel's last three."""
        queries, kv, head_width = heads
        width, inner = weights[-1].shape
        addresses = [0 if each is None else each.data_ptr() for each in weights]
        self._fields = array("q", [*addresses, width, *heads, inner, window_of(window)])
        self._weights, self._figures = weights, figures
        widest = max(width, 2 * inner, (queries + 2 * kv) * head_width)
        self._row = widest + -widest % _MOST_LANES

    def __call__(
        self, hidden: Tensor, tables: Sequence[Tensor] | None, batch: PagedBatch, address: Tensor
    ) -> None:
        """Adds to `hidden`, which is dense."""
        tokens = hidden.shape[-2]
        room = (tokens + _MOST_LANES) * self._row
        places = attention_fields(batch, [0] * 12, [tokens, 0, 0, 0, 0])
        turns: Sequence[Tensor | int] = (0, 0, 0)
        if tables:
            turns = tables[0].contiguous(), tables[1].contiguous(), tables[0].shape[2] // 2
        structs = self._fields.buffer_info()[0], places.buffer_info()[0]
        call(
            "decode_layer",
            *structs,
            address,
            batch.slots,
            hidden,
            *turns,
            hidden.new_empty(3 * room),
            room,
            *self._figures,
        )
