"""A flow: a user's function that turns each scored batch into optimizer steps."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from random import Random
from typing import Any, NoReturn

import torch
from torch import Tensor

from syncline.algorithms.own_loss import OwnExample, OwnLoss, Sample, own_examples
from syncline.cluster.group import WorkerGroup
from syncline.config.schema import Config
from syncline.driver.budget import Budget
from syncline.driver.driver import Batch
from syncline.errors import InputError
from syncline.processes.offspring import Offspring
from syncline.recipes.update import ALL_FAILED, NOT_FINITE, Algorithm, Outcome, Trajectory, joined
from syncline.runtime.model import Model
from syncline.runtime.state import dump_state, read_state
from syncline.runtime.worker import Worker
from syncline.samples import all_failed
from syncline.topology.topology import Setup

logger = logging.getLogger(__name__)

Flow = Callable[[list[list[Sample]], "FlowContext"], None]


def require_flow(config: Config, flow: Flow | None) -> None:
    """A flow and algorithm.name=flow go together."""
    name = config.algorithm.name
    if name != "flow":
        if flow is not None:
            raise InputError(f"A flow has no effect with algorithm.name={name}. Set algorithm.name=flow.")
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


class FlowContext:
    """What a flow can do with one batch. docs/extending.md is its manual."""

    def __init__(self, owner: "OwnFlow", batch: Batch, budget: Budget) -> None:
        self._owner, self._budget, self._version = owner, replace(budget), batch.trainer_version
        self.random = Random(f"{owner.setup.config.seed} {batch.groups[0].draw}")
        self._groups = [[_sample(Trajectory(g, c)) for c in g.completions] for g in batch.groups]
        trajectories = (Trajectory(g, c) for g in batch.groups for c in g.completions)
        self._fresh = dict(zip(joined(self._groups), trajectories, strict=True))
        self._outcome = Outcome(idle_reason="the flow did not step the policy", has_effect=True)
        self._metrics: dict[str, float] = {}
        self._clock = time.perf_counter()

    @property
    def state(self) -> dict[str, Any]:
        """Kept from batch to batch, and in checkpoints."""
        return self._owner.state

    @property
    def steps_done(self) -> int:
        return self._budget.step

    def forward(self, samples: Sequence[Sample], model: str = "policy") -> list[Tensor]:
        """For each sample, the log-probs or values of its tokens, with no gradient."""
        examples, found = self._examples(samples), self._owner.model(model)
        return [torch.tensor(row) for row in found.logprobs(examples, self._owner.temperature)]

    def step(
        self,
        items: Sequence[Sample | tuple[Sample, ...]],
        loss: Callable[..., Tensor],
        model: str = "policy",
        divisor: float | None = None,
    ) -> bool:
        """One optimizer step on the sum of `loss(outputs, item)`, over `divisor` or else the token count.

        False, with nothing changed, if the gradient wasn't finite or the policy has made `max_steps`.
        """
        owner, examples = self._owner, self._examples(items)
        found, own_loss = owner.model(model), OwnLoss(loss)
        if found.gives_values and own_loss.needs_entropy:
            raise InputError(f'flow: "{model}" gives values, which have no entropies. Remove that parameter.')
        if divisor is None:
            divisor = max(1, sum(len(example.scored_ids) for example in examples))
        if not divisor > 0:
            raise InputError(f"flow: step() got divisor={divisor!r}. Use a number above 0.")
        if model == "policy":
            return self._budget.left > 0 and self._step_policy(examples, own_loss, divisor)
        # The schedule is taken where the batch began, so the order of a batch's steps doesn't matter.
        rate = found.learning_rate(self._budget.step - len(self._outcome.steps), self._budget.total)
        update = found.step(examples, owner.temperature, own_loss, divisor, rate)
        if update.happened:
            self._metrics |= {f"{model}/loss": update.loss, f"{model}/grad_norm": update.grad_norm}
        else:
            logger.warning(
                "The model %s did not change after step %d: %s.", model, self.steps_done, NOT_FINITE
            )
        return update.happened

    def log(self, name: str, value: float) -> None:
        """Adds `flow/NAME` to the metrics of this batch's steps."""
        self._metrics[f"flow/{name}"] = float(value)

    def __reduce__(self) -> NoReturn:
        raise InputError(
            "flow: the loss uses the context, which can't go with it to the ranks. Put what it needs in sample.data."
        )

    def _examples(self, items: Sequence[Sample | tuple[Sample, ...]]) -> list[OwnExample]:
        return own_examples(list(items), self._owner.setup.spec.config.vocab_size)

    def _step_policy(self, examples: Sequence[OwnExample], loss: OwnLoss, divisor: float) -> bool:
        update, step = self._owner.step_policy(examples, loss, divisor, self._budget)
        if not self._outcome.steps:
            self._metrics |= self._owner.agreement(self._as_sampled(examples, update.logprobs), self._version)
        if step is None:
            self._outcome.idle_reason = NOT_FINITE
            return False
        self._clock, step.metrics["time/update"] = time.perf_counter(), time.perf_counter() - self._clock
        self._outcome.steps.append(step)
        self._budget.step += 1
        return True

    def _as_sampled(
        self, examples: Sequence[OwnExample], logprobs: Sequence[list[float]]
    ) -> list[Trajectory]:
        """Those that are this batch's and whose tokens the flow left alone, with the trainer's log-probs."""
        return [
            replace(t, old_logprobs=values)
            for e, values in zip(examples, logprobs, strict=True)
            if (t := self._fresh.get(e.sample)) is not None
            and (e.prompt_ids, e.completion_ids, e.scored)
            == (t.group.prompt.token_ids, t.completion.token_ids, t.completion.sampled)
        ]

    def _run(self, flow: Flow) -> Outcome:
        flow(self._groups, self)
        steps = self._outcome.steps
        for step in steps:
            step.metrics.update(self._metrics)
        if steps:
            steps[-1].metrics["time/update"] += time.perf_counter() - self._clock
            logged = [replace(t, advantage=_mean_advantage(sample)) for sample, t in self._fresh.items()]
            steps[0] = replace(steps[0], trajectories=logged)
        return self._outcome


class OwnFlow(Algorithm):
    def __init__(self, workers: WorkerGroup[Worker], setup: Setup, flow: Flow, saved: Path | None) -> None:
        super().__init__(workers, setup)
        self._flow, self._checked = flow, False
        self.state = {} if saved is None else read_state(saved)

    def update(self, batch: Batch, budget: Budget) -> Outcome:
        if all_failed(batch.groups):
            return Outcome(idle_reason=ALL_FAILED)
        self.can_save = False
        outcome = FlowContext(self, batch, budget)._run(self._flow)
        if not self._checked:  # now, and not at the first save, which may be hours away
            self._checked = bool(self.files()) and bool(self.state)
        # If this batch ends the run, a resume draws it again, and `state` would count it twice.
        self.can_save = bool(outcome.steps) or budget.can_idle
        return outcome

    def files(self) -> dict[str, bytes]:
        return dump_state(self.state)

    def model(self, name: str) -> Model:
        roles = self.setup.config.roles
        declared = {"policy": True, "reference": roles.reference, "critic": roles.critic, **roles.extra}
        if declared.get(name) is None:
            found = ", ".join(key for key, value in declared.items() if value is not None)
            key = name if name in declared else f"extra.{name}"
            raise InputError(
                f'flow: there is no model "{name}"; found {found}. Set roles.{key}={{}} to add it.'
            )
        return self.policy if name == "policy" else Model(self.workers, self.setup, name)


def _mean_advantage(sample: Sample) -> float:
    try:
        return torch.as_tensor(sample.advantage, dtype=torch.float64).mean().item()
    except (TypeError, ValueError, RuntimeError):
        raise InputError(
            f"flow: a sample's advantage is {sample.advantage!r:.60}. Make it a number, or one for each token."
        ) from None


def _sample(trajectory: Trajectory) -> Sample:
    """A copy, since the flow may change it and a row's prompt is used again."""
    prompt, completion = trajectory.group.prompt, trajectory.completion
    return Sample(
        prompt=deepcopy(prompt.content),
        columns=deepcopy(prompt.columns),
        prompt_ids=list(prompt.token_ids),
        completion=completion.text,
        completion_ids=list(completion.token_ids),
        sampled=None if completion.sampled is None else list(completion.sampled),
        finish_reason=completion.finish_reason,
        logprobs=torch.tensor(trajectory.sampler_logprobs),
        reward=completion.reward,
        scores=dict(completion.scores),
    )
