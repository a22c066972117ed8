"""Flex checkpoints beside torch.distributed.checkpoint, on SmolLM2-135M's shapes with AdamW moments.

    python benchmarks/checkpoint.py [--ranks 2] [--repeats 5] [--folder DIR]

Both sides fsync what they save, and load into the same live tensors from a warm page cache. The
values are random, which neither side's speed or size depends on. Needs about 6 GB of memory and 5 of disk.
Targets: a save stalls training for at most 2x one memory copy, a run's first too, and saving and loading take at most
1.2x DCP's time.
"""

import argparse
import shutil
import statistics
import tempfile
import time
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor
from torch.distributed.tensor import Shard as RowShard

from syncline.checkpoint.source import open_source
from syncline.checkpoint.store import CheckpointStore
from syncline.checkpoint.stored import MOMENTS
from syncline.checkpoint.writer import SaveJob, ShardWriter
from syncline.cluster.group import Rank, WorkerGroup
from syncline.cluster.start import open_cluster
from syncline.config.checkpoint import CheckpointConfig
from syncline.config.cluster import ClusterConfig
from syncline.parallel.allocator import keep_freed_memory
from syncline.shards.box import Box, Shard, ShardSpec

HIDDEN, MLP, KV, VOCAB, LAYERS = 576, 1536, 192, 49152, 30
LAYER_SHAPES = {
    "input_layernorm": (HIDDEN,),
    "self_attn.q_proj": (HIDDEN, HIDDEN),
    "self_attn.k_proj": (KV, HIDDEN),
    "self_attn.v_proj": (KV, HIDDEN),
    "self_attn.o_proj": (HIDDEN, HIDDEN),
    "post_attention_layernorm": (HIDDEN,),
    "mlp.gate_proj": (MLP, HIDDEN),
    "mlp.up_proj": (MLP, HIDDEN),
    "mlp.down_proj": (HIDDEN, MLP),
}
SHAPES = {"model.embed_tokens.weight": (VOCAB, HIDDEN), "model.norm.weight": (HIDDEN,)} | {
    f"model.layers.{i}.{name}.weight": shape for i in range(LAYERS) for name, shape in LAYER_SHAPES.items()
}


def bytes_read() -> int:
    """By this process so far, as the kernel counts them."""
    return psutil.Process().io_counters().read_chars


class Worker:
    """Holds its rows of every tensor, as a stage 3 rank does."""

    def __init__(self, rank: Rank) -> None:
        warnings.filterwarnings("ignore", "torch.distributed is")
        keep_freed_memory()  # as a run's CPU ranks do
        mesh = init_device_mesh("cpu", (rank.world_size,)) if rank.world_size > 1 else None
        self.writer = ShardWriter()
        self.shards: list[Shard] = []
        self.dcp_state = {}
        for name, shape in (
            (name + tail, shape) for name, shape in SHAPES.items() for tail in ("", *MOMENTS)
        ):
            rows = shape[0] // rank.world_size
            box = Box.whole(shape).along(0, range(rank.index * rows, (rank.index + 1) * rows))
            values = torch.rand(box.shape)
            self.shards.append(Shard(ShardSpec(name, shape, box), values))
            self.dcp_state[name] = DTensor.from_local(values, mesh, [RowShard(0)]) if mesh else values
        self.copies = [shard.tensor.clone() for shard in self.shards]

    def copy(self) -> None:
        for copy, shard in zip(self.copies, self.shards, strict=True):
            copy.copy_(shard.tensor)

    def prepare(self) -> list[ShardSpec]:
        return self.writer.prepare(self.shards)

    def reserve(self, specs: list[ShardSpec]) -> None:
        self.writer.reserve(specs, self.shards)

    def bytes_read(self) -> int:
        return bytes_read()

    def save(self, job: SaveJob) -> None:
        self.writer.save(job, self.shards)

    def load(self, folder: Path) -> None:
        open_source(folder).read_into(self.shards)

    def dcp_save(self, folder: Path) -> None:
        dcp.save(self.dcp_state, storage_writer=dcp.FileSystemWriter(folder, sync_files=True))

    def dcp_load(self, folder: Path) -> None:
        dcp.load(self.dcp_state, checkpoint_id=folder)


class Timings(defaultdict[str, list[float]]):
    @contextmanager
    def of(self, label: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self[label].append(time.perf_counter() - start)


def save(group: WorkerGroup[Worker], store: CheckpointStore, timings: Timings) -> Path:
    with timings.of("save"):
        with timings.of("stall"):
            jobs = store.begin({"step": 1}, group.call(Worker.prepare))
            group.call_each(Worker.save, [(job,) for job in jobs])
        store.wait()
    return store.folder / "step-000001"


def reserve(group: WorkerGroup[Worker], store: CheckpointStore) -> None:
    """As a run does ahead of its first save. It trains meanwhile, where this waits."""
    start = time.perf_counter()
    group.call_each(Worker.reserve, [(share,) for share in store.shares(group.call(Worker.prepare))])
    asked = time.perf_counter()
    group.call(Worker.prepare)
    print(
        f"making the buffers stalls {asked - start:.3f} s, and takes {time.perf_counter() - asked:.3f} s more"
    )


def measure_once(group: WorkerGroup[Worker], folder: Path, timings: Timings) -> None:
    with timings.of("one memory copy"):
        group.call(Worker.copy)
    store = CheckpointStore(folder / "flex", CheckpointConfig(), {})
    saved = save(group, store, timings)
    with timings.of("DCP save"):
        group.call(Worker.dcp_save, folder / "dcp")
    with timings.of("load"):
        group.call(Worker.load, saved)
    with timings.of("DCP load"):
        group.call(Worker.dcp_load, folder / "dcp")
    with timings.of("a resume"):
        store.newest()
        group.call(Worker.load, saved)
    shutil.rmtree(folder)


def report_times(timings: Timings) -> None:
    """The first round is a warm-up, but its stall is shown: that is a run's first save."""
    median = {label: statistics.median(seconds[1:]) for label, seconds in timings.items()}
    median["stall of a run's first save"] = timings["stall"][0]
    for ours, baseline in [
        ("stall", "one memory copy"),
        ("stall of a run's first save", "one memory copy"),
        ("save", "DCP save"),
        ("load", "DCP load"),
        ("a resume", "DCP load"),
    ]:
        ratio = median[ours] / median[baseline]
        print(f"{ours:<30}{median[ours]:7.3f} s {ratio:6.2f}x {baseline} ({median[baseline]:.3f} s)")


def report_reads(group: WorkerGroup[Worker], folder: Path) -> None:
    store = CheckpointStore(folder, CheckpointConfig(), {})
    saved, start = save(group, store, Timings(list)), bytes_read()
    store.newest()
    controller, before = bytes_read() - start, group.call(Worker.bytes_read)
    group.call(Worker.load, saved)
    most = max(b - a for a, b in zip(before, group.call(Worker.bytes_read), strict=True))
    size = sum(path.stat().st_size for path in saved.iterdir())
    print(
        f"of {size / 1e6:.1f} MB, a resume reads {controller / 1e6:.1f} on the controller, {most / 1e6:.1f} on a rank"
    )
    shutil.rmtree(folder)


def report_sizes(group: WorkerGroup[Worker], folder: Path) -> None:
    sizes = {}
    for quantize in ("none", "int8", "int4"):
        timings = Timings(list)
        saved = save(group, CheckpointStore(folder, CheckpointConfig(quantize=quantize), {}), timings)
        with timings.of("load"):
            group.call(Worker.load, saved)
        sizes[quantize] = sum(path.stat().st_size for path in saved.iterdir())
        print(
            f"quantize={quantize}  {sizes[quantize] / 1e6:7.1f} MB {sizes[quantize] / sizes['none']:7.1%}  "
            f"save {timings['save'][0]:.2f} s, load {timings['load'][0]:.2f} s"
        )
        shutil.rmtree(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--ranks", type=int, default=1, choices=[1, 2, 3, 4, 6, 8])
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--folder", default=".", help="on the disk to measure")
    args = parser.parse_args()
    timings = Timings(list)
    with (
        tempfile.TemporaryDirectory(dir=args.folder) as folder,
        open_cluster(ClusterConfig(), "cpu", args.ranks).start(Worker, range(args.ranks)) as group,
    ):
        scratch = Path(folder).absolute() / "checkpoints"
        reserve(group, CheckpointStore(scratch, CheckpointConfig(), {}))
        for _ in range(1 + args.repeats):
            measure_once(group, scratch, timings)
        print(f"{args.ranks} rank(s), median of {args.repeats}")
        report_times(timings)
        report_reads(group, scratch)
        report_sizes(group, scratch)


if __name__ == "__main__":
    main()
