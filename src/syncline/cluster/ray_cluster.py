"""The Ray back end. Ray places the ranks and carries the calls; tensors go over torch.distributed."""

import os
import sys
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple

import ray
import torch
from ray.exceptions import GetTimeoutError, RayError
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from syncline.cluster.actor import Address, RankActor, listen_on
from syncline.cluster.base import Cluster, Seat
from syncline.cluster.local import check_gpus, meeting_file
from syncline.cluster.process import News
from syncline.cluster.ray_hosts import MIN_START_S, import_fault, live_nodes, wait_for_hosts
from syncline.cluster.ray_session import connected
from syncline.cluster.store import StoreServer
from syncline.config.cluster import ClusterConfig
from syncline.errors import InputError, WorkerLost
from syncline.processes.tree import EXIT_TIMEOUT_S

_MIN_PLACEMENT_S = 10.0


class RayLine:
    """The controller's way to a rank that a Ray actor keeps."""

    def __init__(self, actor: Any, host: str) -> None:
        self.actor, self.host = actor, host
        self.place = f" on {host}"
        self.address: Address = (host, 0)  # where its actor can be probed
        self.device = torch.device("cpu")
        self.peers: Sequence[Address] = ()
        self._sent: Any = None
        self._asked: Any = None
        self._stopping: Any = None
        self._silent = False

    def send(self, payload: bytes) -> None:
        # The actor's threads take calls in any order, unless each waits for the result of the last.
        self._sent = self.actor.send.remote(payload, self._sent)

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


class _Placed(NamedTuple):
    placement: PlacementGroup
    lines: list[RayLine]


class RayCluster(Cluster):
    """A seat is one CPU, and on CUDA one GPU. Each group has a placement group, so a restart can change hosts."""

    def __init__(self, config: ClusterConfig, device_type: str, ranks: int) -> None:
        super().__init__(device_type, ranks, config.timeout_s)
        self._private, self._wait_s = config.address is None, config.wait_s
        self._gpus = int(device_type == "cuda")  # of a seat
        self._placed: dict[range, _Placed] = {}
        self._used: set[int] = set()
        self._favoured = range(0)
        if self._private and self._gpus:
            check_gpus(ranks)
        with ExitStack() as stack:
            stack.enter_context(connected(config.address, ranks, ranks * self._gpus, config.timeout_s))
            self._check_size(ranks, 1)
            node = live_nodes()[ray.get_runtime_context().get_node_id()]
            self._controller = node["NodeManagerAddress"], node["NodeManagerPort"]
            self._store = None if self._private else StoreServer(listen_on(self._controller[0]), self._secret)
            if self._store is not None:
                stack.callback(self._store.close)
            self._stack = stack.pop_all()

    def close(self) -> None:
        try:
            super().close()
        finally:
            self._stack.close()

    def _meeting_place(self, name: str) -> tuple[str, int | None]:
        return (meeting_file(name), None) if self._store is None else (self._controller[0], self._store.port)

    def _take(self, seats: range, preload: Sequence[str], together: int) -> list[Seat]:
        first_time = self._used.isdisjoint(seats)
        if first_time:
            self._check_size(len(seats), together)
        placement = ray.util.placement_group([self._needs(together)] * (len(seats) // together), "PACK")
        try:
            self._wait_for_room(placement, len(seats), first_time)
            lines = self._start_actors(placement, preload, together)
        except BaseException:
            ray.util.remove_placement_group(placement)  # which ends its actors
            raise
        with self._lock:
            self._used.update(seats)
            self._placed[seats] = _Placed(placement, lines)
            self._assign_peers()
        return [Seat(line, line.device, None if self._private else line.host) for line in lines]

    def _needs(self, ranks: int) -> dict[str, float]:
        return {"CPU": ranks, "GPU": ranks} if self._gpus else {"CPU": ranks}

    def _check_size(self, ranks: int, together: int) -> None:
        if self._wait_s and self._room(together) < ranks:
            wait_for_hosts([self._needs(together)] * (ranks // together), self._wait_s)
        if (room := self._room(together)) < ranks:
            hosts = [node["Resources"] for node in live_nodes().values()]
            runs = f", {together} at a time on one host" if together > 1 else ""
            raise InputError(
                f"The Ray cluster has room for {room} of {ranks} ranks{runs}. Each needs {_words(self._needs(1))}, "
                f"and its hosts have {'; '.join(self._offer(host) for host in hosts)}. "
                f"Add room for {ranks - room} more, or use a smaller layout. If hosts are still to join, as under an "
                "autoscaler, raise cluster.wait_s."
            )

    def _room(self, together: int) -> int:
        hosts = [node["Resources"] for node in live_nodes().values()]
        rooms = [int(min(host.get(kind, 0) for kind in self._needs(1))) for host in hosts]
        return sum(room - room % together for room in rooms)

    def _offer(self, resources: dict[str, float]) -> str:
        return _words({kind: resources.get(kind, 0) for kind in self._needs(1)})

    def _wait_for_room(self, placement: PlacementGroup, ranks: int, first_time: bool) -> None:
        patience_s = max(self.timeout_s, self._wait_s, _MIN_PLACEMENT_S)
        if not placement.wait(patience_s):
            raise (InputError if first_time else WorkerLost)(
                f"Ray found no room for {ranks} ranks in {patience_s:g} s. They need {_words(self._needs(ranks))}; "
                f"it counts {self._offer(ray.available_resources())} as free. "
                "End other jobs, add or repair hosts, or raise cluster.timeout_s to wait longer."
            )

    def _start_actors(
        self, placement: PlacementGroup, preload: Sequence[str], together: int
    ) -> list[RayLine]:
        nodes = {node["NodeID"]: node["NodeManagerAddress"] for node in ray.nodes()}
        bundles = ray.util.placement_group_table(placement)["bundles_to_node_id"]
        # A private cluster has a home folder of its own, but the ranks need the user's caches.
        environment = {"HOME": str(Path.home())} if self._private else {}
        options: dict[str, Any] = {"max_concurrency": 4, "enable_task_events": False}
        actor_class: Any = ray.remote(num_cpus=1, num_gpus=self._gpus, **options)(RankActor)
        lines = []
        for bundle in sorted(bundles, key=lambda bundle: bundles[bundle]):  # neighbours share a host
            here = actor_class.options(
                scheduling_strategy=PlacementGroupSchedulingStrategy(placement, bundle)
            )
            for _ in range(together):
                actor = here.remote(tuple(preload), os.getcwd(), list(map(str, sys.path)), environment)
                lines.append(RayLine(actor, nodes[bundles[bundle]]))
        asked = [line.actor.listen.remote(line.host, self._controller, self.timeout_s) for line in lines]
        for line, answer in zip(lines, self._answers(lines, asked, "starting a rank"), strict=True):
            line.address, gpu = answer
            if gpu is not None:
                line.device = torch.device("cuda", gpu)
        return lines

    def _answers(self, lines: Sequence[RayLine], asked: list[Any], doing: str) -> list[Any]:
        ray.wait(asked, num_returns=len(asked), timeout=max(self.timeout_s, MIN_START_S))
        answers = []
        for line, reference in zip(lines, asked, strict=True):
            try:
                answers.append(ray.get(reference, timeout=0))
            except RayError as error:
                lost = WorkerLost(f"Host {line.host} was lost while {doing}: {error}")
                raise import_fault(line.host, error) or lost from error
        return answers

    def _assign_peers(self) -> None:
        """A rank probes one actor on every other host of its own group and of the favoured one."""
        favoured = self._placed[self._favoured].lines if self._favoured in self._placed else []
        for _, lines in self._placed.values():
            hosts = {line.host: line.address for line in (*favoured, *lines)}
            for line in lines:
                line.peers = [address for host, address in hosts.items() if host != line.host]

    def _favour(self, seats: range) -> None:
        self._favoured = seats
        self._assign_peers()

    def _release(self, seats: range) -> None:
        with self._lock:
            placed = self._placed.pop(seats)
            self._assign_peers()
        ray.util.remove_placement_group(placed.placement)

    def _blind_hosts(self, seats: range, folder: Path, sizes: dict[str, int]) -> list[str]:
        lines = list({line.host: line for line in self._placed[seats].lines}.values())
        asked = [line.actor.sees.remote(folder, sizes) for line in lines]
        seen = self._answers(lines, asked, f"looking at {folder}")
        return [line.host for line, sees in zip(lines, seen, strict=True) if not sees]


def _words(resources: dict[str, float]) -> str:
    return " and ".join(f"{amount:g} {kind}" for kind, amount in resources.items())
