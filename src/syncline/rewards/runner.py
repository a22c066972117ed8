"""Runs calls in workers, each under its deadline, and replaces a worker that hangs or crashes."""

import tempfile
import time
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TypeVar

from syncline.config.secrets import scrub
from syncline.errors import InputError
from syncline.processes.pool import LOAD_TIMEOUT_S, Answer, Pool, Signalled, UserProcess
from syncline.rewards.clocks import Clocks
from syncline.rewards.loading import Reward, Signature
from syncline.rewards.outcome import Outcome
from syncline.rewards.worker import RewardCall, RewardHost
from syncline.sandbox.folders import remove_abandoned

_STACKS_TIMEOUT_S = 2.0
# A nap before each read, so that quick calls don't each wake the controller.
_NAP_PER_CALL_S, _MAX_NAP_S = 50e-6, 0.002

T = TypeVar("T")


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

    def __init__(self, call: RewardCall, message: str) -> None:
        super().__init__(message)
        self.call = call


class Runner:
    """Functions that share their processes, of which there are `workers`. Only those import the functions' files.

    `signatures` tells what each function takes.
    """

    def __init__(self, rewards: Sequence[Reward], workers: int = 1) -> None:
        self._rewards, self._workers = rewards, workers
        self._answered: list[RewardCall] = []  # in the current try
        self._threads = ThreadPoolExecutor(workers, "syncline_rewards")
        self._pool = Pool(RewardHost, rewards, self._load)
        self.signatures = self._pool.contents
        try:  # all now, so that too many for the machine's memory show before any sampling
            for process in self._side_by_side(self._pool.take, workers):
                self._pool.give_back(process)
        except BaseException:
            self.close()
            raise

    def run(self, calls: Sequence[RewardCall]) -> Results:
        """A result for every call. Raises `Stopped` if a stop may have changed any."""
        results: Results = {}
        was_signalled = False
        while pending := [call for call in calls if call.id not in results]:
            try:
                results |= self._try(pending)
            except Signalled as signalled:
                if was_signalled:  # again, so the calls may be what sends it
                    results |= {call.id: Lost(str(signalled), True) for call in pending}
                was_signalled = True
        return results

    def close(self) -> None:
        self._pool.close()
        self._threads.shutdown(wait=False)
        remove_abandoned(tempfile.gettempdir())  # of the programs that a stop cut short

    def _load(self, pool: Pool[list[Signature]], process: UserProcess) -> list[Signature]:
        signatures = []
        for reward in self._rewards:
            kind, value, _ = pool.call(process, LOAD_TIMEOUT_S, "load_next")
            if process.crash:
                value = f"its process crashed while loading it ({process.crash})."
            elif kind == "crashed":
                value = f"it did not load in {LOAD_TIMEOUT_S:g} s. See what importing it does."
            if kind != "done":
                source = reward.source if isinstance(reward.source, str) else reward.name
                raise InputError(f'rewards[{reward.position}], "{source}": {scrub(value)}')
            signatures.append(value)
        return signatures

    def _side_by_side(self, work: Callable[[], T], count: int) -> list[T]:
        if count == 1:
            return [work()]
        futures = [self._threads.submit(work) for _ in range(count)]
        wait(futures)
        return [future.result() for future in futures]

    def _try(self, calls: list[RewardCall]) -> Results:
        """Results for at least one call. A free worker takes the next plain call, and async ones are shared out."""
        self._answered = []
        is_queued = self._workers > 1 and not self.signatures[0].is_async
        count = len(calls) if is_queued else min(self._workers, len(calls))
        shares = deque(calls[start::count] for start in range(count))

        def work() -> Results:
            results: Results = {}
            try:
                while shares:
                    results |= self._try_in_one(_taking(shares))
            finally:
                shares.clear()
            return results

        try:
            found = self._side_by_side(work, min(self._workers, count))
        finally:
            shares.clear()
        return {call_id: result for results in found for call_id, result in results.items()}

    def _try_in_one(self, shares: Iterator[list[RewardCall]]) -> Results:
        """For as long as one process lasts."""
        process = self._pool.take()
        results: Results = {}
        try:
            ran_programs = False
            for calls in shares:
                answer = self._watch(process, calls, results)
                ran_programs |= answer is None or answer.ran_programs
                if answer is None or answer.kind != "done":
                    process.kill()
                    break
            failed = any(map(_has_failed, results.values()))
            self._pool.verify(process, failed=failed, ran_programs=ran_programs)
        except BaseException:
            process.kill()  # it may still be busy with the other calls
            raise
        self._pool.give_back(process)
        return results

    def _watch(self, process: UserProcess, calls: list[RewardCall], results: Results) -> Answer | None:
        """Collects results until every call has one or the worker is of no use. None means a missed deadline."""
        clocks = Clocks(calls, [reward.timeout_s for reward in self._rewards], self._answered)
        process.send(("run", (calls,)))
        while pending := clocks.left_s:
            self._pool.check_stop(failed=clocks.any_overdue)
            time.sleep(min(_NAP_PER_CALL_S * len(pending), _MAX_NAP_S))
            messages = process.receive(max(0, clocks.wait_s()))
            clocks.advance()
            for message in messages:
                if isinstance(message, Answer):
                    for lost in clocks.under_way():
                        results[lost] = Lost(scrub(message.value), clocks.had_company(lost))
                    return None if clocks.any_overdue else message
                kind, call_id, value = message
                if kind == "running":
                    clocks.switch_to(call_id)
                elif kind == "queued":
                    clocks.queued = value
                elif call_id in pending:
                    if kind == "error":
                        self._pool.verify(process, failed=True)
                        raise CallError(clocks.calls[call_id], scrub(value))
                    results[call_id] = value
                    clocks.note_answer(call_id)
            for late in (overdue := clocks.take_overdue()):
                reason = f"missed its deadline (timeout_s={clocks.timeouts_s[late]:g})"
                results[late] = Lost(reason, clocks.had_company(late))
            # One that blocks the others ends them, and they are sent again. One that only waits lets them finish.
            if clocks.running in overdue:
                return None
        if not clocks.any_overdue:
            return self._pool.await_answer(process, max(clocks.timeouts_s.values()))
        results |= self._with_places(process, calls, results)
        return None

    def _with_places(self, process: UserProcess, calls: list[RewardCall], results: Results) -> Results:
        """The lost calls, with where each is waiting. The worker is of no use afterwards."""
        process.send(None)
        answer = self._pool.await_answer(process, _STACKS_TIMEOUT_S)
        stacks = (answer and answer.kind == "done" and answer.value) or {}
        return {
            call.id: replace(lost, place=(call.reward, frozenset(stacks[call.id])))
            for call in calls
            if isinstance(lost := results[call.id], Lost) and stacks.get(call.id)
        }


def _taking(queue: deque[T]) -> Iterator[T]:
    """From a queue that other threads take from too."""
    with suppress(IndexError):
        while True:
            yield queue.popleft()


def _has_failed(result: Outcome | Lost) -> bool:
    return isinstance(result, Lost) or any(map(result.fault_at, range(result.size)))
