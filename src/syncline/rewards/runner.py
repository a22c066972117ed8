"""Runs calls in the worker, each under its deadline, and replaces a worker that hangs or crashes."""

import contextlib
import itertools
import time
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from typing import Any

from syncline.config.secrets import scrub
from syncline.errors import InputError, RunError, Stopped
from syncline.rewards import worker
from syncline.rewards.keeper import SIGNAL_SPREAD_S, Keeper
from syncline.rewards.loading import Reward, Signature
from syncline.rewards.outcome import Outcome
from syncline.rewards.user_code import LOAD_TIMEOUT_S, refuse_while_loading, try_pickling
from syncline.rewards.worker import Call
from syncline.stopping import raise_if_spoilt, stop_signal

_POLL_S = 0.1
_STACKS_TIMEOUT_S = 2.0


@dataclass(frozen=True)
class Lost:
    """A call that gave no answer."""

    reason: str
    in_company: bool = False  # it ran together with other calls, and one of those may be to blame
    place: Hashable = None  # the function, and where its code was waiting, if that is known

    def fault_at(self, position: int) -> str:
        return self.reason


Results = dict[int, Outcome | Lost]  # by call


class CallError(Exception):
    """A function raised, or returned something that is not scores."""

    def __init__(self, call: Call, message: str) -> None:
        super().__init__(message)
        self.call = call


class _Clocks:
    """The time each unfinished call has left. While one holds the worker, the others' clocks stand still."""

    def __init__(self, timeouts_s: dict[int, float]) -> None:
        self.running: int | None = None
        self._timeouts_s, self._left_s = timeouts_s, dict(timeouts_s)
        self._held_s = 0.0  # how long the running call has held the worker
        self._begun: set[int] = set()
        self._waited: set[int] = set()  # those that let go of the worker unfinished, as async calls do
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
        self._held_s += elapsed_s
        for call_id in self.ticking():
            self._left_s[call_id] -= elapsed_s

    def switch_to(self, call_id: int | None) -> None:
        if self.running is not None and self.running in self._begun:
            self._waited.add(self.running)
        self.running, self._held_s = call_id, 0.0
        if call_id is not None and call_id in self._left_s:
            self._begun.add(call_id)

    def remove(self, call_id: int) -> None:
        del self._left_s[call_id]
        self._begun.discard(call_id)

    def lost(self, call_id: int, reason: str) -> Lost:
        blocks = call_id == self.running and self._held_s > self._timeouts_s[call_id] / 2
        return Lost(reason, call_id in self._waited and len(self._waited) > 1 and not blocks)

    def overdue(self) -> list[int]:
        return [call_id for call_id in self._begun.union(self.ticking()) if self._left_s[call_id] <= 0]


class Runner:
    """`signatures` tells what each function takes. Only the worker imports the functions' files."""

    def __init__(self, rewards: Sequence[Reward]) -> None:
        refuse_while_loading()
        self._rewards = rewards
        self._worker: Connection | None = None
        self._pickled = try_pickling(rewards)
        self._keeper = self._new_keeper()
        try:
            self.signatures = self._start()
        except BaseException:
            self._kill()
            self.close()
            raise

    def run(self, calls: Sequence[Call]) -> Results:
        """A result for every call. Raises `Stopped` if a stop may have changed any."""
        results: Results = {}
        was_signalled = False
        try:
            while pending := [call for call in calls if call.id not in results]:
                if (found := self._try(pending)) is not None:
                    results |= found
                elif was_signalled:  # again, so the calls may be what sends it
                    results |= {call.id: Lost("was interrupted by a signal", True) for call in pending}
                was_signalled |= found is None
        except BaseException:
            self._kill()  # it may still be busy with the other calls
            raise
        return results

    def close(self) -> None:
        worker, self._worker = self._worker, None
        if worker is not None:
            with contextlib.suppress(OSError):
                worker.send(None)  # closing isn't enough when a fork holds a copy of this end
        self._keeper.close()

    def _try(self, calls: list[Call]) -> Results | None:
        """Results for at least one call. None if a signal came that was no stop, and may have changed them."""
        self._is_signalled(failed=False)
        results: Results = {}
        try:
            ran_programs = self._watch(self._send(calls), calls, results)
        except Stopped:
            raise
        except (CallError, InputError, RunError):
            if self._is_signalled(failed=True, wait=True):
                return None
            raise
        failed = any(
            results[call.id].fault_at(position)
            for call in calls
            if call.id in results
            for position in range(call.size)
        )
        return None if self._is_signalled(failed=failed, wait=failed or ran_programs) else results

    def _is_signalled(self, *, failed: bool, wait: bool = False) -> bool:
        """Whether a stop signal has reached the keeper since the last look. If so, the worker is ended."""
        before = self._keeper.signals
        if wait:
            time.sleep(SIGNAL_SPREAD_S)
        if self._keeper.check_stop(failed=failed) == before:
            return False
        self._kill()
        return True

    def _new_keeper(self) -> Keeper:
        return Keeper(None if self._pickled else self._rewards, worker.__name__)

    def _start(self) -> list[Signature]:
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
                self._keeper = self._new_keeper()
                return self._start()
            if kind == "error":
                raise_if_spoilt(disturbed=True)
                source = reward.source if isinstance(reward.source, str) else reward.name
                raise InputError(f'rewards[{reward.position}], "{source}": {scrub(value)}')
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
            if self._worker is None:
                self._start()
            assert self._worker is not None
            try:
                self._worker.send(calls)
                return self._worker
            except ConnectionError:
                ending = self._kill()
        raise RunError(f"The reward process ends as soon as it has started ({ending}).")

    def _watch(self, connection: Connection, calls: list[Call], results: Results) -> bool:
        """Collects results until every call has one or the worker is killed. Says whether programs ran."""
        pending = {call.id: call for call in calls}
        clocks = _Clocks({call.id: self._rewards[call.reward].timeout_s for call in calls})
        any_overdue = ran_programs = False
        while pending:
            if stop_signal():
                self._keeper.check_stop(failed=any_overdue)
            kind, call_id, value = self._next_message(connection, clocks.wait_s())
            if kind == "crashed":
                results |= {lost: clocks.lost(lost, scrub(value)) for lost in clocks.ticking()}
                self._kill()
                break
            clocks.advance()
            if kind == "running":
                clocks.switch_to(call_id)
            elif kind == "error" and call_id in pending:
                raise CallError(pending[call_id], scrub(value))
            elif kind == "done" and call_id in pending:
                results[call_id], ran_programs = value[0], ran_programs or value[1]
                del pending[call_id]
                clocks.remove(call_id)
            overdue = clocks.overdue()
            for late in overdue:
                timeout_s = self._rewards[pending.pop(late).reward].timeout_s
                results[late] = clocks.lost(late, f"missed its deadline (timeout_s={timeout_s:g})")
                clocks.remove(late)
                any_overdue = True
            if clocks.running in overdue:
                break  # it blocks the others, which are sent again. One that only waits lets them finish
        else:
            if any_overdue:
                results |= _with_places(connection, calls, results)
        if any_overdue:
            self._kill()
        return ran_programs

    def _next_message(self, connection: Connection, wait_s: float) -> tuple[str | None, Any, Any]:
        try:
            return connection.recv() if connection.poll(wait_s) else (None, None, None)
        except (EOFError, OSError):
            return "crashed", None, f"crashed its process ({self._kill()})"

    def _kill(self) -> str:
        worker, self._worker = self._worker, None
        if worker is None:
            return ""
        with worker:
            return self._keeper.kill_worker()


def _with_places(connection: Connection, calls: list[Call], results: Results) -> Results:
    """The lost calls, with where each is waiting. The worker is of no use afterwards."""
    kind, deadline = None, time.monotonic() + _STACKS_TIMEOUT_S
    with contextlib.suppress(EOFError, OSError):
        connection.send(None)
        while kind != "stacks" and (left_s := deadline - time.monotonic()) > 0 and connection.poll(left_s):
            kind, _, stacks = connection.recv()
    return {
        call.id: replace(lost, place=(call.reward, frozenset(stacks[call.id])))
        for call in calls
        if kind == "stacks" and isinstance(lost := results[call.id], Lost) and stacks.get(call.id)
    }
