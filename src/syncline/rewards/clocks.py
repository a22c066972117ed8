"""The time that each of a worker's calls has left. A call's time in a queue doesn't count.

The worker says which calls wait for a lock or a thread. Other queues, such as a server's, can't be seen. But while
one moves, those ahead in it get their answers: so a call's time starts anew when an earlier one of its function ends.
"""

import itertools
import math
from collections.abc import Sequence

from syncline.processes.deadline import POLL_S, Deadline
from syncline.rewards.loop import LOOK_S
from syncline.rewards.worker import RewardCall

_STALL_S = 4 * LOOK_S


class Clocks:
    """While one call holds the worker, the others' stand still. All the workers add to `answered`."""

    def __init__(
        self, calls: Sequence[RewardCall], timeouts_s: Sequence[float], answered: list[RewardCall]
    ) -> None:
        self.running: int | None = None
        self.queued: frozenset[int] = frozenset()
        self.calls = {call.id: call for call in calls}
        self.timeouts_s = {call.id: timeouts_s[call.reward] for call in calls}
        self.left_s = dict(self.timeouts_s)  # of the unfinished ones
        self.any_overdue = False
        self._answered, self._answers_seen = answered, len(answered)
        self._held_s = 0.0  # how long the running call has held the worker
        self._stalled_s = 0.0  # how long all have been queued
        self._begun: set[int] = set()
        self._waited: set[int] = set()  # those that let go of the worker unfinished, as async calls do
        self._time = Deadline(math.inf)

    def under_way(self) -> list[int]:
        if self.running is not None and self.running in self._begun:
            return [self.running]
        return list(self._begun) or list(itertools.islice(self.left_s, 1))

    def wait_s(self) -> float:
        return min(POLL_S, *(self.left_s[call_id] for call_id in self.under_way()))

    def advance(self) -> None:
        elapsed_s, under_way = self._time.advance(), self.under_way()
        served = [each for each in under_way if each == self.running or each not in self.queued]
        self._held_s += elapsed_s
        if not served:
            self._stalled_s += elapsed_s
            elapsed_s /= max(1, len(under_way))  # as behind a rate limiter, where each pays for its own turns
        elif not self.queued.issuperset(served):
            self._stalled_s = 0.0
        for call_id in served or under_way:
            self.left_s[call_id] -= elapsed_s

    def switch_to(self, call_id: int | None) -> None:
        if self.running is not None and self.running in self._begun:
            self._waited.add(self.running)
        self.running, self._held_s = call_id, 0.0
        if call_id is not None and call_id in self.left_s:
            self._begun.add(call_id)

    def note_answer(self, call_id: int) -> None:
        self._answered.append(self.calls[call_id])
        self._stalled_s = 0.0
        self._remove(call_id)

    def take_overdue(self) -> list[int]:
        self._restart_those_behind()
        if self.any_overdue and self._stalled_s > _STALL_S:  # they wait for what a hung call holds
            overdue = list(self._begun)
        else:
            overdue = [
                each
                for each in self._begun.union(self.under_way())
                if self.left_s[each] <= 0 or self._stalled_s >= self.timeouts_s[each]
            ]
        for call_id in overdue:
            self._remove(call_id)
        self.any_overdue |= bool(overdue)
        return overdue

    def had_company(self, call_id: int) -> bool:
        """Whether it ran together with other calls, one of which may be to blame for its loss."""
        blocks = call_id == self.running and self._held_s > self.timeouts_s[call_id] / 2
        return call_id in self._waited and len(self._waited) > 1 and not blocks

    def _remove(self, call_id: int) -> None:
        del self.left_s[call_id]
        self._begun.discard(call_id)

    def _restart_those_behind(self) -> None:
        first: dict[int, int] = {}  # by function
        for call in (new := self._answered[self._answers_seen :]):
            # Workers send their async calls all at once, so any of another's may have been ahead.
            place = -1 if self._waited and call.id not in self.calls else call.id
            first[call.reward] = min(place, first.get(call.reward, place))
        self._answers_seen += len(new)
        for call_id in self._begun if first else ():
            if call_id > first.get(self.calls[call_id].reward, call_id):
                self.left_s[call_id] = self.timeouts_s[call_id]
