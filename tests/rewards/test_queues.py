"""A call's time in a queue is no part of its deadline."""

import asyncio
import contextlib
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from syncline.rewards.clocks import Clocks
from syncline.rewards.worker import RewardCall


def judge(queue):
    """It answers one completion at a time, each in 0.04 s."""
    turn, threads, ends = asyncio.Semaphore(1), [], [0]

    async def ask():
        async with turn:
            return await asyncio.sleep(0.04, 1)

    async def in_turns(completions):  # so no group ends until nearly all do
        return [await asyncio.wait_for(ask(), 60) for _ in completions]

    async def in_a_thread(completions):
        threads[:] = threads or [ThreadPoolExecutor(1)]
        loop = asyncio.get_running_loop()
        return [await loop.run_in_executor(threads[0], time.sleep, 0.04) or 1 for _ in completions]

    async def at_a_server(completions):
        ends.append(max(ends[-1], time.monotonic()) + 0.04 * len(completions))
        return await asyncio.sleep(ends[-1] - time.monotonic(), [1] * len(completions))

    return {"semaphore": in_turns, "thread": in_a_thread, "server": at_a_server}[queue]


@pytest.mark.parametrize("queue", ["semaphore", "thread", "server"])
def test_a_batch_may_take_longer_than_the_deadline(scoring, caplog, queue):
    score = scoring({"name": judge(queue), "timeout_s": 0.6})
    assert score(*[["a"] * 3] * 10) == [[1] * 3] * 10
    assert not caplog.messages  # none was tried again


def test_a_queue_that_never_moves_ends_in_failures(scoring):
    never = asyncio.Semaphore(0)

    async def stuck(solution_str):
        await never.acquire()

    score = scoring({"name": stuck, "timeout_s": 0.15})
    assert score(["a", "b"]) == [[0, 0]] and score.metrics == {"rewards/stuck/failed": 2}


def test_calls_behind_a_rate_limiter_share_the_time_in_which_all_wait():
    clocks = Clocks([RewardCall(n, 0, "judge", 1, b"") for n in range(10)], [5], [])
    clocks._time = SimpleNamespace(advance=lambda: 1)
    for call_id in (*range(10), None):
        clocks.switch_to(call_id)

    def second(served=None):
        clocks.queued = frozenset(range(10)) - {served}
        clocks.advance()
        return clocks.take_overdue()

    assert not any(second() or second() or second(turn % 10) for turn in range(10))
    assert [len(second()) for _ in range(5)] == [0, 0, 0, 0, 10]


def test_a_function_that_closes_the_loop_leaves_it_to_the_others(scoring, caplog):
    def closing(completions):
        with contextlib.closing(asyncio.get_event_loop()) as loop:
            return loop.run_until_complete(asyncio.sleep(0, [1]))

    score = scoring(closing, lambda completions: asyncio.sleep(0, [2]))
    assert score(["a"], ["b"]) == [[3], [3]] and not caplog.messages


@pytest.mark.parametrize(("answered", "overdue"), [(0, []), (2, [1]), (3, [])])
def test_only_an_answer_that_may_have_been_ahead_restarts_a_clock(answered, overdue):
    """Calls 0 to 2 share a worker, and 3 has another."""
    calls, answers = [RewardCall(n, 0, "judge", 1, b"") for n in range(4)], []
    clocks = Clocks(calls[:3], [5], answers)
    for call_id in (0, 1, 2, None):
        clocks.switch_to(call_id)
    clocks.left_s[1] = 0
    answers.append(calls[answered])
    assert clocks.take_overdue() == overdue
