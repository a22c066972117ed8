"""One rank of a model that is trained, or that only gives log-probs."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from syncline.checkpoint.stored import split_name
from syncline.config.trainer import OptimizerConfig, TrainerConfig
from syncline.errors import InputError
from syncline.models.decoder import EMBEDDING, Decoder
from syncline.models.general.decoder import GeneralDecoder
from syncline.models.general.probe import examine
from syncline.models.layers.placement import Placement, View
from syncline.models.layers.routing import Routing
from syncline.models.paths import make_decoder
from syncline.models.spec import ModelSpec
from syncline.parallel.mesh import Mesh
from syncline.pipeline.executor import device_time, execute
from syncline.pipeline.graph import Task
from syncline.pipeline.schedules import make_schedule, resolve_chunks
from syncline.pipeline.timeline import Event
from syncline.shards.box import Shard
from syncline.trainer.balance import step_load
from syncline.trainer.memory import recomputes
from syncline.trainer.optimizer import Optimizer
from syncline.trainer.sharding import Sharded, Unsharded, kept_rows
from syncline.trainer.work import Job, LossGradients, Work


@dataclass(frozen=True)
class Result:
    """One rank's part of a pass. Of each data-parallel replica, only one rank gives the outputs and the loss."""

    # [figures, the job's targets in its order]: log-probs or values, then any entropies and divergences.
    outputs: np.ndarray | None = None
    loss: float = 0.0  # not divided
    error: BaseException | None = None  # that the loss raised


@dataclass
class StepReport:
    """One rank's account of a step."""

    grad_norm: float = 0.0  # of the whole model, before clipping
    peak_slots: int = 0
    events: list[Event] = field(default_factory=list)  # if it was traced
    metrics: dict[str, float] = field(default_factory=dict)  # the same on every rank


class Trainer:
    """Every rank of the mesh must make the same calls. Without `optimizer`, the model is frozen."""

    def __init__(
        self,
        spec: ModelSpec,
        mesh: Mesh,
        config: TrainerConfig,
        optimizer: OptimizerConfig | None,
        device: torch.device,
        dtype: torch.dtype,
        router_aux_loss_coef: float = 0.0,
        kept_tokens: int = 0,
        base_dtype: torch.dtype | None = None,
    ) -> None:
        self.mesh, self.config, self.device, self._kept_tokens = mesh, config, device, kept_tokens
        self.decoder = make_decoder(spec, mesh, dtype, resolve_chunks(config.pipeline, config.pp))
        storage = dtype if optimizer is None else torch.float32, base_dtype or dtype
        self._replicas = (
            Unsharded(self.decoder, device, *storage)
            if mesh.replicas == 1
            else Sharded(self.decoder, config, device, *storage, trains=optimizer is not None)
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
        self.buffers = self.decoder.buffer_shards()
        self._owned |= {
            (name, box): box if mesh.tp.index == 0 else box.along(0, range(0))
            for name, _, box in (shard.spec for shard in self.buffers)
        }
        self.weights = _shards(held, self._replicas.local) + self.buffers
        self.trained = _shards(self._trained, self._replicas.local)  # with LoRA, fewer
        self.optimizer = None if optimizer is None else Optimizer(optimizer, self.trained)
        self._aux_coef = router_aux_loss_coef if self.decoder.expert_layers else 0.0
        # Of the step under way:
        self._report = StepReport()
        self._routings: list[Routing] = []
        self._postponed: list[tuple[Job, LossGradients]] = []

    def owned(self, shards: Sequence[Shard]) -> list[Shard]:
        """Of some weights or their moments, the parts that no other pp or tp rank answers for."""
        specs = (shard.spec for shard in shards)
        boxes = (self._owned[split_name(name)[0], box].intersect(box) for name, _, box in specs)
        return [shard.narrow(box) for shard, box in zip(shards, boxes, strict=True) if box is not None]

    def examine(self) -> InputError | None:
        """Once the weights are loaded: why a model on the general path can't be trained, if it can't."""
        if not isinstance(self.decoder, GeneralDecoder):
            return None
        with torch.no_grad():
            refusal = self.decoder.call(examine)
        self._replicas.release()
        return refusal

    def forward(self, job: Job) -> Result:
        return self._result(job, self._execute(job, None, backward=False), None)

    def outputs(self, job: Job) -> dict[int, Tensor]:
        """Of a forward pass, by micro-batch, on the device. Every rank of the last stage has them."""
        return self._execute(job, None, backward=False).outputs

    def forward_backward(self, job: Job) -> Result:
        """Adds to the gradient."""
        gradients = LossGradients(job, self.mesh, self.device)
        # The balance loss needs the whole step's counts of tokens by expert, so its backward passes wait for those.
        work = self._execute(job, gradients, backward=not self._aux_coef)
        self._routings += work.routings.values()
        self._postponed += [(job, gradients)] * bool(self._aux_coef)
        return self._result(job, work, gradients)

    def optim_step(self, scale: float, rate: float) -> StepReport:
        """A step on the gradient times `scale`. One that isn't finite changes nothing."""
        assert self.optimizer is not None
        gradients, report = self._whole_gradient(scale), self._report
        started_s = device_time() if report.events else 0.0
        report.grad_norm = self._norm(gradients) * scale
        if report.grad_norm > torch.finfo(torch.float32).max:
            report.grad_norm = math.inf
        if math.isfinite(report.grad_norm):
            self.optimizer.step([shard.tensor for shard in gradients], scale, report.grad_norm, rate)
        if report.events:
            report.events.append(Event(Task("optimize", self.mesh.pp.index), started_s, device_time()))
        self.drop_step()
        return report

    def gradients(self, scale: float) -> list[Shard]:
        """The gradient that `optim_step` would use, in place of that step."""
        gradients = [Shard(shard.spec, shard.tensor.mul_(scale)) for shard in self._whole_gradient(scale)]
        self.drop_step()
        return gradients

    def drop_step(self) -> None:
        self.decoder.zero_grad()
        self._report, self._routings, self._postponed = StepReport(), [], []

    def _execute(
        self, job: Job, gradients: LossGradients | None, *, backward: bool, prices: Tensor | None = None
    ) -> Work:
        pp = self.mesh.pp
        schedule = make_schedule(
            self.config.pipeline, pp.size, len(job.micro_batches), forward_only=not backward
        )
        rank = self.decoder, self._replicas, self.device, self.wants_recompute
        splits = schedule.splits_backward
        work = Work(*rank, job, gradients, backward=backward, splits_backward=splits, prices=prices)
        with self._replicas.during_call(backward):
            events = execute(schedule, work, pp.index, pp.group, trace=job.trace and backward)
        if not backward:
            self._replicas.release()
        self._report.peak_slots = max(self._report.peak_slots, schedule.peak_slots[pp.index])
        self._report.events += events
        return work

    def _result(self, job: Job, work: Work, gradients: LossGradients | None) -> Result:
        loss, error = (gradients.total, gradients.error) if gradients else (0.0, None)
        outputs = [work.outputs[index] for index in sorted(work.outputs) if job.micro_batches[index]]
        if not outputs or self.mesh.tp.index > 0 or self.mesh.cp.index > 0:
            return Result(error=error)
        return Result(torch.cat(outputs, 1).cpu().numpy(), float(loss), error)

    def wants_recompute(self, tokens: int) -> bool:
        # Recomputing sends the tokens to the experts again, so all must or none.
        if self.config.activation_checkpointing == "auto" and self.mesh.ep.size > 1:
            mesh, most = self.mesh, torch.tensor([tokens], device=self.device)
            # So must cp ranks, whose groups may straddle ep's.
            for axis in (mesh.ep,) if mesh.cp.size == 1 else (mesh.shard, mesh.replicate):
                axis.all_reduce(most, dist.ReduceOp.MAX)
            tokens = int(most)
        return recomputes(self.config, tokens, self._kept_tokens)

    def _whole_gradient(self, scale: float) -> list[Shard]:
        """Adds the balance loss, which `scale` must leave as it is, and sums over the axes that FSDP doesn't."""
        if self._routings:
            assert isinstance(self.decoder, Decoder)
            load = step_load(self.decoder, self._routings, self.device)
            self._report.metrics |= load.metrics() | (
                {"aux_loss": load.balance_loss()} if self._aux_coef else {}
            )
            # Times dp * cp, as the ranks' gradients get averaged.
            prices = (load.prices() * self._aux_coef * self.mesh.replicas / scale).float()
            for job, loss_gradients in self._postponed:
                self._execute(job, loss_gradients, backward=True, prices=prices)
        local = self._replicas.local
        gradients = _shards(
            self._trained, lambda p: torch.zeros_like(local(p)) if p.grad is None else local(p.grad)
        )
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
        if self.decoder.spec.tied:
            for shard in gradients:
                if shard.spec.name.startswith(f"{EMBEDDING}."):
                    self.mesh.ends.all_reduce(shard.tensor)
        if self.mesh.ep.size > 1:
            # An expert's gradient is a sum over its ep group's tokens, and FSDP averaged only over groups.
            for shard, place in zip(gradients, self._placements, strict=True):
                if place.is_expert:
                    shard.tensor.div_(self.mesh.ep.size)
        return gradients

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


def _shards(
    parameters: Sequence[tuple[Tensor, list[tuple[Placement, View]]]], tensor_of: Callable[[Tensor], Tensor]
) -> list[Shard]:
    """Views of a tensor like each parameter's local one, a view for each of its placements."""
    tensors = ((tensor_of(parameter), kept) for parameter, kept in parameters)
    return [Shard(place.spec, view(tensor)) for tensor, kept in tensors for place, view in kept]
