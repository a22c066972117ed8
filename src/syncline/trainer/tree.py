"""A micro-batch as a prefix tree: tokens that samples share are packed, and so computed, once."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from syncline.models.decoder import Packed
from syncline.models.layers.attention import attend_masked
from syncline.models.layers.head import Targets
from syncline.models.layers.routing import Routing
from syncline.models.pass_pictures import PassPictures
from syncline.models.vision import Vision
from syncline.packed import TOKEN, PackedBatch, joined, shared_tokens, starts
from syncline.parallel.context import TokenSplit
from syncline.parallel.device import upload
from syncline.parallel.mesh import Axis, Mesh
from syncline.trainer import flash
from syncline.trainer.recurrence import TreeRecurrence
from syncline.trainer.targets import BatchTargets

TILE_TOKENS = 128
_KEPT_MASK_ELEMENTS = 2**22  # beyond this, masks are rebuilt in every layer, so memory stays linear
_KEPT_KEYS_PER_TOKEN = 2  # beyond this, the backward pass gathers each tile's keys and attends again


class Tree:
    """The tokens in depth-first order.

    No sequences give one token with no weight on it, so that an idle rank still joins every collective.
    With a `context`, that many first tokens are a prefix of every sequence that ran apart, and are left out.
    Of its `size` tokens, a `cp` rank packs only its own.
    """

    def __init__(
        self, batch: PackedBatch, context: int = 0, cp: Axis = Mesh.cp, vision: Vision | None = None
    ) -> None:
        is_idle, self.context = not batch, context
        batch = batch or PackedBatch.of([([0], [0], None)])
        inputs, located, self._pictures = batch.inputs(), batch.located(), PassPictures(vision)
        paths = batch.paths() if any(batch.replays) or any(located) else inputs
        ends = np.empty(sum(map(len, inputs)) // TOKEN.itemsize, dtype=np.int64)
        copies, predictors = np.zeros_like(ends), [ends[:0]] * len(batch)
        self._runs: list[tuple[np.ndarray, int]] = []
        token_ids, positions, experts, any_pictures = [], [], [], any(located)
        previous, path, size = b"", ends[:0], 0  # `path` has where each token of `previous` was packed
        for index in sorted(range(len(batch)), key=paths.__getitem__):
            sequence, shared = np.frombuffer(inputs[index], TOKEN), shared_tokens(previous, paths[index])
            token_ids.append(sequence[shared:])
            positions.append(own := np.arange(shared, len(sequence)))
            path = np.concatenate([path[:shared], size - shared + own])
            if replay := batch.replays[index]:
                experts.append((size, replay.experts_at(shared, len(sequence))))
            if any_pictures:
                self._pictures.add(located[index], shared, len(sequence))
            previous, size = paths[index], size + len(own)
            ends[path] = size
            copies[path] += not is_idle
            # Of each of its completion's tokens. A first token has none, and is no target.
            predictors[index] = np.append(0, path)[len(batch.prompts[index]) // TOKEN.itemsize :]
            if len(own):
                self._runs.append((path, len(own)))
        self._runs[0] = self._runs[0][0], self._runs[0][1] - context
        self._ends, self._key_positions = ends[:size], joined(positions, np.int64)
        self.size, self._split = size - context, TokenSplit(self._key_positions, context, cp)
        own = self._split.queries
        self.token_ids, self.positions = joined(token_ids, np.int64)[own], self._key_positions[own]
        self.copies = copies[own] * self._split.owns(own)  # how many sequences each token is a part of
        self.experts = _experts_of(own, size, experts)
        targets = starts(batch.lengths).repeat(batch.target_counts) + batch.targets
        self._targets = BatchTargets(batch, np.concatenate(predictors)[targets], self._split)
        self.in_order = self._targets.in_order

    def pack(
        self, device: torch.device, routing: Routing | None = None, entropies: bool = False
    ) -> tuple[Packed, list[Targets]]:
        tensor, targets = partial(upload, device=device), self._targets.on(device, entropies)
        own, pictures = self._split.queries, self._pictures
        attention = TreeAttention(self._ends, self._key_positions, self._runs, self._split, device, pictures)
        recurrence = TreeRecurrence(self._runs, device, self.context)
        packed = Packed(tensor(self.token_ids), tensor(self.positions), attention, recurrence, routing)
        seen, rotary = pictures.seen(device, own), pictures.rotary_positions(device, own)
        return replace(packed, seen=seen, rotary_positions=rotary), targets


def _experts_of(
    tokens: np.ndarray, size: int, runs: list[tuple[int, list[np.ndarray]]]
) -> tuple[np.ndarray, np.ndarray] | None:
    """For these of a tree's tokens, the sampler's experts and whether it gave any. A run has where its pieces start."""
    if (first := next((pieces[0] for _, pieces in runs if pieces), None)) is None:
        return None
    experts, is_known = np.zeros((size, *first.shape[1:]), first.dtype), np.zeros(size, bool)
    for start, pieces in runs:
        for piece in pieces:
            experts[start : start + len(piece)], is_known[start : start + len(piece)] = piece, True
            start += len(piece)
    return experts[tokens], is_known[tokens]


@dataclass
class _Tile:
    queries: slice  # among the pass's tokens
    keys: Tensor
    window: int | None
    lasts: Tensor  # for each query, the last token that it may see
    mask: Tensor | None = None


class TreeAttention:
    """Each token sees its ancestors: token i sees j if j <= i < ends[j], the end of j's subtree. In some
    families a picture's token also sees the rest of its run, inside which no tree branches.

    Where `flash` can't be used, it works a tile of consecutive tokens at a time. In depth-first order,
    whatever a tile sees before itself is an ancestor of its first token, so the cost follows each sample's
    length, not the tree's size.

    The queries are only some of the tokens: none of a prefix that ran apart, and only this cp rank's. All others'
    keys and values are gathered for the forward pass and again for the backward one, and kept by neither.
    """

    caches = False

    def __init__(
        self,
        ends: np.ndarray,
        positions: np.ndarray,
        runs: flash.Runs,
        split: TokenSplit,
        device: torch.device,
        pictures: PassPictures,
    ) -> None:
        self._pictures = pictures
        self._ends, self._positions, self._runs, self._device = ends, positions, runs, device
        self._device_ends, self._device_positions = upload(ends, device), upload(positions, device)
        self.split, self._device_queries = split, upload(split.queries, device)
        self._paths: flash.Paths | None = None
        self._tiles: dict[int | None, list[_Tile]] = {}
        self._mask_room = _KEPT_MASK_ELEMENTS

    def __call__(
        self,
        layer: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
        window: int | None,
        cap: float | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        if flash.fits(query, cap) and self._pictures.ahead(window) is None:
            self._paths = self._paths or flash.Paths(self._runs, self.split, self._device)
            return self._paths.attend(query, key, value, scale, window, cap, sinks)
        if window not in self._tiles:
            self._tiles[window] = [
                self._tile(start, window) for start in range(0, len(self.split.queries), TILE_TOKENS)
            ]
        tiles = self._tiles[window]
        seen = [len(tile.keys) for tile in tiles]
        keeps_scores = cap is not None or sinks is not None
        keeps_many_keys = self.split.cp.size > 1 or sum(seen) > _KEPT_KEYS_PER_TOKEN * len(self._ends)
        if not query.requires_grad or keeps_scores or keeps_many_keys:
            return _Tiled.apply(query, key, value, sinks, scale, cap, self, tiles)
        index = torch.cat([tile.keys for tile in tiles])
        # Through float32, so that a token's gradient is summed over tiles in float32.
        keys, values = (
            each.float().index_select(1, index).to(each.dtype).split(seen, 1) for each in (key, value)
        )
        inputs = zip(tiles, query.split(TILE_TOKENS, 2), keys, values, strict=True)
        return torch.cat(
            [attend_masked(q, k, v, self.mask(tile, q.dtype), scale, None, None) for tile, q, k, v in inputs],
            2,
        )

    def _tile(self, start: int, window: int | None) -> _Tile:
        queries = slice(start, start + TILE_TOKENS)
        tokens = self.split.queries[queries]
        lasts = tokens if (ahead := self._pictures.ahead(window)) is None else tokens + ahead[tokens]
        stop = lasts.max() + 1
        seen = self._ends[:stop] > tokens[0]
        if window is not None:
            seen &= self._positions[:stop] > self._positions[tokens].min() - window
        return _Tile(queries, upload(np.flatnonzero(seen), self._device), window, upload(lasts, self._device))

    def mask(self, tile: _Tile, dtype: torch.dtype) -> Tensor:
        if tile.mask is not None:
            return tile.mask
        queries = self._device_queries[tile.queries, None]
        hidden = (tile.keys > tile.lasts[:, None]) | (queries >= self._device_ends[tile.keys])
        if tile.window is not None:
            hidden |= self._device_positions[queries] - self._device_positions[tile.keys] >= tile.window
        mask = torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf)
        if mask.numel() <= self._mask_room:
            self._mask_room -= mask.numel()
            tile.mask = mask
        return mask


class _Tiled(torch.autograd.Function):
    """Keeps only Q, K and V for the backward pass. Autograd would keep every tile's copy of its ancestors."""

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None,
        scale: float,
        cap: float | None,
        tree: TreeAttention,
        tiles: list[_Tile],
    ) -> Tensor:
        ctx.save_for_backward(query, key, value, *([] if sinks is None else [sinks]))
        ctx.scale, ctx.cap, ctx.tree, ctx.tiles = scale, cap, tree, tiles
        key, value = _by_head(tree.split.gather, key, value)
        outputs = torch.empty_like(query)
        for tile in tiles:
            inputs = (
                query[:, :, tile.queries],
                key.index_select(1, tile.keys),
                value.index_select(1, tile.keys),
            )
            outputs[:, :, tile.queries] = attend_masked(
                *inputs, tree.mask(tile, query.dtype), scale, cap, sinks
            )
        return outputs

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, *learnt = (tensor.detach() for tensor in ctx.saved_tensors)
        sinks, sinks_grad = (learnt[0], torch.zeros_like(learnt[0])) if learnt else (None, None)
        key, value = _by_head(ctx.tree.split.gather, key, value)
        query_grad = torch.empty_like(query)
        key_grad, value_grad = (key.new_zeros(key.shape, dtype=torch.float32) for _ in range(2))
        for tile in ctx.tiles:
            inputs = (
                query[:, :, tile.queries],
                key.index_select(1, tile.keys),
                value.index_select(1, tile.keys),
            )
            for tensor in (*inputs, *learnt):
                tensor.requires_grad_()
            with torch.enable_grad():
                outputs = attend_masked(*inputs, ctx.tree.mask(tile, query.dtype), ctx.scale, ctx.cap, sinks)
            grads = torch.autograd.grad(outputs, [*inputs, *learnt], grad[:, :, tile.queries])
            query_grad[:, :, tile.queries] = grads[0]
            key_grad.index_add_(1, tile.keys, grads[1].float())
            value_grad.index_add_(1, tile.keys, grads[2].float())
            if sinks_grad is not None:
                sinks_grad += grads[3]
        return query_grad, *_by_head(ctx.tree.split.scatter, key_grad, value_grad), sinks_grad, *[None] * 4


def _by_head(by_token: Callable[..., Iterable[Tensor]], *tensors: Tensor) -> list[Tensor]:
    """Calls a function of [tokens, heads, head_dim] on tensors that have their heads first."""
    return [each.transpose(0, 1) for each in by_token(*(each.transpose(0, 1) for each in tensors))]
