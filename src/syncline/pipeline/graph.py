"""A step as a graph of small actors, and the dry run that passes their messages without tensors."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from syncline.errors import RunError

# No graph has `optimize`: it is a call of its own, which timelines show beside the tasks.
Kind = Literal["forward", "backward", "weight_gradient", "reduce_gradients", "optimize"]


class Task(NamedTuple):
    """One call of a stage's work. A once-a-step task has its rank as `stage`, and micro-batch 0."""

    kind: Kind
    stage: int
    micro_batch: int = 0

    @property
    def once_a_step(self) -> bool:
        return self.kind in ("reduce_gradients", "optimize")

    def __str__(self) -> str:
        if self.once_a_step:
            return f"{self.kind} on rank {self.stage}"
        return f"{self.kind} of micro-batch {self.micro_batch} on stage {self.stage}"


@dataclass(frozen=True)
class Node:
    """An actor that fires its tasks in order. Each keeps the rank busy for `ticks`."""

    rank: int
    tasks: Sequence[Task]
    ticks: int


@dataclass(frozen=True, eq=False)
class Edge:
    """Each link is (producer, consumer). A producer takes one of `capacity` slots; its consumer frees it."""

    links: Sequence[tuple[Task, Task]]
    capacity: int | None = None
    carries_tensors: bool = False


@dataclass
class Graph:
    """When several nodes of one rank could fire, the first in `nodes` does."""

    nodes: list[Node] = field(default_factory=list)
    edges: list[Edge] = field(default_factory=list)

    def connect(
        self,
        producers: Iterable[Task],
        consumers: Iterable[Task],
        capacity: int | None = None,
        *,
        carries_tensors: bool = False,
    ) -> None:
        self.edges.append(Edge(list(zip(producers, consumers, strict=True)), capacity, carries_tensors))


class Firing(NamedTuple):
    """Where and when the dry run ran a task, in ticks."""

    rank: int
    start: int
    end: int


class _Mailboxes:
    """The "ready" and "slot free" messages that the nodes have sent each other so far."""

    def __init__(self, edges: Iterable[Edge]) -> None:
        self._missing_inputs: Counter[Task] = Counter()
        self._consumers: defaultdict[Task, list[Task]] = defaultdict(list)
        self._free_slots: dict[Edge, int] = {}
        self._takes: defaultdict[Task, list[Edge]] = defaultdict(list)
        self._frees: defaultdict[Task, list[Edge]] = defaultdict(list)
        for edge in edges:
            for producer, consumer in edge.links:
                self._missing_inputs[consumer] += 1
                self._consumers[producer].append(consumer)
                if edge.capacity is not None:
                    self._free_slots[edge] = edge.capacity
                    self._takes[producer].append(edge)
                    self._frees[consumer].append(edge)

    def can_fire(self, task: Task) -> bool:
        return not self._missing_inputs.get(task) and all(self._free_slots[e] for e in self._takes[task])

    def lacks(self, task: Task) -> str:
        return "an input" if self._missing_inputs[task] else "a free slot"

    def start(self, task: Task) -> None:
        for edge in self._takes[task]:
            self._free_slots[edge] -= 1

    def finish(self, task: Task) -> None:
        for consumer in self._consumers[task]:
            self._missing_inputs[consumer] -= 1
        for edge in self._frees[task]:
            self._free_slots[edge] += 1


def dry_run(graph: Graph) -> dict[Task, Firing]:
    """Fire every task as early as it can, one at a time on each rank. The result is in firing order."""
    mail = _Mailboxes(graph.edges)
    queues: defaultdict[int, list[tuple[list[Task], int]]] = defaultdict(list)
    for node in graph.nodes:
        queues[node.rank].append((list(reversed(node.tasks)), node.ticks))
    firings: dict[Task, Firing] = {}
    running: list[tuple[int, int, Task]] = []  # a heap of (end, rank, task)
    idle, now = set(queues), 0
    while True:
        for rank in sorted(idle):
            for tasks, ticks in queues[rank]:
                if tasks and mail.can_fire(tasks[-1]):
                    task = tasks.pop()
                    mail.start(task)
                    firings[task] = Firing(rank, now, now + ticks)
                    heapq.heappush(running, (now + ticks, rank, task))
                    idle.remove(rank)
                    break
        if not running:
            break
        now = running[0][0]
        while running and running[0][0] == now:
            _, rank, task = heapq.heappop(running)
            mail.finish(task)
            idle.add(rank)
    if stuck := [tasks[-1] for nodes in queues.values() for tasks, _ in nodes if tasks]:
        waits = "; ".join(f"{task} waits for {mail.lacks(task)}" for task in stuck[:4])
        raise RunError(f"The pipeline's task graph deadlocks: {waits}.")
    return firings
