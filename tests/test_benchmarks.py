"""What the benchmarks' figures rest on. The times compared here keep their order on a machine of any speed."""

import importlib
import subprocess
import time
from pathlib import Path

import psutil
import pytest

BENCHMARKS = str(Path(__file__).parents[1] / "benchmarks")
SPINS = """
import json, time, alternation
alternation.join()()
started, cpu = time.perf_counter(), time.process_time()
while time.process_time() < cpu + 0.4:
    pass
print(json.dumps({"charged": time.perf_counter() - started}))
"""
HAS_A_CHILD = """
import subprocess, sys, alternation
child = subprocess.Popen(["sleep", "600"], start_new_session=True)
open(sys.argv[1], "w").write(str(child.pid))
alternation.join()()
child.wait()
"""
FAILS_ONCE_THAT_CHILD_IS_STOPPED = """
import sys, psutil, alternation
child = psutil.Process(int(open(sys.argv[1]).read()))
alternation.join()()
while child.status() != psutil.STATUS_STOPPED:
    pass
sys.exit("planted")
"""


@pytest.fixture
def load(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    monkeypatch.setenv("PYTHONPATH", BENCHMARKS)
    return importlib.import_module


def test_each_side_is_charged_for_all_of_its_own_turns_and_for_no_others(load):
    alternation, started = load("alternation"), time.perf_counter()
    results = alternation.alternate(dict.fromkeys("abc", alternation.Entrant(["-c", SPINS], 1)), turn_s=0.05)
    charged = [result["charged"] for result in results.values()]
    assert sum(charged) <= time.perf_counter() - started
    assert min(charged) > 0.3


def test_a_sides_children_are_stopped_with_it_and_end_when_another_side_fails(load, tmp_path):
    alternation, pid = load("alternation"), tmp_path / "pid"
    entrants = {
        script: alternation.Entrant(["-c", script, str(pid)], 1)
        for script in (HAS_A_CHILD, FAILS_ONCE_THAT_CHILD_IS_STOPPED)
    }
    with pytest.raises(subprocess.SubprocessError, match="failed:\nplanted"):
        alternation.alternate(entrants, turn_s=0.05)
    give_up = time.monotonic() + 60
    while is_alive(int(pid.read_text())):
        assert time.monotonic() < give_up
        time.sleep(0.01)


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_the_floor_is_the_one_worked_by_hand(load):
    floor = load("floor")
    sizes = floor.Sizes(body=100, head=10, queries=1, cached=2)
    samples = [
        {"step": 1, "prompt_ids": [1, 2], "completion_ids": ids, "advantage": advantage}
        for ids, advantage in [([3, 4, 5], 1), ([3, 6, 7], 0), ([8, 9], -1)]
    ]
    # Passes compute 1 and 12, then 123 and 128, then 1234 and 1236. The update leaves out 1236.
    operations = floor.floor_seconds(samples, sizes, floor.Rates(flops=1, bandwidth=float("inf")))
    assert operations == {"sample": 204 + 228 + 2 * 232 + 2 * 236, "update": 3 * (204 + 228 + 2 * 232 + 236)}
    # They read the keys and values of 2, 4 and 5 tokens: 128 has ended before the last.
    reads = floor.floor_seconds(samples, sizes, floor.Rates(flops=float("inf"), bandwidth=1))
    assert reads == {"sample": 4 * (3 * 110 + 2 * (2 + 4 + 5)), "update": 28 * 110}
