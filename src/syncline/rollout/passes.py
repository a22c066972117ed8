"""Runs the model on the tokens of a pass. On a GPU, passes that only decode are replayed from CUDA graphs."""

from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, chain
from typing import Any

import torch
from torch import Tensor

from syncline import kernels
from syncline.models.decoder import Decoder, Packed
from syncline.models.layers.recurrent import Recurrence
from syncline.models.sizes import CacheShapes
from syncline.parallel.device import upload
from syncline.rollout.cache import KVCache, PagedAttention
from syncline.rollout.pages import PAGE_TOKENS
from syncline.rollout.scheduler import Span

# (spans, cache, states, the stage before's outputs) -> this stage's, valid until the next call
Passes = Callable[[Sequence[Span], KVCache, Recurrence, Tensor | None], Tensor]
_GRAPH_STEP = 32  # a graph for each power of two up to this many tokens, and for each multiple of it
_WIDEST_HEAD = 256  # that the attention kernel's tiles have room for


def make_passes(decoder: Decoder, shapes: CacheShapes, device: torch.device) -> Passes:
    # Latents have one head, where keys and values have two or more.
    fits = all(heads > 1 and width <= _WIDEST_HEAD for heads, width in shapes.keys.values())
    if fits and shapes.keys and kernels.run_on(device):
        return _KernelPasses(decoder, shapes, device)
    return partial(_plain_pass, decoder)


def _plain_pass(
    decoder: Decoder, spans: Sequence[Span], cache: KVCache, recurrence: Recurrence, hidden: Tensor | None
) -> Tensor:
    token_ids, positions = upload(_tokens(spans), cache.device)
    packed = Packed(token_ids, positions, PagedAttention(cache, spans), recurrence)
    return decoder(decoder.mesh.pp.index, packed, hidden)


def _tokens(spans: Sequence[Span]) -> tuple[list[int], list[int]]:
    """Ids and positions."""
    if all(span.stop - span.start == 1 for span in spans):
        return [span.branch.tokens[span.start] for span in spans], [span.start for span in spans]
    return (
        [token for span in spans for token in span.branch.tokens[span.start : span.stop]],
        [position for span in spans for position in range(span.start, span.stop)],
    )


@dataclass(frozen=True)
class _KernelAttention:
    plan: Any
    addresses: dict[int, Tensor]
    caches = True

    def __call__(self, layer: int, *arguments: Any, **options: Any) -> Tensor:
        return kernels.load("paged").attend(self.plan, self.addresses[layer], *arguments, **options)


class _KernelPasses:
    """A pass's whole description goes up in one copy, to a buffer that the graphs read."""

    def __init__(self, decoder: Decoder, shapes: CacheShapes, device: torch.device) -> None:
        self._decoder, self._device, self._layers = decoder, device, list(shapes.keys)
        blocks: list[Any] = [each for each in decoder.modules() if hasattr(each, "key_source")]
        self._group = max(block.heads.kernel_group for block in blocks)
        self._buffer = torch.empty(0, dtype=torch.int64, device=device)
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, Tensor]] = {}
        # A graph would hold the addresses of recurrent states, which move.
        is_fixed = decoder.mesh.model.size == 1 and not decoder.waits_for_host() and not shapes.tails
        self._replays = device.type == "cuda" and is_fixed
        self._stream: Any = torch.cuda.Stream(device) if self._replays else None

    def __call__(
        self, spans: Sequence[Span], cache: KVCache, recurrence: Recurrence, hidden: Tensor | None
    ) -> Tensor:
        count = sum(span.stop - span.start for span in spans)
        decodes = count == len(spans)
        tile = 1 if decodes else kernels.load("paged").tile_tokens(self._group)
        replays = decodes and self._replays
        padded = min(1 << (count - 1).bit_length(), count + -count % _GRAPH_STEP) if replays else count
        ends = self._describe(spans, cache, tile, padded - count)
        if not replays:
            return self._run(ends, tile, recurrence, hidden)
        if padded not in self._graphs:
            self._graphs[padded] = self._capture(partial(self._run, ends, tile, recurrence, None))
        graph, outputs = self._graphs[padded]
        graph.replay()
        return outputs[:count]

    def _describe(self, spans: Sequence[Span], cache: KVCache, tile: int, padding: int) -> list[int]:
        """Fills the buffer, and gives the places where its parts end."""
        token_ids, positions = _tokens(spans)
        tables: list[int] = []
        tiles: list[int] = []
        pages = array("q")
        for span in spans:
            first, count = len(tables), span.stop - span.start
            tables += [len(pages)] * count
            pages += span.branch.pages
            while count > tile:
                tiles += first, tile
                first, count = first + tile, count - tile
            tiles += first, count
        parts = [
            [tensor.data_ptr() for tensor in cache.layers.values()],
            token_ids + [0] * padding,
            [cache.pages * PAGE_TOKENS],
            positions + [-1] * padding,
            tables + [0] * padding,
            tiles + [each for token in range(len(tables), len(tables) + padding) for each in (token, 1)],
        ]
        whole = torch.frombuffer(array("q", list(chain(*parts))) + pages, dtype=torch.int64)
        if len(whole) > len(self._buffer):
            self._graphs.clear()
            self._buffer = self._buffer.new_empty(max(2**20, 4 * len(whole)))
        self._buffer[: len(whole)].copy_(
            whole.pin_memory() if self._buffer.is_cuda else whole, non_blocking=True
        )
        return list(accumulate(map(len, parts)))

    def _run(self, ends: list[int], tile: int, recurrence: Recurrence, hidden: Tensor | None) -> Tensor:
        addresses, token_ids, *rest = self._buffer.tensor_split(ends)
        plan = kernels.load("paged").PagedBatch(*rest, PAGE_TOKENS, tile)
        attention = _KernelAttention(plan, dict(zip(self._layers, addresses.split(1), strict=True)))
        return self._decoder(
            self._decoder.mesh.pp.index, Packed(token_ids, plan.positions, attention, recurrence), hidden
        )

    def _capture(self, run: Callable[[], Tensor]) -> tuple[torch.cuda.CUDAGraph, Tensor]:
        """The graphs share their memory, as only one runs at a time."""
        graph = torch.cuda.CUDAGraph()
        pool = next((other.pool() for other, _ in self._graphs.values()), None)
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(self._stream):
            run()  # compiles kernels and makes workspaces. Writing the same keys again does no harm
            graph.capture_begin(pool, capture_error_mode="thread_local")  # a save may be copying meanwhile
            try:
                outputs = run()
            finally:
                graph.capture_end()
        torch.cuda.current_stream(self._device).wait_stream(self._stream)
        return graph, outputs
