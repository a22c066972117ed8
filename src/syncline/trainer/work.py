"""One call's micro-batches on one rank, as the tasks that the pipeline executor calls."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from syncline.models.layers.routing import Routing
from syncline.models.paths import AnyDecoder
from syncline.packed import PackedBatch
from syncline.trainer.padded import PaddedRows
from syncline.trainer.sharding import Sharded, Unsharded
from syncline.trainer.tree import Tree


class Loss(Protocol):
    """The sum of a micro-batch's losses, on the device."""

    @property
    def needs_entropy(self) -> bool: ...

    def __call__(self, outputs: Tensor, batch: Any, entropies: Tensor | None = None, /) -> Tensor:
        """`outputs` has a log-prob or a value for each of the `batch`'s targets."""


@dataclass(frozen=True)
class Job:
    """One data-parallel rank's share of a pass over a batch."""

    micro_batches: Sequence[PackedBatch]
    loss: Loss | None = None  # None: forward only
    divisor: float = 1.0  # of the loss, and the same for every job of a step
    trace: bool = False


class LossGradients:
    """A job's loss, differentiated apart from the model. So one that raises can give zeros instead, and leave no
    rank waiting in a collective."""

    def __init__(self, job: Job, dp_size: int, device: torch.device) -> None:
        self._job, self._dp_size = job, dp_size
        self._gradients: dict[int, Tensor] = {}
        self.total = torch.zeros((), device=device, dtype=torch.float64)
        self.error: BaseException | None = None

    def of(self, micro_batch: int, outputs: Tensor) -> Tensor:
        """The gradient with respect to the model's `outputs`. The loss is called once, however often it is asked."""
        if micro_batch not in self._gradients:
            self._gradients[micro_batch] = torch.zeros_like(outputs)
            if (batch := self._job.micro_batches[micro_batch]) and self.error is None:
                try:
                    self._gradients[micro_batch] = self._differentiate(outputs.detach(), batch)
                except KeyboardInterrupt:  # a second Ctrl-C
                    raise
                except BaseException as error:
                    self.error = error
        return self._gradients[micro_batch]

    @torch.enable_grad()
    def _differentiate(self, outputs: Tensor, batch: PackedBatch) -> Tensor:
        assert self._job.loss is not None
        logprobs, *entropies = torch.atleast_2d(outputs.requires_grad_().clone())
        loss = self._job.loss(logprobs, batch, *entropies)
        self.total += loss.detach()
        # Times dp, as the ranks' gradients get averaged.
        scaled = loss / self._job.divisor * self._dp_size
        return torch.autograd.grad(scaled, outputs, materialize_grads=True)[0]


class Work:
    """Without `backward`, only the forward tasks are called. `prices` are those of `Routing`."""

    def __init__(
        self,
        decoder: AnyDecoder,
        replicas: Sharded | Unsharded,
        device: torch.device,
        wants_recompute: Callable[[int], bool],
        job: Job,
        gradients: LossGradients | None,
        *,
        backward: bool,
        splits_backward: bool,
        prices: Tensor | None,
    ) -> None:
        self.reduce_gradients, self._wants_recompute = replicas.finish_reduction, wants_recompute
        self._decoder, self._replicas, self._device, self._gradients = decoder, replicas, device, gradients
        self._trains, self._splits_backward = backward, splits_backward
        self._needs_entropy = job.loss is not None and job.loss.needs_entropy
        self._trees: list[Any] = [
            (PaddedRows if decoder.spec.general else Tree)(batch) for batch in job.micro_batches
        ]
        self.routings = {
            index: Routing(torch.as_tensor(tree.copies, device=device), prices)
            for index, tree in enumerate(self._trees)
            if decoder.expert_layers
        }
        self._graphs: dict[tuple[int, int], tuple[Tensor | None, Tensor, Tensor | None]] = {}
        self._deferred: dict[tuple[int, int], list[Callable[[], None]]] = {}
        self._backwards_left = len(job.micro_batches) * len(decoder.stages)
        self.outputs: dict[int, Tensor] = {}  # by micro-batch, on the last stage

    def forward(self, stage: int, micro_batch: int, inputs: Tensor | None) -> Tensor | None:
        tree, grad = self._trees[micro_batch], None
        packed, targets = tree.pack(self._device, self.routings.get(micro_batch), self._needs_entropy)
        is_last = stage == self._decoder.last_stage
        with torch.set_grad_enabled(self._trains):
            if inputs is not None:
                inputs.requires_grad_(self._trains)
            recompute = self._trains and self._wants_recompute(len(packed.token_ids))
            outputs = self._decoder(stage, packed, inputs, targets, recompute)
            if is_last:
                outputs = tree.in_order(outputs)
                self.outputs[micro_batch] = torch.atleast_2d(outputs.detach())[0]
                grad = self._gradients.of(micro_batch, outputs) if self._gradients else None
        if self._trains:
            self._graphs[stage, micro_batch] = inputs, outputs, grad
        return None if is_last else outputs.detach()

    def backward(self, stage: int, micro_batch: int, grad: Tensor | None) -> Tensor | None:
        inputs, outputs, loss_grad = self._graphs.pop((stage, micro_batch))
        self._backwards_left -= 1
        self._replicas.before_backward(is_last=self._backwards_left == 0)
        if self._splits_backward:
            self._decoder.gradients.deferred = self._deferred[stage, micro_batch] = []
        if outputs.requires_grad:  # with LoRA, a first stage may have nothing that trains
            outputs.backward(loss_grad if grad is None else grad)
        self._decoder.gradients.deferred = None
        return None if inputs is None else inputs.grad

    @torch.no_grad()
    def weight_gradient(self, stage: int, micro_batch: int) -> None:
        for task in self._deferred.pop((stage, micro_batch)):
            task()

    def buffer(self, micro_batch: int) -> Tensor:
        shape = (len(self._trees[micro_batch].token_ids), self._decoder.stage_width)
        return torch.empty(shape, device=self._device, dtype=self._decoder.dtype)
