"""Calls the kernels of attention.c."""

import math
from array import array

import torch
from torch import Tensor

from syncline.kernels import PagedBatch, dense_rows
from syncline.kernels.cpu.build import call

_NO_WINDOW = 2**30
_PANEL = 32  # the most queries or features that the kernels take at a time
_MOST_PARTS = 16


def tile_tokens(group: int) -> int:
    """How many tokens of a sequence fill whole panels, with `group` query heads to a KV head."""
    return _PANEL // math.gcd(_PANEL, group)


def attend(
    batch: PagedBatch,
    address: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor | None,
    scale: float,
    window: int | None,
    cap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Writes the keys and values to the layer's cache at `address`, then attends. Shapes as in `Attention`."""
    heads, group, tokens, width = query.shape
    outputs = query.new_empty((tokens, heads, group, width))
    described = _Attention(batch, query.flatten(0, 1), key, value, outputs, None, sinks, window)
    call("attend_cached", described.address, address, batch.slots, scale, cap or 0)
    return outputs.permute(1, 2, 0, 3)


def attend_to_paths(
    batch: PagedBatch,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    window: int | None,
    cap: float | None,
) -> tuple[Tensor, Tensor]:
    """On [tokens, heads, head_dim], with pages that index the keys. Gives the softmaxes' log-totals too."""
    outputs, log_totals = query.new_empty(query.shape), query.new_empty((query.shape[1], len(query)))
    query, key, value = (each.transpose(0, 1) for each in (query, key, value))
    described = _Attention(batch, query, key, value, outputs, log_totals, None, window)
    call("attend", described.address, scale, cap or 0)
    return outputs, log_totals


def paths_backward(
    batch: PagedBatch,
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    outputs: Tensor,
    log_totals: Tensor,
    scale: float,
    window: int | None,
    cap: float | None,
) -> tuple[Tensor, Tensor, Tensor]:
    (keys, heads, width), threads = key.shape, torch.get_num_threads()
    parts, padded = min(_MOST_PARTS, threads // math.gcd(threads, heads)), width + -width % _PANEL
    query_grad, sums = query.new_empty(query.shape), key.new_zeros((parts, 2, heads, keys, padded))
    query, key, value = (each.transpose(0, 1) for each in (query, key, value))
    described = _Attention(batch, query, key, value, outputs, log_totals, None, window)
    sizes = parts, keys, padded
    call("attend_backward", described.address, grad.contiguous(), query_grad, sums, *sizes, scale, cap or 0)
    key_grad, value_grad = sums.sum(0)[..., :width].transpose(1, 2)
    return query_grad, key_grad, value_grad


def window_of(window: int | None) -> int:
    return min(window or _NO_WINDOW, _NO_WINDOW)


def attention_fields(batch: PagedBatch, tensors: list[int], sizes: list[int]) -> array:
    """The struct `Attention`, from its fields up to the sinks, and from those up to the window."""
    places = [each.data_ptr() for each in (batch.positions, batch.tables, batch.tiles, batch.pages)]
    return array(
        "q", [*tensors, *sizes, batch.page_tokens.bit_length() - 1, batch.tiles.shape[0] // 2, *places]
    )


class _Attention:
    """The struct of that name, with the tensors that it points to. The first three are [heads, tokens, head_dim]."""

    def __init__(
        self,
        batch: PagedBatch,
        query: Tensor,
        key: Tensor,
        value: Tensor | None,
        outputs: Tensor,
        log_totals: Tensor | None,
        sinks: Tensor | None,
        window: int | None,
    ) -> None:
        self._inputs = [None if each is None else dense_rows(each) for each in (query, key, value)]
        self._others = [outputs, log_totals, None if sinks is None else sinks.contiguous()]
        (query_heads, tokens, width), heads = query.shape, key.shape[0]
        fields: list[int] = []
        for each in self._inputs:
            fields += (0, 0, 0) if each is None else (each.data_ptr(), *each.stride()[:2])
        fields += [0 if each is None else each.data_ptr() for each in self._others]
        sizes = [tokens, heads, query_heads // heads, width, window_of(window)]
        self._fields = attention_fields(batch, fields, sizes)
        self.address = self._fields.buffer_info()[0]
