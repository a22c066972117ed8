"""One rank of a model that is trained, or that only gives log-probs."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import torch
import torch.distributed as dist
from torch import Tensor

from syncline.checkpoint.stored import split_name
from syncline.config.trainer import OptimizerConfig, TrainerConfig
from syncline.models.decoder import EMBEDDING, Decoder
from syncline.models.placement import Placement
from syncline.models.spec import ModelSpec
from syncline.parallel.device import out_of_memory
from syncline.parallel.mesh import Mesh
from syncline.pipeline.executor import execute
from syncline.pipeline.schedules import make_schedule, resolve_chunks
from syncline.pipeline.timeline import Event
from syncline.shards.box import Shard
from syncline.trainer.balance import Load, step_load
from syncline.trainer.optimizer import Optimizer
from syncline.trainer.sharding import Sharded, Unsharded, kept_rows
from syncline.trainer.work import Job, Work

_HOLD_LESS = (
    "set optimizer.offload=true or lora, or use more ranks: trainer.dp with trainer.sharding.stage=3, "
    "trainer.tp or trainer.pp"
)


@dataclass(frozen=True)
class Result:
    """One rank's part. Of each data-parallel replica, only one rank gives the loss and the log-probs."""

    loss: float = 0.0
    logprobs: list[list[float]] = field(default_factory=list)  # per example, in the job's order
    grad_norm: float = 0.0  # of the whole model, before clipping
    peak_slots: int = 0
    events: list[Event] = field(default_factory=list)
    metrics: dict[str, float] = field(default_factory=dict)  # of the whole step, the same on every rank


class Trainer:
    """Every rank of the mesh must make the same calls. Without `optimizer`, the model is frozen."""

    @out_of_memory(
        "making room for the weights and the optimizer", f"To hold less on each rank, {_HOLD_LESS}."
    )
    def __init__(
        self,
        spec: ModelSpec,
        mesh: Mesh,
        config: TrainerConfig,
        optimizer: OptimizerConfig | None,
        device: torch.device,
        dtype: torch.dtype,
        token_budget: int,
    ) -> None:
        self.mesh, self.config, self.device, self.token_budget = mesh, config, device, token_budget
        self.decoder = Decoder(spec, mesh, dtype, resolve_chunks(config.pipeline, config.pp))
        storage = dtype if optimizer is None else torch.float32
        self._replicas = (
            Unsharded(self.decoder, device, storage)
            if mesh.dp_size == 1
            else Sharded(self.decoder, config, device, storage, trains=optimizer is not None)
        )
        held = [
            (parameter, kept_rows(self.decoder.placements[name], mesh))
            for name, parameter in self.decoder.named_parameters()
        ]
        self._owned = {
            (place.spec.name, place.spec.box): place.owned for _, kept in held for place, _ in kept
        }
        self._trained = [(parameter, kept) for parameter, kept in held if parameter.requires_grad]
        self._placements = [place for _, kept in self._trained for place, _ in kept]  # beside the gradients
        self.weights = _shards(held, self._replicas.local)
        self.trained = _shards(self._trained, self._replicas.local)  # with LoRA, fewer
        self.optimizer = None if optimizer is None else Optimizer(optimizer, self.trained)
        self._grad_norm = 0.0

    def owned(self, shards: Sequence[Shard]) -> list[Shard]:
        """Of some weights or their moments, the parts that no other pp or tp rank answers for."""
        specs = (shard.spec for shard in shards)
        boxes = (self._owned[split_name(name)[0], box].intersect(box) for name, _, box in specs)
        return [shard.narrow(box) for shard, box in zip(shards, boxes, strict=True) if box is not None]

    def logprobs(self, job: Job) -> Result:
        result = self._run(job, lambda: None)
        self._replicas.release()
        return result

    def step(self, job: Job, rate: float) -> Result:
        """One optimizer step. A gradient that isn't finite changes nothing."""

        def optimize() -> None:
            assert self.optimizer is not None
            if math.isfinite(self._grad_norm):
                self.optimizer.step([shard.tensor for shard in self._gradients()], self._grad_norm, rate)
            self.decoder.zero_grad()

        return replace(self._run(job, optimize), grad_norm=self._grad_norm)

    def gradients(self, job: Job) -> list[Shard]:
        """The gradient that `step` would use, without the step."""
        self._run(job, lambda: None)
        gradients = self._gradients()
        self.decoder.zero_grad()
        return gradients

    def _run(self, job: Job, optimize: Callable[[], None]) -> Result:
        pp, tp = self.mesh.pp, self.mesh.tp
        if not job.micro_batches:  # nothing has a loss, yet the optimizer's momentum and decay go on
            self._grad_norm = 0.0
            optimize()
            return Result()
        coef = job.router_aux_loss_coef if job.loss is not None and self.decoder.expert_layers else 0.0
        work, result = self._execute(job, optimize, self._balance_prices(job) if coef else None)
        loss = work.loss
        if job.loss is not None and self.decoder.expert_layers:
            load = self._load(work)
            result.metrics.update(load.metrics())
            if coef:
                result.metrics["aux_loss"] = load.balance_loss()
                loss = loss + coef * result.metrics["aux_loss"] / self.mesh.dp_size
        if not pp.is_last or tp.index > 0:
            return result
        logprobs = [
            part.tolist()
            for index, examples in enumerate(job.micro_batches)
            if examples
            for part in work.logprobs[index].cpu().split([len(example.scored_ids) for example in examples])
        ]
        return replace(result, loss=loss.item(), logprobs=logprobs)

    def _execute(self, job: Job, optimize: Callable[[], None], prices: Tensor | None) -> tuple[Work, Result]:
        pp = self.mesh.pp
        schedule = make_schedule(
            self.config.pipeline, pp.size, len(job.micro_batches), forward_only=job.loss is None
        )
        work = Work(self.decoder, job, self, self.device, schedule.splits_backward, optimize, prices)
        advice = (
            f"Set trainer.micro_batch_tokens below its {self.token_budget}, or "
            f"trainer.activation_checkpointing=true. If that isn't enough, {_HOLD_LESS}."
        )
        with out_of_memory("in a training step", advice):
            execution = execute(schedule, work, pp.index, pp.group, trace=job.trace)
        return work, Result(peak_slots=execution.peak_slots, events=execution.events)

    def _load(self, work: Work) -> Load:
        return step_load(self.decoder, work.routings.values(), self.device)

    def _balance_prices(self, job: Job) -> Tensor:
        """Takes a forward pass of its own, to count the whole step's tokens by expert."""
        work, _ = self._execute(replace(job, loss=None, trace=False), lambda: None, None)
        # Times dp, as the ranks' gradients get averaged.
        return (self._load(work).prices() * job.router_aux_loss_coef * self.mesh.dp_size).float()

    def wants_recompute(self, tokens: int) -> bool:
        setting = self.config.activation_checkpointing
        if setting != "auto":
            return setting
        if self.mesh.ep.size > 1:  # recomputing sends the tokens to the experts again, so all must or none
            most = self.mesh.ep.all_reduce(torch.tensor([tokens], device=self.device), dist.ReduceOp.MAX)
            tokens = int(most)
        return tokens > self.token_budget

    def before_backward(self, is_last: bool) -> None:
        self._replicas.before_backward(is_last)

    @torch.no_grad()
    def reduce_gradients(self) -> None:
        """Completes the gradient over every axis, and measures it."""
        self._replicas.finish_reduction()
        gradients = self._gradients()
        partial = [
            shard.tensor
            for shard, place in zip(gradients, self._placements, strict=True)
            if place.partial_gradient
        ]
        if partial and self.mesh.tp.size > 1:
            summed = self.mesh.tp.all_reduce(torch.cat([tensor.flatten() for tensor in partial]))
            for tensor, part in zip(
                partial, summed.split([tensor.numel() for tensor in partial]), strict=True
            ):
                tensor.copy_(part.view_as(tensor))
        if self.decoder.spec.config.tie_word_embeddings:
            for shard in gradients:
                if shard.spec.name == f"{EMBEDDING}.weight":
                    self.mesh.ends.all_reduce(shard.tensor)
        if self.mesh.ep.size > 1:
            # An expert's gradient is a sum over its ep group's tokens, and FSDP averaged only over groups.
            for shard, place in zip(gradients, self._placements, strict=True):
                if place.is_expert:
                    shard.tensor.div_(self.mesh.ep.size)
        self._grad_norm = self._norm(gradients)

    def _norm(self, gradients: Sequence[Shard]) -> float:
        """Each element counts on one rank: its owner in the first replica."""
        # Row by row: one float32 sum over millions of elements is off by enough to differ between layouts.
        norms = [torch.zeros(1, device=self.device)]
        for shard, place in zip(gradients, self._placements, strict=True):
            replicas = self.mesh.expert_replicate if place.is_expert else self.mesh.replicate
            if replicas.index == 0 and (box := place.owned.intersect(shard.spec.box)):
                owned = shard.tensor if box == shard.spec.box else shard.view(box)
                norms.append(torch.linalg.vector_norm(owned, dim=-1).flatten())
        squares = torch.cat(norms).double().square().sum()
        return self.mesh.everyone.all_reduce(squares).sqrt().item()

    def _gradients(self) -> list[Shard]:
        local = self._replicas.local
        return _shards(
            self._trained, lambda p: torch.zeros_like(local(p)) if p.grad is None else local(p.grad)
        )


def _shards(
    parameters: Sequence[tuple[Tensor, list[tuple[Placement, slice]]]], tensor_of: Callable[[Tensor], Tensor]
) -> list[Shard]:
    """Views of a tensor like each parameter's local one, a view for each of its placements."""
    tensors = ((tensor_of(parameter), kept) for parameter, kept in parameters)
    return [Shard(place.spec, tensor[rows]) for tensor, kept in tensors for place, rows in kept]
