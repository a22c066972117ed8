"""Attention straight from the KV cache's pages.

Whatever changes between passes, the cache's address included, is read from tensors, so that a CUDA graph of
these launches stays valid while sequences come and go and the cache is grown, freed and made again.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from syncline.kernels import PagedBatch, dense_rows

_BUSY_PROGRAMS = 256  # fewer leave a large GPU's cores idle, so the keys get split among more
_MAX_SPLITS = 16
_VARYING = ["address", "slots", "positions", "tables", "pages", "tiles"]


def tile_tokens(group: int) -> int:
    """How many tokens of a prompt fill a tile, with `group` query heads to a KV head."""
    return max(1, 64 // group)


def attend(
    batch: PagedBatch,
    address: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    window: int | None,
    cap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Writes the keys and values to the layer's cache at `address`, then attends. Shapes as in `Attention`."""
    heads, group, tokens, width = query.shape
    query, key, value = map(dense_rows, (query, key, value))
    sizes = {"WIDTH": width, "PADDED": max(16, triton.next_power_of_2(width))}
    places = (address, batch.slots, batch.positions, batch.tables, batch.pages)
    _write[(tokens, heads)](
        key, value, *places, *key.stride()[:2], *value.stride()[:2], batch.page_tokens, **sizes, num_warps=1
    )
    tiles = len(batch.tiles) // 2
    splits = 1 if batch.tile_tokens > 1 else min(_MAX_SPLITS, max(1, _BUSY_PROGRAMS // (tiles * heads)))
    outputs = query.new_empty((tokens, heads, group, width))
    parts = (
        outputs
        if splits == 1
        else outputs.new_empty((tokens, heads, group, splits, width), dtype=torch.float32)
    )
    log_totals = outputs.new_empty((tokens, heads, group, splits), dtype=torch.float32)
    _attend[(tiles, heads, splits)](
        query,
        parts,
        log_totals,
        *places,
        batch.tiles,
        *query.stride()[:3],
        scale,
        window,
        cap,
        batch.page_tokens,
        group,
        ROWS=max(16, triton.next_power_of_2(batch.tile_tokens * group)),
        KEYS=64 if width * query.itemsize <= 256 else 32,
        **sizes,
        num_stages=2,
    )
    if splits > 1:
        _join[(tokens * heads * group,)](
            parts, log_totals, outputs, splits, _MAX_SPLITS, **sizes, num_warps=2
        )
    if sinks is not None:
        outputs.mul_((log_totals.logsumexp(3) - sinks).sigmoid()[..., None])
    return outputs.permute(1, 2, 0, 3)


@triton.jit
def _cache(address, like):
    return tl.multiple_of(tl.load(address).to(tl.pointer_type(like.dtype.element_ty)), 16)


@triton.jit(do_not_specialize=_VARYING[:5])
def _write(
    keys,
    values,
    address,
    slots,
    positions,
    tables,
    pages,
    key_head_stride,
    key_stride,
    value_head_stride,
    value_stride,
    PAGE: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
):
    token, head, heads = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    position, features = tl.load(positions + token), tl.arange(0, PADDED)
    if position >= 0:
        slot = tl.load(pages + tl.load(tables + token) + position // PAGE) * PAGE + position % PAGE
        cache, room, inside = _cache(address, keys) + features, tl.load(slots), features < WIDTH
        key = tl.load(keys + head * key_head_stride + token * key_stride + features, inside)
        value = tl.load(values + head * value_head_stride + token * value_stride + features, inside)
        tl.store(cache + (head * room + slot) * WIDTH, key, inside)
        tl.store(cache + ((heads + head) * room + slot) * WIDTH, value, inside)


@triton.jit(do_not_specialize=_VARYING)
def _attend(
    queries,
    outputs,
    log_totals,
    address,
    slots,
    positions,
    tables,
    pages,
    tiles,
    head_stride,
    group_stride,
    token_stride,
    scale,
    WINDOW: tl.constexpr,
    CAP: tl.constexpr,
    PAGE: tl.constexpr,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
):
    """One tile's queries for one KV head, a row for each token and query head, against one split of the keys."""
    tile, head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    heads, splits = tl.num_programs(1), tl.num_programs(2)
    first, count = tl.load(tiles + 2 * tile), tl.load(tiles + 2 * tile + 1).to(tl.int32)
    steps, members, features = tl.arange(0, ROWS) // GROUP, tl.arange(0, ROWS) % GROUP, tl.arange(0, PADDED)
    used = (steps < count)[:, None] & (features < WIDTH)[None, :]
    starts = head * head_stride + members * group_stride + (first + steps) * token_stride
    query = tl.load(queries + starts[:, None] + features[None, :], used, other=0.0)

    position = tl.load(positions + first).to(tl.int32)
    low = 0
    if WINDOW is not None:
        low = tl.maximum(0, position - WINDOW + 1)
    share = tl.cdiv(position + count - low, splits * KEYS) * KEYS
    low += split * share
    high = tl.minimum(low + share, position + count)
    table, room = pages + tl.load(tables + first), tl.load(slots)
    cache = _cache(address, queries) + head * room * WIDTH

    peak, total = tl.full([ROWS], -1e30, tl.float32), tl.zeros([ROWS], tl.float32)
    result = tl.zeros([ROWS, PADDED], tl.float32)
    for start in range(low, high, KEYS):
        seen = start + tl.arange(0, KEYS)
        slot = tl.load(table + seen // PAGE, seen < high, other=0) * PAGE + seen % PAGE
        places = cache + slot[:, None] * WIDTH + features[None, :]
        stored = (seen < high)[:, None] & (features < WIDTH)[None, :]
        scores = tl.dot(query, tl.trans(tl.load(places, stored, other=0.0)), input_precision="ieee") * scale
        if CAP is not None:
            scores = CAP * (2 * tl.sigmoid(2 * scores / CAP) - 1)
        distance = (position + steps)[:, None] - seen[None, :]
        visible = (distance >= 0) & (seen < high)[None, :]
        if WINDOW is not None:
            visible &= distance < WINDOW
        scores = tl.where(visible, scores, float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        odds, shrink = tl.exp(scores - higher[:, None]), tl.exp(peak - higher)
        values = tl.load(places + heads * room * WIDTH, stored, other=0.0)
        result = result * shrink[:, None] + tl.dot(odds.to(values.dtype), values, input_precision="ieee")
        peak, total = higher, total * shrink + tl.sum(odds, 1)

    total = tl.maximum(total, 1e-30)  # a split or a padding token may see nothing
    rows = (((first + steps) * heads + head) * GROUP + members) * splits + split
    tl.store(outputs + rows[:, None] * WIDTH + features[None, :], result / total[:, None], used)
    tl.store(log_totals + rows, peak + tl.log(total), steps < count)


@triton.jit(do_not_specialize=["splits"])
def _join(parts, log_totals, outputs, splits, MOST: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr):
    row, each, features = tl.program_id(0), tl.arange(0, MOST), tl.arange(0, PADDED)
    logs = tl.load(log_totals + row * splits + each, each < splits, other=float("-inf"))
    weights = tl.exp(logs - tl.max(logs))
    used = (each < splits)[:, None] & (features < WIDTH)[None, :]
    part = tl.load(parts + (row * splits + each)[:, None] * WIDTH + features[None, :], used, other=0.0)
    result = tl.sum(part * weights[:, None], 0) / tl.sum(weights)
    tl.store(outputs + row * WIDTH + features, result, features < WIDTH)
