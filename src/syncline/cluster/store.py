"""The key-value store through which ranks on several hosts learn each other's addresses.

torch's TCPStore lets any caller list, read and write its keys. Here a caller first answers a challenge with
the run's secret, and every message after that is signed.
"""

import socket
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from typing import Any, Self

import torch.distributed as dist

from syncline import peers

_CONNECT_TIMEOUT_S = 300.0
_CHALLENGE_TIMEOUT_S = 60.0
_MAX_UNPROVEN = 64  # callers at a time; more wait in the listener's queue
_WAIT_S = 0.25  # the longest that one request waits for a key
_MAX_MESSAGE_BYTES = 2**24


class StoreServer:
    """Runs in the controller, with a thread for each caller."""

    def __init__(self, listener: socket.socket, secret: bytes) -> None:
        self.port: int = listener.getsockname()[1]
        self._listener, self._secret = listener, secret
        self._values: dict[str, bytes] = {}
        self._changed = threading.Condition()
        self._lines: set[socket.socket] = set()
        self._unproven = threading.Semaphore(_MAX_UNPROVEN)
        self._closed = False
        listener.listen(socket.SOMAXCONN)
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self) -> None:
        self._closed = True
        for line in (self._listener, *self._lines.copy()):
            _hang_up(line)
        self._listener.close()

    def _accept(self) -> None:
        while self._unproven.acquire() and not self._closed:
            try:
                line, _ = self._listener.accept()
            except OSError:
                self._unproven.release()
                time.sleep(_WAIT_S)
            else:
                threading.Thread(target=self._serve, args=(line,), daemon=True).start()

    def _serve(self, line: socket.socket) -> None:
        self._lines.add(line)
        # An answer of the wrong form fails an assertion in multiprocessing.
        refusals = (AuthenticationError, AssertionError, peers.Stranger)
        with line, suppress(OSError, EOFError, *refusals), self._admit(line) as channel:
            while not self._closed:
                request = peers.verified(channel.recv_bytes(_MAX_MESSAGE_BYTES), self._secret)
                channel.send_bytes(peers.signed(self._answer(*request), self._secret))
        self._lines.discard(line)

    def _admit(self, line: socket.socket) -> Connection:
        deadline = threading.Timer(_CHALLENGE_TIMEOUT_S, _hang_up, [line])
        deadline.daemon = True
        try:
            deadline.start()
            channel = _as_channel(line)
            deliver_challenge(channel, self._secret)
            answer_challenge(channel, self._secret)
            return channel
        finally:
            deadline.cancel()
            self._unproven.release()

    def _answer(self, verb: str, keys: Sequence[str], argument: Any) -> list[bytes] | None:
        """The keys' values once the request is done, or None if one is missing."""
        with self._changed:
            if verb == "get":
                self._changed.wait_for(lambda: self._values.keys() >= set(keys), argument)
            else:
                (key,) = keys
                self._values[key] = (
                    argument if verb == "set" else b"%d" % (int(self._values.get(key, 0)) + argument)
                )
                if argument != 0:  # adding 0 is how a counter is read
                    self._changed.notify_all()
            return [self._values[key] for key in keys] if self._values.keys() >= set(keys) else None


class StoreClient(dist.Store):
    """Has the methods that gloo and NCCL call. Any thread may use it."""

    timeout: timedelta  # torch's own property, which its stubs lack

    def __init__(self, host: str, port: int, secret: bytes) -> None:
        super().__init__()
        self._secret, self._name, self._lock = secret, f"the run's store at {host}:{port}", threading.Lock()
        try:
            with socket.create_connection((host, port), _CONNECT_TIMEOUT_S) as line:
                self._channel = _as_channel(line)
            answer_challenge(self._channel, secret)
            deliver_challenge(self._channel, secret)
        except AuthenticationError as error:
            raise peers.Stranger(f"This process and {self._name} have different secrets.") from error
        except (OSError, EOFError) as error:
            raise dist.DistNetworkError(f"Can't reach {self._name}: {error!r}") from error

    def set(self, key: str, value: str | bytes) -> None:
        self._ask("set", [key], value.encode() if isinstance(value, str) else value)

    def add(self, key: str, value: int) -> int:
        return int(self._ask("add", [key], value)[0])

    def get(self, key: str) -> bytes:
        return self._await([key], self.timeout)[0]

    def check(self, keys: Sequence[str]) -> bool:
        return self._ask("get", keys, 0) is not None

    def wait(self, keys: Sequence[str], timeout: timedelta | None = None) -> None:
        self._await(keys, timeout or self.timeout)

    def clone(self) -> Self:
        return self

    def _await(self, keys: Sequence[str], timeout: timedelta) -> list[bytes]:
        deadline = time.monotonic() + timeout.total_seconds()
        while (values := self._ask("get", keys, _WAIT_S)) is None:
            if time.monotonic() > deadline:
                raise dist.DistStoreError(f"Waited {timeout} for {', '.join(keys)} in {self._name}.")
        return values

    def _ask(self, verb: str, keys: Sequence[str], argument: Any) -> Any:
        with self._lock:
            try:
                self._channel.send_bytes(peers.signed((verb, list(keys), argument), self._secret))
                return peers.verified(self._channel.recv_bytes(_MAX_MESSAGE_BYTES), self._secret)
            except (OSError, EOFError) as error:
                raise dist.DistNetworkError(f"Lost the link to {self._name}: {error!r}") from error


def _as_channel(line: socket.socket) -> Connection:
    line.setblocking(True)
    line.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return Connection(line.dup().detach())


def _hang_up(line: socket.socket) -> None:
    with suppress(OSError):
        line.shutdown(socket.SHUT_RDWR)
