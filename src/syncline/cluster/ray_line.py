"""The controller's way to a rank that a Ray actor keeps."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayError

from syncline.cluster.actor import Address
from syncline.cluster.process import News
from syncline.processes.tree import EXIT_TIMEOUT_S


class RayLine:
    def __init__(self, actor: Any, host: str) -> None:
        self.actor, self.host = actor, host
        self.place = f" on {host}"
        self.address: Address = (host, 0)  # where its actor can be probed
        self.peers: Sequence[Address] = ()
        self._asked: Any = None
        self._stopping: Any = None
        self._silent = False

    def send(self, payload: bytes) -> None:
        self.actor.send.remote(payload)

    def poll(self, timeout_s: float) -> News:
        if self._asked is None:
            self._asked = self.actor.poll.remote(timeout_s, self.peers)
        try:
            news = ray.get(self._asked, timeout=2 * timeout_s)
        except GetTimeoutError:
            self._silent = True
            return News(trouble="has not answered")
        except RayError as error:
            self._silent = True
            reason = " ".join(str(error).splitlines()[-1].split())
            return News(end=f"was lost along with its Ray actor ({reason})")
        self._asked, self._silent = None, False
        return news

    def kill(self) -> None:
        self._stopping = self.actor.stop.remote()

    def close(self) -> None:
        with suppress(RayError):
            ray.get(self._stopping, timeout=EXIT_TIMEOUT_S / 10 if self._silent else EXIT_TIMEOUT_S)
        ray.kill(self.actor)
