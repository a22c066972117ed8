"""Online DPO: each group's best completion is preferred to its worst."""

from collections.abc import Sequence

from syncline.algorithms.offline_losses import PairExample, PairLoss
from syncline.driver.budget import Budget
from syncline.recipes.objectives import preference_metrics
from syncline.recipes.update import Minibatched, Step, Trajectory, end_to_end, joined, note_old_logprobs


class OnlineDpo(Minibatched):
    def prepare(self, groups: list[list[Trajectory]]) -> list[list[Trajectory]]:
        for group in groups:
            _mark_pair(group)
        self.annotate_reference(joined(groups))
        return [joined(part) for part in self.cut(groups)]

    def step(self, minibatch: Sequence[Trajectory], budget: Budget) -> Step | None:
        chosen, rejected = ([t for t in minibatch if t.advantage == side] for side in (1, -1))
        sides = joined(list(zip(chosen, rejected, strict=True)))
        examples = [
            t.example(PairExample, baseline=sum(t.ref_logprobs or ()), bundle=index // 2)
            for index, t in enumerate(sides)
        ]
        loss = PairLoss(self.config.beta)
        update, step = self.step_policy(examples, loss, max(1, len(chosen)), budget)
        # These are the batch's old log-probs only at its first step, which is when they are compared.
        note_old_logprobs(sides, update.logprobs)
        if step is not None:
            step.metrics["pairs"] = len(chosen)
            if examples:
                logprobs = end_to_end(update.logprobs)
                step.metrics.update(preference_metrics(loss, logprobs, examples))
                step.metrics["kl"] = (logprobs.sum().item() - sum(e.baseline for e in examples)) / len(
                    logprobs
                )
        return step


def _mark_pair(group: Sequence[Trajectory]) -> None:
    """Gives the chosen one an advantage of 1 and the rejected one -1. Equal rewards make no pair."""
    scored = [(t.completion.reward, t) for t in group if t.counts and t.completion.reward is not None]
    if len({reward for reward, _ in scored}) > 1:
        max(scored, key=lambda entry: entry[0])[1].advantage = 1.0
        min(scored, key=lambda entry: entry[0])[1].advantage = -1.0
    for trajectory in group:
        trajectory.computed = bool(trajectory.advantage)
