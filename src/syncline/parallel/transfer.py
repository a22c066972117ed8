"""Carries out a plan between the ranks of the default process group."""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from syncline.shards.box import Box, Shard
from syncline.shards.planner import Move, cut

# A piece of this size is worth a message of its own, which can go from storage to storage with no copy.
_OWN_MESSAGE_BYTES = 256 * 1024
_STEPS_IN_FLIGHT = 2  # one on the wire while the next is packed


class _Piece(NamedTuple):
    shard: int  # in this rank's list
    box: Box


_Message = list[_Piece]


class _Step(NamedTuple):
    """At most one bucket out and one in."""

    distance: int  # sends go to rank + distance and come from rank - distance, around the ring
    sends: Sequence[_Message]
    receives: Sequence[_Message]


class _Posted(NamedTuple):
    works: list[dist.Work]
    operations: list[dist.P2POp]  # keeps the buffers alive
    staged: list[tuple[Tensor, list[Tensor]]]  # a buffer being received, and the views that it is for


class Transfer:
    """This rank's part in `moves`, whose holders are ranks. Extra memory is at most four buckets.

    All ranks go through the steps in one order (by distance, then by bucket) and post a step's sends and
    receives as one batch. So the earliest unfinished step can always finish, even where sends block.
    """

    def __init__(self, moves: Sequence[Move], rank: int, bucket_bytes: int) -> None:
        self._rank = rank
        self._world_size = dist.get_world_size() if dist.is_initialized() else 1
        self._bucket_bytes = bucket_bytes
        self._local: list[Move] = []
        self._sends: dict[int, list[_Piece]] = defaultdict(list)  # by distance
        self._receives: dict[int, list[_Piece]] = defaultdict(list)
        self._steps: dict[int, list[_Step]] = {}  # by the size of an element on the wire
        for move in moves:
            source, target, box = move
            distance = (target.holder - source.holder) % self._world_size
            if source.holder == target.holder == rank:
                self._local.append(move)
            elif source.holder == rank:
                self._sends[distance].append(_Piece(source.shard, box))
            elif target.holder == rank:
                self._receives[distance].append(_Piece(target.shard, box))

    @torch.no_grad()
    def run(self, sources: Sequence[Shard], targets: Sequence[Shard], wire_dtype: torch.dtype) -> int:
        """Fills `targets`, and returns the bytes received from other ranks. Every rank must call this.

        Each value is cast to `wire_dtype` on its way, so a target is the same whichever rank fills it.
        """
        posted: deque[_Posted] = deque()
        for step in self._schedule(wire_dtype.itemsize):
            if len(posted) == _STEPS_IN_FLIGHT:
                _finish(posted.popleft())
            posted.append(self._post(step, sources, targets, wire_dtype))
        while posted:
            _finish(posted.popleft())
        for source, target, box in self._local:
            self._copy(sources[source.shard], targets[target.shard], box, wire_dtype)
        numel = sum(piece.box.numel for pieces in self._receives.values() for piece in pieces)
        return numel * wire_dtype.itemsize

    def _bucket_numel(self, itemsize: int) -> int:
        return max(1, self._bucket_bytes // itemsize)

    def _schedule(self, itemsize: int) -> list[_Step]:
        if itemsize not in self._steps:
            sizes = self._bucket_numel(itemsize), _OWN_MESSAGE_BYTES // itemsize
            self._steps[itemsize] = [
                _Step(distance, sends, receives)
                for distance in sorted({*self._sends, *self._receives})
                for sends, receives in zip_longest(
                    _buckets(self._sends[distance], *sizes),
                    _buckets(self._receives[distance], *sizes),
                    fillvalue=(),
                )
            ]
        return self._steps[itemsize]

    def _post(
        self, step: _Step, sources: Sequence[Shard], targets: Sequence[Shard], dtype: torch.dtype
    ) -> _Posted:
        device = _wire_device()
        operations, staged = [], []
        for message in step.receives:
            views = [targets[shard].view(box) for shard, box in message]
            buffer = _buffer(views, dtype, device)
            if buffer is not views[0]:
                staged.append((buffer, views))
            operations.append(dist.P2POp(dist.irecv, buffer, (self._rank - step.distance) % self._world_size))
        for message in step.sends:
            views = [sources[shard].view(box) for shard, box in message]
            buffer = _buffer(views, dtype, device)
            if buffer is not views[0]:
                for part, view in _parts(buffer, views):
                    part.copy_(view)
            operations.append(dist.P2POp(dist.isend, buffer, (self._rank + step.distance) % self._world_size))
        return _Posted(dist.batch_isend_irecv(operations), operations, staged)

    def _copy(self, source: Shard, target: Shard, box: Box, dtype: torch.dtype) -> None:
        origin, destination = source.view(box), target.view(box)
        if same_storage(origin, destination):
            return
        if dtype in (origin.dtype, destination.dtype):
            destination.copy_(origin)
            return
        for piece in cut(box, self._bucket_numel(dtype.itemsize)):
            target.view(piece).copy_(source.view(piece).to(dtype))


def same_storage(a: Tensor, b: Tensor) -> bool:
    """Whether two tensors are the very same elements in memory."""
    return (
        a.data_ptr() == b.data_ptr()
        and (a.device, a.dtype, a.shape) == (b.device, b.dtype, b.shape)
        and all(size == 1 or x == y for size, x, y in zip(a.shape, a.stride(), b.stride(), strict=True))
    )


def _buckets(pieces: Sequence[_Piece], bucket_numel: int, own_numel: int) -> Iterator[list[_Message]]:
    """Depends on the boxes alone, so that both ends agree on every message."""
    bucket: list[_Piece] = []
    numel = 0
    for shard, whole in pieces:
        for box in cut(whole, bucket_numel):
            if numel + box.numel > bucket_numel:
                yield _messages(bucket, own_numel)
                bucket, numel = [], 0
            bucket.append(_Piece(shard, box))
            numel += box.numel
    if bucket:
        yield _messages(bucket, own_numel)


def _messages(bucket: Sequence[_Piece], own_numel: int) -> list[_Message]:
    small = [piece for piece in bucket if piece.box.numel < own_numel]
    return [[piece] for piece in bucket if piece.box.numel >= own_numel] + ([small] if small else [])


def _wire_device() -> torch.device:
    if dist.get_backend() == dist.Backend.NCCL:
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def _buffer(views: Sequence[Tensor], dtype: torch.dtype, device: torch.device) -> Tensor:
    """The one view itself if it can go on the wire as it is, or else room for all of them."""
    first = views[0]
    if len(views) == 1 and first.is_contiguous() and first.dtype == dtype and first.device == device:
        return first
    return torch.empty(sum(view.numel() for view in views), dtype=dtype, device=device)


def _parts(buffer: Tensor, views: Sequence[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
    for part, view in zip(buffer.split([view.numel() for view in views]), views, strict=True):
        yield part.view(view.shape), view


def _finish(posted: _Posted) -> None:
    for work in posted.works:
        work.wait()
    for buffer, views in posted.staged:
        for part, view in _parts(buffer, views):
            view.copy_(part)
