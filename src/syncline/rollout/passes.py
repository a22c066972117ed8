"""Runs the model on the tokens of a pass. On a GPU, passes that only decode are replayed from CUDA graphs."""

import random
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, chain
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from syncline import kernels
from syncline.models.decoder import Decoder, Packed
from syncline.models.layers.recurrent import Recurrence
from syncline.models.sizes import CacheShapes
from syncline.models.tower import KeptFeatures
from syncline.parallel.device import upload
from syncline.rollout.branches import Branch, Span
from syncline.rollout.cache import KVCache, PagedAttention
from syncline.rollout.experts import ExpertCache
from syncline.rollout.pages import PAGE_TOKENS
from syncline.rollout.pass_tokens import PassTokens

# (spans, cache, states, the stage before's outputs) -> this stage's, valid until the next call
Passes = Callable[[Sequence[Span], KVCache, Recurrence, Tensor | None], Tensor]
_Form = tuple[int, bool]  # of a pass that only decodes: its tokens with padding, and whether any is shifted
_GRAPH_STEP = 32  # a graph for each power of two up to this many tokens, and for each multiple of it
_WIDEST_HEAD = 256  # that Triton's tiles have room for


def make_passes(
    decoder: Decoder,
    shapes: CacheShapes,
    device: torch.device,
    experts: ExpertCache | None,
    features: KeptFeatures,
) -> Passes:
    kernel = kernels.find("paged", device, decoder.dtype)
    # Latents have one head, where keys and values have two or more.
    fits = all(heads > 1 and width <= _WIDEST_HEAD for heads, width in shapes.keys.values())
    if kernel and shapes.keys and (fits or not kernels.run_on(device)):
        blocks: list[Any] = [each for each in decoder.modules() if hasattr(each, "key_source")]
        group = max((block.heads.kernel_group for block in blocks), default=1)
        if _kernel_agrees(kernel, max(shapes.keys.values()), group, device, decoder.dtype):
            return KernelPasses(decoder, shapes, _Description(kernel, group, device), experts, features)
    return partial(_plain_pass, decoder, experts, features)


def _plain_pass(
    decoder: Decoder,
    experts: ExpertCache | None,
    features: KeptFeatures,
    spans: Sequence[Span],
    cache: KVCache,
    recurrence: Recurrence,
    hidden: Tensor | None,
) -> Tensor:
    tokens, device = PassTokens.of(spans, decoder.spec.vision), cache.device
    token_ids, positions = upload((tokens.ids, tokens.positions), device)
    if experts:
        experts.reserve(len(token_ids))
    packed = Packed(token_ids, positions, PagedAttention(cache, spans, tokens.pictures), recurrence, experts)
    if tokens.shifted:
        packed = replace(packed, rotary_positions=upload(tokens.shifted, device))
    return decoder(decoder.mesh.pp.index, tokens.with_pictures(packed, device, features), hidden)


def _kernel_agrees(
    kernel: Any, shape: tuple[int, int], group: int, device: torch.device, dtype: torch.dtype
) -> bool:
    """On a prompt and then one more token, in scattered pages."""
    branch = Branch([0] * 70, [], array("q", random.Random(0).sample(range(9), 9)))
    heads, width = max(1, shape[0] // 2), shape[1]
    query, key, value = (
        kernels.noise_like(torch.empty((heads, *more, 70, width), device=device, dtype=dtype), seed)
        for seed, more in enumerate([[group], [], []])
    )

    def attend(attention_for: Callable[[KVCache, Sequence[Span]], Any]) -> list[Tensor]:
        cache, results = KVCache(CacheShapes({0: shape}), 9, device, dtype), []
        cache.grow_to(9)
        for span in (Span(branch, 0, 69), Span(branch, 69, 70)):
            *inputs, values = (each[..., span.start : span.stop, :] for each in (query, key, value))
            attention = attention_for(cache, [span])
            results.append(attention(0, *inputs, values if shape[0] > 1 else None, width**-0.5, None))
        return results

    def described(cache: KVCache, spans: Sequence[Span]) -> _KernelAttention:
        (description := _Description(kernel, group, device)).write(spans, PassTokens.of(spans), cache, 0)
        return description.attention

    return kernels.agrees(
        "The sampler's attention kernel", partial(attend, described), partial(attend, PagedAttention)
    )


@dataclass(frozen=True)
class _KernelAttention:
    kernel: Any
    batch: kernels.PagedBatch
    addresses: dict[int, Tensor]
    caches = True

    def __call__(self, layer: int, *arguments: Any, **options: Any) -> Tensor:
        return self.kernel.attend(self.batch, self.addresses[layer], *arguments, **options)


class _Description:
    """A pass as the kernels read it. It goes up in one copy, to a buffer whose address the graphs hold."""

    token_ids: Tensor
    shifted: Tensor | None
    attention: _KernelAttention

    def __init__(self, kernel: Any, group: int, device: torch.device) -> None:
        self._kernel, self._tile = kernel, kernel.tile_tokens(group)
        self.buffer = torch.empty(0, dtype=torch.int64, device=device)

    def write(self, spans: Sequence[Span], tokens: PassTokens, cache: KVCache, padding: int) -> None:
        token_ids, positions = tokens.ids, tokens.positions
        tile = 1 if len(positions) == len(spans) else self._tile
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
            tokens.shifted + [0] * padding if tokens.shifted else [],
            [cache.pages * PAGE_TOKENS],
            positions + [-1] * padding,
            tables + [0] * padding,
            tiles + [each for token in range(len(tables), len(tables) + padding) for each in (token, 1)],
        ]
        whole = torch.frombuffer(array("q", list(chain(*parts))) + pages, dtype=torch.int64)
        if len(whole) > len(self.buffer):
            self.buffer = self.buffer.new_empty(max(2**20, 4 * len(whole)))
        self.buffer[: len(whole)].copy_(
            whole.pin_memory() if self.buffer.is_cuda else whole, non_blocking=True
        )
        stops = list(accumulate(map(len, parts)))
        addresses, self.token_ids, shifted, *rest = self.buffer.tensor_split(stops)
        self.shifted = shifted if tokens.shifted else None
        batch = kernels.PagedBatch._make([*rest, PAGE_TOKENS, tile])
        self.attention = _KernelAttention(
            self._kernel, batch, dict(zip(cache.layers, addresses.split(1), strict=True))
        )


class KernelPasses:
    """Passes whose attention reads the pages in place."""

    def __init__(
        self,
        decoder: Decoder,
        shapes: CacheShapes,
        description: _Description,
        experts: ExpertCache | None,
        features: KeptFeatures,
    ) -> None:
        self._experts, self._features = experts, features
        self._decoder, self._description, self._device = decoder, description, description.buffer.device
        self._graphs: dict[_Form, tuple[torch.cuda.CUDAGraph, Tensor]] = {}
        # A graph would hold the addresses of recurrent states, which move, and of another stage's outputs.
        self.can_repeat = decoder.mesh.pp.size == 1 and not decoder.waits_for_host() and not shapes.tails
        self._may_replay = self._device.type == "cuda" and self.can_repeat
        self._stream: Any = torch.cuda.Stream(self._device) if self._may_replay else None
        self._last: Callable[[], Tensor]

    def __call__(
        self, spans: Sequence[Span], cache: KVCache, recurrence: Recurrence, hidden: Tensor | None
    ) -> Tensor:
        tokens, description = PassTokens.of(spans, self._decoder.spec.vision), self._description
        count, buffer = len(tokens.ids), description.buffer
        replays = count == len(spans) and self._may_replay and not tokens.pictures
        padded = min(1 << (count - 1).bit_length(), count + -count % _GRAPH_STEP) if replays else count
        description.write(spans, tokens, cache, padded - count)
        if (self._experts and self._experts.reserve(padded)) or description.buffer is not buffer:
            self._graphs.clear()
        token_ids, attention = description.token_ids, description.attention
        packed = Packed(
            token_ids,
            attention.batch.positions,
            attention,
            recurrence,
            self._experts,
            rotary_positions=description.shifted,
        )
        packed = tokens.with_pictures(packed, self._device, self._features)
        if tokens.pictures and tokens.pictures.sees_ahead:  # which the kernels can't
            packed = replace(packed, attention=PagedAttention(cache, spans, tokens.pictures))
        self._last = partial(self._decoder, self._decoder.mesh.pp.index, packed, hidden)
        if replays and ((form := (padded, bool(tokens.shifted))) in self._graphs or self._capture(form)):
            self._last = partial(self._replay, form)
        return self._last()[:count]

    def again(self, token_ids: Tensor) -> Tensor:
        """After a pass that only decoded: the next, on these tokens, which needn't have reached the host. Each
        branch must already have had a page for it."""
        self._description.token_ids[: len(token_ids)] = token_ids
        self._description.attention.batch.positions[: len(token_ids)] += 1
        if self._description.shifted is not None:
            self._description.shifted[: len(token_ids)] += 1
        return self._last()[: len(token_ids)]

    def _replay(self, form: _Form) -> Tensor:
        graph, outputs = self._graphs[form]
        graph.replay()
        return outputs

    def _capture(self, form: _Form) -> bool:
        """Whether the graph gives what the pass does. The graphs share their memory, as only one runs at a time."""
        graph, current = torch.cuda.CUDAGraph(), torch.cuda.current_stream(self._device)
        pool = next((other.pool() for other, _ in self._graphs.values()), None)

        def capture() -> Tensor:
            graph.capture_begin(pool, capture_error_mode="thread_local")  # a save may be copying meanwhile
            try:
                self._graphs[form] = graph, self._last()
            finally:
                graph.capture_end()
            return expected

        self._stream.wait_stream(current)
        with torch.cuda.stream(self._stream):
            # Compiles kernels and makes workspaces. Writing the same keys again does no harm.
            expected = self._last()
            captured = kernels.agrees("A CUDA graph", capture, lambda: expected)
        current.wait_stream(self._stream)
        self._may_replay = self._on_all_ranks(captured) and self._on_all_ranks(
            kernels.agrees("A CUDA graph", partial(self._replay, form), lambda: expected)
        )
        return self._may_replay

    def _on_all_ranks(self, holds: bool) -> bool:
        """With tp, a graph holds collectives, so all ranks must replay or none."""
        return bool(self._decoder.mesh.tp.all_reduce(upload([holds], self._device), dist.ReduceOp.MIN))
