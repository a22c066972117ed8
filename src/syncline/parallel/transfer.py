"""Carries out a plan between the ranks of the default process group, or of a bridge."""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from itertools import cycle, zip_longest
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from syncline.parallel.bridge import Bridge
from syncline.parallel.gather import gather_values
from syncline.shards.box import Box, Shard
from syncline.shards.planner import Move, cut

# A piece of this size is worth a message of its own, which can go from storage to storage with no copy.
_OWN_MESSAGE_BYTES = 64 * 1024
_CPU_BUCKET_BYTES = 32 * 2**20  # a larger one is no faster over gloo, and would keep more memory
_STEPS_IN_FLIGHT = 2  # one on the wire while the next is packed


def bucket_size(asked_bytes: int, on_gpu: bool) -> int:
    return max(asked_bytes if on_gpu else min(asked_bytes, _CPU_BUCKET_BYTES), torch.float64.itemsize)


class World:
    """The default process group, or this process alone where there is none. `Bridge` can stand in for it."""

    def __init__(self) -> None:
        self.index, self.size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        self.device = torch.device("cpu")  # where a tensor must be to be sent
        if dist.is_initialized() and dist.get_backend() == dist.Backend.NCCL:
            self.device = torch.device("cuda", torch.cuda.current_device())

    def all_gather(self, value: Any) -> list[Any]:
        """Every rank must call this."""
        return gather_values(value, dist.group.WORLD, self.device) if self.size > 1 else [value]

    def all_reduce(self, tensor: Tensor) -> None:
        """Sums in place. Every rank must call this."""
        dist.all_reduce(tensor)

    def post(self, receives: Sequence[Tensor], giver: int, sends: Sequence[Tensor], taker: int) -> list[Any]:
        """Starts to fill `receives` from rank `giver` and to send `sends` to rank `taker`."""
        return dist.batch_isend_irecv(
            [dist.P2POp(dist.irecv, buffer, giver, dist.group.WORLD) for buffer in receives]
            + [dist.P2POp(dist.isend, buffer, taker, dist.group.WORLD) for buffer in sends]
        )

    def wait(self, works: Sequence[Any]) -> None:
        for work in works:
            work.wait()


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
    staged: list[tuple[Tensor, list[Tensor]]]  # a buffer being received, and the views that it is for


class _Staging:
    """Room for one bucket. It is kept between runs, because fresh pages cost more than the copy does."""

    def __init__(self, size_bytes: int, device: torch.device) -> None:
        self._size_bytes = size_bytes
        self._device = device
        self._room: Tensor | None = None

    def buffers(
        self, messages: Sequence[_Message], shards: Sequence[Shard], dtype: torch.dtype
    ) -> Iterator[tuple[Tensor, list[Tensor]]]:
        """Each message's buffer, with the views staged in it: none where the buffer is the view itself."""
        used = 0
        for message in messages:
            views = [shards[shard].view(box) for shard, box in message]
            first = views[0]
            if (
                len(views) == 1
                and first.is_contiguous()
                and (first.dtype, first.device) == (dtype, self._device)
            ):
                yield first, []
                continue
            if self._room is None:
                self._room = torch.empty(self._size_bytes, dtype=torch.uint8, device=self._device)
            start, used = used, used + sum(view.numel() for view in views) * dtype.itemsize
            yield self._room[start:used].view(dtype), views


class Transfer:
    """This rank's part in `moves`, whose holders are ranks. Extra memory is at most four buckets.

    All ranks go through the steps in one order (by distance, then by bucket) and post a step's sends and
    receives as one batch. So the earliest unfinished step can always finish, even where sends block.
    """

    def __init__(
        self, moves: Sequence[Move], rank: int, bucket_bytes: int, bridge: Bridge | None = None
    ) -> None:
        self._rank = rank
        self._world = bridge or World()
        device = self._world.device
        self._bucket_bytes = bucket_size(bucket_bytes, on_gpu=device.type != "cpu")
        self._staging = [
            (_Staging(self._bucket_bytes, device), _Staging(self._bucket_bytes, device))
            for _ in range(_STEPS_IN_FLIGHT)
        ]
        self._local: list[Move] = []
        self._sends: dict[int, list[_Piece]] = defaultdict(list)  # by distance
        self._receives: dict[int, list[_Piece]] = defaultdict(list)
        self._steps: dict[int, list[_Step]] = {}  # by the size of an element on the wire
        for move in moves:
            source, target, box = move
            distance = (target.holder - source.holder) % self._world.size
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
        for step, staging in zip(self._schedule(wire_dtype.itemsize), cycle(self._staging)):
            if len(posted) == _STEPS_IN_FLIGHT:
                self._finish(posted.popleft())
            posted.append(self._post(step, staging, sources, targets, wire_dtype))
        while posted:
            self._finish(posted.popleft())
        for source, target, box in self._local:
            self._copy(sources[source.shard], targets[target.shard], box, wire_dtype)
        numel = sum(piece.box.numel for pieces in self._receives.values() for piece in pieces)
        return numel * wire_dtype.itemsize

    def _bucket_numel(self, itemsize: int) -> int:
        return self._bucket_bytes // itemsize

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
        self,
        step: _Step,
        staging: tuple[_Staging, _Staging],
        sources: Sequence[Shard],
        targets: Sequence[Shard],
        dtype: torch.dtype,
    ) -> _Posted:
        inbound, outbound = staging
        giver, taker = ((self._rank + sign * step.distance) % self._world.size for sign in (-1, 1))
        received = list(inbound.buffers(step.receives, targets, dtype))
        sent = list(outbound.buffers(step.sends, sources, dtype))
        for buffer, views in sent:
            for part, view in _parts(buffer, views):
                part.copy_(view)
        works = self._world.post([b for b, _ in received], giver, [b for b, _ in sent], taker)
        return _Posted(works, [entry for entry in received if entry[1]])

    def _finish(self, posted: _Posted) -> None:
        self._world.wait(posted.works)
        for buffer, views in posted.staged:
            for part, view in _parts(buffer, views):
                view.copy_(part)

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


def _parts(buffer: Tensor, views: Sequence[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
    start = 0
    for view in views:
        yield buffer[start : start + view.numel()].view(view.shape), view
        start += view.numel()
