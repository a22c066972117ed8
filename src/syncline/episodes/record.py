"""The record of an episode: a tree of the model's turns, and the sequences of tokens that it trains on.

The tool loop and environments make one chain. An agent may branch off from any turn, or begin again.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

import numpy as np

from syncline.packed import joined
from syncline.placeholders import Pictures
from syncline.replay import Replay
from syncline.samples import Completion, EpisodeRecord, Messages


@dataclass(eq=False, repr=False)
class Exchange:
    """One of the model's turns, and what it was given since the turn before."""

    parent: "Exchange | None"
    given_ids: np.ndarray
    asked: Messages  # what those tokens say
    sampled: Completion
    message: dict[str, Any]  # and what those say
    template_arguments: Mapping[str, Any] | None = None  # None for a plain prompt
    given_pictures: Pictures = ()

    def path(self) -> list["Exchange"]:
        """From the first turn of its sequence to itself."""
        path = [self]
        while path[-1].parent is not None:
            path.append(path[-1].parent)
        return path[::-1]

    def token_ids(self) -> list[int]:
        """Of its whole sequence, the prompt too."""
        return joined(
            [ids for each in self.path() for ids in (each.given_ids, each.sampled.token_ids)], int
        ).tolist()

    def pictures(self) -> Pictures:
        """Of its whole sequence."""
        return tuple(shown for each in self.path() for shown in each.given_pictures)

    @property
    def computed_tokens(self) -> int:
        """Of its whole sequence, all but the last, which the next turn is the first to compute."""
        return sum(len(each.given_ids) + len(each.sampled.token_ids) for each in self.path()) - 1

    def messages(self) -> Messages:
        return [message for each in self.path() for message in (*each.asked, each.message)]


def as_completion(exchanges: Sequence[Exchange], outcome: EpisodeRecord) -> Completion:
    """A sequence for each turn that none continues, in order. A turn that several have is learnt in the first."""
    parents, learnt = {each.parent for each in exchanges}, set[Exchange]()
    sequences, records = [], []
    for leaf in (each for each in exchanges if each not in parents):
        path, messages, first = leaf.path(), leaf.messages(), exchanges[0].asked
        sequences.append(_sequence(path, [each not in learnt for each in path]))
        learnt.update(path)
        # A history that was rewritten still answers the episode's first request, if it begins with that.
        size = len(first if messages[:-1][: len(first)] == first else path[0].asked)
        records.append(
            EpisodeRecord(messages[:size], messages[size:], template_arguments=leaf.template_arguments)
        )
    last = records.pop() if records else outcome
    earlier = [
        replace(sequence, episode=record) for sequence, record in zip(sequences, records, strict=False)
    ]
    outcome = replace(
        outcome,
        prompt=last.prompt,
        messages=last.messages,
        turns=len(exchanges),
        template_arguments=last.template_arguments,
    )
    nothing = Completion(finish_reason="stop", sampled=np.empty(0))
    return replace(sequences[-1] if sequences else nothing, episode=outcome, earlier=earlier)


def _sequence(path: list[Exchange], are_learnt: list[bool]) -> Completion:
    """A token that isn't learnt here has a log-prob of 0, and the version of the next one that is."""
    parts = [ids for each in path for ids in (each.given_ids, each.sampled.token_ids)][1:]
    is_sampled = [flag for is_learnt in are_learnt for flag in (False, is_learnt)][1:]
    sampled = np.flatnonzero(np.repeat(is_sampled, [len(ids) for ids in parts]))
    turns = [each.sampled for each, is_learnt in zip(path, are_learnt, strict=True) if is_learnt]
    token_ids, entropies = joined(parts, np.int32), joined([turn.entropies for turn in turns])
    size = len(token_ids)
    return Completion(
        token_ids,
        np.bincount(sampled, joined([turn.logprobs for turn in turns]), size),
        np.bincount(sampled, entropies, size) if len(entropies) else entropies,
        joined([turn.versions for turn in turns])[sampled.searchsorted(np.arange(size))],
        path[-1].sampled.finish_reason,
        sampled=sampled,
        last_turn=path[-1].sampled.last_turn,
        prompt_ids=path[0].given_ids,
        replay=_replay(path, are_learnt) or None,
        pictures=path[-1].pictures(),
    )


def _replay(path: list[Exchange], are_learnt: list[bool]) -> Replay:
    """Each turn has the experts from where its parent's end."""
    kept: list[bytes] = []
    replays = [each.sampled.replay or Replay() for each in path]
    for each, own, is_learnt in zip(path, replays, are_learnt, strict=True):
        kept += [b""] * (len(each.given_ids) if each.parent else 0)
        kept += own.kept if is_learnt and own.kept else [b""] * len(each.sampled.token_ids)
    experts = (piece for own in takewhile(lambda each: each.experts, replays) for piece in own.experts)
    return Replay(tuple(kept) if any(kept) else (), tuple(experts))
