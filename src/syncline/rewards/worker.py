"""What calls reward functions, in a pool's process. It says which call is running, and the parent keeps the time.

Its messages are (kind, call's id, value): "running" (with no id when the call lets go), "queued" with the ids of all
that are, "done" with an outcome, or "error". Told to leave while async calls wait, it answers with their stacks.
"""

import asyncio
import contextlib
import contextvars
import inspect
import math
import os
import pickle
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any, NoReturn

from syncline.errors import InputError
from syncline.processes.inspection import users_traceback
from syncline.processes.pool import Answer, crashed, report
from syncline.processes.user_code import ending_forks, explain, is_crash, loading
from syncline.rewards.loading import LOGGERS, Reward, Signature, load
from syncline.rewards.loop import CALL_ID, ReportingLoop
from syncline.rewards.outcome import Collector, GaveUp, Outcome


@dataclass(frozen=True)
class RewardCall:
    """One call of one function."""

    id: int  # unique within a scorer
    reward: int  # index of the function
    name: str  # of the function, in metrics
    size: int  # how many completions it scores
    arguments: bytes  # pickled apart, so that no function sees what another did to its input
    survives: bool = False  # an exception only fails its samples, and they get its traceback


class RewardHost:
    def __init__(self, rewards: Sequence[Reward], parent: Connection) -> None:
        self._rewards, self._parent = rewards, parent
        self._functions: list[tuple[Callable[..., Any], Signature]] = []
        self._metric_names = [set[str]() for _ in rewards]
        self._loop = ReportingLoop(parent)  # one for the whole run, since clients bind themselves to it
        asyncio.set_event_loop(self._loop)

    def load_next(self) -> Signature:
        try:
            with loading():
                self._functions.append(load(self._rewards[len(self._functions)]))
        except BaseException as error:
            raise InputError(explain(error)) from None
        return self._functions[-1][1]

    def run(self, calls: Sequence[RewardCall]) -> None:
        """Plain functions one after another, then all the async ones together."""
        waiting = []
        for call in calls:
            collector = Collector(call.size, self._metric_names[call.reward])
            context = contextvars.copy_context()
            context.run(CALL_ID.set, call.id)
            with self._loop.running(call.id), self._reporting_errors(call):
                returned = context.run(self._invoke, call, collector)
                if inspect.isawaitable(returned):
                    waiting.append((self._await(call, collector, returned), context))
                else:
                    self._finish(call, collector, returned)
        if waiting:
            tasks = [self._loop.create_task(coroutine, context=context) for coroutine, context in waiting]
            self._loop.add_reader(self._parent, self._send_stacks)
            try:
                self._loop.run_calls(tasks)
            except BaseException as error:  # asyncio lets an exit in any task end the loop
                self._crash(error)
            self._loop.remove_reader(self._parent)

    def _send_stacks(self) -> None:
        self._loop.remove_reader(self._parent)
        with contextlib.suppress(ConnectionError):
            report(self._parent, Answer("done", self._loop.stacks()))

    def _invoke(self, call: RewardCall, collector: Collector) -> Any:
        function, signature = self._functions[call.reward]
        arguments = pickle.loads(call.arguments)
        if not signature.is_verl:
            arguments.update({name: getattr(collector, name) for name in LOGGERS if name in arguments})
        with ending_forks():
            return function(**arguments)

    async def _await(self, call: RewardCall, collector: Collector, awaitable: Awaitable[Any]) -> None:
        with self._reporting_errors(call):
            with ending_forks():
                returned = await awaitable
            self._finish(call, collector, returned)

    def _finish(self, call: RewardCall, collector: Collector, returned: Any) -> None:
        _, signature = self._functions[call.reward]
        if signature.is_verl:
            results = [returned] if signature.per_sample else returned
            collector.read_verl(results, call.name)
        else:
            collector.read_trl(returned)
        if signature.right_above is not None and "acc" not in collector.outcome.extras:
            collector.add_verdicts(signature.right_above, call.name)
        report(self._parent, ("done", call.id, collector.outcome))

    @contextlib.contextmanager
    def _reporting_errors(self, call: RewardCall) -> Iterator[None]:
        try:
            yield
        except GaveUp as reason:
            self._fail(call, str(reason))
        except BaseException as error:
            if is_crash(error):
                self._crash(error)
            if not call.survives:
                report(self._parent, ("error", call.id, explain(error)))
            elif isinstance(error, InputError):
                self._fail(call, f"would stop a run: {explain(error)}")
            else:
                self._fail(call, f"would stop a run, as it raised:\n{users_traceback(error)}")

    def _fail(self, call: RewardCall, fault: str) -> None:
        report(self._parent, ("done", call.id, Outcome(call.size, [math.nan] * call.size, fault=fault)))

    def _crash(self, error: BaseException) -> NoReturn:
        """Code that was cut off at any point may have left its state in any shape, so none of it is kept."""
        try:
            report(self._parent, crashed(error))
        finally:
            os._exit(1)
