"""Deadlines, crashes, and the life of the child processes."""

import asyncio
import itertools
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from syncline.stopping import STOP_SIGNALS, stop_requests
from tests.rewards.kit import has_ended, start_strays, supervisor_of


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
    return {"name": function, "timeout_s": 0.5}


@pytest.mark.parametrize("form", ["trl", "verl", "async trl", "async verl"])
def test_one_sample_that_never_returns(scoring, tmp_path, caplog, form):
    score = scoring(misbehaving(form, tmp_path / "log"), lambda solution_str: 1)
    for fault in ["spin", "crash", *(["wait"] if form == "async verl" else [])]:
        assert score(["ok", "ok"], [fault, "ok"], ["ok", "ok"]) == [[2, 2], [1, 2], [2, 2]]
        assert score.metrics == {"rewards/judge/failed": 1, "rewards/lambda/failed": 0}
        assert '"judge" on train.jsonl, line 2' in caplog.messages[-1]
        assert ("crashed" if fault == "crash" else "timeout_s=0.5") in caplog.messages[-1]
        pids = (tmp_path / "log").read_text().split()
        # A crash among async calls may be another's doing, so that call gets a try with no company.
        assert len(pids) == (4 if (form, fault) == ("async trl", "crash") else 2)
        assert all(has_ended(int(pid)) for pid in pids)
        (tmp_path / "log").unlink()
    assert score(["ok"]) == [[2]]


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
    assert score(["a"]) + score(["b", "crash", "c"]) == [[1], [2, 0, 1]]
    assert capfd.readouterr().out.count("judging") == 5
    [[forked_supervisor]] = (score := scoring(lambda solution_str: lock and supervisor_of()))(["a"])
    score.scorer.close()
    assert not psutil.pid_exists(int(forked_supervisor))


def test_a_function_from_a_module_that_only_the_parent_has(scoring, monkeypatch):
    module = type(sys)("made_in_memory")
    exec("def one(solution_str): return 1", vars(module))
    monkeypatch.setitem(sys.modules, module.__name__, module)
    assert scoring(module.one)(["a"]) == [[1]]


def test_what_the_shared_supervisor_imports_for_tools_leaves_later_workers_light():
    code = "import sys, syncline.episodes.agent_host; print(*{'torch', 'numpy', 'PIL'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == []


def test_the_worker_is_light_and_outlasts_the_thread_that_made_it(scoring):
    def pid(completions, **more):
        assert not {"torch", "numpy"} & sys.modules.keys()  # so a file can still set their threads
        assert threading.current_thread() is threading.main_thread()
        return [os.getpid()]

    with ThreadPoolExecutor() as pool:
        score = pool.submit(scoring, pid).result()
    [[worker]] = score(["a"])
    assert score(["a"]) == [[worker]]
    reaper = psutil.Process(int(worker)).ppid()
    score.scorer.close()
    assert not psutil.pid_exists(int(worker)) and has_ended(reaper)


def test_a_later_scorer_shares_the_supervisor_and_gets_the_surroundings_of_its_own_time(
    scoring, monkeypatch, tmp_path
):
    def look(solution_str):
        return {"score": supervisor_of(), "seen": [os.getenv("NEW"), os.getcwd()]}

    first = scoring(look)(["a"])
    monkeypatch.setenv("NEW", "2")
    monkeypatch.chdir(tmp_path)
    score = scoring(look)
    assert score(["a"]) == first and score.completions[0].extras["seen"] == ["2", str(tmp_path)]
    monkeypatch.setenv("NEW", "3")
    monkeypatch.chdir("/")
    next(iter(score.scorer._places.values()))[0]._pool.take().kill()
    assert score(["a"]) == first and score.completions[0].extras["seen"] == ["2", str(tmp_path)]


def test_a_later_scorer_gets_the_variables_that_python_reads_only_as_it_starts(scoring, monkeypatch):
    def look(solution_str):
        return {"score": sys.flags.hash_randomization, "supervisor": supervisor_of()}

    scoring(look)
    monkeypatch.setenv("PYTHONHASHSEED", "0" if sys.flags.hash_randomization else "1")
    score = scoring(look)
    assert score(["a"]) == [[1 - sys.flags.hash_randomization]]
    score.scorer.close()
    assert has_ended(score.completions[0].extras["supervisor"])


def test_a_file_that_a_function_leaves_open_is_flushed(scoring, tmp_path):
    (tmp_path / "notes.py").write_text(
        "file = open(__file__ + '.log', 'w')\ndef note(solution_str): return file.write(solution_str)"
    )
    score = scoring(f"{tmp_path}/notes.py:note")
    assert score(["abc"]) == [[3]]
    score.scorer.close()
    assert (tmp_path / "notes.py.log").read_text() == "abc"


def test_processes_that_are_killed_while_idle_cost_no_row_and_leave_nothing(scoring):
    score = scoring(
        lambda solution_str: {
            "score": 1,
            "pids": [os.getpid(), os.getppid(), supervisor_of(), *start_strays()],
        }
    )
    for victim in range(3):
        assert score(["a"]) == [[1]]
        worker, reaper, _, *strays = pids = score.completions[0].extras["pids"]
        os.kill(pids[victim], signal.SIGKILL)
        assert has_ended(worker)
        assert score(["a"]) == [[1]]
        assert all(map(has_ended, [reaper, *strays]))


@pytest.mark.parametrize("start", ["pickle", "fork"])
def test_a_functions_own_processes_can_be_ended_and_end_with_it(scoring, tmp_path, start):
    held = threading.Lock() if start == "fork" else None

    def spawning(solution_str, held=held):
        if solution_str == "hang":
            with open(tmp_path / "pids", "a") as file:
                print(*start_strays(), file=file)
            time.sleep(600)
        if solution_str == "strays":
            return {"score": 1, "pids": start_strays()}
        assert [signal.getsignal(n) for n in STOP_SIGNALS] == [signal.default_int_handler] + [
            signal.SIG_DFL
        ] * 5
        assert not signal.pthread_sigmask(signal.SIG_BLOCK, ())
        child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(600,))
        child.start()
        child.terminate()
        child.join()
        with multiprocessing.get_context("fork").Pool(2) as pool:
            pool.map_async(time.sleep, [600])  # still busy when the pool is left
            assert pool.apply(abs, (-2,)) == 2
        if not (fork := os.fork()):
            sys.exit(5)
        return {"score": 1, "statuses": [child.exitcode, os.waitstatus_to_exitcode(os.waitpid(fork, 0)[1])]}

    def hanging(solution_str):
        return spawning("hang") if solution_str == "deadline" else None

    with stop_requests():  # whose handlers a fork must not keep
        score = scoring(spawning, {"name": hanging, "timeout_s": 1})
    assert score(["a"]) == [[1]] and score.completions[0].extras["statuses"] == [-signal.SIGTERM, 5]
    score(["deadline"])
    late = [int(pid) for pid in (tmp_path / "pids").read_text().split()]
    assert late and not any(map(psutil.pid_exists, late))
    score(["strays"])
    strays = score.completions[0].extras["pids"]
    assert all(map(psutil.pid_exists, strays))
    score.scorer.close()
    assert not any(map(psutil.pid_exists, strays))


UNGUARDED_SCRIPT = """
import itertools, multiprocessing, os, sys, threading
from syncline.rewards.scorer import Scorer, TrainerState
from syncline.samples import Completion, Group, Prompt
from tests.rewards.kit import supervisor_of, start_strays

held = threading.Lock() if sys.argv[1] == "fork" else None

def own_pid():
    return os.getpid()

def spin(held):
    pool = multiprocessing.get_context("fork").Pool(1)
    print(os.getpid(), os.getppid(), supervisor_of(), pool.apply(own_pid), *start_strays())
    sum(itertools.repeat(0))

with Scorer([lambda completions: spin(held)]) as scorer:
    scorer.score([Group(0, Prompt(0, "row 0", "Q", {}, [1], 1), [Completion()])], TrainerState(0, 1, 0))
"""


@pytest.mark.parametrize("start", ["pickle", "fork"])
@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT])
def test_nothing_outlives_the_parent(request, start, ending):
    command = [sys.executable, "-c", UNGUARDED_SCRIPT, start]
    with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=request.config.rootpath) as parent:
        pids = [int(pid) for pid in parent.stdout.readline().split()]
        parent.send_signal(ending)
    assert [has_ended(pid) for pid in pids] == [True] * 7
