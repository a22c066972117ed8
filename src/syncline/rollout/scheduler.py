"""Continuous batching: which tokens go into the next forward pass."""

from array import array
from collections import deque
from collections.abc import Container, Hashable, Sequence
from dataclasses import dataclass, field
from itertools import islice, takewhile

from syncline.rollout.pages import PAGE_TOKENS, PagePool, pages_for

MAX_RUNNING_SAMPLES = 256
MAX_PASS_TOKENS = 1024
_LEAST_FORK_TOKENS = 32  # a shorter prefix is quicker to compute again than to wait a pass for
_FORK_LOOKAHEAD = 32  # waiting branches that have a say in where one pauses


def most_samples(on_gpu: bool) -> int:
    """That run at a time. A GPU takes hardly longer over a larger pass."""
    return MAX_RUNNING_SAMPLES * (4 if on_gpu else 1)


@dataclass(eq=False, slots=True)
class Branch:
    """Samples whose tokens are the same so far, and so are computed once. A group starts as one branch."""

    tokens: list[int]
    samples: list[Hashable]  # request ids
    pages: array = field(default_factory=lambda: array("q"))  # joined to others' at the speed of a copy
    filled: int = 0  # tokens whose keys and values are in the cache
    # In a model with recurrent layers: the slot of its state, and where it pauses for waiting branches to take that.
    state: array = field(default_factory=lambda: array("q"))
    fork: int = 0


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


class Scheduler:
    """Older branches come first. When pages run out, the youngest gives its pages up and is computed again.

    `states` are a recurrent model's slots, which are shared and copied as pages are. Its pages are of no use without
    the state at their end, so a branch takes another's only while that one pauses there.
    """

    def __init__(self, pool: PagePool, states: PagePool | None = None, on_gpu: bool = False) -> None:
        self.pool, self.states = pool, states or PagePool(0)
        self._max_samples = min(most_samples(on_gpu), self.states.capacity or most_samples(on_gpu))
        self._max_tokens = MAX_PASS_TOKENS * (8 if on_gpu else 1)
        self.waiting: deque[Branch] = deque()
        self.running: list[Branch] = []
        self.preemptions = 0

    def __bool__(self) -> bool:
        return bool(self.waiting or self.running)

    def next_pass(self) -> Pass:
        planned, preemptions, is_shared = Pass(), self.preemptions, self.pool.is_shared
        while len(planned.spans) < len(self.running):
            branch = self.running[len(planned.spans)]
            start = branch.filled
            if (
                start + 1 == len(branch.tokens)
                and 0 < start % PAGE_TOKENS < PAGE_TOKENS - 1
                and not is_shared(branch.pages[-1])
            ):
                # Most of the time a branch adds one token in the middle of its own page, and no books change.
                branch.filled += 1
                planned.spans.append(Span(branch, start, start + 1))
                planned.tokens += 1
            elif self._reserve(branch, planned):
                self._include(branch, planned)
            else:
                self._preempt(self.running.pop())
        if self.preemptions == preemptions:
            self._admit(planned)
        return planned

    def advance(self, successors: dict[Branch, Sequence[tuple[int, list[Hashable]]]]) -> None:
        """Replaces each branch with one for each (next token, samples that go on with it). None ends it."""
        running = []
        for branch in self.running:
            if branch not in successors:
                running.append(branch)
            elif not successors[branch]:
                self._release(branch)
            else:
                (first_token, branch.samples), *others = successors[branch]
                running.append(branch)
                for token, samples in others:
                    pages, state = self.pool.share(branch.pages), self.states.share(branch.state)
                    running.append(Branch([*branch.tokens, token], samples, pages, branch.filled, state))
                branch.tokens.append(first_token)
        self.running = running

    def remove(self, samples: Container[Hashable]) -> list[Hashable]:
        """Takes out those that are here, and gives them. A branch that has none left gives its pages up."""
        removed = []
        for branch in (*self.running, *self.waiting):
            removed += [sample for sample in branch.samples if sample in samples]
            branch.samples = [sample for sample in branch.samples if sample not in samples]
            if not branch.samples:
                self._release(branch)
        self.running = [branch for branch in self.running if branch.samples]
        self.waiting = deque(branch for branch in self.waiting if branch.samples)
        return removed

    def preempt_all(self) -> None:
        while self.running:
            self._preempt(self.running.pop())

    def _admit(self, planned: Pass) -> None:
        samples = sum(len(branch.samples) for branch in self.running)
        while self.waiting:
            branch = self.waiting[0]
            source = self._source(branch, planned) if self.states.capacity else None
            if source is None:
                if (
                    planned.tokens >= self._max_tokens
                ):  # with a source it starts anyway, or would miss the pause
                    return
                prefix = [] if self.states.capacity else self.pool.match(branch.tokens)
            elif source.start < source.branch.fork:
                return
            else:
                prefix = source.branch.pages[: source.start // PAGE_TOKENS].tolist()
            samples += len(branch.samples)
            # A spare page for each sample keeps a newcomer from being pre-empted straight away.
            needed = pages_for(len(branch.tokens)) - len(prefix) + samples
            if self.running and (samples > self._max_samples or needed > self.pool.available):
                return
            branch.pages, branch.filled = self.pool.share(prefix), len(prefix) * PAGE_TOKENS
            self.running.append(self.waiting.popleft())
            if self.states.capacity:
                self._start_state(branch, source, planned)
            self._reserve(branch, planned)
            self._include(branch, planned)

    def _source(self, branch: Branch, planned: Pass) -> Span | None:
        """Of the spans that are at or before a pause that `branch` can start from, that of the latest pause."""
        pausing = (span for span in planned.spans if span.start <= span.branch.fork > 0)
        usable = (span for span in pausing if _fork(span.branch, branch) >= span.branch.fork)
        return max(usable, key=lambda span: span.branch.fork, default=None)

    def _start_state(self, branch: Branch, source: Span | None, planned: Pass) -> None:
        branch.state = array("q", [self.states.take()])
        if source is not None:
            planned.state_copies.append((source.branch.state[0], branch.state[0]))
        branch.fork = self._pause(branch)

    def _pause(self, branch: Branch) -> int:
        """Where the next waiting branch parts from it, or up to a quarter earlier if those behind that one do."""
        forks = (_fork(branch, other) for other in islice(self.waiting, _FORK_LOOKAHEAD))
        if (first := next(forks, 0)) < branch.filled + _LEAST_FORK_TOKENS:
            return 0
        earliest = first - (first - branch.filled) // 4
        return min([first, *takewhile(lambda fork: fork >= earliest, forks)])

    def _reserve(self, branch: Branch, planned: Pass) -> bool:
        """Gives the branch pages of its own for every token it has yet to write, if there are enough."""
        index, offset = divmod(branch.filled, PAGE_TOKENS)
        must_copy = offset > 0 and self.pool.is_shared(branch.pages[index])
        missing = pages_for(len(branch.tokens)) - len(branch.pages)
        parts = any(map(self.states.is_shared, branch.state))
        if missing + must_copy > self.pool.available or parts > self.states.available:
            return False
        if parts:
            shared, branch.state[0] = branch.state[0], self.states.take()
            planned.state_copies.append((shared, branch.state[0]))
            self.states.release([shared])
        if must_copy:
            shared, branch.pages[index] = branch.pages[index], self.pool.take()
            planned.copies.append((shared, branch.pages[index]))
            self.pool.release([shared])
        branch.pages.extend(self.pool.take() for _ in range(missing))
        return True

    def _include(self, branch: Branch, planned: Pass) -> None:
        start = branch.filled
        stop = branch.fork if start < branch.fork else len(branch.tokens)
        branch.filled = min(stop, start + max(1, self._max_tokens - planned.tokens))
        # Each layer writes a whole pass's keys before it reads any, so this very pass may share these pages.
        self.pool.publish(branch.pages, branch.tokens, start, branch.filled)
        planned.spans.append(Span(branch, start, branch.filled))
        planned.tokens += branch.filled - start

    def _preempt(self, branch: Branch) -> None:
        self._release(branch)
        self.waiting.appendleft(branch)
        self.preemptions += 1

    def _release(self, branch: Branch) -> None:
        self.pool.release(branch.pages)
        self.states.release(branch.state)
        branch.pages, branch.state, branch.filled = array("q"), array("q"), 0


def _fork(one: Branch, other: Branch) -> int:
    """The whole pages' worth of tokens that they start with alike. A last token is left, for its logits."""
    pairs = zip(one.tokens[:-1], other.tokens[:-1], strict=False)
    return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs)) // PAGE_TOKENS * PAGE_TOKENS
