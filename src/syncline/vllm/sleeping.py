"""Servers on the trainer's GPUs. They sleep while the trainer computes, and wake when there is something to sample."""

import math
import threading
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from syncline.errors import InputError
from syncline.samples import Completion
from syncline.sampling import Request, SamplerLost
from syncline.stopping import interrupt_deferred
from syncline.vllm.sampler import VllmSampler, on_each
from syncline.vllm.server import Refusal
from syncline.vllm.settings import VllmSettings
from syncline.vllm.sync import VllmSync, weight_bytes

_GIB = 1 << 30
# Outside the share: vLLM's CUDA context, and the NCCL buffers and kernels that the trainer adds in its first step.
_RESERVED_BYTES, _RESERVED_SHARE = 3 * _GIB, 0.05


class SleepingSampler(VllmSampler):
    """A sleep destroys the weights, so each waking loads those of the last sync, and proves them."""

    def __init__(
        self, settings: VllmSettings, sync: VllmSync, free_cached_memory: Callable[[], object]
    ) -> None:
        self._sync, self._free_cached_memory = sync, free_cached_memory
        self._turn = threading.RLock()  # held by the side that is taking or using the GPUs' spare memory
        super().__init__(settings)

    def _start(self, is_restart: bool) -> None:
        super()._start(is_restart)
        self._holds_memory, self._can_sample = True, False
        self._loss: SamplerLost | None = None

    def submit(self, requests: Mapping[Hashable, Request]) -> None:
        if requests:
            self.rouse()
        super().submit(requests)

    def poll(self, request_ids: Collection[Hashable], passes: int) -> dict[Hashable, Completion]:
        if request_ids:
            self.rouse()
        return super().poll(request_ids, passes)

    @contextmanager
    def asleep(self) -> Iterator[None]:
        """Unfinished sequences keep their tokens. A loss is raised only when the servers are next needed."""
        with self._turn:
            if self._holds_memory:
                self._can_sample = False
                try:
                    on_each(self.replicas, lambda replica: replica.server.call("/sleep?level=2&mode=keep"))
                except (SamplerLost, Refusal) as error:
                    self._loss = SamplerLost(str(error))
                    self.close()  # which frees their memory too, so the step can go on
                self._holds_memory = False
            yield

    def rouse(self) -> None:
        with self._turn:
            if self._can_sample:
                return
            with interrupt_deferred(), self.asleep():
                if self._loss is not None:
                    raise self._loss
                self._free_cached_memory()
                self._holds_memory = True
                self._sync.load(self.replicas)
                self._can_sample = True


def memory_share(settings: VllmSettings, gpus: Sequence[tuple[int, int]]) -> float:
    """vLLM's --gpu-memory-utilization. `gpus` has the free and total bytes on each of the trainer's ranks."""
    layout = settings.sampler.layout
    free, total = min(gpus[: layout.ranks], key=lambda gpu: gpu[0] / gpu[1])
    share = math.floor(100 * ((free - _RESERVED_BYTES) / total - _RESERVED_SHARE)) / 100
    if share * total <= (needed := weight_bytes(settings.sampler) / (layout.tp * layout.pp)):
        raise InputError(
            f"With driver.mode=colocated, the trainer's state leaves vLLM {max(0, share * total) / _GIB:.1f} GiB of a "
            f"GPU, and its weights alone take {needed / _GIB:.1f} GiB. Raise rollout.tp, set optimizer.offload=true, "
            "or give it GPUs of its own with another driver.mode."
        )
    return share
