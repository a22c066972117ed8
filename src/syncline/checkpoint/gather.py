"""Brings boxes of an export's tensors from the ranks that hold their values to those that write them."""

from collections.abc import Callable, Mapping, Sequence

import torch

from syncline.checkpoint.tensorfile import ArraySpec
from syncline.parallel.transfer import Transfer, World
from syncline.shards.assembly import Assembly, Part
from syncline.shards.box import Shard, ShardSpec
from syncline.shards.planner import Holders, plan


class Gatherer:
    """Every rank must make one, and make the same calls of `gather`.

    `change` gives the values that stand for a shard's. Only those in use are kept.
    """

    def __init__(
        self,
        shards: Sequence[Shard],
        dtype: torch.dtype,
        buffers: Mapping[str, torch.dtype],
        assemblies: Mapping[str, Assembly],
        change: Callable[[Shard], Shard] = lambda shard: shard,
    ) -> None:
        self._change, self._in_use = change, dict[ShardSpec, Shard]()
        self._shards, self.world = shards, World()
        self._held = self.world.all_gather([shard.spec for shard in shards])
        self._shapes = {spec.name: spec.shape for specs in self._held for spec in specs}
        used = {part.source for each in assemblies.values() for part in each.parts}
        plain = {
            name: Assembly.copy_of(name, shape) for name, shape in self._shapes.items() if name not in used
        }
        self._assemblies = {**plain, **assemblies}
        self.arrays = {
            name: ArraySpec(name, buffers.get(each.parts[0].source, dtype), each.shape)
            for name, each in self._assemblies.items()
        }

    def gather(self, batches: Holders, device: torch.device, bucket_bytes: int) -> list[Shard]:
        """`batches` has the boxes of `arrays` that each rank wants. Returns this rank's."""
        targets = [
            Shard(spec, torch.empty(spec.box.shape, dtype=self.arrays[spec.name].dtype, device=device))
            for spec in batches[self.world.index]
        ]
        for dtype in sorted({self.arrays[spec.name].dtype for specs in batches for spec in specs}, key=str):
            wanted = [
                [self._source(part) for spec in specs for part in self._parts(spec, dtype)]
                for specs in batches
            ]
            views = [
                Shard(self._source(part), part.as_source(target.view(part.box)))
                for target in targets
                for part in self._parts(target.spec, dtype)
            ]
            names = {spec.name for specs in wanted for spec in specs}
            holders = [[spec for spec in specs if spec.name in names] for specs in self._held]
            transfer = Transfer(plan(holders, wanted, same_holders=True), self.world.index, bucket_bytes)
            transfer.run(self._named(names), views, dtype)
        return targets

    def sources_of(self, name: str) -> list[Shard]:
        """This rank's shards that have a part in one of `arrays`."""
        return self._named({part.source for part in self._assemblies[name].parts})

    def _named(self, names: set[str]) -> list[Shard]:
        shards = [shard for shard in self._shards if shard.spec.name in names]
        self._in_use = {each.spec: self._in_use.get(each.spec) or self._change(each) for each in shards}
        return [self._in_use[each.spec] for each in shards]

    def _parts(self, spec: ShardSpec, dtype: torch.dtype) -> list[Part]:
        return self._assemblies[spec.name].clip(spec.box) if self.arrays[spec.name].dtype == dtype else []

    def _source(self, part: Part) -> ShardSpec:
        return ShardSpec(part.source, self._shapes[part.source], part.source_box)
