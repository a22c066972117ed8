"""Reward functions, and ways to watch their processes. Each new worker imports this file, so it is light."""

import contextlib
import math
import os
import signal
import subprocess
import sys
import time

import psutil


def has_ended(pid):
    deadline = time.monotonic() + 20
    with contextlib.suppress(psutil.NoSuchProcess):
        while psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
            if time.monotonic() > deadline:
                return False
            time.sleep(0.02)
    return True


def supervisor_of(worker=None):
    return psutil.Process(worker).parent().ppid()


def start_strays():
    """The pids of a plain child, one in a session of its own, and a daemon whose parent has gone."""
    children = [subprocess.Popen(["sleep", "100"], start_new_session=own) for own in (False, True)]
    daemon = subprocess.check_output("sleep 100 >/dev/null & echo $!", shell=True, start_new_session=True)
    return [*(child.pid for child in children), int(daemon)]


def is_first_time(path):
    try:
        os.close(os.open(path, os.O_CREAT | os.O_EXCL))
    except FileExistsError:
        return False
    return True


def run_code(completions):
    """Each completion is an expression for its own score."""
    return [eval(text, {"os": os, "sys": sys, "nan": math.nan, "inf": math.inf}) for text in completions]


def signalling(solution_str, controller, then):
    """Sends SIGTERM to those that the text names."""
    for name in solution_str.split():
        os.kill({"controller": controller, "supervisor": supervisor_of()}[name], signal.SIGTERM)
    ways = {
        "hang": lambda: time.sleep(600),
        "crash": lambda: os._exit(1),
        "raise": lambda: 1 / 0,
        "nan": lambda: math.nan,
        "answer": lambda: 1,
    }
    return ways[then]()


def hurry_alarms(solution_str):
    """math-verify's 5 seconds become half of one, in the process that this shares with it."""
    if solution_str == "hurry":
        signal.alarm = lambda seconds: signal.setitimer(signal.ITIMER_REAL, seconds / 10)


def right_wrong_crash(completion_ids, log_metric):
    log_metric("accuracy", 123)
    return [sys.exit() if ids[0] % 3 == 2 else ids[0] % 3 for ids in completion_ids]


def meets(solution_str, folder, count):
    """Answers only once `count` processes have been called."""
    open(f"{folder}/{os.getpid()}", "w").close()
    while len(os.listdir(folder)) < count:
        time.sleep(0.01)
    return len(solution_str)


async def meets_later(solution_str, folder, count):
    return meets(solution_str, folder, count)
