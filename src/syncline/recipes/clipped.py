"""The step of GRPO, RLOO and PPO, which differ in their advantages and in how the clipped loss is pooled."""

from collections.abc import Sequence
from dataclasses import replace

from syncline.algorithms.off_policy import effective_sample_share
from syncline.algorithms.policy_loss import PolicyExample, PolicyLoss, step_weight, token_weight
from syncline.cluster.group import WorkerGroup
from syncline.driver.budget import Budget
from syncline.recipes.update import Minibatched, Step, Trajectory, end_to_end, joined, note_old_logprobs
from syncline.runtime.worker import Worker
from syncline.topology.topology import Setup


class Clipped(Minibatched):
    loss_type = "dapo"

    def __init__(self, workers: WorkerGroup[Worker], setup: Setup) -> None:
        super().__init__(workers, setup)
        high = self.config.epsilon if self.config.epsilon_high is None else self.config.epsilon_high
        self.loss = PolicyLoss(self.config.epsilon, high, 0.0, setup.correction)

    def minibatches(self, trajectories: list[Trajectory]) -> list[list[Trajectory]]:
        minibatches = self.cut(trajectories)
        # The first minibatch gets its old log-probs from its own step.
        self.annotate(joined(minibatches[1:]), self.policy, "old_logprobs")
        return minibatches

    def give_advantages(self, trajectories: Sequence[Trajectory], advantages: Sequence[float]) -> None:
        always = self.loss.beta or self.config.entropy_coef or self.config.router_aux_loss_coef
        for trajectory, advantage in zip(trajectories, advantages, strict=True):
            trajectory.advantage = advantage
            trajectory.computed = trajectory.counts and bool(advantage or always)

    def kl_penalties(self, trajectories: Sequence[Trajectory]) -> list[list[float]]:
        """For algorithms that take the KL out of the reward: how much, for each token."""
        if self.config.beta:
            self.annotate_reference(trajectories)
            self.annotate(trajectories, self.policy, "old_logprobs")
        return [[self.config.beta * gap for gap in _log_gaps(t)] or [0.0] * t.length for t in trajectories]

    def step(self, minibatch: Sequence[Trajectory], budget: Budget) -> Step | None:
        computed = [t for t in minibatch if t.computed]
        examples = [self._example(t) for t in computed]
        tokens = sum(t.length for t in minibatch if t.counts)
        longest = self.setup.config.rollout.max_completion_length
        weight = step_weight(self.loss_type, tokens, len(minibatch), longest)
        # The bonus is a mean over tokens, whatever the rest is divided by.
        loss = replace(self.loss, entropy_weight=self.config.entropy_coef * weight / max(1, tokens))
        update, step = self.step_policy(examples, loss, weight, budget)
        note_old_logprobs(computed, update.logprobs)
        if step is not None:
            step.metrics.update(loss.metrics(end_to_end(update.logprobs), examples, tokens, len(minibatch)))
            if self.config.beta and not loss.beta:
                step.metrics["kl"] = sum(sum(_log_gaps(t)) for t in minibatch) / max(1, tokens)
        return step

    def agreement(self, trajectories: Sequence[Trajectory], trainer_version: int | None) -> dict[str, float]:
        metrics = super().agreement(trajectories, trainer_version)
        if self.loss.correction:
            computed = [t for t in trajectories if t.computed]
            old_logprobs = end_to_end([t.old_logprobs or [] for t in computed])
            weights = self.loss.importance_weights(old_logprobs, [self._example(t) for t in computed])
            metrics["sampling/importance_sampling_ratio/mean"] = weights.mean().item() if computed else 1.0
            metrics["sampling/effective_sample_size"] = effective_sample_share(weights)
        return metrics

    def _example(self, trajectory: Trajectory) -> PolicyExample:
        return trajectory.example(
            PolicyExample,
            advantage=trajectory.token_advantages or trajectory.advantage,
            weight=token_weight(self.loss_type, trajectory.length),
            old_logprobs=trajectory.old_logprobs,
            ref_logprobs=trajectory.ref_logprobs if self.loss.beta else None,
            sampler_logprobs=trajectory.sampler_logprobs if self.loss.correction else None,
        )


def _log_gaps(trajectory: Trajectory) -> list[float]:
    """The k1 estimate of the KL for each token, or nothing where the reference wasn't asked."""
    pairs = zip(trajectory.old_logprobs or (), trajectory.ref_logprobs or (), strict=False)
    return [old - ref for old, ref in pairs]
