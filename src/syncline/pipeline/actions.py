"""From a dry run to what each rank does, in an order that both ends of every transfer agree on.

All of a step's transfers are put in one order, and each rank posts its own in that order. The earliest
unfinished transfer is then always next in line at both of its ends, so nothing deadlocks, even if a
send waits for its receive and all of a rank's transfers share one queue, as they can on NCCL.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from syncline.pipeline.graph import Firing, Graph, Task


@dataclass(frozen=True, slots=True)
class Send:
    """Start sending what `producer` returned to rank `peer`."""

    producer: Task
    peer: int


@dataclass(frozen=True, slots=True)
class Receive:
    """Start receiving from rank `peer` what `producer` returned. `consumer` waits for it."""

    producer: Task
    consumer: Task
    peer: int


Action = Task | Send | Receive


def order_actions(graph: Graph, firings: dict[Task, Firing]) -> tuple[tuple[Action, ...], ...]:
    """Each rank's tasks in firing order, with a send and a receive where each tensor is made."""
    timed: defaultdict[int, list[tuple[int, Action]]] = defaultdict(list)
    links = [link for edge in graph.edges if edge.carries_tensors for link in edge.links]
    for producer, consumer in links:
        source, _, made = firings[producer]
        target = firings[consumer].rank
        timed[source].append((made, Send(producer, target)))
        timed[target].append((made, Receive(producer, consumer, source)))
    for task, firing in firings.items():
        timed[firing.rank].append((firing.start, task))
    # The sort is stable: within a tick, transfers come before tasks, and in the same order on all ranks.
    return tuple(
        _receive_early(action for _, action in sorted(timed[rank], key=lambda entry: entry[0]))
        for rank in sorted(timed)
    )


def _receive_early(actions: Iterable[Action]) -> tuple[Action, ...]:
    """Move each receive ahead of the task before it, so that they overlap, but never ahead of a send."""
    moved: list[Action] = []
    for action in actions:
        if isinstance(action, Receive) and moved and isinstance(moved[-1], Task):
            moved.insert(-1, action)
        else:
            moved.append(action)
    return tuple(moved)
