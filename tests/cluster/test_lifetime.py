"""Ranks outlast stop signals, and never outlast their controller."""

import os
import signal
import subprocess
import sys

import psutil

from syncline.stopping import STOP_SIGNALS
from tests.cluster.sides import alive, processes, sum_of_ranks, survivors, trainer_side
from tests.groups import start_group

SCRIPT = """
import os, re, subprocess, sys, time
import torch, torch.distributed as dist
from tests.groups import start_group

def hang(rank):
    if rank.index == 0:
        subprocess.run(["sh", "-c", "sleep 600 &"], start_new_session=True)  # a daemon
    dist.barrier()
    if rank.index == 0:
        print("hanging")
        dist.recv(torch.zeros(1), 1)
    re.match("(a+)+b", "a" * 99)  # never lets go of the interpreter

print("main", flush=True)
while True:
    try:
        start_group(lambda rank: rank, 2, "cpu").call(hang)
    except (KeyboardInterrupt, Exception) as error:
        print(type(error).__name__, flush=True)
"""


def test_busy_ranks_end_on_ctrl_c_or_with_their_supervisor_and_at_last_with_their_controller(tmp_path):
    """The controller's script comes from stdin, and has no `__main__` guard."""
    environment = {**os.environ, "TMPDIR": str(tmp_path)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with psutil.Popen([sys.executable, "-"], text=True, env=environment, **pipes) as controller:

        def hanging_family():
            assert controller.stdout.readline() == "hanging\n"
            [supervisor] = controller.children()
            below = list(filter(alive, supervisor.children(recursive=True)))
            assert len(below) == 5  # two ranks, their reapers, and the daemon of one
            return supervisor, below

        try:
            controller.stdin.write(SCRIPT)
            controller.stdin.close()
            assert controller.stdout.readline() == "main\n"
            first, below = hanging_family()
            controller.send_signal(signal.SIGINT)
            assert controller.stdout.readline() == "KeyboardInterrupt\n" and not survivors(below)
            supervisor, below = hanging_family()
            assert supervisor == first
            supervisor.kill()
            assert controller.stdout.readline() == "WorkerLost\n" and not survivors(below)
            supervisor, below = hanging_family()
        finally:
            controller.kill()
    assert not survivors([supervisor, *below])
    assert not list(tmp_path.glob("syncline-*"))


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
