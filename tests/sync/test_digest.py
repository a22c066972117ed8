import pytest
import torch

from syncline.shards.box import Box, Shard, ShardSpec
from syncline.sync.digest import Digest

WHOLE = Box.whole((4, 6, 5))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("box", [WHOLE, Box((1, 2, 1), (4, 5, 4)), Box((3, 5, 4), (4, 6, 5))])
def test_a_view_cast_in_tiles_has_the_digest_of_its_contiguous_copy(box, dtype):
    values = torch.randn(5, 6, 4, generator=torch.Generator().manual_seed(0)).permute(2, 1, 0)
    shard = Shard(ShardSpec("w", WHOLE.shape, WHOLE), values)
    copy = Shard(shard.narrow(box).spec, shard.view(box).to(dtype).contiguous())
    expected = Digest(dtype, 2**20)(copy, box)
    for scratch_bytes in (1, 12, 40, 2**20):
        assert torch.equal(Digest(dtype, scratch_bytes)(shard, box), expected)


def test_equal_values_in_another_place_have_another_digest():
    shard, digest = (
        Shard(ShardSpec("w", WHOLE.shape, WHOLE), torch.ones(WHOLE.shape)),
        Digest(torch.float32, 99),
    )
    assert not torch.equal(
        digest(shard, WHOLE.along(0, range(2))), digest(shard, WHOLE.along(0, range(2, 4)))
    )
