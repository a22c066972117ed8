"""A supervisor's children, with no torch. The functions without `test_` run in one."""

import os
import signal
import subprocess
import sys
import time
from contextlib import closing
from multiprocessing.shared_memory import SharedMemory

import psutil
import pytest

from syncline.processes.command import Command
from syncline.processes.deadline import POLL_S, Deadline
from syncline.processes.forkserver import ForkRequest
from syncline.processes.supervisor import Supervisor
from syncline.stopping import STOP_SIGNALS
from tests.rewards.kit import has_ended, start_strays


@pytest.fixture(scope="module")
def supervisor():
    with closing(Supervisor()) as supervisor:
        yield supervisor


def test_a_supervisor_outlasts_and_counts_stop_signals_from_its_first_moment():
    with closing(Supervisor()) as supervisor:
        for number in STOP_SIGNALS:
            supervisor.process.send_signal(number)
        with closing(supervisor.fork(ForkRequest.here("builtins:bool"))) as child:
            assert child.has_ended(60) and child.exit_code == 0
        assert supervisor.count_stop_signals() == len(STOP_SIGNALS)


def hold_things(channel):
    memory = SharedMemory(create=True, size=1)
    channel.send((memory.name, [os.getpid(), *start_strays()]))
    time.sleep(600)


@pytest.mark.parametrize("number", [signal.SIGCONT, signal.SIGSTOP, signal.SIGKILL])
def test_a_child_leaves_no_process_and_no_shared_memory_whatever_befalls_its_reaper(supervisor, number):
    with closing(supervisor.fork(ForkRequest.here(f"{__name__}:hold_things"))) as child:
        memory, pids = child.channel.recv()
        psutil.Process(pids[0]).parent().send_signal(number)
    assert child.exit_code == -signal.SIGKILL and not any(map(psutil.pid_exists, pids))
    with pytest.raises(FileNotFoundError):
        SharedMemory(memory)


SCRIPT = """
import os, sys
from pathlib import Path
from syncline.processes.forkserver import ForkRequest
from syncline.processes.supervisor import shared_supervisor

for fd in map(int, sys.argv[2:]):
    os.close(fd)
supervisor = shared_supervisor("test", with_scratch=True)
printer = supervisor.fork(ForkRequest.here("builtins:print"))
assert printer.has_ended(60) and printer.exit_code == 0 and supervisor.count_stop_signals() == 0
Path(sys.argv[1]).write_text(f"{supervisor.process.pid} {supervisor.scratch}")
"""


@pytest.mark.parametrize("closed", ["", "012"])
def test_a_shared_supervisor_needs_no_standard_stream_and_ends_with_the_program(tmp_path, closed):
    subprocess.run([sys.executable, "-c", SCRIPT, tmp_path / "notes", *closed], check=True, timeout=60)
    pid, scratch = (tmp_path / "notes").read_text().split(" ", 1)
    assert has_ended(int(pid)) and not os.path.exists(scratch)


@pytest.mark.parametrize(
    ("arguments", "status", "output"),
    [(["sh", "-c", "kill $$; echo $WORD; exit 3"], 3, "alive\n"), (["/missing"], 126, "/missing")],
)
def test_a_commands_status_and_output_are_kept_until_it_is_closed(tmp_path, arguments, status, output):
    with closing(Command(tmp_path, arguments, {**os.environ, "WORD": "alive"})) as command:
        while command.exit_status() is None:
            time.sleep(0.01)
        assert command.exit_status() == status and output in command.output()
    assert not tmp_path.exists()


def test_time_in_suspension_hardly_counts_against_a_deadline(monkeypatch):
    now, waited_s = 0.0, 0.0
    monkeypatch.setattr(time, "monotonic", lambda: now)
    for look, wait_s in enumerate(Deadline(1)):
        now += 3600 if look == 3 else wait_s
        waited_s += wait_s
    assert waited_s == pytest.approx(1 - POLL_S)
