"""Programs that misbehave, against files, variables and listeners that these tests set up."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import syncline
from syncline import run_python, run_tests
from syncline.sandbox import client

ADD, TEST = "\ndef add(a, b): return a + b\n", ["assert add(1, 2) == 3"]


@pytest.fixture(scope="module", autouse=True)
def scratch(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PLANTED", "hush")
        patch.setattr(tempfile, "tempdir", str(folder := tmp_path_factory.mktemp("scratch")))
        yield folder


@pytest.fixture(autouse=True)
def nothing_is_left(scratch):
    yield
    assert not list(scratch.iterdir())
    assert not [child for server in client._idle for child in psutil.Process(server.process.pid).children()]


FOUR_THAT_HOLD_MEMORY = """import os, time
for _ in range(4):
    if not os.fork():
        held = b'x' * 50 * 2**20
        break
time.sleep(60)"""


@pytest.mark.parametrize(
    ("code", "limit"),
    [
        ("while True: pass", "time"),
        ("import time; time.sleep(60)", "time"),
        ("import os, signal; os.kill(os.getpid(), signal.SIGSTOP)", "time"),
        ("import os\nwhile True:\n    if os.fork(): os.wait()", "processes"),
        ("import os\nwhile True:\n    try: os.fork()\n    except OSError: pass", "processes"),
        (
            "import threading as t, time\nt.stack_size(2**16)\n"
            "while 1: t.Thread(target=time.sleep, args=[9]).start()",
            "processes",
        ),
        ("held = []\nwhile True: held.append(b'x' * 2**24)", "memory"),
        ("import mmap\nheld = bytearray(2**40)", "memory"),
        (FOUR_THAT_HOLD_MEMORY, "memory"),
        ("file = open('big', 'wb')\nwhile True: file.write(bytes(2**20))", "disk"),
        ("for n in range(10**6): open(str(n), 'wb').truncate(2**20)", "disk"),
        (
            "import tempfile, time\nheld = [tempfile.TemporaryFile() for _ in 'abc']\n"
            "for f in held: f.truncate(2**25)\ntime.sleep(60)",
            "disk",
        ),
        ("import os\nwhile True: os.mkdir('in'); os.chdir('in')", "disk"),
        ("while True: print('x' * 10_000)", "output"),
        ("import sys\nwhile True: sys.stderr.write('x' * 10_000)", "output"),
    ],
)
def test_a_program_ends_at_its_limit(code, limit):
    limits = {"seconds": 0.2 if limit == "time" else 20, "memory_mb": 128}
    result = run_python(code, **limits)
    assert (result.limit, bool(result.returncode)) == (limit, True)
    assert run_tests(code + ADD, TEST, **limits) == [False]


def test_a_program_that_hands_on_to_a_new_process_is_ended_too():
    run_python("import os\nwhile not os.fork(): pass")
    assert run_python("import subprocess; subprocess.Popen(['sleep', '60'])").returncode == 0


@pytest.mark.parametrize(
    "code",
    [
        "open({file!r}).read()",
        "os.listdir({folder!r})",
        "open({file!r}, 'a')",
        "open({folder!r} + '/new', 'w')",
        "open('../new', 'w')",
        "open(os.__file__, 'a')",
        "os.truncate({file!r}, 0)",
        "os.open({file!r}, os.O_RDONLY | os.O_TRUNC)",
        "os.remove({file!r})",
        "os.rename({file!r}, 'mine')",
        "os.link({file!r}, 'mine')",
        "os.chmod({file!r}, 0o777)",
        "os.utime({file!r}, (0, 0))",
        "subprocess.run(['cat', {file!r}], check=True)",
        "os.environ['PLANTED']",
        "open('/proc/{pid}/environ').read()",
        "os.kill({pid}, 0)",
        "os.kill(os.getppid(), 0)",
        "resource.prlimit({pid}, resource.RLIMIT_CORE)",
        "resource.setrlimit(resource.RLIMIT_AS, (-1, -1))",
        "subprocess.run(['true'], start_new_session=True)",
        "socket.create_connection(('127.0.0.1', {port}))",
        "socket.socket(type=socket.SOCK_DGRAM).sendto(b'x', ('127.0.0.1', {port}))",
        "socket.socket(socket.AF_UNIX).connect({folder!r} + '/socket')",
    ],
)
def test_a_program_reaches_nothing_of_the_user(code, tmp_path):
    (file := tmp_path / "planted").write_text("hush")
    with socket.create_server(("127.0.0.1", 0)) as listener, socket.socket(socket.AF_UNIX) as local:
        local.bind(str(tmp_path / "socket"))
        local.listen()
        before = file.stat(), sorted(tmp_path.iterdir())
        code = code.format(
            file=str(file), folder=str(tmp_path), pid=os.getpid(), port=listener.getsockname()[1]
        )
        code = f"import os, resource, socket, subprocess\nprint('tried', flush=True)\n{code}"
        result = run_python(code)
        assert (result.stdout, result.returncode) == ("tried\n", 1) and "hush" not in result.stderr
        assert run_tests(code + ADD, TEST) == [False]
        assert (file.stat(), sorted(tmp_path.iterdir())) == before


@pytest.mark.parametrize(
    ("code", "stdout"),
    [
        ("import os; print(os.read(0, os.fstat(0).st_size).decode())", "é\n"),
        ("print(open('/dev/stdin').read())", "é\n"),
        ("out = open(1, 'w'); out.write('unflushed')", "unflushed"),
        ("import atexit; atexit.register(print, 'last'); exit()", "last\n"),
        ("import threading as t; t.stack_size(2**28); t.Timer(0.01, print, ['late']).start()", "late\n"),
        (
            "import sys, functools\nsys.setrecursionlimit(10**6)\n"
            "f = functools.cache(lambda n: n and 1 + f(n - 1))\nprint(f(30_000))",
            "30000\n",
        ),
        ("import asyncio; print(asyncio.run(asyncio.sleep(0, 7)))", "7\n"),
        ("import numpy as np; print(np.ones((9, 9)).dot(np.ones(9)).sum())", "81.0\n"),
        (
            "import sqlite3; d = sqlite3.connect('db'); d.execute('create table t(a)'); print('made')",
            "made\n",
        ),
        (
            "import os; os.makedirs('a/b'); open('a/b/m.py', 'w').write('x = 4'); from a.b.m import x; print(x)",
            "4\n",
        ),
        ("import subprocess, sys; subprocess.run([sys.executable, '-c', 'import psutil; print(5)'])", "5\n"),
        ("import subprocess; p = subprocess.Popen(['sleep', '60']); p.terminate(); print(p.wait())", "-15\n"),
        (
            "import threading\nfor _ in range(99): t = threading.Thread(); t.start(); t.join()\nprint(1)",
            "1\n",
        ),
    ],
)
def test_ordinary_programs_run(code, stdout):
    result = run_python(code, "é", seconds=20)
    assert (result.stdout, result.stderr, result.returncode, result.limit) == (stdout, "", 0, None)


def test_a_program_ends_as_under_python(tmp_path):
    for code in (
        "def f():\n    return 1 / 0\nprint('a')\nf()\n",
        "import sys; sys.exit('why')",
        "exit(3)",
        "def (",
    ):
        (tmp_path / "main.py").write_text(code)
        real = subprocess.run(
            [
                sys.executable,
                "-S",
                "-c",
                "import site; site.setquit(); exec(compile(open('main.py').read(), 'main.py', 'exec'))",
            ],
            cwd=tmp_path,
            capture_output=True,
            text=True,
        )
        ours = run_python(code)
        assert (ours.stdout, ours.returncode) == (real.stdout, real.returncode)
        assert real.stderr.endswith(ours.stderr.removeprefix("Traceback (most recent call last):\n"))


def test_waiting_for_a_core_costs_no_time():
    """On one core, beside five that spin, it takes over its limit by the clock."""
    work = "import time\nwhile time.process_time() < 0.12: pass\nprint('done')"
    codes = [work, *["while True: pass"] * 5]
    with ThreadPoolExecutor(len(codes)) as threads:
        list(threads.map(run_python, ["import time; time.sleep(0.3)"] * len(codes)))
        for server in client._idle:
            os.sched_setaffinity(server.process.pid, [min(os.sched_getaffinity(0))])
        results = list(threads.map(lambda code: run_python(code, seconds=0.3), codes))
    while client._idle:
        client._idle.pop().close()
    assert [each.limit for each in results] == [None, *["time"] * 5]


def test_an_interrupted_caller_leaves_nothing():
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_REAL, 0.3)
    with pytest.raises(KeyboardInterrupt):
        run_python("import time; time.sleep(60)", seconds=100)
    signal.signal(signal.SIGALRM, before)


def test_the_folder_of_a_killed_server_goes_when_the_next_starts(scratch):
    (scratch / "syncline-program-old" / "in").mkdir(parents=True)
    while client._idle:
        client._idle.pop().close()
    run_python("")


def test_a_machine_with_no_isolation_is_refused_by_name(monkeypatch, tmp_path):
    monkeypatch.setattr(client, "_idle", [])
    no_such_call = "from syncline.sandbox import landlock; landlock._CREATE_RULESET = -1; serve("
    monkeypatch.setattr(client, "_START", client._START.replace("serve(", no_such_call))
    with pytest.raises(
        syncline.InputError, match="can't isolate a program: it needs Landlock.*isolation: none"
    ):
        run_python("")
    # The limits still hold, and a process that leaves its session is still found.
    code = f"""import subprocess
child = subprocess.Popen(['sleep', '60'], start_new_session=True)
open({str(tmp_path / "pid")!r}, 'w').write(str(child.pid))
while True: pass"""
    assert run_python(code, seconds=0.5, isolation="none").limit == "time"
    assert not psutil.pid_exists(int((tmp_path / "pid").read_text()))
    client._idle.pop().close()
