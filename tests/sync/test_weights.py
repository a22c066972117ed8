from contextlib import nullcontext
from dataclasses import dataclass
from unittest import mock

import pytest
import torch

from syncline.errors import RunError
from syncline.parallel import transfer
from syncline.shards.box import Box, Shard, ShardSpec, split_evenly
from syncline.shards.planner import plan
from syncline.sync.checksum import Checksum
from syncline.sync.digest import Digest
from syncline.sync.weights import WeightSync
from tests.groups import start_group
from tests.matrix import all_pairs

pytestmark = pytest.mark.usefixtures("reused_ranks")

HEAD, HEADS, KV_HEADS, WIDTH = 4, 6, 2, 24
SHAPES = {
    "embed": (101, WIDTH),
    "q": (HEADS * HEAD, WIDTH),
    "k": (KV_HEADS * HEAD, WIDTH),
    "gate": (50, WIDTH),
    "up": (50, WIDTH),
    "down": (WIDTH, 50),
    "norm": (WIDTH,),
}


@dataclass
class Layout:
    """The ranks of each replica, on each side."""

    trainer: list[list[int]]
    sampler: list[list[int]]

    @property
    def size(self):
        return 1 + max(rank for replica in self.trainer + self.sampler for rank in replica)


LAYOUTS = {
    "2 to 3, apart": Layout([[0, 1]], [[2, 3, 4]]),
    "2 to 3, colocated": Layout([[0, 1]], [[0, 1, 2]]),
    "4 to 3, colocated": Layout([[0, 1, 2, 3]], [[0, 1, 2]]),
    "2 to 6": Layout([[0, 1]], [list(range(6))]),
    "fewer sampler replicas": Layout([[0], [1], [2]], [[2, 3]]),
    "more sampler replicas": Layout([[0, 1, 2]], [[0, 1], [2, 3]]),
    "one process": Layout([[0]], [[0]]),
}


def weights(step):
    generator = torch.Generator().manual_seed(step)
    return {name: torch.randn(shape, generator=generator) for name, shape in SHAPES.items()}


def spec(name, dim=0, span=None):
    box = Box.whole(SHAPES[name])
    return ShardSpec(name, SHAPES[name], box if span is None else box.along(dim, span))


def part(tensors, spec):
    return tensors[spec.name][tuple(map(slice, *spec.box))]


def place(replicas, rank):
    return [(len(replica), replica.index(rank)) for replica in replicas if rank in replica]


def trainer_shards(tensors, size, index):
    specs = [spec(name, 0, split_evenly(shape[0], size, index)) for name, shape in SHAPES.items()]
    return [Shard(s, part(tensors, s).clone().requires_grad_()) for s in specs]


def sampler_shards(dtype, size, index):
    """Full of NaN. q with k, and gate with up, are fused; KV heads repeat; the head is a tied copy."""
    heads, mlp = split_evenly(HEADS, size, index), split_evenly(50, size, index)
    kv = range(heads[0] * KV_HEADS // HEADS, heads[-1] * KV_HEADS // HEADS + 1)
    buffers = [
        [spec("embed", 0, split_evenly(101, size, index))],
        [spec(name, 0, range(s.start * HEAD, s.stop * HEAD)) for name, s in (("q", heads), ("k", kv))],
        [spec("gate", 0, mlp), spec("up", 0, mlp)],
        [spec("down", 1, mlp)],
        [spec("norm")],
        [spec("embed", 0, split_evenly(101, size, index))],
    ]
    shards = []
    for specs in buffers:
        rows = [s.box.shape[0] for s in specs]
        fused = torch.full((sum(rows), *specs[0].box.shape[1:]), torch.nan, dtype=dtype)
        shards += map(Shard, specs, fused.split(rows))
    return shards


class Worker:
    def __init__(self, rank, layout, dtype, bucket_bytes, validate, checksum):
        self.rank, self.layout = rank.index, layout
        self.targets = [s for at in place(layout.sampler, self.rank) for s in sampler_shards(dtype, *at)]
        options = {"dtype": dtype, "device": rank.device, "bucket_bytes": bucket_bytes, "validate": validate}
        with mock.patch("syncline.sync.weights._checksum", Checksum) if checksum == "gpu" else nullcontext():
            self.sync = WeightSync(self.sources(weights(0)), self.targets, **options)

    def sources(self, tensors):
        return [s for at in place(self.layout.trainer, self.rank) for s in trainer_shards(tensors, *at)]

    def publish(self, tensors):
        return self.sync.run(self.sources(tensors), self.targets), self.targets

    def publish_then_spoil(self, tensors, fault, rank):
        """The fault strikes on `rank` between the transfer and the validation."""
        run = transfer.Transfer.run

        def spoilt(*args):
            before = {target.spec.name: target.tensor.clone() for target in self.targets}
            received = run(*args)
            if self.rank == rank:
                fault({target.spec.name: target.tensor for target in self.targets}, before)
            return received

        with mock.patch.object(transfer.Transfer, "run", spoilt):
            self.publish(tensors)

    def publish_without_a_bucket(self, tensors, rank):
        finish, skipped = transfer.Transfer._finish, []

        def forgetful(mover, posted):
            if self.rank == rank and posted.staged and not skipped:
                skipped.append(posted)
                posted = posted._replace(staged=[])
            finish(mover, posted)

        with mock.patch.object(transfer.Transfer, "_finish", forgetful):
            self.publish(tensors)


def start(layout, dtype=torch.float32, bucket_bytes=1000, validate=True, checksum="cpu"):
    layout = LAYOUTS[layout]
    return start_group(
        lambda rank: Worker(rank, layout, dtype, bucket_bytes, validate, checksum),
        layout.size,
        "cpu",
        preload=["pytest", "unittest.mock"],
    )


@pytest.mark.parametrize(
    ("layout", "dtype", "bucket_bytes", "checksum"),
    all_pairs(LAYOUTS, [torch.float32, torch.bfloat16], [2**20, 300], ["cpu", "gpu"]),
)
def test_the_sampler_holds_each_steps_weights(layout, dtype, bucket_bytes, checksum):
    with start(layout, dtype, bucket_bytes, checksum=checksum) as group:
        for tensors in (weights(1), weights(2)):
            for rank, (received, targets) in enumerate(group.call(Worker.publish, tensors)):
                assert bool(targets) == bool(place(LAYOUTS[layout].sampler, rank))
                for target in targets:
                    assert torch.equal(target.tensor, part(tensors, target.spec).to(dtype)), target.spec
                if not place(LAYOUTS[layout].trainer, rank):
                    assert received == sum(target.tensor.nbytes for target in targets)


def swap(a, b):
    kept = a.clone()
    a.copy_(b)
    b.copy_(kept)


def flip_a_bit(live, before):
    live["down"].view(torch.uint8)[3, 4] ^= 1


def swap_heads(live, before):
    swap(live["q"][:HEAD], live["q"][HEAD : 2 * HEAD])


def swap_gate_and_up(live, before):
    swap(live["gate"], live["up"])


def keep_last_steps_weights(live, before):
    live["k"].copy_(before["k"])


def spoil_the_tied_copy(live, before):
    live["embed"][0, :2] *= -1


def write_nan(live, before):
    live["norm"][5] = torch.nan


FAULTS = {
    flip_a_bit: "down",
    swap_heads: "q",
    swap_gate_and_up: "gate",
    keep_last_steps_weights: "k",
    spoil_the_tied_copy: "embed",
    write_nan: "norm",
}
SPOILT = {"more sampler replicas": (3, torch.bfloat16), "one process": (0, torch.float32)}


@pytest.mark.parametrize(("fault", "layout", "checksum"), all_pairs(FAULTS, SPOILT, ["cpu", "gpu"]))
def test_a_planted_fault_is_named(fault, layout, checksum):
    name, (rank, dtype) = FAULTS[fault], SPOILT[layout]
    with start(layout, dtype, checksum=checksum) as group:
        group.call(Worker.publish, weights(1))
        with pytest.raises(RunError, match=rf"sampler's {name} \[.*\] on rank {rank} .*differs"):
            group.call(Worker.publish_then_spoil, weights(2), fault, rank)


def test_a_skipped_bucket_is_named():
    with start("2 to 3, apart") as group:
        group.call(Worker.publish, weights(1))
        with pytest.raises(RunError, match=r"on rank 3 differs"):
            group.call(Worker.publish_without_a_bucket, weights(2), 3)


def test_a_plan_that_leaves_out_a_move_is_caught():
    def plan_less(*args, **options):
        return plan(*args, **options)[:-1]

    with (
        mock.patch("syncline.sync.weights.plan", plan_less),
        start("one process") as group,
        pytest.raises(RunError, match=r"embed .* on rank 0"),
    ):
        group.call(Worker.publish, weights(1))


def test_trainer_replicas_that_drifted_apart_are_caught():
    with start("fewer sampler replicas") as group, pytest.raises(RunError, match="differs"):
        group.call_each(Worker.publish, [(weights(1),), (weights(1),), (weights(2),), (weights(1),)])


@pytest.mark.parametrize(
    ("value", "dtype"), [(torch.nan, torch.float32), (-torch.inf, torch.float32), (3.4e38, torch.bfloat16)]
)
def test_weights_that_are_not_finite_after_the_cast_are_named(value, dtype):
    tensors = weights(1)
    tensors["up"][-1, 0] = value
    with (
        start("2 to 3, colocated", dtype) as group,
        pytest.raises(RunError, match=r"up .* rank 2 holds NaN or inf"),
    ):
        group.call(Worker.publish, tensors)


def test_without_validation_nothing_is_checked():
    tensors = weights(1)
    tensors["embed"].fill_(torch.inf)
    with start("one process", validate=False) as group:
        [(_, targets)] = group.call(Worker.publish, tensors)
    assert targets[0].tensor.isinf().all()


def sync_in_place(shards, dtype=torch.float32):
    return WeightSync(shards, shards, dtype=dtype, device=torch.device("cpu"), bucket_bytes=99, validate=True)


def test_shared_storage_is_only_searched_for_non_finite_values():
    shards = [Shard(spec(name), tensor) for name, tensor in weights(1).items()]
    shards[0].tensor.fill_(3e38)  # finite, though its sum is not
    sync = sync_in_place(shards)
    with mock.patch.object(Digest, "__call__", side_effect=AssertionError):
        assert sync.run(shards, shards) == 0
        shards[1].tensor[2, 3] = torch.nan
        with pytest.raises(RunError, match=r"q .* on rank 0 holds NaN"):
            sync.run(shards, shards)


@pytest.mark.parametrize(
    ("targets", "message"),
    [
        ([], "lists None where the plan has"),
        ([Shard(spec("norm"), torch.zeros(1))], r"norm has shape \(1,\)"),
        ([Shard(spec("norm"), torch.zeros(WIDTH).half())], "planned for torch.float32"),
    ],
)
def test_shards_that_are_not_the_planned_ones_are_refused(targets, message):
    shards = [Shard(spec("norm"), torch.zeros(WIDTH))]
    with pytest.raises(RunError, match=message):
        sync_in_place(shards).run(shards, targets)
