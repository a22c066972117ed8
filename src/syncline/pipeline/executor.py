"""Runs one rank's actions of a schedule, with its transfers in flight while it computes."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from syncline.errors import RunError
from syncline.pipeline.actions import Receive, Send
from syncline.pipeline.graph import Task
from syncline.pipeline.schedules import Schedule
from syncline.pipeline.timeline import Event

# gloo can't be asked whether a send is over, so a rank waits for its oldest before it starts one more.
MAX_SENDS_IN_FLIGHT = 2


class StageWork(Protocol):
    """The stages of one rank. It keeps its own autograd state, by stage and micro-batch.

    A returned tensor is sent while later tasks run, so it must not be written to afterwards. Only
    `reduce_gradients` may communicate with other ranks of the pp group.
    """

    def forward(self, stage: int, micro_batch: int, inputs: Tensor | None) -> Tensor | None:
        """`inputs` is None for the first stage, else a filled `buffer`. The last stage returns None."""

    def backward(self, stage: int, micro_batch: int, grad: Tensor | None) -> Tensor | None:
        """The gradient of the inputs, or None from the first stage. `grad` is None for the last."""

    def weight_gradient(self, stage: int, micro_batch: int) -> None:
        """What `backward` left undone. Called only if the schedule splits the backward."""

    def reduce_gradients(self) -> None:
        """Called once, after this rank's last gradient and with none of its transfers in flight."""

    def buffer(self, producer: Task) -> Tensor:
        """A new, contiguous, empty tensor like the one that this task returns."""


def execute(
    schedule: Schedule, work: StageWork, rank: int, group: ProcessGroup | None, *, trace: bool = False
) -> list[Event]:
    """Run a step. Every rank of the pp `group` must call this; `rank` is its index there.

    Each wait ends at the group's timeout. `group` is None if there is one rank. Only a `trace` has events.
    """
    size = 1 if group is None else group.size()
    if size != len(schedule.actions):
        raise ValueError(f"The schedule is for {len(schedule.actions)} ranks, but the group has {size}.")
    transfers = _Transfers(work, group)
    events: list[Event] = []
    for action in schedule.actions[rank]:
        if isinstance(action, Send):
            transfers.send(action)
        elif isinstance(action, Receive):
            transfers.receive(action)
        else:
            if action.once_a_step:
                transfers.finish_sends()
            received = transfers.wait_for_input(action)
            start_s = device_time() if trace else 0.0
            transfers.output = _run(work, action, received)
            del received
            if trace:
                events.append(Event(action, start_s, device_time()))
    transfers.finish_sends()
    return events


def _run(work: StageWork, task: Task, received: Tensor | None) -> Tensor | None:
    match task.kind:
        case "forward":
            return work.forward(task.stage, task.micro_batch, received)
        case "backward":
            return work.backward(task.stage, task.micro_batch, received)
        case "weight_gradient":
            work.weight_gradient(task.stage, task.micro_batch)
        case "reduce_gradients":
            work.reduce_gradients()
    return None


def device_time() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.current_stream().synchronize()  # not the device: transfers stay in flight
    return time.time()


class _Transfers:
    """One rank's sends and receives in flight, and the tensors that they keep alive."""

    def __init__(self, work: StageWork, group: ProcessGroup | None) -> None:
        self.output: Tensor | None = None  # of the latest task; a send comes before the next one
        self._work = work
        self._group = group
        self._sends: deque[tuple[Send, dist.Work, Tensor]] = deque()
        self._receives: dict[Task, tuple[Receive, dist.Work, Tensor]] = {}

    def send(self, action: Send) -> None:
        output, self.output = self.output, None
        expected = self._work.buffer(action.producer)
        # The receiver would take too few bytes, or those of another dtype, without a word.
        if output is None or (output.shape, output.dtype) != (expected.shape, expected.dtype):
            raise RunError(
                f"The {action.producer} returned {_describe(output)}, "
                f"but pipeline rank {action.peer} expects {_describe(expected)}."
            )
        self.finish_sends(keep=MAX_SENDS_IN_FLIGHT - 1)
        tensor = output.detach().contiguous()
        with _naming(action):
            request = dist.isend(tensor, group=self._group, group_dst=action.peer)
        assert request is not None
        self._sends.append((action, request, tensor))

    def receive(self, action: Receive) -> None:
        tensor = self._work.buffer(action.producer)
        with _naming(action):
            request = dist.irecv(tensor, group=self._group, group_src=action.peer)
        assert request is not None
        self._receives[action.consumer] = (action, request, tensor)

    def wait_for_input(self, task: Task) -> Tensor | None:
        if task not in self._receives:
            return None
        action, request, tensor = self._receives.pop(task)
        with _naming(action):
            request.wait()
        return tensor

    def finish_sends(self, keep: int = 0) -> None:
        while len(self._sends) > keep:
            action, request, _tensor = self._sends.popleft()
            with _naming(action):
                request.wait()


def _describe(tensor: Tensor | None) -> str:
    return "None" if tensor is None else f"{tensor.dtype} {list(tensor.shape)}"


@contextmanager
def _naming(action: Send | Receive) -> Iterator[None]:
    """Say which transfer it was that timed out or lost its peer."""
    try:
        yield
    except RuntimeError as error:
        verb = "take" if isinstance(action, Send) else "send"
        raise RunError(
            f"Pipeline rank {action.peer} did not {verb} the result of the {action.producer}: {error}"
        ) from error
