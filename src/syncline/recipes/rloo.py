"""RLOO: a completion is one action, its baseline is the rest of its group, and the KL comes off its reward."""

from dataclasses import replace

from syncline.algorithms.advantages import leave_one_out_advantages
from syncline.cluster.group import WorkerGroup
from syncline.recipes.clipped import Clipped
from syncline.recipes.update import Trajectory, joined
from syncline.runtime.worker import Worker
from syncline.topology.topology import Setup


class Rloo(Clipped):
    loss_type = "grpo"  # a mean over completions

    def __init__(self, workers: WorkerGroup[Worker], setup: Setup) -> None:
        super().__init__(workers, setup)
        self.loss = replace(self.loss, ratio="product")

    def prepare(self, groups: list[list[Trajectory]]) -> list[list[Trajectory]]:
        trajectories = joined(groups)
        penalized = (
            None if t.completion.reward is None else t.completion.reward - sum(penalties)
            for t, penalties in zip(trajectories, self.kl_penalties(trajectories), strict=True)
        )
        rewards = [[next(penalized) for _ in group] for group in groups]
        advantages = leave_one_out_advantages(rewards, self.config.normalize_advantages)
        self.give_advantages(trajectories, joined(advantages))
        return self.minibatches(trajectories)
