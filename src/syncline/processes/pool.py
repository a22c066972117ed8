"""The processes that run the user's code, such as rewards and tools. Each makes one call at a time."""

import os
import pickle
import re
import select
import signal
import struct
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, Generic, Literal, NamedTuple, TypeVar

from syncline.config.secrets import scrub
from syncline.errors import InputError, RunError
from syncline.processes import user_code
from syncline.processes.deadline import Deadline
from syncline.processes.forkserver import ForkRequest
from syncline.processes.supervisor import Child, Supervisor, shared_supervisor
from syncline.stopping import STOP_SIGNALS, raise_if_spoilt, stop_signal

LOAD_TIMEOUT_S = 600.0  # a file may load a model
# A scheduler signals a job's processes one after another, so the user's may die this long before ours hear.
SIGNAL_SPREAD_S = 0.1

_EXIT_GRACE_S = 2.0  # for the user's files to be flushed
_LENGTH = struct.Struct("Q")  # of the pickle that follows
_READ_BYTES = 2**18
# Python reads these variables only as it starts, so a pool can't share a supervisor that had others.
_READ_AT_START = re.compile("PYTHON(?!BREAKPOINT)|LD_|DYLD_|LANG|LC_|TZ")  # Ray sets that one
_FIRST_ENVIRONMENT = dict(os.environ)

T = TypeVar("T")


class ProcessLost(RunError):
    """A call gave no answer, and its process is gone."""


class Signalled(ProcessLost):
    """A signal came that was no request to stop. What was under way can't be trusted, and may be tried again."""


class _Unpicklable(Exception):
    """The code is from a module that only the controller can find, for example."""


class Answer(NamedTuple):
    """Ends a call. Any number of the host's own messages may come before it."""

    kind: Literal["done", "error", "crashed", "unpicklable"]
    value: Any  # what the method returned, or what went wrong
    ran_programs: bool = False

    def result(self, hide: Callable[[str], str] = scrub) -> Any:
        """Raises `InputError` with what the user's code did wrong, or `ProcessLost`."""
        if self.kind != "done":
            raise (InputError if self.kind == "error" else ProcessLost)(hide(self.value))
        return self.value


class UserProcess:
    """The controller's handle on one process of a pool."""

    def __init__(self, child: Child, signals: int) -> None:
        self.child = child
        self.signals = signals  # the pool's count when it started
        self.crash: str | None = None  # how it ended, if it did so by itself
        self._unread, self._poller = bytearray(), select.poll()
        self._poller.register(child.channel, select.POLLIN)

    def send(self, message: tuple[str, tuple[Any, ...]] | bytes | None) -> None:
        """A method of the host and its arguments, or None to have it leave."""
        with suppress(OSError):  # `receive` reports it
            self.child.channel.send(message)

    def receive(self, wait_s: float) -> list[Any]:
        """The messages that have come. If the process has died, an answer says so."""
        if not self._poller.poll(1000 * wait_s):
            return []
        data = b""
        with suppress(OSError):
            data = os.read(self.child.channel.fileno(), _READ_BYTES)
        if not data:
            self.child.close()
            self.crash = _describe_exit(self.child.exit_code)
            return [Answer("crashed", f"crashed its process ({self.crash})")]
        unread, messages = self._unread, []
        unread += data
        while len(unread) > _LENGTH.size:
            if len(unread) < (end := _LENGTH.size + _LENGTH.unpack_from(unread)[0]):
                break
            messages.append(pickle.loads(unread[_LENGTH.size : end]))
            del unread[:end]
        return messages

    def is_idle(self) -> bool:
        return not self.child.channel.closed and not self._poller.poll(0)

    def kill(self) -> None:
        """Ends it and whatever it started."""
        self.child.close()


class Pool(Generic[T]):
    """Starts a process whenever none is idle. Only they import the user's files. Any thread may use it.

    Each process makes a `host(code, channel)`, whose methods the controller calls. `load(pool, process)` makes
    the first calls to each, and `contents` is what it returned for the first. `preloads` allows `preload`.
    """

    def __init__(
        self, host: type, code: Any, load: Callable[["Pool[T]", UserProcess], T], *, preloads: bool = False
    ) -> None:
        user_code.refuse_while_loading()
        self._host, self._code, self._load, self._preloads = host, code, load, preloads
        self._lock, self._closed = threading.Lock(), False
        self._idle: list[UserProcess] = []
        self._all = weakref.WeakSet[UserProcess]()
        self._signals = 0  # the stop signals that have reached the supervisor in this pool's time
        self._request = ForkRequest.here(f"{__name__}:_serve", host.__module__)  # so that all are alike
        self._use(user_code.try_pickling((host, code)))
        try:
            process, self.contents = self._start()
        except BaseException:
            self.close()
            raise
        self.give_back(process)

    def preload(self, like: ForkRequest) -> None:
        """Later processes start with those modules imported, in that environment, and share their memory.

        Unless the code then fails to load, or they would share a file. Call it before the pool is used: a
        supervisor that is importing answers no questions, and would be taken for dead.
        """
        assert self._preloads
        ours, files = self._request, self._supervisor.open_files()
        self._request = like._replace(
            entry=ours.entry, preload=ours.preload + like.preload, folder=ours.folder
        )
        with suppress(InputError):
            self.give_back(self._start()[0])
            if self._supervisor.open_files() <= files:
                return
        self._supervisor.close()
        self._request = ours
        self._use(self._pickled)

    def take(self) -> UserProcess:
        self.check_stop()
        while True:
            with self._lock:
                process = self._idle.pop() if self._idle else None
            if process is None:
                return self._start()[0]
            if process.signals == self._signals and process.is_idle():
                return process
            process.kill()  # it died or was signalled while idle, which is no call's fault

    def give_back(self, process: UserProcess) -> None:
        with self._lock:
            if not self._closed:
                self._idle.append(process)
                return
        process.kill()

    def call(self, process: UserProcess, timeout_s: float, method: str, *arguments: Any) -> Answer:
        """After a crash, a missed deadline or an exception, the process is gone."""
        try:
            process.send((method, arguments))
            late = Answer("crashed", f"gave no answer in {timeout_s:g} s")
            answer = self.await_answer(process, timeout_s) or late
            if answer.kind == "unpicklable":
                raise _Unpicklable
            if answer.kind == "crashed":
                process.kill()
            self.verify(process, failed=answer.kind != "done")
        except BaseException:
            process.kill()
            raise
        return answer

    def await_answer(self, process: UserProcess, timeout_s: float) -> Answer | None:
        for wait_s in Deadline(timeout_s):
            for message in process.receive(wait_s):
                if isinstance(message, Answer):
                    return message
            self.check_stop()
        return None

    def verify(self, process: UserProcess, *, failed: bool, ran_programs: bool = False) -> None:
        """Call before accepting what a process gave. Raises `Stopped` or `Signalled` if it can't be trusted."""
        if failed or ran_programs:
            time.sleep(SIGNAL_SPREAD_S)
        signals = self._count_signals()
        raise_if_spoilt(disturbed=failed or signals > 0)
        self._require_open()
        if signals != process.signals:
            raise Signalled("was interrupted by a signal")

    def check_stop(self, *, failed: bool = False) -> None:
        """Raises `Stopped` if there is a stop, and it may have changed what the processes gave."""
        if stop_signal():
            raise_if_spoilt(disturbed=failed or self._count_signals() > 0)

    def close(self) -> None:
        with self._lock:
            self._closed, idle, self._idle = True, self._idle, []
            everyone = list(self._all)
        for process in idle:
            process.send(None)  # closing isn't enough when a fork holds a copy of this end
        for wait_s in Deadline(_EXIT_GRACE_S):
            if all(process.child.has_ended(wait_s) for process in idle):
                break
        for process in everyone:
            process.child.end()  # a thread that still uses one closes it
        for process in idle:
            process.kill()
        if not self._is_shared:
            self._supervisor.close()

    def _use(self, pickled: bytes | None) -> None:
        """Code that has no pickle reaches its processes in a fork of this one."""
        changed = os.environ.items() ^ _FIRST_ENVIRONMENT.items()
        self._pickled, inherited = pickled, () if pickled else (self._host, self._code)
        is_own = self._preloads or any(map(_READ_AT_START.match, dict(changed)))
        self._is_shared = not inherited and not is_own
        self._supervisor = shared_supervisor(__name__) if self._is_shared else Supervisor(inherited=inherited)
        self._earlier_signals = self._supervisor.count_stop_signals() - self._signals

    def _count_signals(self) -> int:
        self._signals = max(self._supervisor.count_stop_signals() - self._earlier_signals, self._signals)
        return self._signals

    def _require_open(self) -> None:
        if self._closed:
            raise RunError("The processes for the user's code were closed while they were in use.")

    def _start(self) -> tuple[UserProcess, T]:
        with self._lock:
            self._require_open()
            signals, pickled = self._count_signals(), self._pickled
            child = self._supervisor.fork(self._request)
            self._all.add(process := UserProcess(child, signals))
        try:
            if pickled is not None:
                process.send(pickled)
            return process, self._load(self, process)
        except _Unpicklable:
            with self._lock:
                if self._pickled is not None and not self._closed:
                    if not self._is_shared:
                        self._supervisor.close()
                    self._use(None)
            return self._start()
        except BaseException:
            process.kill()
            raise


def report(channel: Connection, message: Any) -> None:
    """Sends from a pool's process, in a form that lets the controller read many messages at once."""
    pickled = pickle.dumps(message)
    unsent = memoryview(_LENGTH.pack(len(pickled)) + pickled)
    while unsent:
        unsent = unsent[os.write(channel.fileno(), unsent) :]


def _serve(channel: Connection, *inherited: Any) -> None:
    """The main of a pool's process."""
    for number in STOP_SIGNALS:  # as in a new Python program
        signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)
    with suppress(EOFError, ConnectionError, KeyboardInterrupt):
        try:
            make_host, code = inherited or user_code.unpickle(channel.recv())
        except BaseException:
            return report(channel, Answer("unpicklable", None))
        host, programs = make_host(code, channel), user_code.Programs()
        for method, arguments in iter(channel.recv, None):
            try:
                answer = Answer("done", getattr(host, method)(*arguments))
            except BaseException as error:
                is_crash = user_code.is_crash(error)
                answer = crashed(error) if is_crash else Answer("error", user_code.explain(error))
            report(channel, answer._replace(ran_programs=programs.have_run()))


def crashed(error: BaseException) -> Answer:
    return Answer("crashed", f"raised {user_code.describe(error)}")


def _describe_exit(code: int | None) -> str:
    """Shorter than `how_it_ended`, since a model reads it as a tool's result."""
    if code is None:
        return "killed from outside"
    return (code < 0 and signal.strsignal(-code)) or f"exit status {code}"
