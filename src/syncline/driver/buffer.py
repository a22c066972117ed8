"""The groups that have been drawn and not yet trained on, and the rule that keeps them fresh enough."""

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
        return all(completion is not None for completion in self.completions)


@dataclass(frozen=True)
class StalenessBound:
    """Entries are kept in draw order, and taking them in that order must always be allowed.

    A batch publishes at most once. So the entry at place p is trained on at most p // batch_size
    versions from now, and it is enough that this is within the bound for every entry.
    """

    batch_size: int
    bound: int  # in publishes
    in_order: bool  # False lets a finished group overtake one that is still being sampled

    @property
    def capacity(self) -> int:
        return (self.bound + 1) * self.batch_size

    def can_wait(self, entry: Draw, place: int, version: int) -> bool:
        return version + place // self.batch_size - entry.version <= self.bound

    def choose(self, entries: Sequence[Draw], version: int) -> list[Draw] | None:
        """The scored entries that make the batch at `version`, or None if it has to wait."""
        count = self.batch_size
        chosen = [entry for entry in (entries[:count] if self.in_order else entries) if entry.group][:count]
        if len(chosen) < min(count, len(entries)):
            return None
        taken = set(chosen)
        left = (entry for entry in entries if entry not in taken)
        return (
            chosen
            if all(self.can_wait(entry, place, version + 1) for place, entry in enumerate(left))
            else None
        )
