"""A group of workers in processes on this machine, seen from the controller."""

import logging
import pickle
import signal
import time
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import torch

from syncline.cluster import worker
from syncline.cluster.forkserver import Child, shared_server
from syncline.cluster.group import R, Rank, W, WorkerGroup
from syncline.cluster.pickling import dumps
from syncline.errors import RunError

_EXIT_TIMEOUT_S = 5.0
_ECHO_S = 0.5  # how long the news of a death may trail the errors that it causes in the peers


class LocalGroup(WorkerGroup[W]):
    """One process a device, forked from the shared server."""

    def __init__(
        self, factory: Callable[[Rank], W], devices: Sequence[torch.device], preload: Sequence[str]
    ) -> None:
        super().__init__(len(devices))
        pickled_factory = dumps(factory)
        self._server = shared_server()
        modules = (worker.__name__, *preload)
        threads = max(1, torch.get_num_threads() // self.size)
        self._store = Path(self._server.scratch, uuid.uuid4().hex)
        self._children: list[Child] = []
        try:
            for _ in devices:
                self._children.append(self._server.fork(f"{worker.__name__}:serve", modules))
            for index, device in enumerate(devices):
                setup = worker.Setup(Rank(index, self.size, device), str(self._store), threads, modules)
                self._send(index, dumps(setup))
                self._send(index, pickled_factory)
            self._collect()
        except BaseException:
            self.close()
            raise

    def _run(self, fn: Callable[..., R], args_by_rank: Sequence[tuple[Any, ...]]) -> list[R]:
        distinct = {id(args): args for args in args_by_rank}
        payloads = {key: dumps((fn, args)) for key, args in distinct.items()}
        for index, args in enumerate(args_by_rank):
            self._send(index, payloads[id(args)])
        return self._collect()

    def _end(self) -> None:
        for child in self._children:
            child.kill()
        deadline = time.monotonic() + _EXIT_TIMEOUT_S
        for child in self._children:
            child.exit_code(max(0.0, deadline - time.monotonic()))
            child.close()
        self._store.unlink(missing_ok=True)

    def _send(self, index: int, payload: bytes) -> None:
        with suppress(ConnectionError):  # a dead rank is reported with the replies
            self._children[index].channel.send_bytes(payload)

    def _collect(self) -> list[Any]:
        """Every rank's result, or the first failure. A call may take as long as its ranks stay alive."""
        results: dict[int, Any] = {}
        while len(results) < self.size:
            ready = wait([end for child in self._children for end in (child.channel, child.status)])
            for index, child in enumerate(self._children):
                if child.channel in ready:
                    if reply := self._receive(index):
                        results[index] = reply.result
                elif child.status in ready:
                    raise self._death(index)
        return [results[index] for index in range(self.size)]

    def _receive(self, index: int) -> worker.Reply | None:
        try:
            payload = self._children[index].channel.recv_bytes()
        except (EOFError, OSError):
            raise self._death(index) from None
        message = pickle.loads(payload)
        if isinstance(message, logging.LogRecord):
            logger = logging.getLogger(message.name)
            if logger.isEnabledFor(message.levelno):
                logger.handle(message)
            return None
        if message.error is None:
            return message
        statuses = [child.status for child in self._children]
        if message.unforeseen and (ended := wait(statuses, _ECHO_S)):
            raise self._death(next(i for i, status in enumerate(statuses) if status in ended))
        raise message.error

    def _death(self, index: int) -> RunError:
        code = self._children[index].exit_code(_EXIT_TIMEOUT_S)
        if code is None:
            self._server.stop()  # while it is dying, the next group could still take it for alive
            return RunError(f"rank {index} was lost, along with the process that started it.")
        if code >= 0:
            return RunError(f"rank {index} exited with status {code}.")
        hint = " The system does that when memory runs out." if -code == signal.SIGKILL else ""
        return RunError(f"rank {index} was ended by signal {-code} ({signal.strsignal(-code)}).{hint}")
