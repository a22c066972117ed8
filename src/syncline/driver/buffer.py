"""The rollout buffer's draws, which wait to be trained on, and the bound on how stale they may get."""

from collections.abc import Sequence
from dataclasses import dataclass

from syncline.rewards.scorer import TrainerState
from syncline.samples import Completion, Group, Prompt


@dataclass(eq=False)
class Draw:
    """One draw of a row, from its admission until it is trained on."""

    draw: int
    prompt: Prompt
    version: int  # published when it was admitted; none of its tokens is older
    trainer_state: TrainerState  # as reward functions will see it
    completions: list[Completion | None]
    group: Group | None = None  # once it is scored
    sampled_at: float = 0.0
    restored: Group | None = None  # as sampled before a resume, perhaps at another temperature or dtype

    @property
    def is_sampled(self) -> bool:
        return None not in self.completions


@dataclass(frozen=True)
class StalenessBound:
    """Picks each batch from the buffer so that no sample is trained on more than `bound` versions late.

    Taking the draws in order must always be allowed. A batch publishes at most once, so the draw at place p
    is then trained on at most p // batch_size versions from now, which must be within the bound for each.
    """

    batch_size: int
    bound: int  # in publishes
    in_order: bool  # False lets a finished group overtake one that is still being sampled

    @property
    def capacity(self) -> int:
        return (self.bound + 1) * self.batch_size

    def can_wait(self, draw: Draw, place: int, version: int) -> bool:
        return version + place // self.batch_size - draw.version <= self.bound

    def choose(self, draws: Sequence[Draw], version: int) -> list[Draw] | None:
        """The scored draws that make the batch at `version`, or None if it has to wait."""
        count = self.batch_size
        chosen = [draw for draw in (draws[:count] if self.in_order else draws) if draw.group][:count]
        if len(chosen) < min(count, len(draws)):
            return None
        taken = set(chosen)
        left = (draw for draw in draws if draw not in taken)
        return (
            chosen
            if all(self.can_wait(draw, place, version + 1) for place, draw in enumerate(left))
            else None
        )
