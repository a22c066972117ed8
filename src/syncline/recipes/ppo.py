"""PPO: an advantage for each token from a critic, which steps whenever the policy does."""

import logging
from collections.abc import Sequence
from statistics import fmean

from syncline.algorithms.advantages import generalized_advantages, whiten
from syncline.algorithms.value_loss import ValueExample, ValueLoss
from syncline.cluster.group import WorkerGroup
from syncline.driver.budget import Budget
from syncline.recipes.clipped import Clipped
from syncline.recipes.update import NOT_FINITE, Step, Trajectory, end_to_end, joined
from syncline.runtime.model import Model
from syncline.runtime.worker import Worker
from syncline.topology.topology import Setup

logger = logging.getLogger(__name__)


class Ppo(Clipped):
    def __init__(self, workers: WorkerGroup[Worker], setup: Setup) -> None:
        super().__init__(workers, setup)
        self.critic, self.value_loss = Model(workers, setup, "critic"), ValueLoss(self.config.cliprange_value)

    def prepare(self, groups: list[list[Trajectory]]) -> list[list[Trajectory]]:
        trajectories = joined(groups)
        for t in trajectories:  # with no score, there is no return to learn
            t.counts = t.computed = t.counts and t.completion.reward is not None
        kept = [t for t in trajectories if t.counts]
        self.annotate(kept, self.critic, "old_values")
        estimates, scores = [], _scores(kept)
        for t, score, penalties in zip(kept, scores, self.kl_penalties(kept), strict=True):
            rewards = [-penalty for penalty in penalties]
            rewards[-1] += score
            estimates.append(
                generalized_advantages(rewards, t.old_values, self.config.gamma, self.config.lam)
            )
            t.returns = [value + gain for value, gain in zip(t.old_values, estimates[-1], strict=True)]
        for t, advantages in zip(kept, whiten(estimates), strict=True):
            t.token_advantages, t.advantage = advantages, fmean(advantages)
        return self.minibatches(trajectories)

    def step(self, minibatch: Sequence[Trajectory], budget: Budget) -> Step | None:
        if (step := super().step(minibatch, budget)) is not None:
            step.metrics.update(self._step_critic([t for t in minibatch if t.counts], budget))
        return step

    def _step_critic(self, trajectories: Sequence[Trajectory], budget: Budget) -> dict[str, float]:
        examples = [t.example(ValueExample, returns=t.returns, old_values=t.old_values) for t in trajectories]
        tokens = sum(t.length for t in trajectories)
        rate = self.critic.learning_rate(budget.step, budget.total)
        update = self.critic.step(examples, 1.0, self.value_loss, max(1, tokens), rate)
        if not update.happened:
            logger.warning("The critic did not change at step %d: %s.", budget.step + 1, NOT_FINITE)
            return {}
        metrics = {"loss": update.loss, "grad_norm": update.grad_norm, "learning_rate": rate}
        if examples:
            values, returns = end_to_end(update.logprobs), end_to_end([t.returns for t in trajectories])
            errors, clipped_errors = self.value_loss.squared_errors(values, examples)
            metrics["clip_ratio"] = (clipped_errors > errors).double().mean().item()
            metrics["mean_value"], metrics["mean_return"] = values.mean().item(), returns.mean().item()
            if variance := returns.var(correction=0).item():
                metrics["explained_variance"] = 1 - (returns - values).var(correction=0).item() / variance
        return {f"critic/{name}": value for name, value in metrics.items()}


def _scores(trajectories: Sequence[Trajectory]) -> list[float]:
    """A failure score follows from its group, but PPO compares across groups, so here it is the batch's worst."""
    scored = [(t.completion.reward or 0.0, t.completion.failed) for t in trajectories]
    lowest = min((reward for reward, failed in scored if not failed), default=0.0)
    return [min(reward, lowest) if failed else reward for reward, failed in scored]
