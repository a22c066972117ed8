import random
from itertools import combinations

import pytest
import torch

from syncline.shards.box import Box, Shard, ShardSpec
from syncline.shards.planner import cut
from syncline.sync.checksum import Checksum

BITS = {torch.float32: torch.int32, torch.bfloat16: torch.int16}
each_dtype = pytest.mark.parametrize("dtype", BITS)


def whole(tensor):
    return Shard(ShardSpec("w", tuple(tensor.shape), Box.whole(tuple(tensor.shape))), tensor)


def summer(dtype, scratch_bytes=2**20):
    checksum = Checksum(dtype, torch.device("cpu"), scratch_bytes)
    return lambda *shards: tuple((sum(checksum(s, s.spec.box).long() for s in shards) % 2**32).tolist())


def randn(shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(dtype)


@each_dtype
@pytest.mark.parametrize("shape", [(), (13,), (9, 14), (3, 5, 7), (2, 70_000)])
def test_any_sharding_of_the_float32_tensor_sums_to_the_checksum_of_its_cast(dtype, shape):
    tensor, rng = randn(shape), random.Random(0)
    expected = summer(dtype)(whole(tensor.to(dtype)))
    for _ in range(5):
        boxes = [Box.whole(shape)]
        for dim, size in enumerate(shape):
            at = rng.randint(0, size)
            boxes = [box.along(dim, span) for box in boxes for span in (range(at), range(at, size))]
        tiny_scratch = summer(dtype, scratch_bytes=tensor.numel())
        assert tiny_scratch(*map(whole(tensor).narrow, boxes)) == expected


@each_dtype
def test_every_single_flipped_bit_shows(dtype):
    checksum, tensor = summer(dtype), randn((3, 4), dtype)
    tensor[0, 0] = 0
    clean, bits = checksum(whole(tensor)), tensor.view(BITS[dtype]).view(-1)
    for position in range(tensor.numel()):
        for bit in range(8 * dtype.itemsize):
            mask = torch.tensor(1 << bit).to(BITS[dtype])
            bits[position] ^= mask
            assert checksum(whole(tensor)) != clean, (position, bit)
            bits[position] ^= mask


@each_dtype
def test_every_pair_of_sign_flips_shows(dtype):
    checksum, tensor = summer(dtype), randn((5, 6), dtype)
    clean = checksum(whole(tensor))
    for pair in combinations(range(tensor.numel()), 2):
        flipped = tensor.clone()
        flipped.view(-1)[list(pair)] *= -1
        assert checksum(whole(flipped)) != clean, pair
    assert checksum(whole(-tensor)) != clean


@each_dtype
@pytest.mark.parametrize("shape", [(1, 2000), (2000, 1), (1, 70_000)])
def test_no_two_sign_flips_along_a_long_row_or_column_cancel(dtype, shape):
    """Two flips cancel exactly when their changes are equal or opposite."""
    checksum, shard = summer(dtype), whole(torch.ones(shape, dtype=dtype))
    cells = cut(shard.spec.box, 1)[:: max(1, shape[1] // 2**11)]
    changes = set()
    for cell in map(shard.narrow, cells):
        before, after = checksum(cell), checksum(Shard(cell.spec, -cell.tensor))
        change = [a - b for a, b in zip(after, before, strict=True)]
        changes |= {tuple(sign * lane % 2**32 for lane in change) for sign in (1, -1)}
    assert len(changes) == 2 * len(cells)


@each_dtype
def test_rearranging_the_same_values_shows(dtype):
    checksum, tensor = summer(dtype), randn((2, 8, 8), dtype)
    variants = [tensor, tensor.mT, tensor.flip(0), tensor.roll(1, 1), tensor.roll(1, 2), tensor.flip(1, 2)]
    assert len({checksum(whole(variant)) for variant in variants}) == len(variants)
