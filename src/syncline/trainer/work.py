"""One call's micro-batches on one rank, as the tasks that the pipeline executor calls."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from syncline.models.layers.head import Targets, Teacher
from syncline.models.layers.routing import WEIGHTINGS, Replayed, Routing
from syncline.models.paths import AnyDecoder
from syncline.packed import TOKEN, PackedBatch
from syncline.parallel.device import upload
from syncline.parallel.mesh import Mesh
from syncline.pipeline.graph import Kind, Task
from syncline.trainer.padded import PaddedRows
from syncline.trainer.prefix import PrefixState
from syncline.trainer.sharding import Sharded, Unsharded
from syncline.trainer.sharing import Prefix
from syncline.trainer.tree import Tree

_Pass = int | Prefix  # a call of the decoder: for a micro-batch, or for a prefix


class Loss(Protocol):
    """The sum of a micro-batch's losses, on the device."""

    @property
    def needs_entropy(self) -> bool: ...

    def __call__(self, outputs: Tensor, batch: Any, entropies: Tensor | None = None, /) -> Tensor:
        """`outputs` has a log-prob or a value for each of the `batch`'s targets. In a job with a teacher, the
        divergences follow the entropies."""


@dataclass(frozen=True)
class Job:
    """One data-parallel rank's share of a pass over a batch."""

    micro_batches: Sequence[PackedBatch]
    loss: Loss | None = None  # None: forward only
    divisor: float = 1.0  # of the loss, and the same for every job of a step
    trace: bool = False
    prefixes: Sequence[Prefix] = ()
    entropies: bool = False  # whether the model gives them too
    gives_hidden: bool = False  # the head's inputs, in place of all other outputs
    # For each micro-batch, with a row for each target. Only on the last stage.
    teachers: Sequence[Teacher] = ()


class LossGradients:
    """A job's loss, differentiated apart from the model. So one that raises can give zeros instead, and leave no
    rank waiting in a collective. Of the tp and cp ranks, only the first calls it: it may draw random numbers."""

    def __init__(self, job: Job, mesh: Mesh, device: torch.device) -> None:
        self._job, self._mesh = job, mesh
        self._gradients: dict[int, Tensor] = {}
        self.total = torch.zeros((), device=device, dtype=torch.float64)
        self.error: BaseException | None = None

    def of(self, micro_batch: int, outputs: Tensor) -> Tensor:
        """The gradient with respect to the model's `outputs`. The loss is called once, however often it is asked."""
        if micro_batch not in self._gradients:
            gradient, tp, cp = torch.zeros_like(outputs), self._mesh.tp, self._mesh.cp
            batch = self._job.micro_batches[micro_batch]
            if batch and self.error is None and tp.index == cp.index == 0:
                try:
                    gradient = self._differentiate(outputs.detach(), batch)
                except KeyboardInterrupt:  # a second Ctrl-C
                    raise
                except BaseException as error:
                    self.error = error
            self._gradients[micro_batch] = tp.all_reduce(cp.all_reduce(gradient))
        return self._gradients[micro_batch]

    @torch.enable_grad()
    def _differentiate(self, outputs: Tensor, batch: PackedBatch) -> Tensor:
        assert self._job.loss is not None
        logprobs, *others = torch.atleast_2d(outputs.requires_grad_().clone())
        loss = self._job.loss(logprobs, batch, *others)
        self.total += loss.detach()
        # Times dp * cp, as the ranks' gradients get averaged.
        scaled = loss / self._job.divisor * self._mesh.replicas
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
        self._needs_entropy = job.entropies or (job.loss is not None and job.loss.needs_entropy)
        self._gives_hidden, self._teachers = job.gives_hidden, job.teachers
        self._trees = _trees(job, decoder)
        self._prefixes = {index: prefix for prefix in job.prefixes for index in prefix.micro_batches}
        self.routings = {
            key: Routing(
                torch.as_tensor(tree.copies, device=device), prices, _replayed(tree, decoder, device)
            )
            for key, tree in self._trees.items()
            if decoder.expert_layers
        }
        self._states: dict[tuple[int, Prefix], PrefixState] = {}
        self._graphs: dict[tuple[int, _Pass], tuple[Tensor | None, Tensor, Tensor | None]] = {}
        self._deferred: dict[tuple[int, int], list[Callable[[], None]]] = {}
        self._backwards_left = len(self._trees) * len(decoder.stages)
        self.outputs: dict[int, Tensor] = {}  # by micro-batch, on the last stage: [figures, targets]

    def forward(self, stage: int, micro_batch: int, inputs: Tensor | None) -> Tensor | None:
        passes = self._passes("forward", micro_batch)
        with torch.set_grad_enabled(self._trains):
            outputs = [self._forward(stage, *each) for each in self._split(passes, inputs)]
        if (prefix := self._prefixes.get(micro_batch)) and micro_batch == prefix.micro_batches[-1]:
            del self._states[stage, prefix]  # the graphs hold it for as long as they need it
        return None if stage == self._decoder.last_stage else _joined(outputs)

    def backward(self, stage: int, micro_batch: int, grad: Tensor | None) -> Tensor | None:
        passes = self._passes("backward", micro_batch)
        if self._splits_backward:
            self._decoder.gradients.deferred = self._deferred[stage, micro_batch] = []
        grads = [self._backward(stage, *each) for each in self._split(passes, grad)]
        self._decoder.gradients.deferred = None
        return None if stage == 0 else _joined(grads)

    @torch.no_grad()
    def weight_gradient(self, stage: int, micro_batch: int) -> None:
        for task in self._deferred.pop((stage, micro_batch)):
            task()

    def buffer(self, producer: Task) -> Tensor:
        tokens = sum(map(self._tokens, self._passes(producer.kind, producer.micro_batch)))
        return torch.empty(
            (tokens, self._decoder.stage_width), device=self._device, dtype=self._decoder.dtype
        )

    def _passes(self, kind: Kind, micro_batch: int) -> list[_Pass]:
        """A prefix goes forward in its first micro-batch's task and backward in its last's, on any schedule."""
        prefix = self._prefixes.get(micro_batch)
        if prefix and kind == "forward" and micro_batch == prefix.micro_batches[0]:
            return [prefix, micro_batch]
        if prefix and kind == "backward" and micro_batch == prefix.micro_batches[-1]:
            return [micro_batch, prefix]
        return [micro_batch]

    def _tokens(self, key: _Pass) -> int:
        return len(self._trees[key].token_ids)

    def _split(self, passes: list[_Pass], tensor: Tensor | None) -> Iterator[tuple[_Pass, Tensor | None]]:
        parts = [None] * len(passes) if tensor is None else tensor.split(list(map(self._tokens, passes)))
        return zip(passes, parts, strict=True)

    def _forward(self, stage: int, key: _Pass, inputs: Tensor | None) -> Tensor:
        tree, grad, is_last = self._trees[key], None, stage == self._decoder.last_stage
        packed, targets = tree.pack(self._device, self.routings.get(key), self._needs_entropy)
        if inputs is not None:
            inputs = inputs.detach().requires_grad_(self._trains)
        recompute = self._trains and self._wants_recompute(self._held_tokens(key))
        if isinstance(key, Prefix):
            state = self._states[stage, key] = PrefixState()
            outputs = self._decoder(stage, state.writing(packed), inputs, (), recompute)
            if is_last:
                outputs, grad = state.keep_hidden(outputs), outputs.new_zeros(()).expand_as(outputs)
        else:
            if (prefix := self._prefixes.get(key)) and tree.context:
                packed = self._states[stage, prefix].reading(packed)
            if is_last:
                targets = [self._for_distillation(each, key) for each in targets]
            outputs = self._decoder(stage, packed, inputs, targets, recompute)
            if is_last:
                outputs = tree.in_order(outputs)
                self.outputs[key] = torch.atleast_2d(outputs.detach())
                grad = self._gradients.of(key, outputs) if self._gradients else None
        if self._trains:
            self._graphs[stage, key] = inputs, outputs, grad
        return outputs.detach()

    def _for_distillation(self, targets: Targets, micro_batch: int) -> Targets:
        if not self._teachers:
            return replace(targets, gives_hidden=self._gives_hidden)
        teacher = self._teachers[micro_batch]
        if targets.places is None or not len(teacher.hidden):  # it only stands in for targets
            hidden = teacher.hidden.new_zeros((1, teacher.hidden.shape[1]))
        else:  # the targets of a row follow the same tokens, so the first speaks for all
            firsts, places = torch.empty_like(targets.positions), upload(targets.places, self._device)
            firsts.scatter_reduce_(0, targets.rows, places, "amin", include_self=False)
            hidden = teacher.hidden[firsts]
        return replace(targets, teacher=teacher._replace(hidden=hidden), entropies=True)

    def _held_tokens(self, key: _Pass) -> int:
        """A prefix's activations stay while each of its micro-batches runs. The same on every cp rank."""
        if isinstance(key, Prefix):
            return key.tokens + max(self._trees[index].size for index in key.micro_batches)
        return self._trees[key].size

    def _backward(self, stage: int, key: _Pass, grad: Tensor | None) -> Tensor | None:
        inputs, outputs, loss_grad = self._graphs.pop((stage, key))
        self._backwards_left -= 1
        self._replicas.before_backward(is_last=self._backwards_left == 0)
        if outputs.requires_grad:  # with LoRA, a first stage may have nothing that trains
            outputs.backward(loss_grad if grad is None else grad)
        return None if inputs is None else inputs.grad


def _trees(job: Job, decoder: AnyDecoder) -> dict[_Pass, Any]:
    if decoder.spec.general:
        return dict(enumerate(map(PaddedRows, job.micro_batches)))
    cp, vision = decoder.mesh.cp, decoder.spec.vision
    contexts = {index: tokens for span, tokens in job.prefixes for index in span}
    trees: dict[_Pass, Any] = {
        index: Tree(batch, contexts.get(index, 0) if batch else 0, cp, vision)
        for index, batch in enumerate(job.micro_batches)
    }
    for prefix in job.prefixes:
        batches = [job.micro_batches[index] for index in prefix.micro_batches]
        token_ids = np.frombuffer(batches[0].inputs()[0], TOKEN, prefix.tokens) if prefix.tokens else None
        own = PackedBatch.of([])
        if token_ids is not None:
            experts = batches[0].take([0]).replaying(mask=False, routing=True).replays
            own = PackedBatch.of([(token_ids, [0], None, batches[0].pictures[0])], replays=experts)
        trees[prefix] = tree = Tree(own, 0, cp, vision)
        tree.copies *= sum(map(len, batches))
    return trees


def _replayed(tree: Tree, decoder: Any, device: torch.device) -> Replayed | None:
    if tree.experts is None:
        return None
    (experts, is_known), weighting = tree.experts, WEIGHTINGS[decoder.family.mixture.weighting]
    return Replayed(experts, torch.as_tensor(is_known, device=device), decoder.expert_layers, weighting)


def _joined(parts: list[Any]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)
