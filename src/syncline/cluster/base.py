"""A run's seats, and the groups of workers that sit on them."""

import secrets
import tempfile
import threading
import uuid
from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from syncline.cluster.group import Rank, W, WorkerGroup
from syncline.cluster.pickling import dumps
from syncline.cluster.remote import Line, RemoteGroup
from syncline.cluster.rendezvous import Rendezvous
from syncline.cluster.worker import RankSettings
from syncline.errors import InputError, RunError


class Seat(NamedTuple):
    """A rank's process, not yet told what to do."""

    line: Line
    device: torch.device
    host: str | None = None  # the address at which other hosts reach it; None keeps it on loopback


class Cluster(AbstractContextManager["Cluster"]):
    """Seats 0 to `ranks` - 1, one for each device of the run. Any thread may call any method."""

    def __init__(self, device_type: str, ranks: int, timeout_s: float) -> None:
        self.device_type, self.ranks, self.timeout_s = device_type, ranks, timeout_s
        self._threads = max(1, torch.get_num_threads() // ranks)
        self._secret = secrets.token_bytes(32)
        self._lock = threading.RLock()
        self._seating = threading.Lock()  # keeps the back end open while seats are being taken
        self._groups: dict[WorkerGroup[Any], range] = {}
        self._meetings: list[tuple[Rendezvous, dist.Store]] = []
        self._closed = False

    def start(
        self,
        factory: Callable[[Rank], W],
        seats: range,
        preload: Sequence[str] = (),
        together: int = 1,
        name: str = "",
    ) -> WorkerGroup[W]:
        """A worker on each seat, built by `factory`. The group has a default process group of its own.

        Each run of `together` ranks is on one host. The modules in `preload` are imported once for all
        workers, and must not start CUDA. With the `name` sampler, messages speak of "sampler rank 0".
        """
        pickled_factory = dumps(factory)
        with self._seating:
            self._check_free(seats, together)
            group = self._seat(seats, preload, together, name)
            self._enrol(group, seats)
        try:
            group.build(pickled_factory)
        except BaseException:
            group.close()
            raise
        return group

    def _seat(self, seats: range, preload: Sequence[str], together: int, name: str) -> RemoteGroup[Any]:
        meeting = self._meeting_point()
        taken = self._take(seats, preload, together)
        settings = [
            RankSettings(
                Rank(index, len(seats), seat.device),
                f"{name} rank {index}".lstrip(),
                meeting,
                seat.host,
                self._threads,
                tuple(preload),
            )
            for index, seat in enumerate(taken)
        ]
        return RemoteGroup([seat.line for seat in taken], settings, self.timeout_s)

    def rendezvous(self, first_group: WorkerGroup[Any]) -> Rendezvous:
        """A fresh meeting point for a bridge. It is cancelled as soon as any group of the cluster ends.

        If the link between the two groups' hosts is cut, `first_group` lives on and the other is lost.
        """
        meeting = self._meeting_point()
        with self._lock:
            self._meetings.append((meeting, meeting.connect()))
            self._favour(self._groups.get(first_group, range(0)))
        first_group.check_open()
        return meeting

    def check_shared(
        self, group: WorkerGroup[Any], folder: str | Path, key: str = "output_dir", read_only: bool = False
    ) -> None:
        """Raises `InputError`, naming the config's `key`, unless every rank sees this process's `folder`.

        A folder that is `read_only` to the run, such as a model's, may also be a copy on each host.
        Any other is made if it is missing.
        """
        folder = Path(folder)
        with ExitStack() as stack:
            try:
                if read_only:
                    sizes = {file.name: file.stat().st_size for file in folder.iterdir() if file.is_file()}
                else:
                    folder.mkdir(parents=True, exist_ok=True)
                    marker = stack.enter_context(tempfile.NamedTemporaryFile(dir=folder, prefix=".shared-"))
                    sizes = {Path(marker.name).name: 0}
            except OSError as error:
                raise InputError(
                    f"{key}={folder} can't be used: {error.strerror}. Choose another."
                ) from error
            seats = self._groups.get(group, range(0))
            group.check_open()
            if blind := self._blind_hosts(seats, folder, sizes):
                raise InputError(
                    f"{key}={folder} is not shared with host {', '.join(blind)}. "
                    "Use a folder that every host mounts at the same path."
                )

    def close(self) -> None:
        """Ends every group. Closing again does nothing."""
        with self._seating:
            self._closed = True
            groups = list(self._groups)
        for group in groups:
            group.close()

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _check_free(self, seats: range, together: int) -> None:
        if self._closed:
            raise RunError("This cluster has been closed.")
        if not seats or seats.step != 1 or seats.start < 0 or seats.stop > self.ranks:
            raise ValueError(f"Can't start a group on {seats}: the run has seats 0 to {self.ranks - 1}.")
        if together < 1 or len(seats) % together:
            raise ValueError(f"Can't split {len(seats)} seats into runs of {together}.")
        for group, held in list(self._groups.items()):
            if set(held) & set(seats):
                if not group.closed:
                    raise ValueError(f"Can't start a group on {seats}: a running group has {held}.")
                group.close()  # another thread may still be ending it

    def _enrol(self, group: WorkerGroup[Any], seats: range) -> None:
        with self._lock:
            self._groups[group] = seats
            group.on_end = lambda: self._ended(group)

    def _ended(self, group: WorkerGroup[Any]) -> None:
        with self._lock:
            meetings, self._meetings = self._meetings, []
        for meeting, store in meetings:
            with suppress(RuntimeError):  # its file is gone, as it is when the program ends
                store.set(meeting.cancel_key, "")
        self._release(self._groups[group])
        del self._groups[group]

    def _meeting_point(self) -> Rendezvous:
        name = uuid.uuid4().hex
        return Rendezvous(name, self._secret, *self._meeting_place(name))

    @abstractmethod
    def _meeting_place(self, name: str) -> tuple[str, int | None]: ...

    @abstractmethod
    def _take(self, seats: range, preload: Sequence[str], together: int) -> list[Seat]: ...

    # What follows matters only where there are several hosts.

    def _release(self, seats: range) -> None:
        return None

    def _favour(self, seats: range) -> None:
        return None

    def _blind_hosts(self, seats: range, folder: Path, sizes: dict[str, int]) -> list[str]:
        return []
