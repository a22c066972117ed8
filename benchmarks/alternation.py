"""Scripts that take turns on the same cores, so that a machine whose speed swings slows them all alike.

The scripts start up one after another. From then on one runs at a time, and the others' processes are stopped.
Turns go round in proportion to the times that the scripts are expected to take, so a quick one's are spread over
a slow one's whole run. In each script `time.perf_counter` stands still between its turns, so whatever is timed
with it, by the script or by a library, is charged for those turns only.
"""

import mmap
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil
from measure import POLL_S, Script

TURN_S = 2.0  # filling the CPU's caches again takes a few milliseconds
_SHARED_FILE = "BENCHMARK_CLOCK"
_STOPPED_S, _IS_READY = range(2)  # the numbers in that file


@dataclass(frozen=True)
class Entrant:
    arguments: list[str]  # of a `Script` that calls `join` or `join_at_first_forward`
    expected: float  # its time, in any unit that the others share
    environment: dict[str, str] = field(default_factory=dict)
    notes_memory: bool = True  # which takes a tenth of a core, for a script with hundreds of processes


def join() -> Callable[[], None]:
    """In a script: stops its clock between turns. Returns what to call when it has started up."""
    shared, wall_clock = _numbers(Path(os.environ[_SHARED_FILE])), time.perf_counter

    def own_clock() -> float:
        while True:
            stopped_s, now = shared[_STOPPED_S], wall_clock()
            if stopped_s == shared[_STOPPED_S]:  # or else a turn ended between the two readings
                return now - stopped_s

    def ready() -> None:
        shared[_IS_READY] = 1

    time.perf_counter = own_clock
    return ready


def join_at_first_forward() -> None:
    """For a script whose start-up ends inside a library's call."""
    ready = join()
    import torch

    def once(*_: Any) -> None:
        hook.remove()
        ready()

    hook = torch.nn.modules.module.register_module_forward_pre_hook(once)


def _numbers(path: Path) -> Any:
    with path.open("r+b") as file:
        return memoryview(mmap.mmap(file.fileno(), 0)).cast("d")


def _send(number: int, processes: Iterable[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


class _Side(Script):
    def __init__(self, entrant: Entrant, folder: Path) -> None:
        (path := folder / "clock").write_bytes(bytes(16))
        self._shared, self._stopped, self._stopped_at = _numbers(path), [], 0.0
        self._expected, self.progress = entrant.expected, 0.0
        self._wait = self.runs_for if entrant.notes_memory else self.waits_for
        environment = os.environ | entrant.environment | {_SHARED_FILE: str(path), "TMPDIR": str(folder)}
        # Should this process be killed, the kernel hangs up on a stopped process group that it leaves behind.
        super().__init__(
            entrant.arguments, folder, env=environment, stdin=subprocess.DEVNULL, process_group=0
        )

    def start_up(self) -> None:
        while self.runs_for(POLL_S / 4) and not self._shared[_IS_READY]:
            pass
        self._stop()

    def take_turn(self, seconds: float) -> bool:
        """False once the script has ended."""
        self._shared[_STOPPED_S] += time.perf_counter() - self._stopped_at
        _send(signal.SIGCONT, reversed(self._stopped))  # so that no parent finds its child stopped
        polls = max(1, round(seconds / POLL_S))
        is_running = all(self._wait(seconds / polls) for _ in range(polls))
        self._stopped, self.progress = [], self.progress + 1 / self._expected
        self._stop()
        return is_running

    def _stop(self) -> None:
        while fresh := [each for each in self.tree() if each not in self._stopped]:  # some may fork meanwhile
            is_first = not self._stopped
            self._stopped += fresh
            _send(signal.SIGSTOP, fresh)
            if is_first:
                self._stopped_at = time.perf_counter()

    def end(self) -> None:
        self._stop()
        _send(signal.SIGKILL, self._stopped)
        self.process.wait()


def alternate(entrants: dict[str, Entrant], turn_s: float = TURN_S) -> dict[str, dict[str, Any]]:
    """Each script's result, with `ended_s`: when it ended, from the first turn. No process outlasts the call."""
    with ExitStack() as stack:
        before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
        stack.callback(signal.signal, signal.SIGTERM, before)
        running, results = {}, {}
        for name, entrant in entrants.items():
            side = running[name] = _Side(entrant, Path(stack.enter_context(tempfile.TemporaryDirectory())))
            stack.callback(side.end)
            side.start_up()
            if side.process.returncode:
                side.result()  # raises, with its errors
        started = time.perf_counter()
        while running:
            name = min(running, key=lambda each: running[each].progress)
            if not running[name].take_turn(turn_s):
                results[name] = running.pop(name).result() | {"ended_s": time.perf_counter() - started}
        return {name: results[name] for name in entrants}
