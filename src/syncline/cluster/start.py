"""Chooses a home for a group of workers."""

from collections.abc import Callable, Sequence

import torch

from syncline.cluster.group import InProcessGroup, Rank, W, WorkerGroup
from syncline.cluster.local import LocalGroup
from syncline.errors import InputError


def start_group(
    factory: Callable[[Rank], W], size: int, device_type: str, preload: Sequence[str] = ()
) -> WorkerGroup[W]:
    """`size` workers, each built by `factory` on its own rank.

    One worker lives in this process. More are local processes that share the default process group.
    The modules named in `preload` are imported once for all of them, and must not start CUDA.
    """
    devices = _devices(size, device_type)
    if size == 1:
        return InProcessGroup(factory, devices[0])
    return LocalGroup(factory, devices, preload)


def _devices(size: int, device_type: str) -> list[torch.device]:
    if size < 1:
        raise InputError(f"A group of {size} ranks can't run anything. Use 1 or more.")
    if device_type == "cpu":
        return [torch.device("cpu")] * size
    if device_type != "cuda":
        raise InputError(f"device={device_type} is not supported. Use cpu or cuda.")
    if size > (gpus := torch.cuda.device_count()):
        raise InputError(
            f"This layout needs one GPU for each of its {size} rank(s), but this machine shows {gpus}. "
            "Use a smaller layout, or device=cpu."
        )
    return [torch.device("cuda", index) for index in range(size)]
