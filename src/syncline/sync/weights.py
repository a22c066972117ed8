"""Weight sync: plan once, then move and check at every publish."""

from collections.abc import Sequence
from itertools import zip_longest

import torch

from syncline.errors import RunError
from syncline.parallel.bridge import Bridge
from syncline.parallel.transfer import Transfer, World
from syncline.shards.box import Shard, ShardSpec
from syncline.shards.planner import plan
from syncline.sync.checksum import Checksum
from syncline.sync.digest import Digest
from syncline.sync.validation import Validator


class WeightSync:
    """Fills the sampler's shards (`targets`, of `dtype`) from the trainer's (`sources`).

    Every rank of the world, or of the `bridge`, must build one at the same time. Either list may be empty.
    Over a bridge, building and running raise `BridgeBroken` once a rank is lost.
    """

    def __init__(
        self,
        sources: Sequence[Shard],
        targets: Sequence[Shard],
        *,
        dtype: torch.dtype,
        device: torch.device,
        bucket_bytes: int,
        validate: bool,
        bridge: Bridge | None = None,
    ) -> None:
        self._dtype = dtype
        self._source_specs = [shard.spec for shard in sources]
        self._target_specs = [shard.spec for shard in targets]
        world = bridge or World()
        listed = world.all_gather((self._source_specs, self._target_specs))
        all_sources, all_targets = zip(*listed, strict=True)
        moves = plan(all_sources, all_targets, same_holders=True)
        self._transfer = Transfer(moves, world.index, bucket_bytes, bridge)
        self._validator = None
        if validate:
            checksum = _checksum(dtype, device, bucket_bytes)
            self._validator = Validator(all_sources, all_targets, world, checksum, device)

    def run(self, sources: Sequence[Shard], targets: Sequence[Shard]) -> int:
        """Every rank must call this, with views of the live tensors under the specs that it planned with.

        Returns the bytes that came from other ranks. With validation, a rank that ends up with a wrong or
        non-finite tensor raises `RunError`.
        """
        _check_shards("trainer", sources, self._source_specs)
        _check_shards("sampler", targets, self._target_specs)
        for target in targets:
            if target.tensor.dtype != self._dtype:
                raise RunError(
                    f"Weight sync: the sampler's {target.spec.name} is {target.tensor.dtype}, "
                    f"but the sync was planned for {self._dtype}."
                )
        bytes_received = self._transfer.run(sources, targets, self._dtype)
        if self._validator is not None:
            self._validator.check(sources, targets)
        return bytes_received


def _checksum(dtype: torch.dtype, device: torch.device, scratch_bytes: int) -> Checksum | Digest:
    return Digest(dtype, scratch_bytes) if device.type == "cpu" else Checksum(dtype, device, scratch_bytes)


def _check_shards(side: str, shards: Sequence[Shard], planned: Sequence[ShardSpec]) -> None:
    """A wrong size would pass in silence otherwise: gloo accepts a short message, and `copy_` broadcasts."""
    for spec, planned_spec in zip_longest((shard.spec for shard in shards), planned):
        if spec != planned_spec:
            raise RunError(f"Weight sync: the {side} lists {spec} where the plan has {planned_spec}.")
    for shard in shards:
        if shard.tensor.shape != shard.spec.box.shape:
            raise RunError(
                f"Weight sync: the {side}'s {shard.spec.name} has shape {tuple(shard.tensor.shape)}, "
                f"but stands for the box {shard.spec.box}."
            )
