"""Has a server run a program. Each call that is under way has a server of its own, which later calls use again."""

import json
import os
import site
import socket
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Literal

from syncline.errors import InputError, RunError
from syncline.sandbox.usage import MOST_OUTPUT_BYTES, Limits

LEAST_MEMORY_MB, _MOST = 64, 10**6  # the interpreter takes a part of the memory

_START = (
    "import sys; sys.path.insert(0, sys.argv[1]); from syncline.sandbox.server import serve; "
    "serve(int(sys.argv[2]), *sys.argv[3:])"
)


@dataclass(frozen=True)
class ProgramResult:
    stdout: str
    stderr: str
    returncode: int  # negative for a signal. Never 0 after a limit
    limit: Literal["time", "memory", "processes", "disk", "output"] | None = None  # that ended it


def run_python(
    code: str, stdin: str = "", *, seconds: float = 5, memory_mb: float = 512, isolation: str = "auto"
) -> ProgramResult:
    """Runs a Python script in an empty folder, with no network and none of your files or variables."""
    return run(read_limits(seconds, memory_mb, isolation), code, stdin)[0]


def read_limits(seconds: Any, memory_mb: Any, isolation: Any, prefix: str = "") -> Limits:
    """`prefix` goes before a key in a message."""
    for key, value, least in (("seconds", seconds, 0.01), ("memory_mb", memory_mb, LEAST_MEMORY_MB)):
        if isinstance(value, bool) or not isinstance(value, int | float) or not least <= value <= _MOST:
            raise InputError(f"{prefix}{key} is {value!r}. Give a number from {least} to {_MOST:,}.")
    if isolation not in ("auto", "none"):
        raise InputError(f"{prefix}isolation is {isolation!r}. Give auto, or none as text.")
    return Limits(seconds, memory_mb, isolation == "auto")


def run(limits: Limits, code: str, stdin: str = "", test: str | None = None) -> list[ProgramResult]:
    """The program's result and then, if there is a test, the test's."""
    texts = [stdin, "", "", code, *(() if test is None else ("", test))]
    if wrong := [each for each in texts if not isinstance(each, str)]:
        raise InputError(f"A program and its input are text, and this is {type(wrong[0]).__name__}.")
    with ExitStack() as stack:
        files = [stack.enter_context(_file_with(text)) for text in texts]
        reply = _ask(limits, [file.fileno() for file in files])
        if "unavailable" in reply:
            raise InputError(
                f"this machine can't isolate a program: {reply['unavailable']}. To run what the model writes "
                "with your own permissions, as inside a container made for that, set isolation: none."
            )
        if "error" in reply:
            raise RunError(f"A program could not be started: {reply['error']}.")
        outputs = [(_text_of(files[1]), _text_of(files[2])), *[("", _text_of(each)) for each in files[4:5]]]
    return [
        _result(*texts, status, reply["limit"])
        for texts, status in zip(outputs, reply["statuses"], strict=True)
    ]


def _result(stdout: str, stderr: str, status: int, limit: Any) -> ProgramResult:
    if status and not limit and stderr.endswith("MemoryError\n"):
        limit = "memory"
    return ProgramResult(stdout, stderr, status or int(limit is not None), limit)


def _file_with(text: str) -> IO[bytes]:
    """Not a pipe, as programs ask for the size of their input."""
    has_memory_files = hasattr(os, "memfd_create")
    file = open(os.memfd_create("program"), "r+b") if has_memory_files else tempfile.TemporaryFile()  # noqa: SIM115
    file.write(text.encode(errors="replace"))
    file.seek(0)
    return file


def _text_of(file: IO[bytes]) -> str:
    size = min(os.fstat(file.fileno()).st_size, MOST_OUTPUT_BYTES)
    return os.pread(file.fileno(), size, 0).decode(errors="replace")


class _Server:
    def __init__(self) -> None:
        self.socket, theirs = socket.socketpair()
        self.socket.settimeout(None)
        self.temporary = tempfile.gettempdir()
        packages = [
            path for path in (*site.getsitepackages(), site.getusersitepackages()) if path in sys.path
        ]
        arguments = [str(Path(__file__).parents[2]), str(theirs.fileno()), self.temporary, *packages]
        # The first two make a set's order and a thread's memory the same in every run. Python may need the others.
        environment = {"PYTHONHASHSEED": "0", "MALLOC_ARENA_MAX": "1", "LANG": "C.UTF-8"}
        environment |= {
            name: os.environ[name] for name in ("LD_LIBRARY_PATH", "PYTHONHOME") if name in os.environ
        }
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-S", "-P", "-B", "-X", "utf8", "-c", _START, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                cwd="/",
                env=environment,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # so that after Ctrl-C or Ctrl-Z it still ends its program
            )

    def close(self) -> None:
        """It ends its program, removes the folder and leaves."""
        with self.socket, suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)
        self.process.wait()


_idle: list[_Server] = []
os.register_at_fork(after_in_child=_idle.clear)


def _take() -> _Server:
    with suppress(IndexError):
        while True:
            server = _idle.pop()
            if server.process.poll() is None and server.temporary == tempfile.gettempdir():
                return server
            server.close()
    return _Server()


def _ask(limits: Limits, fds: Sequence[int]) -> dict[str, Any]:
    server = _take()
    try:
        reply = b""
        with suppress(ConnectionError):
            socket.send_fds(server.socket, [json.dumps(limits).encode()], fds)
            reply = server.socket.recv(2**16)
        if not reply:
            raise ServerLost("The process that runs programs was killed.")
    except BaseException:
        server.close()
        raise
    _idle.append(server)
    return json.loads(reply)


class ServerLost(RunError):
    """Without isolation, the program may have done it."""
