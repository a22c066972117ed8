import subprocess
import sys

import pytest

from syncline.errors import RunError
from syncline.pipeline.graph import Graph, Node, Task, dry_run

MAKE = [Task("forward", 0, index) for index in range(3)]
USE = [Task("forward", 1, index) for index in range(3)]


@pytest.mark.parametrize(("capacity", "starts"), [(1, [0, 6, 12]), (2, [0, 1, 6]), (None, [0, 1, 2])])
def test_a_fast_producer_waits_for_a_free_slot(capacity, starts):
    graph = Graph([Node(0, MAKE, ticks=1), Node(1, USE, ticks=5)])
    graph.connect(MAKE, USE, capacity)
    firings = dry_run(graph)
    assert [firings[task].start for task in MAKE] == starts


def test_a_rank_runs_one_task_at_a_time_and_its_first_node_first():
    firings = dry_run(Graph([Node(0, USE, ticks=2), Node(0, MAKE, ticks=1)]))
    assert [firings[task].start for task in USE + MAKE] == [0, 2, 4, 6, 7, 8]


def test_a_cycle_is_rejected():
    graph = Graph([Node(0, MAKE, 1), Node(1, USE, 1)])
    graph.connect(MAKE, USE)
    graph.connect(USE, MAKE)
    with pytest.raises(RunError, match="deadlocks: forward of micro-batch 0 on stage 0 waits for an input"):
        dry_run(graph)


def test_an_edge_too_small_for_its_consumers_order_is_rejected():
    graph = Graph([Node(0, MAKE, 1), Node(1, USE[::-1], 1)])
    graph.connect(MAKE, USE, capacity=2)
    with pytest.raises(RunError, match="micro-batch 2 on stage 0 waits for a free slot"):
        dry_run(graph)


def test_planning_imports_no_torch():
    code = (
        "import sys, syncline.pipeline.schedules, syncline.pipeline.timeline; print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"
