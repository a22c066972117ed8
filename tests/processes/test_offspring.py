"""Which processes end with the code that started them. The script is a program that starts others too."""

import subprocess
import sys

import pytest

SCRIPT = """
import multiprocessing, subprocess, time, psutil
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import resource_tracker
from syncline.processes.offspring import Offspring
from syncline.processes.parents import adopt_orphans

def sleeper():
    return subprocess.Popen(["sleep", "100"], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)

def in_background(then):
    shell = subprocess.Popen(f"sleep 100 & echo $!; {then}", shell=True, stdout=-1, start_new_session=True)
    return shell, int(shell.stdout.readline())

offspring, callers_thread, own_thread = Offspring(), ThreadPoolExecutor(1), ThreadPoolExecutor(1)
callers = [sleeper(), callers_thread.submit(sleeper).result()]
with offspring.watching():
    callers.append(callers_thread.submit(sleeper).result())
    pool = multiprocessing.get_context("fork").Pool(1)
    resource_tracker.ensure_running()
    (parent, child), (gone, daemon) = in_background("wait"), in_background("exit")
    gone.wait()
    own = [sleeper().pid, parent.pid, child, daemon, own_thread.submit(sleeper).result().pid]
callers.append(sleeper())
with offspring.watching():
    process = multiprocessing.get_context("fork").Process(target=time.sleep, args=(100,))
    process.start()
own.append(own_thread.submit(sleeper).result().pid)
try:
    assert all(map(psutil.pid_exists, own))
    offspring.end()
    assert not any(map(psutil.pid_exists, own)) and process.exitcode == -9
    assert [each.poll() for each in callers] == [None] * 4
    [tracker] = [each for each in psutil.Process().children() if each.pid not in [c.pid for c in callers]]
    assert "resource_tracker" in tracker.cmdline()[-1]
    assert not adopt_orphans(False)
finally:
    for each in callers:
        each.kill()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lists children by thread")
def test_the_watched_codes_processes_end_and_no_others():
    subprocess.run([sys.executable, "-c", SCRIPT], check=True, timeout=60)
