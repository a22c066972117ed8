"""The local back end: processes on this machine, or for a run of one rank this very process."""

from collections.abc import Callable, Sequence

import torch

from syncline.cluster.base import Cluster, Seat
from syncline.cluster.group import InProcessGroup, Rank, W, WorkerGroup
from syncline.cluster.process import RankProcess, rank_supervisor
from syncline.errors import InputError
from syncline.processes.triton_cache import claim_triton_cache


class LocalCluster(Cluster):
    """Ranks meet in a file that only their user can read, and talk over loopback."""

    def __init__(self, device_type: str, ranks: int, timeout_s: float) -> None:
        super().__init__(device_type, ranks, timeout_s)
        if device_type == "cuda":
            check_gpus(ranks)

    def start(
        self,
        factory: Callable[[Rank], W],
        seats: range,
        preload: Sequence[str] = (),
        together: int = 1,
        name: str = "",
    ) -> WorkerGroup[W]:
        if self.ranks > 1:
            return super().start(factory, seats, preload, together, name)
        self._check_free(seats, together)
        if self.device_type == "cuda":
            claim_triton_cache()
        group = InProcessGroup(factory, self._device(0))
        self._enrol(group, seats)
        return group

    def _device(self, seat: int) -> torch.device:
        return torch.device("cuda", seat) if self.device_type == "cuda" else torch.device("cpu")

    def _meeting_place(self, name: str) -> tuple[str, None]:
        return meeting_file(name), None

    def _take(self, seats: range, preload: Sequence[str], together: int) -> list[Seat]:
        return [Seat(RankProcess(preload), self._device(seat)) for seat in seats]


def meeting_file(name: str) -> str:
    return str(rank_supervisor().scratch / name)


def check_gpus(ranks: int) -> None:
    if ranks > (gpus := torch.cuda.device_count()):
        raise InputError(
            f"This layout needs one GPU for each of its {ranks} rank(s), but this machine shows {gpus}. "
            "Use a smaller layout, or device=cpu."
        )
