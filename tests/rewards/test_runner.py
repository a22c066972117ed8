"""Deadlines, crashes, and the life of the child processes."""

import asyncio
import contextlib
import itertools
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest


def has_ended(pid):
    deadline = time.monotonic() + 20
    with contextlib.suppress(psutil.NoSuchProcess):
        while psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
            if time.monotonic() > deadline:
                return False
            time.sleep(0.02)
    return True


def misbehaving(form, log):
    """A function that scores 1, unless the text tells it to fail. Each failure adds its pid to `log`."""

    def act(text):
        if text != "ok":
            with open(log, "a") as file:
                print(os.getpid(), file=file)
        if text == "spin":
            sum(itertools.repeat(0))  # in C: holds the GIL and checks no signal
        if text == "crash":
            os.kill(os.getpid(), signal.SIGKILL)
        return 1

    async def act_later(solution_str):
        await asyncio.sleep(0.01)
        act(solution_str)
        while solution_str == "wait":
            await asyncio.sleep(1000)
        return await asyncio.sleep(0.01, 1)

    function = {
        "trl": lambda completions: [act(text) for text in completions],
        "verl": lambda solution_str: act(solution_str),
        "async trl": lambda completions: asyncio.gather(*map(act_later, completions)),
        "async verl": act_later,
    }[form]
    function.__name__ = "judge"
    return {"name": function, "timeout_s": 1}


@pytest.mark.parametrize(
    ("form", "fault"),
    [
        *itertools.product(["trl", "verl", "async trl", "async verl"], ["spin", "crash"]),
        ("async verl", "wait"),
    ],
)
def test_one_sample_that_never_returns(scoring, tmp_path, caplog, form, fault):
    score = scoring(misbehaving(form, tmp_path / "log"), lambda solution_str: 1)
    sibling = 2 if "verl" in form else None
    assert score(["ok", "ok"], [fault, "ok"], ["ok", "ok"]) == [[2, 2], [None, sibling], [2, 2]]
    assert score.metrics == {"rewards/judge/failed": 1 if sibling else 2, "rewards/lambda/failed": 0}
    (warning,) = caplog.messages
    assert '"judge" on train.jsonl, line 2' in warning
    assert ("crashed" if fault == "crash" else "timeout_s=1") in warning
    (pid,) = (tmp_path / "log").read_text().split()  # tried once, so it cost one deadline
    assert has_ended(int(pid))
    assert score(["ok"]) == [[2]]


def test_a_row_that_always_fails_is_given_up(scoring, tmp_path):
    score = scoring(misbehaving("verl", tmp_path / "log"))
    assert score(["crash"] * 8, ["ok"]) == [[None] * 8, [1]]
    assert len((tmp_path / "log").read_text().split()) == 2


def test_the_deadline_is_for_each_call_not_for_the_batch(scoring):
    async def blocking(solution_str):
        await asyncio.sleep(0)
        time.sleep(0.2)
        return await asyncio.sleep(0, 1)

    assert scoring({"name": blocking, "timeout_s": 1})(["a"] * 7) == [[1] * 7]


def test_a_closure_that_cannot_be_pickled(scoring, capfd):
    lock, seen = threading.Lock(), []

    def locked(solution_str):
        with lock:
            print("judging", solution_str)
            seen.append(solution_str)
            return os._exit(1) if solution_str == "crash" else len(seen)

    score = scoring(locked)
    assert score(["a"]) + score(["b", "crash", "c"]) == [[1], [2, None, 1]]
    assert capfd.readouterr().out.count("judging") == 4


def test_a_function_from_a_module_that_only_the_parent_has(scoring, monkeypatch):
    module = type(sys)("made_in_memory")
    exec("def one(solution_str): return 1", vars(module))
    monkeypatch.setitem(sys.modules, module.__name__, module)
    assert scoring(module.one)(["a"]) == [[1]]


def test_the_worker_is_light_and_outlasts_ctrl_c_and_the_thread_that_made_it(scoring):
    def pid(solution_str):
        assert "torch" not in sys.modules
        assert threading.current_thread() is threading.main_thread()
        return os.getpid()

    with ThreadPoolExecutor() as pool:
        score = pool.submit(scoring, pid).result()
    [[worker]] = score(["a"])
    os.kill(int(worker), signal.SIGINT)
    assert score(["a"]) == [[worker]]
    keeper = psutil.Process(int(worker)).ppid()
    score.scorer.close()
    assert not psutil.pid_exists(int(worker)) and not psutil.pid_exists(keeper)


def test_a_worker_killed_while_idle_costs_no_row(scoring):
    score = scoring(lambda solution_str: os.getpid())
    [[first]] = score(["a"])
    os.kill(int(first), signal.SIGKILL)
    assert has_ended(int(first))
    assert score(["a"])[0][0] not in (None, first)


UNGUARDED_SCRIPT = """
import itertools, os, subprocess, sys, threading
from syncline.rewards.scorer import Scorer, TrainerState
from syncline.samples import Completion, Group, Prompt

held = threading.Lock() if sys.argv[1] == "fork" else None

def spin(held):
    program = subprocess.Popen(["sleep", "100"])
    print(os.getpid(), os.getppid(), program.pid)
    sum(itertools.repeat(0))

with Scorer([lambda completions: spin(held)]) as scorer:
    scorer.score([Group(0, Prompt(0, "row 0", "Q", {}, [1], 1), [Completion()])], TrainerState(0, 1, 0))
"""


@pytest.mark.parametrize("start", ["pickle", "fork"])
@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT])
def test_nothing_outlives_the_parent(tmp_path, start, ending):
    script = tmp_path / "script.py"
    script.write_text(UNGUARDED_SCRIPT)
    with subprocess.Popen([sys.executable, script, start], stdout=subprocess.PIPE) as parent:
        pids = [int(pid) for pid in parent.stdout.readline().split()]
        parent.send_signal(ending)
    assert [has_ended(pid) for pid in pids] == [True] * 3
