"""A LoRA policy's live weights as a plain model's, for a sampler that knows no adapters."""

from collections.abc import Sequence

import torch
from torch import Tensor

from syncline.checkpoint.gather import Gatherer
from syncline.checkpoint.hf_writing import BATCH_BYTES
from syncline.checkpoint.tensorfile import PIECE_NUMEL
from syncline.models.spec import ModelSpec
from syncline.shards.box import Box, Shard, ShardSpec
from syncline.shards.files import LORA_A, LORA_B, TOKEN_ROWS, is_adapter
from syncline.shards.planner import cut


class Merger:
    """Every rank must make one. Each then has its `shards`' adapters whole, and merges a shard when asked to."""

    def __init__(
        self, spec: ModelSpec, held: Sequence[Shard], dtype: torch.dtype, device: torch.device
    ) -> None:
        self._spec, self._dtype = spec, dtype
        self.shards = [each for each in held if not is_adapter(each.spec.name)]
        gatherer = Gatherer([each for each in held if is_adapter(each.spec.name)], torch.float32, {}, {})
        modules = dict.fromkeys(each.spec.name.removesuffix(".weight") for each in self.shards)
        arrays = filter(
            None,
            (gatherer.arrays.get(each + end) for each in modules for end in (LORA_A, LORA_B, TOKEN_ROWS)),
        )
        wanted = gatherer.world.all_gather([ShardSpec.whole(name, shape) for name, _, shape in arrays])
        self._adapters = {
            each.spec.name: each.tensor for each in gatherer.gather(wanted, device, BATCH_BYTES)
        }

    @torch.no_grad()
    def merged(self, shard: Shard) -> Shard:
        module = shard.spec.name.removesuffix(".weight")
        if module + LORA_A in self._adapters:
            return self._with_factors(shard, self._adapters[module + LORA_A], self._adapters[module + LORA_B])
        if module + TOKEN_ROWS in self._adapters:
            return self._with_rows(shard, self._spec.token_rows[module], self._adapters[module + TOKEN_ROWS])
        return shard

    def _with_factors(self, shard: Shard, a: Tensor, b: Tensor) -> Shard:
        assert self._spec.lora is not None
        result, whole = (
            Shard(shard.spec, torch.empty_like(shard.tensor, dtype=self._dtype)),
            Box.whole(shard.spec.shape),
        )
        for box in cut(shard.spec.box, PIECE_NUMEL):
            rows, columns = box.within(whole)
            # In float64, as the export merges, so that the result is the same however the ranks cut the tensor.
            values = shard.view(box).double()
            values = values.addmm_(
                b[rows].double(), a[:, columns].double(), alpha=self._spec.lora.scale
            ).float()
            result.view(box).copy_(_dithered(values, box, whole) if self._dtype == torch.bfloat16 else values)
        return result

    def _with_rows(self, shard: Shard, token_ids: Sequence[int], rows: Tensor) -> Shard:
        held, columns = shard.spec.box.within(Box.whole(shard.spec.shape))
        values = shard.tensor.to(self._dtype, copy=True)
        for token, row in zip(token_ids, rows, strict=True):
            if held.start <= token < held.stop:
                values[token - held.start] = row[columns]
        return Shard(shard.spec, values)


def _dithered(values: Tensor, box: Box, whole: Box) -> Tensor:
    """Rounds float32 to one of its two neighbours in bfloat16, the nearer more often, so that the mean is kept.

    An adapter's change to a weight is often under half the step between two bfloat16 values. Rounding to the nearest
    would give back the base, while the trainer computes with the adapter. The noise depends only on the place.
    """
    generator = torch.Generator().manual_seed(0)
    rows, columns = (
        torch.randint(1 << 31, (size,), generator=generator, device="cpu")[span].to(values.device)
        for size, span in zip(whole.shape, box.within(whole), strict=True)
    )
    noise = ((rows[:, None] * columns >> 24) & 0xFFFF).int()
    rounded = ((values.view(torch.int32) + noise) & ~0xFFFF).view(torch.float32)
    return rounded.where(values.isfinite(), values)  # a carry could make a number of NaN
