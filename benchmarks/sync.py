"""Weight sync on CPU processes, against a bare transfer of the same bytes and against gather-then-broadcast.

python benchmarks/sync.py --trainer-tp 2 --sampler-tp 3 [--colocated] [--dtype bfloat16]

The shards are those of the real model, filled with random numbers, so only its config is downloaded.
Target: with validation, at most 3x the bare transfer.
"""

import argparse
import statistics
import time
import zlib
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psutil
import torch
import torch.distributed as dist

from syncline.cluster.group import Rank, WorkerGroup
from syncline.cluster.start import open_cluster
from syncline.config.cluster import ClusterConfig
from syncline.config.inputs import ModelConfig
from syncline.models.decoder import Decoder
from syncline.models.finding import find_model
from syncline.models.spec import ModelSpec
from syncline.parallel.mesh import Layout, make_mesh
from syncline.shards.box import Box, Shard
from syncline.shards.planner import plan
from syncline.sync.weights import WeightSync

MB = 2**20


def rank_decoder(spec: ModelSpec, layout: Layout, index: int, dtype: torch.dtype) -> Decoder:
    decoder = Decoder(spec, make_mesh(layout, index, connect=False), dtype)
    decoder.allocate(torch.device("cpu"), dtype)
    return decoder


def trainer_shards(decoder: Decoder) -> list[Shard]:
    """What a rank answers for: its rows, as stage 3 splits them, of the part that its tp rank owns."""
    shards = []
    for shard in decoder.shards():
        box = shard.spec.box
        share = decoder.mesh.shard.share(box.shape[0])
        rows = box.along(0, range(box.start[0] + share.start, box.start[0] + share.stop))
        if (owned := decoder.placements[shard.spec.name][0].owned.intersect(rows)) is not None:
            shards.append(shard.narrow(owned))
    return shards


def fill(shard: Shard) -> None:
    """Random values that replicas agree on, made with no temporary that could hide a later allocation."""
    generator = torch.Generator().manual_seed(zlib.crc32(shard.spec.name.encode()))
    shard.tensor.fill_(1)
    for dim, (size, start, stop) in enumerate(zip(shard.spec.shape, *shard.spec.box, strict=True)):
        shard.tensor.movedim(dim, -1).mul_(torch.randn(size, generator=generator)[start:stop])


class Bench:
    """One rank. Every rank must call each method."""

    def __init__(self, rank: Rank, spec: ModelSpec, options: argparse.Namespace) -> None:
        self.rank, self.dtype = rank, getattr(torch, options.dtype)
        self.bucket_bytes = int(options.bucket_mb * MB)
        trainer, sampler = layouts(options)
        first_sampler = 0 if options.colocated else trainer.ranks
        self.sources, self.targets = [], []
        if rank.index < trainer.ranks:
            self.sources = trainer_shards(rank_decoder(spec, trainer, rank.index, torch.float32))
        if 0 <= rank.index - first_sampler < sampler.ranks:
            self.targets = rank_decoder(spec, sampler, rank.index - first_sampler, self.dtype).shards()
        for shard in self.sources + self.targets:
            fill(shard)
        specs = [None] * rank.world_size
        dist.all_gather_object(specs, [[s.spec for s in side] for side in (self.sources, self.targets)])
        self.all_sources, self.all_targets = zip(*specs, strict=True)
        self.audience = dist.new_group(sorted({0, *range(first_sampler, first_sampler + sampler.ranks)}))

    def weight_sync(self, validate: bool) -> WeightSync:
        options = {"dtype": self.dtype, "device": self.rank.device, "bucket_bytes": self.bucket_bytes}
        return WeightSync(self.sources, self.targets, validate=validate, **options)

    def first_sync(self) -> tuple[int, int, int]:
        """Bytes of this rank's sampler shards, bytes received, and the peak growth of resident memory."""
        process = psutil.Process()
        before = peak = process.memory_info().rss
        self.checked = self.weight_sync(validate=True)
        with ThreadPoolExecutor(1) as pool:
            received = pool.submit(self.checked.run, self.sources, self.targets)
            while not received.done():
                peak = max(peak, process.memory_info().rss)
                time.sleep(0.001)
        return sum(t.tensor.nbytes for t in self.targets), received.result(), peak - before

    def prepare_rivals(self) -> None:
        self.unchecked = self.weight_sync(validate=False)
        numel: Counter[tuple[int, int]] = Counter()
        for move in plan(self.all_sources, self.all_targets, same_holders=True):
            numel[move.source.holder, move.target.holder] += move.box.numel
        me = self.rank.index
        self.bare_messages = [
            (dist.isend, b, torch.ones(count, dtype=self.dtype))
            if a == me
            else (dist.irecv, a, torch.ones(count, dtype=self.dtype))
            for (a, b), count in numel.items()
            if a != b and me in (a, b)
        ]
        wholes = {s.name: s._replace(box=Box.whole(s.shape)) for specs in self.all_sources for s in specs}
        self.gathers = {spec: [] for spec in wholes.values()}
        order = list(self.gathers)
        for move in plan(self.all_sources, [order], same_holders=True):
            self.gathers[order[move.target.shard]].append(move)

    def bare_transfer(self) -> None:
        """One ready, contiguous message for each pair of ranks: no packing, cast, copy or check."""
        for work in [post(buffer, peer) for post, peer, buffer in self.bare_messages]:
            work.wait()

    def sync(self) -> None:
        self.unchecked.run(self.sources, self.targets)

    def sync_with_validation(self) -> None:
        self.checked.run(self.sources, self.targets)

    def gather_then_broadcast(self) -> None:
        """Rank 0 puts each tensor together and broadcasts it; samplers keep their part, unchecked."""
        me, targets = self.rank.index, {target.spec.name: target for target in self.targets}
        for spec, moves in self.gathers.items():
            whole = Shard(spec, torch.empty(spec.shape, dtype=self.dtype))
            for (holder, shard), _, box in moves:
                if me == holder == 0:
                    whole.view(box).copy_(self.sources[shard].view(box))
                elif me == holder:
                    dist.send(self.sources[shard].view(box).to(self.dtype).contiguous(), 0)
                elif me == 0:
                    dist.recv(part := whole.view(box).contiguous(), holder)
                    whole.view(box).copy_(part)
            if me == 0 or targets:
                dist.broadcast(whole.tensor, 0, group=self.audience)
            if target := targets.get(spec.name):
                target.tensor.copy_(whole.view(target.spec.box))

    def timed(self, method: str) -> tuple[float, float]:
        """Seconds on the clock and on the CPU."""
        dist.barrier()
        wall, cpu = time.perf_counter(), time.process_time()
        getattr(self, method)()
        dist.barrier()
        return time.perf_counter() - wall, time.process_time() - cpu


def layouts(options: argparse.Namespace) -> tuple[Layout, Layout]:
    return (
        Layout(shard=options.trainer_dp, tp=options.trainer_tp),
        Layout(replicate=options.sampler_dp, tp=options.sampler_tp),
    )


def print_times(group: WorkerGroup[Bench], repeats: int) -> None:
    runs = {name: [] for name in ("bare_transfer", "sync", "sync_with_validation", "gather_then_broadcast")}
    for _ in range(repeats + 1):  # interleaved, so that a busy spell hits all alike; the first round warms up
        for name, times in runs.items():
            walls, cpus = zip(*group.call(Bench.timed, name), strict=True)
            times.append((max(walls), sum(cpus)))
    medians = {name: list(map(statistics.median, zip(*t[1:], strict=True))) for name, t in runs.items()}
    bare_wall, bare_cpu = medians["bare_transfer"]
    print(f"\n{f'median of {repeats}':24}  wall s  x bare   CPU s  x bare")
    for name, (wall, cpu) in medians.items():
        print(f"{name.replace('_', ' '):24}{wall:8.3f}{wall / bare_wall:8.2f}{cpu:8.3f}{cpu / bare_cpu:8.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    for name, default in {"trainer-dp": 1, "trainer-tp": 2, "sampler-dp": 1, "sampler-tp": 3}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--colocated", action="store_true", help="both sides start at rank 0")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32", help="the sampler's")
    parser.add_argument("--bucket-mb", type=float, default=64.0)
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    trainer, sampler = layouts(options)
    size = (max if options.colocated else sum)([trainer.ranks, sampler.ranks])
    if size < 2:
        parser.error("One rank sends nothing. Use a larger layout, or leave out --colocated.")
    spec = find_model(ModelConfig(path=options.model))
    print(f"{options.model}: trainer {trainer} to sampler {sampler} in {options.dtype}, on {size} ranks\n")
    preload = ["syncline.models.decoder", "syncline.sync.weights", type(spec.config).__module__]
    with open_cluster(ClusterConfig(), "cpu", size).start(
        lambda rank: Bench(rank, spec, options), range(size), preload
    ) as group:
        print("rank  shard MB  received MB  extra MB  extra buckets")
        for rank, (held, received, extra) in enumerate(group.call(Bench.first_sync)):
            buckets = extra / MB / options.bucket_mb
            print(f"{rank:4}{held / MB:10.1f}{received / MB:13.1f}{extra / MB:10.1f}{buckets:15.2f}")
        group.call(Bench.prepare_rivals)
        print_times(group, options.repeats)


if __name__ == "__main__":
    main()
