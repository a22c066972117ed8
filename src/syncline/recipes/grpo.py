"""GRPO and GSPO: advantages within a group, and the KL as a part of the loss."""

from dataclasses import replace

from syncline.algorithms.advantages import group_advantages
from syncline.cluster.group import WorkerGroup
from syncline.recipes.clipped import Clipped
from syncline.recipes.update import Trajectory, joined
from syncline.runtime.worker import Worker
from syncline.topology.topology import Setup


class Grpo(Clipped):
    def __init__(self, workers: WorkerGroup[Worker], setup: Setup) -> None:
        super().__init__(workers, setup)
        self.loss_type = self.config.loss_type
        self.loss = replace(self.loss, beta=self.config.beta, ratio=self.config.importance_sampling_level)

    def prepare(self, groups: list[list[Trajectory]]) -> list[list[Trajectory]]:
        trajectories, rewards = joined(groups), [[t.completion.reward for t in group] for group in groups]
        self.give_advantages(trajectories, joined(group_advantages(rewards, self.config.scale_rewards)))
        self.annotate_reference(trajectories)
        return self.minibatches(trajectories)
