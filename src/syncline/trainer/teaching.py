"""Brings a teacher's distributions to the ranks that hold the student's head.

What travels is the input of the teacher's head, some thousands of numbers a token where the logits would be a hundred
thousand. Each of those ranks gets the rows of the teacher's head for its own slice of the vocabulary, once.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from syncline.models.general.decoder import GeneralDecoder
from syncline.models.layers.head import Teacher, TeacherHead
from syncline.parallel.transfer import Transfer, World
from syncline.shards.box import Box, Shard, ShardSpec
from syncline.shards.planner import plan
from syncline.trainer.trainer import Trainer
from syncline.trainer.work import Job

_BUCKET_BYTES = 2**26


class _Head(NamedTuple):
    """The teacher's, as any rank can ask for it."""

    weight: ShardSpec
    bias: ShardSpec | None
    scale: float  # of the bias. The hidden states come scaled
    cap: float | None


class Teaching:
    """Every rank of the world must make the same calls, whichever of the two models it has a part of."""

    def __init__(
        self, teacher: Trainer | None, student: Trainer | None, device: torch.device, dtype: torch.dtype
    ) -> None:
        self._teacher, self._device, self._dtype = teacher, device, dtype
        head = next(filter(None, World().all_gather(_describe(teacher) if _has_head(teacher) else None)))
        tensors = [each for each in (head.weight, head.bias) if each] if _has_head(student) else []
        rows = student.mesh.tp.share(student.decoder.spec.config.vocab_size) if student else range(0)
        wanted = [self._room(spec._replace(box=Box.whole(spec.shape).along(0, rows))) for spec in tensors]
        names = {each.name for each in (head.weight, head.bias) if each}
        sources = (
            teacher.owned([each for each in teacher.weights if each.spec.name in names]) if teacher else []
        )
        _exchange(sources, [shard for shard, is_filled in wanted if not is_filled], dtype)
        self._head = None
        if wanted:
            weight, *bias = (shard.tensor for shard, _ in wanted)
            self._head = TeacherHead(weight, bias[0].float() * head.scale if bias else None, head.cap)

    def teachers(self, teacher_job: Job, student_job: Job, share: float) -> list[Teacher]:
        """Runs the teacher. On a rank with the student's head, gives its distributions for each of the student's
        micro-batches. In both jobs, a sequence has the same one of the batch's `indices`, and no other has that."""
        sources: list[Shard] = []
        if self._teacher:
            outputs = self._teacher.outputs(replace(teacher_job, gives_hidden=True))
            for index, hidden in outputs.items():
                sources += _by_sequence(hidden.T.contiguous(), teacher_job.micro_batches[index])
            del outputs
        if (head := self._head) is None:
            _exchange(sources, [], self._dtype)
            return []
        batches = student_job.micro_batches
        rooms = [head.weight.new_empty((len(each.targets), head.weight.shape[1])) for each in batches]
        targets = [shard for pair in zip(rooms, batches, strict=True) for shard in _by_sequence(*pair)]
        _exchange(sources, targets, self._dtype)
        return [Teacher(hidden, head, share) for hidden in rooms]

    def _room(self, spec: ShardSpec) -> tuple[Shard, bool]:
        """The teacher's own storage if this rank has those rows, which are then filled already."""
        for held in self._teacher.weights if self._teacher else ():
            is_there = held.spec.name == spec.name and held.spec.box.intersect(spec.box) == spec.box
            if is_there and held.tensor.dtype == self._dtype:
                return held.narrow(spec.box), True
        return Shard(spec, torch.empty(spec.box.shape, device=self._device, dtype=self._dtype)), False


def _has_head(trainer: Trainer | None) -> bool:
    return trainer is not None and trainer.mesh.pp.is_last


def _describe(teacher: Any) -> _Head:
    decoder = teacher.decoder
    specs = {id(each): decoder.placements[path][0].spec for path, each in decoder.named_parameters()}
    if not isinstance(decoder, GeneralDecoder):
        return _Head(specs[id(decoder.head.weight)], None, 1.0, decoder.head.cap)
    head = decoder.head
    assert head is not None
    return _Head(specs[id(head.layer.weight)], specs.get(id(head.layer.bias)), head.scale, head.cap)


def _by_sequence(hidden: Tensor, batch: Any) -> Iterator[Shard]:
    """Of [targets, width]. Each sequence's rows are a tensor of their own, named by its index."""
    counts = batch.target_counts.tolist()
    for index, rows in zip(batch.indices.tolist(), hidden[: sum(counts)].split(counts), strict=True):
        yield Shard.whole(str(index), rows)


def _exchange(sources: Sequence[Shard], targets: Sequence[Shard], dtype: torch.dtype) -> None:
    world = World()
    listed = world.all_gather(([each.spec for each in sources], [each.spec for each in targets]))
    moves = plan(*zip(*listed, strict=True), same_holders=True)
    Transfer(moves, world.index, _BUCKET_BYTES).run(sources, targets, dtype)
