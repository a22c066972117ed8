"""Runs calls in the worker, each under its deadline, and replaces a worker that hangs or crashes."""

import contextlib
import itertools
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

from syncline.errors import InputError, RunError
from syncline.rewards import worker
from syncline.rewards.keeper import Keeper
from syncline.rewards.loading import Reward, Signature
from syncline.rewards.outcome import Outcome
from syncline.rewards.user_code import LOAD_TIMEOUT_S, refuse_while_loading, try_pickling
from syncline.rewards.worker import Call

_LOSSES_PER_GROUP = 2  # then the row is likely at fault, and each further sample would cost a deadline
_POLL_S = 0.1


@dataclass(frozen=True)
class Lost:
    """A call that gave no answer."""

    reason: str


class CallError(Exception):
    """A function raised, or returned something that is not scores."""

    def __init__(self, call: Call, message: str) -> None:
        super().__init__(message)
        self.call = call


class _Clocks:
    """The time each unfinished call has left. While one holds the worker, the others' clocks stand still."""

    def __init__(self, timeouts_s: dict[int, float]) -> None:
        self.running: int | None = None
        self._left_s = timeouts_s
        self._begun: set[int] = set()
        self._last = time.monotonic()

    def ticking(self) -> list[int]:
        if self.running is not None and self.running in self._begun:
            return [self.running]
        return list(self._begun) or list(itertools.islice(self._left_s, 1))

    def wait_s(self) -> float:
        return min(_POLL_S, *(self._left_s[call_id] for call_id in self.ticking()))

    def advance(self) -> None:
        now = time.monotonic()
        # A much longer gap than a poll means that this process was suspended, which is no function's fault.
        elapsed_s, self._last = min(now - self._last, 2 * _POLL_S), now
        for call_id in self.ticking():
            self._left_s[call_id] -= elapsed_s

    def switch_to(self, call_id: int | None) -> None:
        self.running = call_id
        if call_id is not None and call_id in self._left_s:
            self._begun.add(call_id)

    def remove(self, call_id: int) -> None:
        del self._left_s[call_id]
        self._begun.discard(call_id)

    def overdue(self) -> list[int]:
        return [call_id for call_id in self._begun.union(self.ticking()) if self._left_s[call_id] <= 0]


class Runner:
    """`signatures` tells what each function takes. Only the worker imports the functions' files."""

    def __init__(self, rewards: Sequence[Reward]) -> None:
        refuse_while_loading()
        self._rewards = rewards
        self.retired = False  # set before closing, so that a run on another thread starts no new worker
        self._keeper: Keeper | None = None
        self._worker: Connection | None = None
        self._pickled = try_pickling(rewards)
        try:
            self.signatures = self._start()
        except BaseException:
            self._kill()
            self.close()
            raise

    def run(self, calls: Sequence[Call]) -> dict[int, Outcome | Lost]:
        """A result for every call, by id."""
        results: dict[int, Outcome | Lost] = {}
        try:
            while pending := [call for call in calls if call.id not in results]:
                self._watch(self._send(pending), pending, results)
                self._give_up_on_groups(calls, results)
        except BaseException:
            self._kill()  # it may still be busy with the other calls
            raise
        return results

    def close(self) -> None:
        if self._worker is not None:
            with self._worker, contextlib.suppress(OSError):
                self._worker.send(None)  # closing isn't enough when a fork holds a copy of this end
        if self._keeper is not None:
            self._keeper.close()
        self._worker = self._keeper = None

    def _new_keeper(self) -> Keeper:
        return Keeper(None if self._pickled else self._rewards, worker.__name__)

    def _start(self) -> list[Signature]:
        self._keeper = self._keeper or self._new_keeper()
        try:
            self._worker = self._keeper.start_worker()
        except ConnectionError:
            self.close()
            self._keeper = self._new_keeper()
            self._worker = self._keeper.start_worker()
        if self._pickled:
            with contextlib.suppress(ConnectionError):  # reported below
                self._worker.send_bytes(self._pickled)
        signatures = []
        for reward in self._rewards:
            kind, value = self._await_load(self._worker)
            if kind == "unpicklable":
                self.close()
                self._pickled = None
                return self._start()
            if kind == "error":
                source = reward.source if isinstance(reward.source, str) else reward.name
                raise InputError(f'rewards[{reward.position}], "{source}": {value}')
            signatures.append(value)
        return signatures

    def _await_load(self, connection: Connection) -> tuple[str, Any]:
        try:
            if not connection.poll(LOAD_TIMEOUT_S):
                return "error", f"it did not load in {LOAD_TIMEOUT_S:g} s. See what importing it does."
            kind, _, value = connection.recv()
        except (EOFError, OSError):
            return "error", f"its process crashed while loading it ({self._kill()})."
        return kind, value

    def _send(self, calls: list[Call]) -> Connection:
        for _ in range(2):  # the worker may have died while idle, which is no row's fault
            if self.retired:
                raise RunError("The reward functions were closed while they were scoring.")
            if self._worker is None:
                self._start()
            assert self._worker is not None
            try:
                self._worker.send(calls)
                return self._worker
            except ConnectionError:
                ending = self._kill()
        raise RunError(f"The reward process ends as soon as it has started ({ending}).")

    def _watch(self, connection: Connection, calls: list[Call], results: dict[int, Outcome | Lost]) -> None:
        """Collects results until every call has one or the worker is killed. Adds at least one."""
        pending = {call.id: call for call in calls}
        clocks = _Clocks({call.id: self._rewards[call.reward].timeout_s for call in calls})
        any_overdue = False
        while pending:
            try:
                message: Any = connection.recv() if connection.poll(clocks.wait_s()) else (None, None, None)
                kind, call_id, value = message
            except (EOFError, OSError):
                results.update(dict.fromkeys(clocks.ticking(), Lost(f"crashed its process ({self._kill()})")))
                return
            clocks.advance()
            if kind == "running":
                clocks.switch_to(call_id)
            elif kind == "error" and call_id in pending:
                raise CallError(pending[call_id], value)
            elif kind == "done" and call_id in pending:
                results[call_id] = value
                del pending[call_id]
                clocks.remove(call_id)
            overdue = clocks.overdue()
            for late in overdue:
                timeout_s = self._rewards[pending.pop(late).reward].timeout_s
                results[late] = Lost(f"missed its deadline (timeout_s={timeout_s:g})")
                clocks.remove(late)
                any_overdue = True
            if clocks.running in overdue:
                break  # it blocks the others, which are sent again. One that only waits lets them finish
        if any_overdue:
            self._kill()

    def _give_up_on_groups(self, calls: Sequence[Call], results: dict[int, Outcome | Lost]) -> None:
        losses = Counter((call.reward, call.draw) for call in calls if isinstance(results.get(call.id), Lost))
        for call in calls:
            if losses[call.reward, call.draw] >= _LOSSES_PER_GROUP:
                results.setdefault(call.id, Lost(f"was skipped after it failed {_LOSSES_PER_GROUP} times"))

    def _kill(self) -> str:
        if self._worker is None or self._keeper is None:
            return ""
        ending = self._keeper.kill_worker()
        self._worker.close()
        self._worker = None
        return ending
