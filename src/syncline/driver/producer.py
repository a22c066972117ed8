"""Takes admitted entries through the sampler and the reward functions, off the trainer's path."""

import atexit
import logging
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby
from typing import Any, TypeVar

from syncline.config.schema import Config
from syncline.data.tokens.detokenizer import Detokenizer
from syncline.driver.buffer import Draw
from syncline.driver.groups import make_group, request_for, training_sampling
from syncline.episodes.episode import EpisodeSettings
from syncline.episodes.runner import EpisodeRequest, EpisodeRunner, StreamingSampler
from syncline.errors import RunError
from syncline.rewards.scorer import Scorer
from syncline.rollout.engine import Advance, Request
from syncline.samples import Group
from syncline.stopping import raise_if_overdue

logger = logging.getLogger(__name__)
T = TypeVar("T")

_MAX_RETRIES = 2
_EXIT_TIMEOUT_S = 120.0


class RolloutProducer:
    """One thread scores. With a sampler on ranks of its own, another drives it; a colocated one runs
    only while the caller waits. One condition guards all state, and every change notifies it."""

    def __init__(
        self,
        config: Config,
        sampler: StreamingSampler,
        scorer: Scorer,
        detokenizer: Detokenizer,
        stage: EpisodeSettings | None = None,
    ) -> None:
        self._config, self._sampler, self._scorer, self._detokenizer = config, sampler, scorer, detokenizer
        # Otherwise one round is sampled at a time, so that what is decoded together never depends on timing.
        self._overlaps = config.driver.mode == "async"
        self._turns = None if stage is None else EpisodeRunner(stage, sampler, overlaps=self._overlaps)
        self._changed = threading.Condition()
        self._rounds: deque[Sequence[Draw]] = deque()
        self._sampling: dict[Any, Draw] = {}  # by ticket: (draw, index in the group)
        self._unscored: list[Draw] = []
        self._retries: Counter[int] = Counter()
        self._in_call = self._paused = self._closed = False
        self._sampler_error: BaseException | None = None
        self._scorer_error: BaseException | None = None
        self._inline = config.driver.mode == "colocated"
        self._scoring = _start(self._score_loop)
        if not self._inline:
            _start(self._sample_loop)

    @property
    def plays_episodes(self) -> bool:
        return self._turns is not None

    def submit(self, entries: Sequence[Draw]) -> None:
        with self._changing():
            self._rounds.append(entries)

    def score(self, entries: Sequence[Draw]) -> None:
        """For entries that are already sampled."""
        with self._changing():
            self._unscored += entries

    def group_of(self, entry: Draw) -> Group:
        """Of an entry that is sampled, whether or not it is scored."""
        completions = [each for each in entry.completions if each]
        return entry.restored or make_group(entry.draw, entry.prompt, completions, self._detokenizer)

    def finish_sampling(self) -> None:
        """Waits for all that was submitted, even if scoring has failed. A colocated sampler has no such work."""
        with self.paused(drain=True):
            return

    def wait_for(self, find: Callable[[], T | None]) -> T:
        """The first value of `find` that isn't None. Ends, too, with an error, or a stop that can't wait."""
        while True:
            with self._changed:
                if (found := find()) is not None:
                    return found
                if error := self._sampler_error or self._scorer_error:
                    raise error
                raise_if_overdue()
                if not (self._inline and self._has_work()):
                    # With no timeout, a signal that comes as the wait begins is not handled until it ends.
                    self._changed.wait(0.2)
                    continue
                self._in_call = True
            self._sample()

    @contextmanager
    def paused(self, *, drain: bool) -> Iterator[None]:
        """Leaves the sampler to the caller: between two tokens, or with `drain` once all is sampled."""
        try:
            with self._changed:
                if drain and not self._inline:
                    self._changed.wait_for(lambda: self._sampler_error or not self._has_work())
                self._paused = True
                self._changed.wait_for(lambda: not self._in_call)
                if self._sampler_error:
                    raise self._sampler_error
            yield
        except BaseException as error:
            # A sync that broke may have left half of the weights, so nothing more is sampled from them.
            with self._changing():
                self._sampler_error = error
            raise
        finally:
            with self._changing():
                self._paused = False

    def forget_sampler(self) -> None:
        """For a sampler that is about to be replaced. What it had not finished must be submitted again."""
        with self._changing():
            self._rounds.clear()
            self._changed.wait_for(lambda: not self._in_call)
            self._rounds.clear()
            self._sampling.clear()
            if self._turns:
                self._turns.clear()
            self._sampler_error = None

    def close(self) -> None:
        with self._changing():
            self._closed = True
        # A reward model may still be running in this process, and Python aborts if it exits under torch's feet.
        atexit.register(self._scoring.join, _EXIT_TIMEOUT_S)
        if self._turns and self._inline:
            self._turns.close()

    @contextmanager
    def _changing(self) -> Iterator[None]:
        with self._changed:
            yield
            self._changed.notify_all()

    def _has_work(self) -> bool:
        return bool(self._rounds or self._sampling)

    def _sample_loop(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(
                    lambda: (
                        self._closed or (self._has_work() and not self._paused and not self._sampler_error)
                    )
                )
                if self._closed:
                    break
                self._in_call = True
            self._sample()
        if self._turns:
            self._turns.close()

    def _sample(self) -> None:
        """One call to the sampler. The caller has set `_in_call`."""
        try:
            with self._changed:
                requests = self._next_requests()
            # A publish waits for the call to end, so keep it short where one can come in mid-sample.
            advance = (self._turns or self._sampler).advance(
                requests, training_sampling(self._config), 2 if self._overlaps else 8
            )
            with self._changing():
                self._take(advance)
                self._in_call = False
        except BaseException as error:
            with self._changing():
                self._sampler_error, self._in_call = error, False

    def _next_requests(self) -> dict[Hashable, Any]:
        requests: dict[Hashable, Request | EpisodeRequest] = {}
        while self._rounds and (self._overlaps or not self._sampling):
            for entry in self._rounds.popleft():
                for index in (i for i, completion in enumerate(entry.completions) if completion is None):
                    at = self._config.seed, "train", entry.draw, index
                    request = (
                        EpisodeRequest(entry.prompt, at) if self._turns else request_for(entry.prompt, *at)
                    )
                    requests[entry.draw, index] = request
                    self._sampling[entry.draw, index] = entry
        return requests

    def _take(self, advance: Advance) -> None:
        ticket: Any
        for ticket, completion in advance.finished.items():
            entry = self._sampling.pop(ticket)
            entry.completions[ticket[1]] = completion
            if entry.is_sampled:
                entry.sampled_at = time.perf_counter()
                self._unscored.append(entry)
                del self._retries[entry.draw]
        if self._sampling and not advance.unfinished:
            self._ask_again(list(dict.fromkeys(self._sampling.values())))

    def _ask_again(self, entries: list[Draw]) -> None:
        """The sampler has nothing left to do, and yet these have completions that never came."""
        for entry in entries:
            self._retries[entry.draw] += 1
            if self._retries[entry.draw] > _MAX_RETRIES:
                raise RunError(
                    f"{entry.prompt.place}: the sampler was asked {_MAX_RETRIES + 1} times and gave no answer."
                )
            logger.warning("%s: the sampler's answer was lost, and is asked for again.", entry.prompt.place)
        self._sampling.clear()
        self._rounds.appendleft(entries)

    def _score_loop(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._closed or self._unscored)
                if self._closed:
                    return
                entries, self._unscored = self._unscored, []
            try:
                for _, alike in groupby(entries, lambda entry: entry.trainer_state):
                    self._score(list(alike))
            except BaseException as error:
                with self._changing():
                    self._scorer_error = error
                return

    def _score(self, entries: list[Draw]) -> None:
        groups = [self.group_of(entry) for entry in entries]
        self._scorer.score(groups, entries[0].trainer_state)
        with self._changing():
            for entry, group in zip(entries, groups, strict=True):
                entry.group = group


def _start(loop: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=loop, name=f"syncline{loop.__name__}", daemon=True)
    thread.start()
    return thread
