"""The controller's handle on a model: each call shares a batch among the ranks and puts the answers together."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from syncline.algorithms.distill_loss import DistillLoss
from syncline.cluster.group import WorkerGroup
from syncline.cluster.pickling import dumps
from syncline.errors import InputError
from syncline.models.processor import Processor
from syncline.packed import TOKEN, PackedBatch, joined
from syncline.pipeline.timeline import Event
from syncline.runtime.picture_check import PictureCheck
from syncline.runtime.worker import Worker
from syncline.shards.box import Shard
from syncline.topology.topology import Role
from syncline.trainer.partition import partition_padded
from syncline.trainer.sharing import Share, share_out
from syncline.trainer.trainer import Result
from syncline.trainer.work import Job, Loss

Shares = Sequence[Share]  # by dp rank


class Model:
    """Its outputs are float64 [targets]: log-probs or, with a score head, values."""

    def __init__(
        self,
        workers: WorkerGroup[Worker],
        name: str,
        role: Role,
        processor: Processor,
        steps: int = 0,
        skipped: int = 0,
    ) -> None:
        self._workers, self.name, self.role = workers, name, role
        self.steps, self.skipped = steps + skipped, skipped  # its optimizer made all but the skipped ones
        self.timeline: list[list[Event]] = []  # by rank, once a step has been traced
        self._pictures = PictureCheck(role, processor)
        self._begin_step()

    def _begin_step(self) -> None:
        self.calls = self._targets = 0
        self._loss = 0.0
        self._figures: list[np.ndarray] = []  # of each call: its outputs after the log-probs
        # The step's own divisor comes last. Until then, this one keeps the gradient at about its final size.
        self._divisor = 1

    def forward(self, batch: PackedBatch, shares: Shares | None = None) -> np.ndarray:
        return self._forward(batch, shares, Job([]))[0] if batch else np.empty(0)

    def forward_with_entropies(self, batch: PackedBatch) -> np.ndarray:
        """[2, targets]: the log-probs, and the entropies."""
        return self._forward(batch, None, Job([], entropies=True)) if batch else np.empty((2, 0))

    def divergences(self, batch: PackedBatch, teacher: "Model", share: float) -> np.ndarray:
        """[targets]: from the teacher."""
        if not batch:
            return np.empty(0)
        shares = self._shares(batch)
        teacher.teach(batch, self, shares, share)
        return self._forward(batch, shares, Job([]))[2]

    def teach(self, batch: PackedBatch, student: "Model", shares: Shares, share: float) -> None:
        """Leaves its distributions on the student's ranks, for the next pass."""
        self._pictures.require(plain := batch.plain())
        jobs = self._jobs(plain, self._shares(plain), Job([])), student._jobs(plain, shares, Job([]))
        self._workers.call_each(Worker.teach, [(self.name, *pair, share) for pair in zip(*jobs, strict=True)])

    def _forward(self, batch: PackedBatch, shares: Shares | None, job: Job) -> np.ndarray:
        batch = self._own(batch)
        shares = shares or self._shares(batch)
        arguments = [(self.name, each) for each in self._jobs(batch, shares, job)]
        return _in_order(batch, shares, self._workers.call_each(Worker.forward, arguments))

    def forward_backward(self, batch: PackedBatch, loss: Loss, teacher: "Model | None" = None) -> np.ndarray:
        if not batch:  # the step still happens, as the optimizer's momentum and decay go on
            self.calls += 1
            return np.empty(0)
        if not self._targets:
            self._divisor = max(1, len(batch.targets))
        batch = self._own(batch)
        shares, trace = self._shares(batch), self.role.trainer.pipeline.timeline_step == self.steps + 1
        self._send(self._jobs(batch, shares, Job([], loss, self._divisor, trace and self.name == "policy")))
        if isinstance(loss, DistillLoss):
            assert teacher is not None
            teacher.teach(batch, self, shares, loss.share)
        results = self._workers.call(Worker.forward_backward, self.name)
        if error := next((result.error for result in results if result.error), None):
            self._workers.call(Worker.drop_step, self.name)
            self._begin_step()
            raise error
        self.calls, self._targets = self.calls + 1, self._targets + len(batch.targets)
        self._loss += sum(result.loss for result in results)
        outputs = _in_order(batch, shares, results)
        self._figures.append(outputs[1:])
        return outputs[0]

    def optim_step(self, rate: float, divisor: float | None) -> dict[str, float]:
        divisor = divisor or max(1, self._targets)
        reports = self._workers.call(Worker.optim_step, self.name, self._divisor / divisor, rate)
        first, loss = reports[0], self._loss / divisor
        means = {
            name: float(joined(parts).mean())
            for row, name in enumerate(("policy_entropy", "divergence"))
            if (parts := [each[row] for each in self._figures if len(each) > row and each.size])
        }
        self._begin_step()
        self.steps += math.isfinite(first.grad_norm)
        if first.events:
            self.timeline = [report.events for report in reports if report.events]
        return {
            "step": self.steps,
            "loss": loss + self.role.router_aux_loss_coef * first.metrics.get("aux_loss", 0.0),
            "grad_norm": first.grad_norm,
            "learning_rate": rate,
            **first.metrics,
            **means,
            "pipeline/peak_slots": max(report.peak_slots for report in reports),
        }

    def skip_step(self) -> dict[str, float]:
        """In place of `optim_step`, for a step of the run in which only another model trained."""
        self.steps, self.skipped = self.steps + 1, self.skipped + 1
        return {"step": self.steps, "loss": 0.0, "grad_norm": 0.0, "learning_rate": 0.0}

    def gradients(self, divisor: float | None = None) -> list[list[Shard]]:
        """Every rank's shards of the gradient that `optim_step` would use, in place of that step."""
        scale = self._divisor / (divisor or max(1, self._targets))
        self._begin_step()
        return self._workers.call(Worker.gradients, self.name, scale)

    def _own(self, batch: PackedBatch) -> PackedBatch:
        """Every model's log-probs are over the kept tokens, so that they compare. Experts are only the policy's."""
        self._pictures.require(batch)
        return batch.replaying(mask=not self.role.spec.scores, routing=self.name == "policy")

    def _shares(self, batch: PackedBatch) -> Shares:
        spec, (count, budget) = self.role.spec, self.role.least_micro_batches(len(batch))
        if not spec.general:
            return share_out(batch, self.role.layout.dp, replace(self.role.budget, tokens=budget), count)
        # Beyond it the model's own code would fail, or rotate the sample's whole micro-batch differently.
        if (longest := max(map(len, batch.inputs())) // TOKEN.itemsize) > spec.context_length:
            raise InputError(
                f"A sample has {longest + 1} tokens, but the context of {spec.source.path} is "
                f"{spec.context_length}. Shorten it, or set data.max_length to that or less."
            )
        return [Share(each) for each in partition_padded(batch, self.role.layout.dp, budget, count)]

    def _jobs(self, batch: PackedBatch, shares: Shares, job: Job) -> list[Job]:
        """For each rank."""
        layout = self.role.layout
        jobs = [
            replace(job, micro_batches=list(map(batch.take, share.micro_batches)), prefixes=share.prefixes)
            for share in shares
        ]
        return [
            jobs[layout.dp_index(rank)] if rank < layout.ranks else job for rank in range(self._workers.size)
        ]

    def _send(self, jobs: Sequence[Job]) -> None:
        """Apart from the call that runs them, since a user's loss or data may not travel, and that must end nothing."""
        payloads: dict[int, Job | bytes] = {id(job): job for job in jobs}
        try:
            if not self._workers.is_in_process:
                payloads = {key: dumps(job) for key, job in payloads.items()}
        except InputError:
            raise
        except Exception as error:
            faults: Sequence[str | None] = [f"{type(error).__name__}: {error}"]
        else:
            faults = self._workers.call_each(Worker.receive, [(payloads[id(job)],) for job in jobs])
        if fault := next(filter(None, faults), None):
            raise InputError(
                f"The loss and its samples can't be sent to the ranks ({fault}). Let the loss use only modules "
                "that they can import, and plain values or tensors, such as those in sample.data."
            )


def _in_order(batch: PackedBatch, shares: Shares, results: Sequence[Result]) -> np.ndarray:
    order = joined([each for share in shares for each in share.micro_batches], np.int64)
    found = np.concatenate([result.outputs for result in results if result.outputs is not None], 1)
    outputs = np.empty(found.shape)
    outputs[:, batch.target_places(order)] = found
    return outputs
