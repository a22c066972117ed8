"""Continuous batching: which tokens go into the next forward pass."""

from array import array
from collections import deque
from collections.abc import Container, Hashable, Iterable, Sequence
from itertools import chain, islice, takewhile

from syncline.placeholders import FIRST_KEY
from syncline.rollout.admission import Room
from syncline.rollout.branches import Branch, Pass, Span
from syncline.rollout.pages import PAGE_TOKENS, PagePool, pages_for
from syncline.samples import common_prefix

MAX_RUNNING_SAMPLES = 256
MAX_PASS_TOKENS = 1024
_LEAST_FORK_TOKENS = 32  # a shorter prefix is quicker to compute again than to wait a pass for
_FORK_LOOKAHEAD = 32  # waiting branches that have a say in where one pauses
_LENGTHS_KEPT = 2048  # of the latest samples to end, for the forecast


def most_samples(on_gpu: bool) -> int:
    """That run at a time. A GPU takes hardly longer over a larger pass."""
    return MAX_RUNNING_SAMPLES * (4 if on_gpu else 1)


def pass_tokens(on_gpu: bool) -> int:
    return MAX_PASS_TOKENS * (8 if on_gpu else 1)


class Scheduler:
    """Older branches come first, and samples start when a forecast leaves room for them to grow. If pages run out
    even so, those that sessions keep between turns go first. Then the youngest branch gives its own up.

    `states` are a recurrent model's slots, which are shared and copied as pages are. Its pages are of no use without
    the state at their end, so a branch takes another's only while that one pauses there.
    """

    def __init__(self, pool: PagePool, states: PagePool | None = None, on_gpu: bool = False) -> None:
        self.pool, self.states = pool, states or PagePool(0)
        self._max_samples = min(most_samples(on_gpu), self.states.capacity or most_samples(on_gpu))
        self._max_tokens = pass_tokens(on_gpu)
        self.waiting: deque[Branch] = deque()  # one that goes on from a session holds its pages already
        self._resuming: dict[Branch, None] = {}  # those, in their order
        self.running: list[Branch] = []
        self.kept: dict[Hashable, Branch] = {}  # by session, as its last turn ended
        self.is_full = False  # no waiting branch can start until a sample ends or leaves
        self._ended: deque[int] = deque(maxlen=_LENGTHS_KEPT)
        self.preemptions = 0

    def __bool__(self) -> bool:
        return bool(self.waiting or self.running)

    def add(self, branches: Iterable[tuple[Branch, Iterable[Hashable]]]) -> None:
        """Queues each, with what its samples' sessions have kept. Those that hold pages go first, to use them."""
        for branch, sessions in branches:
            for kept in (self.kept.pop(session) for session in sessions if session in self.kept):
                self._take_over(branch, kept)
            self.waiting.append(branch)
            if branch.filled:
                self._resuming[branch] = None
        self.waiting, self.is_full = deque(sorted(self.waiting, key=lambda branch: not branch.filled)), False

    def keep(self, session: Hashable, branch: Branch) -> None:
        """For a session whose turn ends with this branch. Call it before `advance`."""
        self.forget([session])
        self.trim(branch)
        self.kept[session] = self._twin(branch, branch.tokens[: branch.filled], [])

    def forget(self, sessions: Iterable[Hashable]) -> None:
        for session in sessions:
            if kept := self.kept.pop(session, None):
                self._release(kept)

    def next_pass(self) -> Pass:
        planned, preemptions, is_shared = Pass(), self.preemptions, self.pool.is_shared
        for branch in self.running:  # pre-emption takes branches off its end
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
            elif self._make_room(branch, planned):
                self._include(branch, planned)
        if self.waiting and not self.is_full and self.preemptions == preemptions:
            self._admit(planned)
        return planned

    @property
    def is_settled(self) -> bool:
        """Whether the next pass would take in no other branch."""
        return not self.waiting or self.is_full

    @property
    def most_pages(self) -> int:
        """What its branches come to hold if they all run at once, and to their limits."""
        return self.pool.high_water + sum(
            pages_for(len(b.tokens))
            - len(b.pages)
            + len(b.samples) * (pages_for(b.longest - len(b.tokens)) + 1)
            for b in chain(self.running, self.waiting)
        )

    def part(self) -> None:
        """Gives each sample that only decodes its own branch, so that no token can change a pass's shape."""
        running = []
        for branch in self.running:
            running.append(branch)
            if len(branch.samples) > 1 and branch.filled + 1 == len(branch.tokens):
                self.trim(branch)  # or they would share the empty page of a prompt's last token
                running += [self._twin(branch, [*branch.tokens], [each]) for each in branch.samples[1:]]
                del branch.samples[1:]
        self.running = running

    def reserve_ahead(self, most: int) -> int:
        """After `next_pass`: takes pages for up to `most` passes of the same shape, with that one. Says how many."""
        running = self.running
        if not self.is_settled or any(
            len(b.samples) > 1 or b.filled < len(b.tokens) or b.tokens[-1] >= FIRST_KEY for b in running
        ):
            return 1
        count = min(most, max(branch.longest - branch.filled for branch in running))
        while count > 1:
            missing = [pages_for(branch.filled + count - 1) - len(branch.pages) for branch in running]
            if sum(missing) <= self.pool.available:
                for branch, pages in zip(running, missing, strict=True):
                    branch.pages.extend(self.pool.take_many(pages))
                return count
            count //= 2
        return 1

    def fill_ahead(self) -> None:
        """In place of `next_pass`, for the passes after the first."""
        for branch in self.running:
            branch.filled += 1
            if not branch.filled % PAGE_TOKENS:
                self.pool.publish(branch.pages, branch.tokens, branch.filled - 1, branch.filled)

    def trim(self, branch: Branch) -> None:
        """Gives back the pages that were taken ahead and not used."""
        if (used := pages_for(branch.filled)) < len(branch.pages):
            self.pool.release(branch.pages[used:])
            del branch.pages[used:]

    def advance(self, successors: dict[Branch, Sequence[tuple[int, list[Hashable]]]]) -> None:
        """Replaces each branch with one for each (next token, samples that go on with it). None ends it.
        A branch that is left out stays as it is."""
        if not successors:
            return
        running = []
        for branch in self.running:
            if (going_on := successors.get(branch)) is None:
                running.append(branch)
                continue
            if len(going_on) != len(branch.samples):
                self._count_ended(branch, len(branch.samples) - sum(len(each) for _, each in going_on))
            if not going_on:
                self._release(branch)
                continue
            running.append(branch)
            for token, samples in going_on[1:]:
                running.append(self._twin(branch, [*branch.tokens, token], samples))
            token, branch.samples = going_on[0]
            branch.tokens.append(token)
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
        self.is_full &= not removed
        return removed

    def preempt_all(self) -> None:
        """Afterwards nothing holds a page or a state."""
        while self._evict():
            pass
        while self.running:
            self._preempt(self.running.pop())
        self.is_full = False

    def _twin(self, branch: Branch, tokens: list[int], samples: list[Hashable]) -> Branch:
        pages, state = self.pool.share(branch.pages), self.states.share(branch.state)
        alike = branch.prompt_tokens, branch.longest, branch.pictures
        return Branch(tokens, samples, pages, branch.filled, state, 0, *alike)

    def _count_ended(self, branch: Branch, samples: int) -> None:
        if samples:
            self._ended += [len(branch.tokens) + 1 - branch.prompt_tokens] * samples
            self.is_full = False

    def _take_over(self, branch: Branch, kept: Branch) -> None:
        """Gives the branch as much of what was kept as its tokens begin with."""
        usable = min(common_prefix(kept.tokens, branch.tokens), len(branch.tokens) - 1)
        if usable < kept.filled:  # a state can't be wound back, and a full page is never written again
            usable = 0 if kept.state else usable - usable % PAGE_TOKENS
        if usable > branch.filled:
            self._release(branch)
            cut = pages_for(usable)
            branch.pages, branch.state, branch.filled = kept.pages[:cut], kept.state, usable
            kept.pages, kept.state = kept.pages[cut:], array("q")
        self._release(kept)

    def _make_room(self, branch: Branch, planned: Pass) -> bool:
        """`_reserve`, at the cost of sessions and then of the youngest branches. False if that came to this one."""
        while not self._reserve(branch, planned):
            if not self._evict():
                self._preempt(youngest := self.running.pop())
                if youngest is branch:
                    return False
        return True

    def _evict(self) -> bool:
        """Frees the session whose next turn is likely the last to run, if any holds something."""
        if self.kept:
            self._release(self.kept.popitem()[1])
        elif self._resuming:
            self._release(next(reversed(self._resuming)))
        else:
            return False
        return True

    def _admit(self, planned: Pass) -> None:
        samples, room = sum([len(branch.samples) for branch in self.running]), None
        while self.waiting and (start := self._starting_point(branch := self.waiting[0], planned)):
            (prefix, source), count = start, len(branch.samples)
            if self.running and samples + count > self._max_samples:
                self.is_full = True
                return
            room = room or Room(
                self.pool,
                self.running,
                self.waiting,
                self._ended,
                is_recurrent=bool(self.states.capacity),
                has_sessions=bool(self.kept or self._resuming),
            )
            if not (fitting := room.fitting(branch, prefix)) and self.running:
                self.is_full = True
                return
            if not (due := room.due(branch, prefix)) and self.running:
                return
            self._resuming.pop(self.waiting.popleft(), None)
            self._split(branch, max(1, min(fitting or count, due)))
            branch.pages += self.pool.share(prefix)
            branch.filled += len(prefix) * PAGE_TOKENS
            self._start(branch, source, planned)
            room.take(branch)
            samples += len(branch.samples)

    def _split(self, branch: Branch, count: int) -> None:
        """Its samples after the first `count` go on waiting."""
        if later := branch.samples[count:]:
            del branch.samples[count:]
            rest = Branch([*branch.tokens], later, prompt_tokens=branch.prompt_tokens, longest=branch.longest)
            rest.pictures = branch.pictures
            self.waiting.appendleft(rest)

    def _starting_point(self, branch: Branch, planned: Pass) -> tuple[list[int], Span | None] | None:
        """Others' pages that it can go on with, and the span whose state it takes. None: not in this pass."""
        source = self._source(branch, planned) if self.states.capacity and not branch.filled else None
        if source is not None:  # it starts even in a full pass, or would miss the pause
            pages = source.branch.pages[: source.start // PAGE_TOKENS].tolist()
            return None if source.start < source.branch.fork else (pages, source)
        if planned.tokens >= self._max_tokens:
            return None
        if self.states.capacity or branch.filled % PAGE_TOKENS:
            return [], None
        return self.pool.match(branch.tokens, branch.pages), None

    def _start(self, branch: Branch, source: Span | None, planned: Pass) -> None:
        self.running.append(branch)
        if self.states.capacity and not branch.state:
            self._start_state(branch, source, planned)
        if not self._make_room(branch, planned):
            raise AssertionError("A branch was admitted that has no room.")
        self._include(branch, planned)

    def _source(self, branch: Branch, planned: Pass) -> Span | None:
        """Of the spans that are at or before a pause that `branch` can start from, that of the latest pause."""
        usable = (span for span in planned.pausing if _fork(span.branch, branch) >= span.branch.fork)
        return max(usable, key=lambda span: span.branch.fork, default=None)

    def _start_state(self, branch: Branch, source: Span | None, planned: Pass) -> None:
        while not self.states.available and self._evict():
            pass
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
        if missing:
            branch.pages.extend(self.pool.take_many(missing))
        return True

    def _include(self, branch: Branch, planned: Pass) -> None:
        start = branch.filled
        stop = branch.fork if start < branch.fork else len(branch.tokens)
        branch.filled = min(stop, start + max(1, self._max_tokens - planned.tokens))
        if branch.pictures:
            branch.filled = branch.pictures.whole_runs(branch.filled)
        # Each layer writes a whole pass's keys before it reads any, so this very pass may share these pages.
        self.pool.publish(branch.pages, branch.tokens, start, branch.filled)
        planned.spans.append(Span(branch, start, branch.filled))
        if start <= branch.fork > 0:
            planned.pausing.append(planned.spans[-1])
        planned.tokens += branch.filled - start

    def _preempt(self, branch: Branch) -> None:
        self._release(branch)
        self.waiting.appendleft(branch)
        self.preemptions += 1
        self.is_full = bool(self.running)

    def _release(self, branch: Branch) -> None:
        self._resuming.pop(branch, None)
        self.pool.release(branch.pages)
        self.states.release(branch.state)
        branch.pages, branch.state, branch.filled = array("q"), array("q"), 0


def _fork(one: Branch, other: Branch) -> int:
    """The whole pages' worth of tokens that they start with alike. A last token is left, for its logits."""
    alike = min(common_prefix(one.tokens, other.tokens), len(one.tokens) - 1, len(other.tokens) - 1)
    return alike - alike % PAGE_TOKENS
