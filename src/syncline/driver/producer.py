"""Background threads that sample completions for queued prompts, and score them, while the trainer works."""

import atexit
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby
from typing import Any, TypeVar

from syncline.config.schema import Config
from syncline.data.tokens.detokenizer import Detokenizer
from syncline.driver.buffer import Draw
from syncline.driver.groups import make_group, request_for, training_sampling
from syncline.episodes.runner import EpisodeRequest
from syncline.episodes.toolbox import Episodes, open_runner
from syncline.rewards.scorer import Scorer
from syncline.samples import Group
from syncline.sampling import Sampler, SamplerOf, Sampling
from syncline.stopping import raise_if_overdue

T = TypeVar("T")

_EXIT_TIMEOUT_S = 120.0


class RolloutProducer:
    """One thread scores. With a sampler on ranks of its own, another drives it; a colocated one runs
    only while the caller waits. One condition guards all state, and every change notifies it."""

    def __init__(
        self,
        config: Config,
        sampler: Sampler,
        scorer: Scorer,
        detokenizer: Detokenizer,
        episodes: Episodes | None = None,
        on_gpu: bool = False,
        scores_last: bool = False,
        sampling: Sampling | None = None,
    ) -> None:
        """`scores_last`: only once all is sampled, for rewards that need the sampler's memory."""
        self._scores_last, self._settings = scores_last, sampling or training_sampling(config)
        self._config, self._scorer, self._detokenizer = config, scorer, detokenizer
        # Outside async one round is sampled at a time, so that what is decoded together never depends on timing.
        self._overlaps = config.driver.mode == "async"
        self._runner = open_runner(episodes, sampler, overlaps=self._overlaps) if episodes else None
        self._sampler: SamplerOf[Any] = self._runner or sampler
        self._changed = threading.Condition()
        self._rounds: deque[Sequence[Draw]] = deque()
        self._sampling: dict[Hashable, tuple[Draw, int]] = {}  # by request id, with the index in the group
        self._unscored: list[Draw] = []
        self._in_call = self._paused = self._closed = False
        self._sampler_error: BaseException | None = None
        self._scorer_error: BaseException | None = None
        self._inline = config.driver.mode == "colocated"
        # A stop waits for a colocated poll to end. A GPU's passes are quick, and quicker still in a row.
        self._passes = 8 if self._inline and not on_gpu else 32
        self._scoring = _start(self._score_loop)
        if not self._inline:
            _start(self._sample_loop)

    @property
    def runs_episodes(self) -> bool:
        return self._runner is not None

    def submit(self, draws: Sequence[Draw]) -> None:
        with self._changing():
            self._rounds.append(draws)
        self._sampler.wake()

    def score(self, draws: Sequence[Draw]) -> None:
        """For draws that are already sampled."""
        with self._changing():
            self._unscored += draws

    def grader(self, groups: Sequence[Group], earlier: str | None) -> str | None:
        return self._scorer.grader(groups, earlier)

    def group_of(self, draw: Draw) -> Group:
        """The group of a draw that is sampled, whether or not it is scored."""
        completions = [each for each in draw.completions if each]
        return draw.restored or make_group(draw.draw, draw.prompt, completions, self._detokenizer)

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
                self._end_poll()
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
            self._end_poll()
            self._sampler.cancel(self._sampling)
            self._sampling.clear()
            self._sampler_error = None

    def close(self) -> None:
        with self._changing():
            self._closed = True
        self._sampler.wake()
        # A reward model may still be running in this process, and Python aborts if it exits under torch's feet.
        atexit.register(self._scoring.join, _EXIT_TIMEOUT_S)
        if self._inline:
            self._release_sampler()

    @contextmanager
    def _changing(self) -> Iterator[None]:
        with self._changed:
            yield
            self._changed.notify_all()

    def _end_poll(self) -> None:
        """The caller holds the condition."""
        self._sampler.wake()
        self._changed.wait_for(lambda: not self._in_call)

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
        self._release_sampler()

    def _release_sampler(self) -> None:
        self._sampler.cancel(self._sampling)
        if self._runner:
            self._runner.close()

    def _sample(self) -> None:
        """One poll of the sampler. The caller has set `_in_call`."""
        try:
            with self._changed:
                requests = self._next_requests()
            self._sampler.submit(requests)
            finished = self._sampler.poll(self._sampling, self._passes)
            with self._changing():
                for request_id, completion in finished.items():
                    draw, index = self._sampling.pop(request_id)
                    draw.completions[index] = completion
                    if draw.is_sampled:
                        draw.sampled_at = time.perf_counter()
                        self._unscored.append(draw)
                self._in_call = False
        except BaseException as error:
            with self._changing():
                self._sampler_error, self._in_call = error, False

    def _next_requests(self) -> dict[Hashable, Any]:
        requests: dict[Hashable, Any] = {}
        make = EpisodeRequest if self._runner else request_for
        while self._rounds and (self._overlaps or not self._sampling):
            for draw in self._rounds.popleft():
                for index in (i for i, completion in enumerate(draw.completions) if completion is None):
                    at = self._config.seed, "train", draw.draw, index
                    requests[draw.draw, index] = make(draw.prompt, at, self._settings)
                    self._sampling[draw.draw, index] = draw, index
        return requests

    def _score_loop(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(
                    lambda: self._closed or (self._unscored and not (self._scores_last and self._has_work()))
                )
                if self._closed:
                    return
                draws, self._unscored = self._unscored, []
            try:
                for _, alike in groupby(draws, lambda draw: draw.trainer_state):
                    self._score(list(alike))
            except BaseException as error:
                with self._changing():
                    self._scorer_error = error
                return

    def _score(self, draws: list[Draw]) -> None:
        groups = [self.group_of(draw) for draw in draws]
        self._scorer.score(groups, draws[0].trainer_state)
        with self._changing():
            for draw, group in zip(draws, groups, strict=True):
                draw.group = group


def _start(loop: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=loop, name=f"syncline{loop.__name__}", daemon=True)
    thread.start()
    return thread
