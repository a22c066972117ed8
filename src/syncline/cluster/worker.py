"""What a worker process does: join the process group, build its worker, and answer calls."""

import importlib
import logging
import os
import pickle
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from logging.handlers import QueueHandler
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import psutil
import torch
import torch.distributed as dist

from syncline import peers
from syncline.cluster.group import Rank, rank_error
from syncline.cluster.pickling import dumps
from syncline.cluster.rendezvous import PATIENCE, Rendezvous
from syncline.errors import SynclineError, WorkerLost
from syncline.processes.triton_cache import claim_triton_cache


class RankSettings(NamedTuple):
    """With the pickled factory, the first message to a worker. Each later one is a call."""

    rank: Rank
    label: str
    meeting: Rendezvous
    host: str | None  # the address at which other hosts reach this one; None keeps the rank on loopback
    threads: int
    preload: tuple[str, ...]


class Reply(NamedTuple):
    """Ends a call. Any number of log records may come before it."""

    result: Any = None
    error: Exception | None = None
    unforeseen: bool = False  # the error may be no more than the echo of a peer's death


class Call(NamedTuple):
    fn: Callable[..., Any]
    args: tuple[Any, ...]
    is_stream: bool = False  # as `RemoteGroup.stream` says. It has updates, and no reply


UPDATE = b"u"  # begins a message that a stream has yielded. No pickle begins so


class _Outbox:
    def __init__(self, channel: Connection) -> None:
        self._channel = channel
        self._lock = threading.Lock()  # any thread may log

    def put_nowait(self, message: Reply | logging.LogRecord) -> None:
        self.send(dumps(message))

    def send(self, payload: bytes) -> None:
        with self._lock:
            self._channel.send_bytes(payload)


def serve(channel: Connection) -> None:
    """A worker process's main. It returns only when the controller has gone."""
    with suppress(EOFError, ConnectionError):
        settings, pickled_factory = pickle.loads(channel.recv_bytes())
        outbox = _Outbox(channel)
        _forward_warnings(outbox)
        try:
            _answer(settings, pickled_factory, channel, outbox)
        except BaseException as error:
            unforeseen = isinstance(error, WorkerLost) or not isinstance(error, SynclineError)
            outbox.put_nowait(Reply(error=rank_error(settings.label, error), unforeseen=unforeseen))
        # Leaving now would break the peers' connections, and their errors could overtake the real one.
        while True:
            channel.recv_bytes()


def _answer(settings: RankSettings, pickled_factory: bytes, channel: Connection, outbox: _Outbox) -> None:
    claim_triton_cache()
    for name in settings.preload:
        importlib.import_module(name)
    store = settings.meeting.connect()
    _join(settings, store)
    factory: Callable[[Rank], Any] = pickle.loads(pickled_factory)
    worker = factory(settings.rank)
    del factory
    outbox.put_nowait(Reply())
    while True:
        call: Call = pickle.loads(channel.recv_bytes())
        if call.is_stream:
            _send_updates(call.fn(worker, channel.poll, *call.args), outbox)
        else:
            outbox.put_nowait(Reply(call.fn(worker, *call.args)))
        del call


def _send_updates(updates: Iterator[Any], outbox: _Outbox) -> None:
    for update in updates:
        outbox.send(UPDATE + dumps(update))


def _join(settings: RankSettings, store: dist.Store) -> None:
    """Every rank must call this."""
    rank = settings.rank
    torch.set_num_threads(settings.threads)
    _choose_interface(settings.host)
    peers.join_run(settings.meeting.secret, settings.meeting.name)
    # Subgroups don't inherit a timeout, and torch's default would end the wait for a slow but live rank.
    dist.distributed_c10d.default_pg_timeout = dist.distributed_c10d.default_pg_nccl_timeout = PATIENCE
    on_gpu = rank.device.type == "cuda"
    if on_gpu:
        torch.cuda.set_device(rank.device)
    dist.init_process_group(
        "nccl" if on_gpu else "gloo",
        store=store,
        rank=rank.index,
        world_size=rank.world_size,
        # NCCL then connects at once, so a first transfer needn't involve every rank.
        device_id=rank.device if on_gpu else None,
    )
    if not on_gpu:
        peers.check_members(dist.group.WORLD)


def _choose_interface(host: str | None) -> None:
    if host is None:
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
        return
    # Left alone, gloo takes whatever the host's name resolves to, and that is often a loopback address.
    for interface, addresses in psutil.net_if_addrs().items():
        if any(entry.address == host for entry in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)


def _forward_warnings(outbox: _Outbox) -> None:
    handler = QueueHandler(outbox)  # type: ignore[arg-type]
    handler.setLevel(logging.WARNING)
    logger = logging.getLogger("syncline")
    logger.handlers = [handler]
    logger.propagate = False
