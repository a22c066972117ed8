"""One step's micro-batches on one rank, as the tasks that the pipeline executor calls."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from syncline.models.decoder import Decoder
from syncline.models.routing import Routing
from syncline.samples import TokenSequence
from syncline.trainer.tree import Tree

# Log-probs of the examples' scored tokens (a reward model's scores), end to end -> the sum of the examples' losses.
# One whose attribute `needs_entropy` is true gets the entropies at those tokens as a third argument.
Loss = Callable[..., Tensor]


@dataclass(frozen=True)
class Job:
    """One data-parallel rank's share of a pass over a step's examples."""

    micro_batches: Sequence[Sequence[TokenSequence]]
    temperature: float
    loss: Loss | None = None  # None: forward only
    denominator: float = 1.0  # the whole step's weight, over all ranks
    trace: bool = False
    router_aux_loss_coef: float = 0.0  # the weight of the experts' balance loss, beside `loss`


class StepHooks(Protocol):
    def wants_recompute(self, tokens: int) -> bool: ...

    def before_backward(self, is_last: bool) -> None: ...

    def reduce_gradients(self) -> None: ...


class Work:
    def __init__(
        self,
        decoder: Decoder,
        job: Job,
        hooks: StepHooks,
        device: torch.device,
        splits_backward: bool,
        optimize: Callable[[], None],
        prices: Tensor | None = None,
    ) -> None:
        self.reduce_gradients, self.optimize = hooks.reduce_gradients, optimize
        self._decoder, self._job, self._hooks, self._device = decoder, job, hooks, device
        self._splits_backward = splits_backward
        self._trees = [Tree(batch) for batch in job.micro_batches]
        self.routings = {
            index: Routing(torch.as_tensor(tree.copies, device=device), prices)
            for index, tree in enumerate(self._trees)
            if decoder.expert_layers
        }
        self._graphs: dict[tuple[int, int], tuple[Tensor | None, Tensor]] = {}
        self._deferred: dict[tuple[int, int], list[Callable[[], None]]] = {}
        self._backwards_left = len(job.micro_batches) * len(decoder.stages)
        self.logprobs: dict[int, Tensor] = {}  # by micro-batch, on the last stage
        self.loss = torch.zeros((), device=device, dtype=torch.float64)

    def forward(self, stage: int, micro_batch: int, inputs: Tensor | None) -> Tensor | None:
        job = self._job
        tree, routing = self._trees[micro_batch], self.routings.get(micro_batch)
        needs_entropy = getattr(job.loss, "needs_entropy", False)
        packed, targets = tree.pack(job.temperature, self._device, routing, needs_entropy)
        trains = job.loss is not None
        with torch.set_grad_enabled(trains):
            if inputs is not None:
                inputs.requires_grad_(trains)
            recompute = trains and self._hooks.wants_recompute(len(packed.token_ids))
            outputs = self._decoder(stage, packed, inputs, targets, recompute)
            is_last = stage == self._decoder.last_stage
            if is_last:
                logprobs, *entropies = outputs.unbind() if outputs.ndim == 2 else [outputs]
                self.logprobs[micro_batch] = logprobs.detach()
            if is_last and job.loss is not None:
                examples = job.micro_batches[micro_batch]
                loss = job.loss(logprobs, examples, *entropies) if examples else outputs.sum() * 0
                loss = loss / job.denominator
                self.loss += loss.detach()
                outputs = loss * self._decoder.mesh.dp_size  # the ranks' gradients get averaged
        if trains:
            self._graphs[stage, micro_batch] = inputs, outputs
        return None if is_last else outputs.detach()

    def backward(self, stage: int, micro_batch: int, grad: Tensor | None) -> Tensor | None:
        inputs, outputs = self._graphs.pop((stage, micro_batch))
        self._backwards_left -= 1
        self._hooks.before_backward(is_last=self._backwards_left == 0)
        if self._splits_backward:
            self._decoder.gradients.deferred = self._deferred[stage, micro_batch] = []
        outputs.backward(grad)
        self._decoder.gradients.deferred = None
        return None if inputs is None else inputs.grad

    @torch.no_grad()
    def weight_gradient(self, stage: int, micro_batch: int) -> None:
        for task in self._deferred.pop((stage, micro_batch)):
            task()

    def buffer(self, micro_batch: int) -> Tensor:
        shape = (len(self._trees[micro_batch].token_ids), self._decoder.spec.config.hidden_size)
        return torch.empty(shape, device=self._device, dtype=self._decoder.dtype)
