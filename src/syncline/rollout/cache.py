"""The KV cache's tensors, and attention over its pages."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from syncline.models.layers.attention import attend, attend_masked
from syncline.models.pass_pictures import PassPictures
from syncline.models.sizes import CacheShapes
from syncline.parallel.device import upload
from syncline.rollout.branches import Span
from syncline.rollout.pages import PAGE_TOKENS, pages_for

_GATHER_PAGES = 2048  # the most that one attention call copies out of the cache, unless one sequence has more
_PREFILL_TILE_TOKENS = 256


class KVCache:
    """A tensor [K and V heads, pages, tokens, head_dim] a layer. It can grow to `capacity` pages."""

    def __init__(self, shapes: CacheShapes, capacity: int, device: torch.device, dtype: torch.dtype) -> None:
        self.capacity, self.device, self.dtype, self.pages = capacity, device, dtype, 0
        self.layers = {
            layer: torch.zeros((heads, 0, PAGE_TOKENS, width), device=device, dtype=dtype)
            for layer, (heads, width) in shapes.keys.items()
        }

    def grow_to(self, pages: int) -> None:
        if (added := min(self.capacity, pages) - self.pages) > 0:
            self.pages += added
            for layer, tensor in self.layers.items():
                # Zeros, since attention reads unused slots before it masks them, and NaN would get through.
                self.layers[layer] = F.pad(tensor, (0, 0, 0, 0, 0, added))

    def copy_pages(self, copies: Sequence[tuple[int, int]]) -> None:
        if copies:
            sources, targets = upload(copies, self.device).T
            for tensor in self.layers.values():
                tensor.index_copy_(1, targets, tensor.index_select(1, sources))


@dataclass(frozen=True)
class _Read:
    """One attention call: either one token each of several sequences, or several tokens of one."""

    queries: Tensor | slice  # among the pass's tokens
    rows: Tensor  # of a layer's cache, seen as [heads * pages, ...]
    mask: Tensor  # [queries, keys]
    decodes: bool


class PagedAttention:
    """Attention for one pass: writes its keys and values to the cache, then reads each sequence's pages."""

    caches = True

    def __init__(self, cache: KVCache, spans: Sequence[Span], pictures: PassPictures | None = None) -> None:
        self._cache, self._pictures = cache, pictures
        self._spans = list(
            zip(spans, accumulate((span.stop - span.start for span in spans), initial=0), strict=False)
        )
        self._slots = self._tensor(
            [
                span.branch.pages[position // PAGE_TOKENS] * PAGE_TOKENS + position % PAGE_TOKENS
                for span in spans
                for position in range(span.start, span.stop)
            ]
        )
        self._reads: dict[tuple[int | None, int], list[_Read]] = {}  # by window and heads

    def __call__(
        self,
        layer: int,
        query: Tensor,
        key: Tensor,
        value: Tensor | None,
        scale: float,
        window: int | None,
        cap: float | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        store = self._cache.layers[layer]
        if (kind := (window, len(store))) not in self._reads:
            self._reads[kind] = [*self._decode_reads(*kind), *self._prefill_reads(*kind)]
        store.flatten(1, 2).index_copy_(1, self._slots, key if value is None else torch.cat([key, value]))
        query = query.contiguous()  # or attention falls back to a slow kernel
        outputs = torch.empty_like(query)
        for read in self._reads[kind]:
            gathered = store.flatten(0, 1).index_select(0, read.rows)
            parts = gathered.view(
                len(store) // len(key), len(key), -1, read.mask.shape[1], key.shape[2]
            ).unbind()
            keys, values = parts[0], parts[-1]
            if not read.decodes:
                result = attend_masked(
                    query[:, :, read.queries], keys[:, 0], values[:, 0], read.mask, scale, cap, sinks
                )
            else:
                # The queries that share a KV head stand in for a sequence, so each key is read once.
                queries, mask = query[:, :, read.queries].transpose(1, 2), read.mask[None, :, None]
                spread = None if sinks is None else sinks[:, None, :, None]
                result = attend(queries, keys, values, mask, scale, cap, spread).transpose(1, 2)
            outputs[:, :, read.queries] = result
        return outputs

    def _decode_reads(self, window: int | None, heads: int) -> Iterator[_Read]:
        """Sequences are padded to the longest in their call, so calls group those of like length."""
        single = [
            (span, offset, _visible(span, window))
            for span, offset in self._spans
            if span.stop - span.start == 1
        ]
        single.sort(key=lambda entry: -len(entry[2]))
        while single:
            width = len(single[0][2])
            count = sum(2 * len(entry[2]) >= width for entry in single[: max(1, _GATHER_PAGES // width)])
            batch, single = sorted(single[:count], key=lambda entry: entry[1]), single[count:]
            pages = [
                span.branch.pages[seen.start : seen.stop].tolist() + [0] * (width - len(seen))
                for span, _, seen in batch
            ]
            positions = [span.start - seen.start * PAGE_TOKENS for span, _, seen in batch]
            offsets = [offset for _, offset, _ in batch]
            adjacent = offsets[-1] - offsets[0] == len(offsets) - 1  # then no copy is needed
            queries = slice(offsets[0], offsets[-1] + 1) if adjacent else self._tensor(offsets)
            yield self._read(queries, pages, positions, window, heads, decodes=True)

    def _prefill_reads(self, window: int | None, heads: int) -> Iterator[_Read]:
        ahead = self._pictures.ahead(window) if self._pictures else None
        for span, offset in self._spans:
            if span.stop - span.start > 1:
                for start in range(span.start, span.stop, _PREFILL_TILE_TOKENS):
                    tile = Span(span.branch, start, min(start + _PREFILL_TILE_TOKENS, span.stop))
                    queries = slice(offset + tile.start - span.start, offset + tile.stop - span.start)
                    further = None if ahead is None else ahead[queries]
                    seen = _visible(tile, window, 0 if further is None else int(further[-1]))
                    positions = [
                        position - seen.start * PAGE_TOKENS for position in range(tile.start, tile.stop)
                    ]
                    yield self._read(
                        queries,
                        [span.branch.pages[seen.start : seen.stop].tolist()],
                        positions,
                        window,
                        heads,
                        decodes=False,
                        ahead=further,
                    )

    def _read(
        self,
        queries: Tensor | slice,
        pages: list[list[int]],
        positions: list[int],
        window: int | None,
        heads: int,
        decodes: bool,
        ahead: np.ndarray | None = None,
    ) -> _Read:
        """`positions` are the queries', counted from the first of their `pages`. Each sees `ahead` more after it."""
        cache = self._cache
        rows = torch.arange(heads, device=cache.device)[:, None] * cache.pages + self._tensor(pages).flatten()
        distance = self._tensor(positions)[:, None] - torch.arange(
            len(pages[0]) * PAGE_TOKENS, device=cache.device
        )
        hidden = distance < (0 if ahead is None else self._tensor(-ahead)[:, None])
        if window is not None:
            hidden |= distance >= window
        return _Read(
            queries,
            rows.flatten(),
            torch.zeros_like(hidden, dtype=cache.dtype).masked_fill_(hidden, -torch.inf),
            decodes,
        )

    def _tensor(self, values: Any) -> Tensor:
        return upload(values, self._cache.device)


def _visible(span: Span, window: int | None, ahead: int = 0) -> range:
    """Which of its branch's pages a span's tokens can see, if its last sees `ahead` more."""
    first = 0 if window is None else max(0, span.start - window + 1)
    return range(first // PAGE_TOKENS, pages_for(span.stop + ahead))
