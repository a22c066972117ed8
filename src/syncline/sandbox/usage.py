"""The limits on a program, and what it has used of them, as /proc and its folder tell."""

import math
import os
import resource
import stat
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from syncline.processes.deadline import Deadline

MIB = 2**20
MOST_TASKS, MOST_FOLDERS, MOST_OPEN_FILES = 64, 500, 256
MOST_OUTPUT_BYTES, MOST_DISK_BYTES = 16 * MIB, 64 * MIB
LOOK_S = 0.02

_STACK_BYTES = 64 * MIB  # for programs that raise the recursion limit
_MOST_SLOWDOWN = 100  # on a busy machine
_BLOCK_BYTES = 4096  # what an empty file counts for
_TICKS_PER_S = os.sysconf("SC_CLK_TCK")


class Limits(NamedTuple):
    seconds: float
    memory_mb: float
    is_isolated: bool

    def impose(self) -> None:
        """On this process. They hold for each that it starts, where `Usage` adds all of them up."""
        for kind, most in {
            resource.RLIMIT_AS: int(self.memory_mb * MIB),
            resource.RLIMIT_STACK: _STACK_BYTES,
            resource.RLIMIT_FSIZE: MOST_DISK_BYTES,
            resource.RLIMIT_NOFILE: MOST_OPEN_FILES,
            resource.RLIMIT_CPU: math.ceil(self.seconds) + 1,  # should the server die
            resource.RLIMIT_CORE: 1,  # at 0, a crash reporter would still be handed the dump
        }.items():
            with suppress(ValueError):  # a lower limit holds already
                resource.setrlimit(kind, (most, most))


class Usage:
    """Of all this process's descendants.

    Time that they spend waiting for a core doesn't count, so that a busy machine changes no result. The process
    `test` has as much time again, so that its imports and its half of the copying aren't the program's cost.
    """

    def __init__(self, limits: Limits, folder: str, outputs: Sequence[int], test: int | None) -> None:
        self._limits, self._folder, self._outputs = limits, folder, outputs
        self._test = str(test)
        self._clock, self._elapsed_s = Deadline(math.inf), 0.0
        self._queued_s: dict[str, float] = {}  # by task
        self.ended_cpu_s = 0.0  # of those that were reaped here

    def exceeded(self) -> str | None:
        """The name of a limit."""
        self._elapsed_s += self._clock.advance()
        family, seconds = descendants(), self._limits.seconds
        if sum(map(len, family.values())) > MOST_TASKS:
            return "processes"
        cpu_s = {}
        for pid, tasks in family.items():
            cpu_s[pid] = sum(map(int, _read(f"{pid}/stat").rpartition(")")[2].split()[11:15])) / _TICKS_PER_S
            for task in tasks:
                if fields := _read(f"{pid}/task/{task}/schedstat").split():
                    self._queued_s[task] = int(fields[1]) / 1e9
        test_s = cpu_s.pop(self._test, 0)
        unhindered_s = self._elapsed_s - sum(self._queued_s.values()) - test_s
        program_s = self.ended_cpu_s + sum(cpu_s.values())
        if max(program_s, test_s, unhindered_s, self._elapsed_s / _MOST_SLOWDOWN) > seconds:
            return "time"
        if len(family) > 1 and sum(map(_memory_bytes, family)) > self._limits.memory_mb * MIB:
            return "memory"
        return self.exceeded_in_files(list(family))

    def exceeded_in_files(self, pids: Sequence[str] = ()) -> str | None:
        outputs = [os.fstat(fd) for fd in self._outputs]
        if sum(each.st_size for each in outputs) > MOST_OUTPUT_BYTES:
            return "output"
        device, used = os.stat(self._folder).st_dev, 0
        deleted = {each.st_ino: each for pid in pids for each in _deleted_files(pid) if each.st_dev == device}
        try:
            for each in (*deleted.values(), *_files_in(self._folder)):
                used += max(each.st_size, _BLOCK_BYTES)
        except OSError:  # it has made a folder that can't be looked into
            return "disk"
        return "disk" if used >= MOST_DISK_BYTES else None


def descendants() -> dict[str, list[str]]:
    """Each one's pid, with its threads' ids."""
    found, unseen = {}, _read(f"self/task/{os.getpid()}/children").split()
    while unseen:
        pid = unseen.pop()
        with suppress(OSError):
            found[pid] = os.listdir(f"/proc/{pid}/task")
            unseen += (child for task in found[pid] for child in _read(f"{pid}/task/{task}/children").split())
    return found


def _read(name: str) -> str:
    """Nothing, if the process has gone."""
    with suppress(OSError), open(f"/proc/{name}", encoding="latin-1") as file:
        return file.read()
    return ""


def _memory_bytes(pid: str) -> int:
    """With its share of the pages that it has in common with others."""
    return 1024 * sum(map(int, _read(f"{pid}/smaps_rollup").partition("Pss:")[2].split()[:1]))


def _deleted_files(pid: str) -> Iterator[os.stat_result]:
    with suppress(OSError):
        for fd in os.listdir(f"/proc/{pid}/fd"):
            with suppress(OSError):
                if (found := os.stat(f"/proc/{pid}/fd/{fd}")).st_nlink == 0 and stat.S_ISREG(found.st_mode):
                    yield found


def _files_in(folder: str) -> Iterator[os.stat_result]:
    unseen = [folder]
    while unseen:
        with suppress(FileNotFoundError, NotADirectoryError), os.scandir(unseen.pop()) as entries:
            for entry in entries:
                with suppress(FileNotFoundError):
                    yield (found := entry.stat(follow_symlinks=False))
                    if stat.S_ISDIR(found.st_mode):
                        unseen.append(entry.path)
