"""Each test has a controller of its own, in a script with no `__main__` guard."""

import os
import signal
import subprocess
import sys
import time
from contextlib import closing, contextmanager

import psutil

from syncline.cluster.start import start_group
from syncline.processes.supervisor import Supervisor
from syncline.stopping import STOP_SIGNALS
from tests.cluster.sides import alive, processes, sum_of_ranks, trainer_side

SCRIPT = """
import os, re, subprocess, sys, time
import torch, torch.distributed as dist
from syncline.cluster.start import start_group

def hang(rank):
    if rank.index == 0:
        subprocess.run(["sh", "-c", "sleep 600 &"], start_new_session=True)  # a daemon
    dist.barrier()
    if rank.index == 0:
        print("hanging")
        dist.recv(torch.zeros(1), 1)
    re.match("(a+)+b", "a" * 99)  # never lets go of the interpreter

print("main", flush=True)
group = start_group(lambda rank: rank, 2, "cpu")
try:
    group.call(hang)
except (KeyboardInterrupt, Exception) as error:
    print(type(error).__name__, flush=True)
    with start_group(lambda rank: rank.index, 2, "cpu") as group:
        print(group.call(lambda index: index), flush=True)
"""


@contextmanager
def hanging_controller(tmp_path, from_stdin=False):
    """Yields the controller and its supervisor. Afterwards no process and no scratch folder may be left."""
    script = tmp_path / "script.py"
    script.write_text(SCRIPT)
    with script.open() as text:
        controller = subprocess.Popen(
            [sys.executable, "-" if from_stdin else script],
            stdin=text,
            stdout=subprocess.PIPE,
            text=True,
            env={**os.environ, "TMPDIR": str(tmp_path)},
        )
    family = [psutil.Process(controller.pid)]
    try:
        assert [controller.stdout.readline() for _ in range(2)] == ["main\n", "hanging\n"]
        [server] = family[0].children()
        family += family[0].children(recursive=True)
        assert len(family) == 7  # with two ranks, their reapers, and the child of one
        yield controller, server
        deadline = time.monotonic() + 60
        while any(map(alive, family)) and time.monotonic() < deadline:
            time.sleep(0.05)
        assert not list(filter(alive, family))
        assert not list(tmp_path.glob("syncline-*"))
    finally:
        for process in filter(alive, family):
            process.kill()
        controller.stdout.close()
        controller.wait()


def test_nothing_is_left_when_the_controller_is_killed(tmp_path):
    with hanging_controller(tmp_path) as (controller, _):
        controller.kill()


def test_a_supervisor_outlasts_stop_signals_from_its_first_moment():
    with closing(Supervisor()) as supervisor:
        for number in STOP_SIGNALS:
            supervisor.process.send_signal(number)
        with closing(supervisor.fork("builtins:bool")) as child:
            assert child.has_ended(60) and child.exit_code == 0
        assert supervisor.count_stop_signals() == len(STOP_SIGNALS)


def test_ranks_outlast_stop_signals_and_lost_output_and_their_daemons_end_with_them():
    def lose_output(_):
        for fd, (reader, writer) in ((1, os.pipe()), (2, os.openpty())):
            os.dup2(writer, fd)
            os.close(reader)
        print("to a closed pipe", flush=True)
        print("to a closed terminal", file=sys.stderr, flush=True)
        started = subprocess.run(
            ["sh", "-c", "sleep 600 >/dev/null & echo $!"], stdout=subprocess.PIPE, start_new_session=True
        )
        return int(started.stdout)

    with start_group(trainer_side, 2, "cpu") as group:
        daemons = list(map(psutil.Process, group.call(lose_output)))
        for process in [each for rank in processes(group) for each in (rank, *rank.parents()[:2])]:
            for number in STOP_SIGNALS:
                process.send_signal(number)
        assert group.call(sum_of_ranks) == [3, 3]
        assert all(map(alive, daemons))
    assert not any(daemon.is_running() for daemon in daemons)


def test_ctrl_c_ends_busy_ranks_and_a_new_group_can_start(tmp_path):
    with hanging_controller(tmp_path, from_stdin=True) as (controller, _):
        controller.send_signal(signal.SIGINT)
        assert controller.communicate(timeout=120)[0] == "KeyboardInterrupt\n[0, 1]\n"


def test_a_killed_server_takes_its_ranks_along_and_is_replaced(tmp_path):
    with hanging_controller(tmp_path) as (controller, server):
        server.kill()
        assert controller.communicate(timeout=120)[0] == "WorkerLost\n[0, 1]\n"
