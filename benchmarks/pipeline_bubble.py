"""The idle share of each pipeline schedule, on real processes whose stages sleep instead of computing.

    python benchmarks/pipeline_bubble.py [--ranks 4] [--micro-batches 8] [--task-ms 50] [--timelines DIR]

Forward, input gradient and weight gradient take equally long. Exits 1 if 1F1B is more than 3 points
from (p-1)/(m+p-1), or if zero_bubble does not halve 1F1B's idle share where the dry run says it should.
"""

import argparse
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

from syncline.cluster.group import Rank, WorkerGroup
from syncline.cluster.start import open_cluster
from syncline.config.cluster import ClusterConfig
from syncline.config.trainer import PipelineConfig
from syncline.pipeline.executor import execute
from syncline.pipeline.graph import Task
from syncline.pipeline.schedules import make_schedule, resolve_chunks
from syncline.pipeline.timeline import Event, write_timeline


@dataclass
class SleepingStages:
    last_stage: int
    task_s: float
    splits_backward: bool

    def forward(self, stage: int, micro_batch: int, inputs: Tensor | None) -> Tensor | None:
        time.sleep(self.task_s)
        return None if stage == self.last_stage else self.buffer(micro_batch)

    def backward(self, stage: int, micro_batch: int, grad: Tensor | None) -> Tensor | None:
        time.sleep(self.task_s if self.splits_backward else 2 * self.task_s)
        return None if stage == 0 else self.buffer(micro_batch)

    def weight_gradient(self, stage: int, micro_batch: int) -> None:
        time.sleep(self.task_s)

    def reduce_gradients(self) -> None:
        """There are no weights."""

    def buffer(self, producer: Task) -> Tensor:
        return torch.empty(64, 576)


def run_step(rank: Rank, config: PipelineConfig, micro_batches: int, task_s: float) -> list[Event]:
    chunks = resolve_chunks(config, rank.world_size)
    schedule = make_schedule(config, rank.world_size, micro_batches)
    work = SleepingStages(rank.world_size * chunks - 1, task_s / chunks, schedule.splits_backward)
    dist.barrier()
    return execute(schedule, work, rank.index, dist.group.WORLD, trace=True)


def step_time(events_by_rank: list[list[Event]]) -> float:
    return max(own[-1].end_s for own in events_by_rank) - min(own[0].start_s for own in events_by_rank)


def measure(group: WorkerGroup[Rank], config: PipelineConfig, args: argparse.Namespace) -> float:
    """Print the row of the median step, and return its idle share."""
    steps = [group.call(run_step, config, args.micro_batches, args.task_ms / 1000) for _ in range(args.steps)]
    median = sorted(steps, key=step_time)[len(steps) // 2]
    busy_s = sum(event.end_s - event.start_s for events in median for event in events)
    idle = 1 - busy_s / (args.ranks * step_time(median))
    schedule = make_schedule(config, args.ranks, args.micro_batches)
    print(
        f"| {config.schedule} | {step_time(median):.3f} | {idle:.1%} | {schedule.bubble:.1%} "
        f"| {max(schedule.peak_slots)} |"
    )
    if args.timelines:
        write_timeline(args.timelines / f"{config.schedule}.json", median)
    return idle


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--micro-batches", type=int, default=8)
    parser.add_argument("--task-ms", type=float, default=50.0, help="one forward through a rank's layers")
    parser.add_argument("--steps", type=int, default=3, help="steps for each schedule; the median is shown")
    parser.add_argument("--timelines", type=Path, help="a folder for each schedule's Perfetto timeline")
    args = parser.parse_args()
    if args.ranks < 2 or min(args.micro_batches, args.steps, args.task_ms) <= 0:
        parser.error("Use 2 or more ranks, and values above 0 for the rest.")

    names = ("gpipe", "1f1b", "interleaved", "zero_bubble")
    configs = {name: PipelineConfig(schedule=name) for name in names}
    print("| Schedule | Step (s) | Idle | Idle in the dry run | Peak slots |\n|---|---|---|---|---|")
    with open_cluster(ClusterConfig(), "cpu", args.ranks).start(
        lambda rank: rank, range(args.ranks)
    ) as group:
        idle = {name: measure(group, config, args) for name, config in configs.items()}

    ideal = (args.ranks - 1) / (args.micro_batches + args.ranks - 1)
    gap, ratio = idle["1f1b"] - ideal, idle["zero_bubble"] / idle["1f1b"]
    print(f"\n1f1b is {100 * gap:+.1f} points from (p-1)/(m+p-1) = {ideal:.1%}.")
    print(f"zero_bubble has {ratio:.2f} of 1f1b's idle share.")
    should_halve = make_schedule(configs["zero_bubble"], args.ranks, args.micro_batches).bubble < ideal / 2
    return int(abs(gap) > 0.03 or (should_halve and ratio > 0.5))


if __name__ == "__main__":
    sys.exit(main())
