"""The four schedules, each declared as a task graph. Stage s lives on rank s % ranks.

A slot is one micro-batch's activations in one stage (one chunk of a rank's layers). It is taken by the
forward and freed by the backward or, where the backward is split, by the weight gradient.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import accumulate, pairwise

from syncline.config.trainer import PipelineConfig
from syncline.errors import InputError
from syncline.pipeline.actions import Action, order_actions
from syncline.pipeline.graph import Graph, Kind, Node, Task, dry_run


@dataclass(frozen=True)
class Schedule:
    """One step. Schedules are cached and shared, so don't change `peak_slots`."""

    actions: tuple[tuple[Action, ...], ...] = field(repr=False)  # by rank
    bubble: float  # idle share, if forward, input gradient and weight gradient take equally long
    peak_slots: list[int]  # by rank; all 0 if forward-only
    splits_backward: bool


@dataclass(frozen=True)
class _Shape:
    ranks: int
    chunks: int
    micro_batches: int
    slots: int

    def rounds(self) -> list[range]:
        """The micro-batches that go through one chunk together, before any of them enters the next."""
        if self.chunks == 1:
            return [range(self.micro_batches)]
        # A round shorter than the ranks leaves them idle, so a remainder is spread over the other
        # rounds, as far as the slots allow: see `_interleaved` for what a round needs.
        longest = max(self.slots // self.chunks, (self.slots - self.ranks) // (self.chunks - 1))
        count = max(self.micro_batches // self.ranks, -(-self.micro_batches // longest))
        size, longer = divmod(self.micro_batches, count)
        ends = accumulate((size + (index < longer) for index in range(count)), initial=0)
        return [range(start, end) for start, end in pairwise(ends)]

    def tasks(self, kind: Kind, rank: int) -> list[Task]:
        """A rank's tasks of one kind, in the order that it runs them."""
        stages = range(rank, self.ranks * self.chunks, self.ranks)
        order = stages if kind == "forward" else stages[::-1]
        return [Task(kind, stage, index) for batch in self.rounds() for stage in order for index in batch]


def _flow(shape: _Shape, ticks: dict[Kind, int]) -> Graph:
    """A node for each rank and kind, most urgent kind first, and the tensors that pass between stages."""
    graph = Graph()
    graph.nodes += [
        Node(rank, shape.tasks(kind, rank), ticks[kind]) for rank in range(shape.ranks) for kind in ticks
    ]
    stages = range(shape.ranks * shape.chunks)
    paths: dict[Kind, range] = {"forward": stages, "backward": stages[::-1]}
    for kind, path in paths.items():
        if kind in ticks:
            tasks = [[Task(kind, stage, index) for index in range(shape.micro_batches)] for stage in path]
            for producers, consumers in pairwise(tasks):
                graph.connect(producers, consumers, carries_tensors=True)
    return graph


def _hold(graph: Graph, shape: _Shape, first: Kind, then: Kind, capacity: Callable[[int], int]) -> None:
    """`then` follows `first` for each stage and micro-batch; a rank has `capacity(rank)` in between."""
    for rank in range(shape.ranks):
        producers = shape.tasks(first, rank)
        consumers = [Task(then, task.stage, task.micro_batch) for task in producers]
        graph.connect(producers, consumers, min(capacity(rank), shape.slots))


def _gpipe(shape: _Shape) -> Graph:
    """All forwards, then all backwards, in waves of as many micro-batches as there are slots."""
    graph = _flow(shape, {"forward": 1, "backward": 2})
    _hold(graph, shape, "forward", "backward", lambda rank: shape.slots)
    for rank in range(shape.ranks):
        forwards, backwards = shape.tasks("forward", rank), shape.tasks("backward", rank)
        turns: list[Task] = []
        for start in range(0, shape.micro_batches, shape.slots):
            turns += forwards[start : start + shape.slots] + backwards[start : start + shape.slots]
        graph.connect(turns[:-1], turns[1:])
    return graph


def _one_forward_one_backward(shape: _Shape) -> Graph:
    """A stage may be as many forwards ahead as there are stages from it to the end."""
    graph = _flow(shape, {"forward": 1, "backward": 2})
    _hold(graph, shape, "forward", "backward", lambda rank: shape.ranks - rank)
    return graph


def _interleaved(shape: _Shape) -> Graph:
    """1F1B in a rank's last chunk, while its other chunks each hold a whole round."""
    graph = _flow(shape, {"forward": 1, "backward": 2})
    earlier = (shape.chunks - 1) * len(shape.rounds()[0])
    _hold(graph, shape, "forward", "backward", lambda rank: earlier + shape.ranks - rank)
    return graph


def _zero_bubble(shape: _Shape) -> Graph:
    """1F1B whose weight gradients fill idle time. No rank holds more than 1F1B's first rank does."""
    graph = _flow(shape, {"forward": 1, "backward": 1, "weight_gradient": 1})
    _hold(graph, shape, "forward", "backward", lambda rank: shape.ranks - rank)
    _hold(graph, shape, "backward", "weight_gradient", lambda rank: shape.ranks)
    _hold(graph, shape, "forward", "weight_gradient", lambda rank: shape.ranks)
    return graph


_GRAPHS = {
    "gpipe": _gpipe,
    "1f1b": _one_forward_one_backward,
    "interleaved": _interleaved,
    "zero_bubble": _zero_bubble,
}


def _end_step(graph: Graph, shape: _Shape, last: Kind) -> None:
    """A rank reduces once its gradients are whole."""
    for rank in range(shape.ranks):
        graph.nodes.append(Node(rank, [reduction := Task("reduce_gradients", rank)], 0))
        graph.connect(shape.tasks(last, rank)[-1:], [reduction])


def resolve_chunks(config: PipelineConfig, ranks: int) -> int:
    """The model chunks on each of `ranks` pp ranks. What passes here works for any count of micro-batches."""
    key = "trainer.pipeline"
    if ranks == 1 and config.schedule in ("interleaved", "zero_bubble"):
        raise InputError(
            f"{key}.schedule={config.schedule} has no effect with trainer.pp=1, where no rank waits for "
            f"another. Set trainer.pp to 2 or more, or use {key}.schedule=1f1b."
        )
    if config.schedule != "interleaved":
        if config.chunks not in ("auto", 1):
            raise InputError(
                f"{key}.chunks={config.chunks} has no effect with {key}.schedule={config.schedule}. "
                f"Remove it, or use {key}.schedule=interleaved with trainer.pp of 2 or more."
            )
        return 1
    chunks = 2 if config.chunks == "auto" else config.chunks
    if chunks == 1:
        raise InputError(
            f"{key}.chunks=1 leaves {key}.schedule=interleaved nothing to interleave. "
            f"Use 2 or more, or {key}.schedule=1f1b."
        )
    if config.num_slots != "auto" and config.num_slots < chunks:
        raise InputError(
            f"{key}.num_slots={config.num_slots}, but a micro-batch takes a slot in each of a rank's "
            f"{chunks} chunks. Use {chunks} or more ({ranks * chunks} keep every rank busy), "
            f"or {key}.schedule=1f1b."
        )
    return chunks


@lru_cache(maxsize=64)
def make_schedule(
    config: PipelineConfig, ranks: int, micro_batches: int, *, forward_only: bool = False
) -> Schedule:
    """Dry-run one step. Every rank of a pp group must pass the same arguments."""
    if micro_batches < 1:
        raise ValueError(f"A step needs at least one micro-batch, not {micro_batches}.")
    chunks = resolve_chunks(config, ranks)
    uncapped = forward_only or config.num_slots == "auto"
    slots = chunks * micro_batches if uncapped else int(config.num_slots)
    shape = _Shape(ranks, chunks, micro_batches, slots)
    graph = _flow(shape, {"forward": 1}) if forward_only else _GRAPHS[config.schedule](shape)
    splits_backward = any(node.tasks[0].kind == "weight_gradient" for node in graph.nodes)
    last: Kind = "weight_gradient" if splits_backward else "backward"
    if not forward_only:
        _end_step(graph, shape, last)
    firings = dry_run(graph)
    held, peak_slots = [0] * ranks, [0] * ranks
    if not forward_only:
        for task, (rank, _, _) in firings.items():
            held[rank] += (task.kind == "forward") - (task.kind == last)
            peak_slots[rank] = max(peak_slots[rank], held[rank])
    busy = sum(firing.end - firing.start for firing in firings.values())
    bubble = 1 - busy / (ranks * max(firing.end for firing in firings.values()))
    return Schedule(order_actions(graph, firings), bubble, peak_slots, splits_backward)
