"""What runs in a Ray actor: it starts one rank on its host, relays its calls, and watches its links.

The rank is a process of its own, so the actor answers whatever the rank does, and can kill a stopped one.
"""

import errno
import os
import socket
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from syncline.cluster.process import News, RankProcess
from syncline.cluster.ray_hosts import own_gpu
from syncline.processes.deadline import Deadline

Address = tuple[str, int]

_PROBE_EVERY_S = 1.0
_PROBE_TIMEOUT_S = 2.0
_MOUNT_LAG_S = 3.0  # a network file system may show a new file late


class RankActor:
    def __init__(
        self, preload: Sequence[str], folder: str, path: Sequence[str], environment: dict[str, str]
    ) -> None:
        """`folder` and `path` are the controller's, and count as far as this host has them."""
        with suppress(OSError):
            os.chdir(folder)
        os.environ.update(environment)
        sys.path += [entry for entry in path if entry not in sys.path]
        self._gpu = own_gpu()
        self._rank = RankProcess(preload)
        self._peers: Sequence[Address] = ()
        self._unreachable: str | None = None

    def listen(self, host: str, controller: Address, timeout_s: float) -> tuple[Address, int | None]:
        """Starts the watch. Returns where other actors can probe this rank's tensors' network, and its GPU."""
        listener = listen_on(_tensor_address() or host)
        threading.Thread(target=_answer_probes, args=(listener,), daemon=True).start()
        threading.Thread(target=self._probe_peers, daemon=True).start()
        threading.Thread(target=self._end_when_cut_off, args=(controller, timeout_s), daemon=True).start()
        return listener.getsockname()[:2], self._gpu

    def send(self, payload: bytes, _after: None) -> None:
        self._rank.send(payload)

    def poll(self, timeout_s: float, peers: Sequence[Address]) -> News:
        self._peers = peers
        news = self._rank.poll(timeout_s)
        if news == News() and (host := self._unreachable):
            return News(trouble=f"has had no link to {host}")
        return news

    def stop(self) -> None:
        self._rank.close()

    def sees(self, folder: Path, sizes: dict[str, int]) -> bool:
        """Whether `folder` has files of these names and sizes."""
        for wait_s in Deadline(_MOUNT_LAG_S):
            with suppress(OSError):
                if all((folder / name).stat().st_size == size for name, size in sizes.items()):
                    return True
            time.sleep(wait_s)
        return False

    def _probe_peers(self) -> None:
        while True:
            self._unreachable = next((peer[0] for peer in self._peers if not _reachable(peer)), None)
            time.sleep(_PROBE_EVERY_S)

    def _end_when_cut_off(self, controller: Address, timeout_s: float) -> None:
        """The controller can't kill a rank that it can't reach, and that rank might go on writing files."""
        round_s = _PROBE_TIMEOUT_S + _PROBE_EVERY_S
        patience = Deadline(timeout_s + round_s, round_s)
        while not patience.has_passed():
            time.sleep(_PROBE_EVERY_S)
            if _reachable(controller):
                patience = Deadline(timeout_s + round_s, round_s)
        self._rank.kill()


def listen_on(host: str) -> socket.socket:
    return socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)


def _reachable(address: Address) -> bool:
    try:
        socket.create_connection(address, _PROBE_TIMEOUT_S).close()
    except OSError as error:
        return error.errno == errno.ECONNREFUSED  # which also came over the link
    return True


def _answer_probes(listener: socket.socket) -> None:
    while True:
        with suppress(ConnectionError):
            listener.accept()[0].close()


def _tensor_address() -> str | None:
    """This host's IPv4 address on the interface that the user chose for gloo or NCCL, if any."""
    interfaces = psutil.net_if_addrs()
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        for entry in interfaces.get(os.getenv(variable, "").lstrip("=").partition(",")[0], ()):
            if entry.family == socket.AF_INET:
                return entry.address
    return None
