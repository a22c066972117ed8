"""A flow: a user's function that turns each scored batch into optimizer steps."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from random import Random
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from syncline.algorithms.own_samples import Item, Sample, make_sample, model_inputs
from syncline.config.schema import Config
from syncline.driver.batch import RolloutBatch
from syncline.errors import InputError
from syncline.packed import joined
from syncline.processes.offspring import Offspring
from syncline.run.run import Run
from syncline.runtime.runtime import Runtime, require_number
from syncline.runtime.state import dump_state

Flow = Callable[[list[list[Sample]], "FlowContext"], None]


def require_flow(config: Config, flow: Flow | None) -> None:
    """A flow and algorithm.name=flow go together."""
    name = config.algorithm.name
    if name != "flow":
        if flow is not None:
            fix = (
                ""
                if config.algorithm.is_online
                else ", or to learn from rows' own answers give loss=function"
            )
            raise InputError(
                f"A flow has no effect with algorithm.name={name}. Set algorithm.name=flow{fix}."
            )
    elif not callable(flow):
        raise InputError(
            "algorithm.name=flow needs its function. Call syncline.train(config, flow=function) from Python."
        )
    elif config.max_steps is None:
        raise InputError("A flow needs max_steps, since only it knows how many steps a batch makes. Set it.")


@contextmanager
def ending_its_processes(flow: Flow | None) -> Iterator[Flow | None]:
    """The flow to call. The processes that those calls start are ended on leaving."""
    offspring = Offspring()
    try:
        yield None if flow is None else offspring.watching()(flow)
    finally:
        offspring.end()


def run_flow(flow: Flow, runtime: Runtime, run: Run) -> None:
    is_checked = False
    for batch in run.batches():
        batch.has_effect, batch.idle_reason, batch.is_fault = True, "the flow did not step the policy", False
        how = run.config.rollout.temperature, runtime.inputs.sampled_architecture
        groups = [[make_sample(g.prompt, each, *how) for each in g.completions] for g in batch.groups]
        samples = [sample for group in groups for sample in group]
        flow(groups, FlowContext(runtime, batch, samples))
        if batch.steps:
            batch.advantages = np.array([_mean_advantage(sample) for sample in samples])
        # Now, and not at the first save, which may be hours away.
        is_checked = is_checked or bool(dump_state(runtime.state))


class FlowContext:
    """What a flow can do with one batch. docs/extending.md is its manual."""

    def __init__(self, runtime: Runtime, batch: RolloutBatch, samples: Sequence[Sample]) -> None:
        self._runtime, self._batch = runtime, batch
        self.random = Random(f"{runtime.config.seed} {batch.groups[0].draw}")
        self._as_sampled = {sample: (index, model_inputs(sample)) for index, sample in enumerate(samples)}

    @property
    def state(self) -> dict[str, Any]:
        """Kept from batch to batch, and in checkpoints."""
        return self._runtime.state

    @property
    def steps_done(self) -> int:
        return self._runtime.steps_done

    def forward(self, samples: Sequence[Sample], model: str = "policy") -> list[Tensor]:
        """For each sample, the log-probs or values of its tokens, with no gradient."""
        return self._runtime.forward(samples, model)

    def step(
        self,
        items: Sequence[Item],
        loss: Callable[..., Tensor],
        model: str = "policy",
        divisor: float | None = None,
    ) -> bool:
        """One optimizer step on the sum of `loss(outputs, item)`, over `divisor` or else the token count.

        False, with nothing changed, if the gradient wasn't finite or the policy has made `max_steps`.
        """
        runtime, batch, items = self._runtime, self._batch, list(items)
        divisor = None if divisor is None else require_number("divisor", divisor)
        if model == "policy" and not batch.steps_left:
            return False
        outputs = runtime.forward_backward(items, loss, model)
        if model == "policy":
            self._note_logprobs(items, outputs)
            return batch.log_minibatch(runtime.optim_step(divisor=divisor), range(len(batch.completions)))
        # The schedule is taken where the batch began, so the order of a batch's steps doesn't matter.
        metrics = runtime.optim_step(
            model, runtime.learning_rate(model, self.steps_done - len(batch.steps)), divisor
        )
        if happened := math.isfinite(metrics["grad_norm"]):
            batch.metrics |= {f"{model}/{name}": metrics[name] for name in ("loss", "grad_norm")}
        return happened

    def log(self, name: str, value: float) -> None:
        """Adds `flow/NAME` to the metrics of this batch's steps."""
        self._batch.metrics[f"flow/{name}"] = float(value)

    def __reduce__(self) -> NoReturn:
        raise InputError(
            "flow: the loss uses the context, which can't go with it to the ranks. Put what it needs in sample.data."
        )

    def _note_logprobs(self, items: Sequence[Item], outputs: Sequence[Tensor]) -> None:
        """Of the samples that are this batch's, and that the flow left as they were sampled."""
        samples = (sample for item in items for sample in (item if isinstance(item, tuple) else [item]))
        found = {
            drawn[0]: logprobs.numpy()
            for sample, logprobs in zip(samples, outputs, strict=True)
            if (drawn := self._as_sampled.get(sample)) and drawn[1] == model_inputs(sample) and len(logprobs)
        }
        self._batch.note_logprobs(np.array([*found], np.int64), joined([*found.values()]))


def _mean_advantage(sample: Sample) -> float:
    try:
        advantages = torch.as_tensor(sample.advantage, dtype=torch.float64)
        return advantages.mean().item() if advantages.numel() else 0.0
    except (TypeError, ValueError, RuntimeError):
        raise InputError(
            f"flow: a sample's advantage is {sample.advantage!r:.60}. Make it a number, or one for each token."
        ) from None
