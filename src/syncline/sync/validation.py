"""Compares the sampler's live tensors with the trainer's. It knows nothing of the plan that moved them."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from syncline.errors import RunError
from syncline.parallel.bridge import Bridge
from syncline.parallel.transfer import World, same_storage
from syncline.shards.box import Box, Shard, ShardSpec
from syncline.shards.planner import Holders, Slot
from syncline.sync.checksum import LANES, Checksum
from syncline.sync.digest import Digest


class Validator:
    """One rank's part in the check.

    A table has a line for each distinct box that the sampler holds. The trainer's ranks add up the
    checksums of their parts of each box, and every sampler rank compares its own tensors with the result.
    """

    def __init__(
        self,
        sources: Holders,
        targets: Holders,
        world: World | Bridge,
        checksum: Checksum | Digest,
        device: torch.device,
    ) -> None:
        self._world = world
        rank = world.index
        self._alone = len(sources) == 1
        self._checksum = checksum
        self._device = device
        lines = {spec: line for line, spec in enumerate(dict.fromkeys(s for specs in targets for s in specs))}
        self._num_lines = len(lines)
        self._target_lines = [lines[spec] for spec in targets[rank]]
        self._target_parts = [[spec.box] for spec in targets[rank]]
        if not checksum.additive:
            self._target_parts = _cut_like(sources, targets[rank])
        wanted = defaultdict(list)
        for spec, line in lines.items():
            wanted[spec.name].append((spec.box, line))
        self._parts: dict[int, list[tuple[int, Box]]] = defaultdict(list)  # line -> source shards, boxes
        for shard in _vouched_for(sources, rank):
            spec = sources[rank][shard]
            for box, line in wanted[spec.name]:
                if (part := box.intersect(spec.box)) is not None:
                    self._parts[line].append((shard, part))

    @torch.no_grad()
    def check(self, sources: Sequence[Shard], targets: Sequence[Shard]) -> None:
        """Every rank must call this. A rank raises `RunError` if a tensor of its own is wrong."""
        shared = self._shared_lines(sources, targets) if self._alone else set()
        trainer_checksums = [
            (line, self._checksum(sources[shard], box))
            for line, parts in self._parts.items()
            if line not in shared
            for shard, box in parts
        ]
        sums, sampler_checksums = [], []
        for index, target in enumerate(targets):
            sums.append(target.tensor.sum())  # finite only if every element is, and far cheaper to learn
            if self._target_lines[index] not in shared:
                sampler_checksums += [
                    (index, self._checksum(target, box)) for box in self._target_parts[index]
                ]
        expected = self._table(self._num_lines, trainer_checksums)
        if not self._alone:
            self._world.all_reduce(expected)
        if targets:
            difference = self._table(len(targets), sampler_checksums) - expected[self._target_lines]
            differs = (difference % 2**32).any(dim=1)
            self._judge(targets, differs.tolist(), torch.stack(sums).isfinite().tolist())

    def _table(self, size: int, checksums: Sequence[tuple[int, Tensor]]) -> Tensor:
        """[size, LANES]: each line's sum, in int64 so that the all-reduce can't overflow."""
        table = torch.zeros(size, LANES, dtype=torch.int64, device=self._device)
        if checksums:
            lines, values = zip(*checksums, strict=True)
            table.index_add_(0, torch.tensor(lines, device=self._device), torch.stack(values).long())
        return table

    def _shared_lines(self, sources: Sequence[Shard], targets: Sequence[Shard]) -> set[int]:
        """Where the sampler uses the trainer's own storage. With no other rank, nothing can differ there."""
        copied = {
            line
            for target, line in zip(targets, self._target_lines, strict=True)
            for shard, box in self._parts[line]
            if not same_storage(sources[shard].view(box), target.view(box))
        }
        return set(self._target_lines) - copied

    def _judge(self, targets: Sequence[Shard], differs: list[bool], finite_sums: list[bool]) -> None:
        for target, differ, finite_sum in zip(targets, differs, finite_sums, strict=True):
            # Large finite values can overflow the sum.
            finite = finite_sum or all(bound.isfinite() for bound in target.tensor.aminmax())
            if finite and not differ:
                continue
            place = f"{target.spec.name} {target.spec.box} on rank {self._world.index}"
            if not differ:
                raise RunError(
                    f"Weight sync: {place} holds NaN or inf, and so do the trainer's weights as "
                    f"{target.tensor.dtype}. If training diverged, lower optimizer.learning_rate."
                )
            fault = "differs" if finite else "holds NaN or inf, and differs"
            raise RunError(
                f"Weight sync: the sampler's {place} {fault} from the trainer's weights. Tensors that differ "
                f"on this rank: {sum(differs)} of {len(targets)}."
            )


def _cut_like(sources: Holders, targets: Sequence[ShardSpec]) -> list[list[Box]]:
    """Each target's box, cut where the trainer's boxes meet."""
    boxes = defaultdict(set)
    for specs in sources:
        for spec in specs:
            boxes[spec.name].add(spec.box)
    return [[part for box in boxes[t.name] if (part := box.intersect(t.box)) is not None] for t in targets]


def _vouched_for(sources: Holders, rank: int) -> list[int]:
    """The shards that this rank checksums for the trainer. Replicas take turns, so each box counts once."""
    replicas = defaultdict(list)
    for holder, specs in enumerate(sources):
        for index, spec in enumerate(specs):
            replicas[spec].append(Slot(holder, index))
    load = [0] * len(sources)
    shards = []
    for spec, slots in replicas.items():
        chosen = min(slots, key=lambda slot: load[slot.holder])
        load[chosen.holder] += spec.box.numel
        if chosen.holder == rank:
            shards.append(chosen.shard)
    return shards
