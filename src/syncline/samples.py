"""The records that travel between data, sampler, rewards and trainer. Token ids are never re-tokenised."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np

from syncline.placeholders import Pictures
from syncline.replay import Replay

Messages = list[dict[str, Any]]
FinishReason = Literal["stop", "length"]

_NO_TOKENS = np.empty(0)


@dataclass(frozen=True)
class Prompt:
    """A dataset row, ready to be answered."""

    row: int  # index in its source, from 0
    place: str  # where a person finds it, such as "train.jsonl, line 412"
    content: str | Messages
    columns: dict[str, Any]  # the row's other columns, for reward functions
    token_ids: list[int]
    max_new_tokens: int
    continues: bool = False  # the model goes on from the text of the last message, which is its own
    pictures: Pictures = ()
    source: str = ""  # the name of its source, or of its held-out set
    source_key: str = ""  # such as "data.eval.1": a source and a held-out set may share a name
    offset: int = 0  # the rows of the sources before that one

    @property
    def index(self) -> int:
        """Among the rows of all sources."""
        return self.offset + self.row


@dataclass
class EpisodeRecord:
    """What happened in a completion of several turns. Of an episode's earlier sequences, only their messages."""

    prompt: Messages  # with what the environment's reset added, or as an agent sent it
    messages: Messages = field(default_factory=list)  # all that followed it
    tool_calls: int = 0
    tool_failures: int = 0
    environment: dict[str, Any] | None = None  # its public attributes at the end
    environment_reward: float | None = None  # or the agent's
    # Why its environment or agent could not finish it, which fails it with every reward.
    fault: str | None = None
    turns: int = 0  # the model's, in all its sequences
    # What the chat template was given beside the messages, such as `tools`. None if it wasn't used.
    template_arguments: Mapping[str, Any] | None = field(default=None, compare=False)


@dataclass(eq=False)
class Completion:
    """One sampled answer. The arrays have an entry for each token, the end token included. Lists become arrays.

    An agent's episode may be several sequences. It is then the one with the last reply, and holds the `earlier` ones.
    """

    token_ids: np.ndarray = field(default_factory=_NO_TOKENS.copy)
    # After temperature. Before top-k and top-p, unless `replay` has the tokens that those kept.
    logprobs: np.ndarray = field(default_factory=_NO_TOKENS.copy)
    entropies: np.ndarray = field(default_factory=_NO_TOKENS.copy)  # empty if the sampler gives none
    versions: np.ndarray = field(default_factory=_NO_TOKENS.copy)
    finish_reason: FinishReason = "length"
    text: str = ""
    reward: float | None = None  # None: not scored
    scores: dict[str, float | None] = field(default_factory=dict)  # per reward function, unweighted
    extras: dict[str, Any] = field(default_factory=dict)  # what reward functions logged about it
    sampled: np.ndarray | None = None  # indices of the model's own tokens among a tool's; None: all
    episode: EpisodeRecord | None = None
    failed: bool = False  # a reward function or its environment crashed, hung or gave NaN on it
    # The model's last, with a reasoning mark that its prompt opened. None: `text`.
    last_turn: str | None = None
    message: dict[str, Any] | None = None  # `text` as the tokenizer's response_template parses it
    prompt_ids: np.ndarray | None = None  # an episode's own; None: its group's
    earlier: Sequence["Completion"] = ()
    replay: Replay | None = None
    # An episode's own, in its prompt and its tools' results. None: its group's.
    pictures: Pictures | None = None

    def __post_init__(self) -> None:
        self.token_ids, self.versions = _array(self.token_ids, np.int32), _array(self.versions, np.int32)
        self.logprobs, self.entropies = _array(self.logprobs, float), _array(self.entropies, float)
        self.sampled = None if self.sampled is None else _array(self.sampled, np.int32)
        self.prompt_ids = None if self.prompt_ids is None else _array(self.prompt_ids, np.int32)

    def __reduce__(self) -> tuple[Any, ...]:
        # Bytes pickle several times faster than short arrays do.
        return Completion, tuple(v.tobytes() if type(v) is np.ndarray else v for v in vars(self).values())

    def of_sampled(self, per_token: np.ndarray) -> np.ndarray:
        return per_token if self.sampled is None else per_token[self.sampled]

    @property
    def sequences(self) -> list["Completion"]:
        return [*self.earlier, self]

    @property
    def sampled_logprobs(self) -> np.ndarray:
        """Of the model's own tokens, in all its sequences."""
        if not self.earlier:
            return self.of_sampled(self.logprobs)
        return np.concatenate([each.of_sampled(each.logprobs) for each in self.sequences])

    @property
    def version_range(self) -> range:
        """From the oldest weights that sampled it to the newest. Empty for an agent that never called the model."""
        found = [each.versions for each in self.sequences if len(each.versions)]
        oldest = min((each.item(0) for each in found), default=0)
        return range(oldest, max((each.item(-1) + 1 for each in found), default=0))

    def after(self, prompt: Prompt) -> list[int]:
        """The ids that it follows, given its group's prompt."""
        return prompt.token_ids if self.prompt_ids is None else self.prompt_ids.tolist()

    def shown(self, prompt: Prompt) -> Pictures:
        """Its sequence's pictures, given its group's prompt."""
        return prompt.pictures if self.pictures is None else self.pictures


def _array(given: Any, dtype: type) -> np.ndarray:
    return np.frombuffer(given, dtype) if type(given) is bytes else np.asarray(given, dtype)


@dataclass(frozen=True, eq=False, repr=False)
class Drawn:
    """A completion's replays, as a user's sample carries them: with the tokens that were drawn, which may be edited."""

    architecture: str  # of the model that drew it
    sequences: list[tuple[list[int], list[int], Replay | None]]  # each with its prompt's ids and its own

    @classmethod
    def of(cls, architecture: str, prompt: Prompt, completion: Completion) -> "Drawn | None":
        if not any(each.replay for each in completion.sequences):
            return None
        return cls(
            architecture, [(s.after(prompt), s.token_ids.tolist(), s.replay) for s in completion.sequences]
        )

    def replays(self, sequences: Sequence[tuple[Any, ...]]) -> list[Replay | None]:
        """For each of the sample's sequences, as far as its tokens are still those that were drawn."""
        found: list[Replay | None] = []
        for (prompt_ids, ids, *_), (asked, drawn, replay) in zip(
            sequences[::-1], self.sequences[::-1], strict=False
        ):
            if replay and prompt_ids != asked:
                replay = replay.until(common_prefix(prompt_ids, asked), len(asked))
            elif replay and ids != drawn:
                replay = replay.until(len(asked) + common_prefix(ids, drawn), len(asked))
            found.append(replay)
        return [None] * (len(sequences) - len(found)) + found[::-1]


@dataclass
class Group:
    """The completions of one draw of a row."""

    draw: int  # unique within a run
    prompt: Prompt
    completions: list[Completion]
    logged: dict[str, list[float]] = field(default_factory=dict)  # metrics that reward functions gave
    failed: dict[str, int] = field(default_factory=dict)  # per reward function, samples it failed on
    weights: dict[str, float] | None = None  # per reward function, if each is normalised by itself
    verdicts: list[float | None] | None = None  # in an evaluation, how right each completion is

    @property
    def source(self) -> str:
        return self.prompt.source

    @property
    def objectives(self) -> list[tuple[float, list[float | None]]]:
        """The scores by which its completions are compared, each with their weight."""
        if self.weights is None:
            return [(1.0, [each.reward for each in self.completions])]
        weighted = [(name, weight) for name, weight in self.weights.items() if weight]
        return [(weight, [each.scores[name] for each in self.completions]) for name, weight in weighted]

    @property
    def is_uniform(self) -> bool:
        """Whether no two scores differ, which leaves nothing to learn from."""
        return all(len(set(scores) - {None}) <= 1 for _, scores in self.objectives)


class TokenSequence(NamedTuple):
    """A row's own tokens: the model is scored on `completion_ids`, given `prompt_ids`.

    A reward model gives its score where it would predict a token, so its one completion token is any.
    """

    prompt_ids: list[int]
    completion_ids: list[int]
    scored: list[int] | None = None  # indices in `completion_ids`; None: all
    pictures: Pictures = ()

    @property
    def scored_ids(self) -> list[int]:
        return self.completion_ids if self.scored is None else [self.completion_ids[i] for i in self.scored]


@dataclass(frozen=True)
class OfflineExample:
    """A row that carries its own answers: SFT's sequences, or the chosen side's and then the rejected side's.

    A row with a label has only one of the two sides."""

    sequences: list[TokenSequence]
    margin: float = 0.0  # by how much a reward model should prefer the chosen one
    chosen_count: int = 1  # of a pair's sequences; more if the template rewrites the earlier turns of a side
    is_split: bool = False  # whether the row was too long for one sequence
    row: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)  # for a user's loss
    source: str = ""  # the name of its source, or of its held-out set

    @property
    def sides(self) -> tuple[list[TokenSequence], list[TokenSequence]]:
        return self.sequences[: self.chosen_count], self.sequences[self.chosen_count :]


_Sourced = TypeVar("_Sourced", Group, OfflineExample)


def by_source(items: Iterable[_Sourced]) -> dict[str, list[_Sourced]]:
    """In the order in which the sources first come."""
    found: dict[str, list[_Sourced]] = {}
    for item in items:
        found.setdefault(item.source, []).append(item)
    return found


def of_source(name: str, metrics: Mapping[str, float]) -> dict[str, float]:
    return {f"sources/{name}/{metric}": value for metric, value in metrics.items()}


def all_failed(groups: Sequence[Group]) -> bool:
    """Whether failure scores are all that they have, which say nothing about any completion."""
    completions = [completion for group in groups for completion in group.completions]
    return any(c.failed for c in completions) and all(c.failed or c.reward is None for c in completions)


def common_prefix(a: Sequence[Any], b: Sequence[Any]) -> int:
    """Its length, for two texts or two lists. It compares halves, as a loop over their items is far slower."""
    low, high = 0, min(len(a), len(b))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if a[low:middle] == b[low:middle] else (low, middle - 1)
    return low
