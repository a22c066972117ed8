"""What the scheduler deals in: sequences that hold pages, and the parts of them that make a pass."""

from array import array
from collections.abc import Hashable
from dataclasses import dataclass, field

from syncline.rollout.forecast import Progress
from syncline.rollout.pictures import PromptPictures


@dataclass(eq=False, slots=True)
class Branch:
    """Samples whose tokens are the same so far, and so are computed once. A group starts as one branch."""

    tokens: list[int]  # with pictures' keys for their placeholders
    samples: list[Hashable]  # request ids
    pages: array = field(default_factory=lambda: array("q"))  # joined to others' at the speed of a copy
    filled: int = 0  # tokens whose keys and values are in the cache
    # In a model with recurrent layers: the slot of its state, and where it pauses for waiting branches to take that.
    state: array = field(default_factory=lambda: array("q"))
    fork: int = 0
    prompt_tokens: int = 0
    longest: int = 0  # the tokens that a sample may come to, with its prompt
    pictures: PromptPictures | None = None

    @property
    def progress(self) -> Progress:
        start = self.prompt_tokens
        return Progress(len(self.tokens) - start, self.longest - start, len(self.samples))


@dataclass(slots=True)
class Span:
    """The tokens of a branch that one pass computes."""

    branch: Branch
    start: int
    stop: int

    @property
    def reaches_end(self) -> bool:
        return self.stop == len(self.branch.tokens)


@dataclass
class Pass:
    spans: list[Span] = field(default_factory=list)
    copies: list[tuple[int, int]] = field(default_factory=list)  # (from page, to page), to be made first
    state_copies: list[tuple[int, int]] = field(default_factory=list)  # and the same for slots
    tokens: int = 0
    pausing: list[Span] = field(default_factory=list)  # those that start at or before their branch's fork
