"""Compares the sampler's live tensors with the trainer's. It knows nothing of the plan that moved them."""

from collections import defaultdict
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from syncline.errors import RunError
from syncline.parallel.transfer import same_storage
from syncline.shards.box import Box, Shard
from syncline.shards.planner import Holders, Slot
from syncline.sync.checksum import LANES, Checksum


class Validator:
    """One rank's part in the check.

    A table has a line for each distinct box that the sampler holds. The trainer's ranks add up the
    checksums of their parts of each box, and every sampler rank compares its own tensors with the result.
    """

    def __init__(
        self, sources: Holders, targets: Holders, rank: int, checksum: Checksum, device: torch.device
    ) -> None:
        self._rank = rank
        self._alone = len(sources) == 1
        self._checksum = checksum
        self._device = device
        lines = {spec: line for line, spec in enumerate(dict.fromkeys(s for specs in targets for s in specs))}
        self._num_lines = len(lines)
        self._target_lines = [lines[spec] for spec in targets[rank]]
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
        expected = self._table(self._num_lines)
        for line, parts in self._parts.items():
            if line not in shared:
                for shard, box in parts:
                    expected[line].add_(self._checksum(sources[shard].narrow(box)))
        found = self._table(len(targets))
        sums = torch.zeros(len(targets), device=self._device)
        for index, (target, line) in enumerate(zip(targets, self._target_lines, strict=True)):
            sums[index] = target.tensor.sum()  # finite only if every element is, and far cheaper to learn
            if line not in shared:
                found[index] = self._checksum(target)
        if not self._alone:
            dist.all_reduce(expected)
        differs = ((found - expected[self._target_lines]) % 2**32).any(dim=1)
        self._judge(targets, differs.tolist(), sums.isfinite().tolist())

    def _table(self, lines: int) -> Tensor:
        return torch.zeros(lines, LANES, dtype=torch.int64, device=self._device)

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
            place = f"{target.spec.name} {target.spec.box} on rank {self._rank}"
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
