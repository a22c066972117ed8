import random
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from syncline.parallel.transfer import Transfer, same_storage
from syncline.shards.box import Box, Shard, ShardSpec, split_evenly
from syncline.shards.planner import plan
from tests.groups import start_group

SHAPES = {"big": (600, 700), "small": (7, 5), "experts": (4, 6, 5), "norm": (11,)}
RANKS = 4


@pytest.fixture(scope="module")
def group():
    with start_group(lambda rank: rank.index, RANKS, "cpu") as group:
        yield group


def whole_tensors():
    generator = torch.Generator().manual_seed(0)
    return {name: torch.randn(shape, generator=generator) for name, shape in SHAPES.items()}


def part(tensors, spec):
    return tensors[spec.name][tuple(map(slice, *spec.box))]


def split(holders, dim_of):
    specs = [[] for _ in range(RANKS)]
    for name, shape in SHAPES.items():
        dim = dim_of(shape)
        for index, holder in enumerate(holders):
            box = Box.whole(shape).along(dim, split_evenly(shape[dim], len(holders), index))
            specs[holder].append(ShardSpec(name, shape, box))
    return specs


def random_split(rng):
    return split(rng.sample(range(RANKS), rng.randint(1, RANKS)), lambda shape: rng.randrange(len(shape)))


def move_into_views(rank, all_sources, all_targets, bucket_bytes, wire_dtype):
    """The targets are views of NaN-filled whole tensors, so a write outside them shows."""
    truth = whole_tensors()
    canvas = {name: torch.full(shape, torch.nan) for name, shape in SHAPES.items()}
    wanted = {name: tensor.clone() for name, tensor in canvas.items()}
    for spec in all_targets[rank]:
        part(wanted, spec).copy_(part(truth, spec).to(wire_dtype))
    sources = [Shard(spec, part(truth, spec)) for spec in all_sources[rank]]
    targets = [Shard(spec, part(canvas, spec)) for spec in all_targets[rank]]
    transfer = Transfer(plan(all_sources, all_targets, same_holders=True), rank, bucket_bytes)
    received = transfer.run(sources, targets, wire_dtype)
    torch.testing.assert_close(canvas, wanted, rtol=0, atol=0, equal_nan=True)
    return received


@pytest.mark.parametrize("wire_dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("bucket_bytes", [20_000, 300_000, 2**26])
def test_random_layouts_arrive_whole_and_each_rank_receives_only_what_it_lacks(
    group, bucket_bytes, wire_dtype
):
    for seed in range(5):
        rng = random.Random(seed)
        sources, targets = random_split(rng), random_split(rng)
        lacking = []
        for held, needed in zip(sources, targets, strict=True):
            mask = {name: torch.zeros(shape, dtype=torch.bool) for name, shape in SHAPES.items()}
            for spec, value in [*((spec, True) for spec in needed), *((spec, False) for spec in held)]:
                part(mask, spec).fill_(value)
            lacking.append(sum(int(m.sum()) for m in mask.values()) * wire_dtype.itemsize)
        assert group.call(move_into_views, sources, targets, bucket_bytes, wire_dtype) == lacking


def move_with_blocking_steps(rank, *args):
    """Each batch must end before the next starts, as on one NCCL stream. Returns the batches' bytes."""
    post, batches = dist.batch_isend_irecv, []

    def post_and_wait(operations):
        batches.append(sum(operation.tensor.nbytes for operation in operations))
        for work in post(operations):
            work.wait()
        return []

    with mock.patch.object(dist, "batch_isend_irecv", post_and_wait):
        move_into_views(rank, *args)
    return batches


def test_all_to_all_ends_when_steps_block_and_a_step_holds_two_buckets_at_most(group):
    rows, columns = split(range(RANKS), lambda _: 0), split([2, 0, 3], lambda shape: len(shape) - 1)
    for batches in group.call(move_with_blocking_steps, rows, columns, 30_000, torch.float32):
        assert 0 < max(batches) <= 60_000


def wire_buffers_are_the_shards(rank):
    spec = ShardSpec("big", SHAPES["big"], Box.whole(SHAPES["big"]))
    shard = Shard(spec, torch.zeros(spec.shape))
    with mock.patch.object(dist, "batch_isend_irecv", wraps=dist.batch_isend_irecv) as post:
        transfer = Transfer(plan([[spec]], [[], [spec], [spec], [spec]]), rank, 2**26)
        transfer.run([shard], [shard], torch.float32)
    return {op.tensor.data_ptr() for call in post.mock_calls for op in call.args[0]} == {
        shard.tensor.data_ptr()
    }


def test_contiguous_views_are_not_staged(group):
    assert all(group.call(wire_buffers_are_the_shards))


def test_one_rank_needs_no_process_group_and_still_casts():
    sources, targets = split([0, 0], lambda _: 0)[:1], split([0, 0, 0], lambda shape: len(shape) - 1)[:1]
    assert move_into_views(0, sources, targets, 10_000, torch.bfloat16) == 0


def test_shared_storage_is_not_written_but_a_transposed_view_of_it_is_another_tensor():
    spec = ShardSpec("w", (3, 3), Box.whole((3, 3)))
    shard = Shard(spec, torch.ones(3, 3))
    transfer = Transfer(plan([[spec]], [[spec]], same_holders=True), 0, 1024)
    transfer.run([shard], [shard], torch.float32)
    assert shard.tensor._version == 0
    assert not same_storage(shard.tensor, shard.tensor.T)
