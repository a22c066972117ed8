"""Who runs when. The four modes differ in their staleness bound, and in whether the sampler has its own ranks."""

import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from statistics import fmean
from typing import Protocol, TypeVar

from pydantic import BaseModel

from syncline.config.schema import Config
from syncline.data.stream import PromptStream
from syncline.driver.budget import Budget
from syncline.driver.buffer import Draw, StalenessBound
from syncline.driver.producer import RolloutProducer
from syncline.errors import InputError, Stopped, SynclineError
from syncline.rewards.scorer import TrainerState, logged_metrics
from syncline.samples import Completion, Group, Prompt, all_failed
from syncline.sampling import SamplerLost
from syncline.stopping import stop_signal

T = TypeVar("T")


class Weights(Protocol):
    def publish(self, version: int) -> int:
        """Gives the sampler the trainer's weights. Returns the bytes that moved between ranks."""

    def keep_published(self) -> None:
        """Has the trainer keep a copy of its weights as they are, for checkpoints and `republish`."""

    def republish(self, version: int) -> None:
        """Gives the sampler that copy."""

    def replace_sampler(self, loss: SamplerLost) -> None:
        """Starts a sampler with no weights yet, or raises if too many have been lost."""


class Pending(BaseModel):
    """A row that was drawn and not yet trained on."""

    draw: int
    row: int
    version: int
    step: int | None = None  # with `epoch`, where the run stood when it was drawn, as rewards are told
    epoch: float | None = None


class DriverState(BaseModel):
    """What a checkpoint holds of the driver, beside the sampled groups of `pending`."""

    version: int = 0
    unpublished: int = 0  # above 0, the checkpoint also holds the weights of `version`
    stream: dict[str, int] = {"position": 0, "skipped": 0}
    pending: list[Pending] = []
    off_policy_consumed: int = 0
    dropped_stale: int = 0


@dataclass(frozen=True)
class Batch:
    groups: list[Group]
    metrics: dict[str, float]
    trainer_version: int | None  # samples of this version must have the trainer's log-probs


class Driver:
    def __init__(
        self,
        config: Config,
        weights: Weights,
        feed: RolloutProducer,
        stream: PromptStream[Prompt],
        budget: Budget,
    ) -> None:
        self._config, self._weights, self._feed = config, weights, feed
        self.stream, self.budget = stream, budget
        self._freshness = StalenessBound(
            config.batch_size, config.driver.staleness_bound, config.driver.mode != "async"
        )
        self._entries: list[Draw] = []  # in draw order
        self._owed: deque[tuple[int, Prompt]] = deque()  # drawn before a resume, and waiting for room
        self.version = 0
        self.unpublished = 0  # batches that made a step since the last publish
        self._off_policy_consumed = self._dropped_stale = 0
        self._batch: list[Group] = []
        self._marked: list[Draw] = []  # in flight at the last `mark`
        self._interruption: SynclineError | None = None  # of the last publish
        # Whether a stop can find the sampler still in need of weights that the trainer has moved on from:
        # between publishes, or when the stop ends the tools or servers that a look-ahead batch waits for.
        is_fragile = feed.runs_episodes or config.rollout.engine == "vllm"
        self._keeps_published = config.sync.every > 1 or (config.driver.mode == "one_step_off" and is_fragile)
        self._batch_started = self._waited_s = 0.0

    @property
    def trainer_state(self) -> TrainerState:
        return TrainerState(self.budget.step, self.budget.total, self.stream.epoch)

    @property
    def is_done(self) -> bool:
        return not self.budget.left or (self.stream.ended and not self._entries and not self._owed)

    def start(
        self, state: DriverState, sampled: Mapping[int, Group], check: Callable[[], None] = lambda: None
    ) -> None:
        """Syncs the starting weights, runs `check` on them, and takes up what a checkpoint left in flight.

        If `state.unpublished`, the trainer must have loaded the checkpoint's published weights as its copy.
        """
        self._off_policy_consumed, self._dropped_stale = state.off_policy_consumed, state.dropped_stale
        lags = bool(state.unpublished) and self._keeps_published
        self.version = state.version + bool(state.unpublished and not lags)

        def sync() -> None:
            self._weights.publish(self.version)
            check()
            if lags:
                self._weights.republish(self.version)
            elif self._keeps_published:
                self._weights.keep_published()

        self._recovering(sync, resyncs=False)
        self.unpublished = state.unpublished * lags
        self._take_up(state.pending, sampled)
        if self._is_time_to_publish():
            self._recovering(self._publish)

    def _take_up(self, pending_rows: Sequence[Pending], sampled: Mapping[int, Group]) -> None:
        for pending in pending_rows:
            if (prompt := self.stream.prompts[pending.row]) is None:
                continue
            group = sampled.get(pending.draw)
            if len(self._entries) == self._freshness.capacity:
                self._owed.append((pending.draw, prompt))
                self._dropped_stale += len(group.completions) if group else 0
            else:
                self._entries.append(self._restored(pending, prompt, group))
        self._resubmit()
        self._feed.score([entry for entry in self._entries if entry.restored])

    def batches(self) -> Iterator[Batch]:
        """Scored groups within the staleness bound, until the budget or the data is spent."""
        while True:
            if self._interruption:
                raise self._interruption
            if self.is_done:
                return
            self._batch_started = time.perf_counter()
            entries, dropped = self._assemble()
            if not entries:  # the rest of the data was skipped or dropped
                self._recovering(self._publish)
                return
            now = time.perf_counter()
            self._batch = [entry.group for entry in entries if entry.group]
            self._waited_s = now - self._batch_started
            scoring_s = min(self._waited_s, now - max(entry.sampled_at for entry in entries))
            spans = [c.versions[-1] - c.versions[0] for c in self._completions()]
            metrics = logged_metrics(self._batch) | {
                "time/sample": self._waited_s - scoring_s,
                "time/score": scoring_s,
                "epoch": self.stream.epoch,
                "skipped_rows": self.stream.skipped,
                "version_span_mean": fmean(spans),
                "partial_ratio": fmean(span > 0 for span in spans),
            }
            if self._config.driver.dynamic_sampling:
                metrics["dropped_uniform"] = dropped
            comparable = not self.unpublished and not any(entry.restored for entry in entries)
            yield Batch(self._batch, metrics, self.version if comparable else None)

    def commit(self, steps: int, idle_reason: str, is_fault: bool = True) -> dict[str, float]:
        """Spends the steps that the batch really made, and publishes if that is due."""
        self.budget.spend(steps, idle_reason, is_fault)
        started, moved = time.perf_counter(), 0
        if steps:
            self.unpublished += 1
            self._off_policy_consumed += sum(c.versions[0] < self.version for c in self._completions())
        blocked_s = 0.0
        try:
            if self._is_time_to_publish():
                moved, blocked_s = self._recovering(self._publish)
        except (Stopped, InputError) as error:
            self._interruption = error  # the batch's steps are made, and must be logged and saved first
        now = time.perf_counter()
        return {
            "sync/bytes": moved,
            "time/sync": now - started,
            "off_policy_consumed": self._off_policy_consumed,
            "dropped_stale": self._dropped_stale,
            "trainer_idle_ratio": (self._waited_s + blocked_s) / (now - self._batch_started),
        }

    def borrow_sampler(self, use: Callable[[], T]) -> T:
        """Calls `use` while the sampler does nothing else, and again if the sampler is lost meanwhile."""

        def paused() -> T:
            # `use` drops the KV cache, and a rebuilt one rounds differently: timing must not say where.
            with self._feed.paused(drain=self._freshness.in_order):
                return use()

        return self._recovering(paused)

    def mark(self) -> DriverState:
        """Between batches: the state from which a resume goes on. `lookahead` has the groups that go with it."""
        self._marked = list(self._entries)
        pending = [
            Pending(
                draw=entry.draw,
                row=entry.prompt.row,
                version=entry.version,
                step=entry.trainer_state.global_step,
                epoch=entry.trainer_state.epoch,
            )
            for entry in self._entries
        ]
        pending += [Pending(draw=draw, row=prompt.row, version=self.version) for draw, prompt in self._owed]
        unpublished = self.unpublished * self._keeps_published
        first_sync_publishes = self.unpublished > unpublished  # on a resume
        return DriverState(
            version=self.version + first_sync_publishes,
            unpublished=unpublished,
            stream=self.stream.state(),
            pending=pending,
            off_policy_consumed=self._off_policy_consumed,
            dropped_stale=self._dropped_stale,
        )

    def lookahead(self) -> list[Group]:
        """The sampled groups of the last `mark`. Outside `async` it waits for them all, if the sampler lives."""
        if self._freshness.in_order and not all(entry.is_sampled for entry in self._marked):
            with suppress(SynclineError):
                self._feed.finish_sampling()
        return [self._feed.group_of(entry) for entry in self._marked if entry.is_sampled]

    def _is_time_to_publish(self) -> bool:
        return bool(self.unpublished) and (self.unpublished >= self._config.sync.every or self.is_done)

    def _completions(self) -> list[Completion]:
        return [completion for group in self._batch for completion in group.completions]

    def _assemble(self) -> tuple[list[Draw], int]:
        """A batch, and how many groups dynamic sampling dropped on the way."""
        driver = self._config.driver
        limit = (driver.max_draw_batches - 1) * self._config.batch_size if driver.dynamic_sampling else 0
        dropped = 0
        while True:
            self._admit()
            chosen = self._wait_for(lambda: self._freshness.choose(self._entries, self.version))
            uniform = [entry for entry in chosen if entry.group and entry.group.is_uniform][: limit - dropped]
            if all_failed([entry.group for entry in chosen if entry.group]):
                uniform = []  # a fault, which dropping would hide
            leaving = set(uniform or chosen)
            self._entries = [entry for entry in self._entries if entry not in leaving]
            if not uniform:
                return chosen, dropped
            dropped += len(uniform)

    def _wait_for(self, find: Callable[[], T | None]) -> T:
        return self._recovering(lambda: self._feed.wait_for(find))

    def _admit(self) -> None:
        room = self._freshness.capacity - len(self._entries)
        draws = [self._owed.popleft() for _ in range(min(room, len(self._owed)))]
        entries = [self._entry(draw, prompt) for draw, prompt in draws + self.stream.take(room - len(draws))]
        self._entries += entries
        self._submit(entries)

    def _restored(self, pending: Pending, prompt: Prompt, group: Group | None) -> Draw:
        entry = self._entry(pending.draw, prompt)
        # The first release didn't record the step, which follows from the version if every batch made its steps.
        steps_per_version = self._config.sync.every * self._config.algorithm.steps_per_batch
        estimate = max(0, self.budget.step - (self.version - pending.version) * steps_per_version)
        step = estimate if pending.step is None else pending.step
        entry.trainer_state = TrainerState(step, self.budget.total, pending.epoch or self.stream.epoch)
        if group:
            entry.version, entry.completions, entry.restored = pending.version, [*group.completions], group
        return entry

    def _entry(self, draw: int, prompt: Prompt) -> Draw:
        return Draw(
            draw, prompt, self.version, self.trainer_state, [None] * self._config.algorithm.num_generations
        )

    def _submit(self, entries: Sequence[Draw]) -> None:
        for start in range(0, len(entries), self._config.batch_size):
            self._feed.submit(entries[start : start + self._config.batch_size])

    def _resubmit(self) -> None:
        """After a resume or a failure, which may have left samples too old to be trained on in time."""
        for place, entry in enumerate(self._entries):
            if not self._freshness.can_wait(entry, place, self.version):
                self._dropped_stale += sum(completion is not None for completion in entry.completions)
                self._entries[place] = self._entry(entry.draw, entry.prompt)
        self._submit([entry for entry in self._entries if not entry.is_sampled])

    def _publish(self) -> tuple[int, float]:
        """The bytes moved, and the seconds spent waiting for the sampler."""
        if not self.unpublished:  # replacing a lost sampler has seen to it
            return 0, 0.0
        started, driver = time.perf_counter(), self._config.driver
        with self._feed.paused(drain=driver.mode != "async" or not driver.partial_rollout):
            blocked_s = time.perf_counter() - started
            return self._sync(), blocked_s

    def _sync(self) -> int:
        version = self.version + bool(self.unpublished)
        moved = self._weights.publish(version)
        self.version, self.unpublished = version, 0
        if self._keeps_published:
            self._weights.keep_published()
        return moved

    def _resync(self) -> None:
        if self.unpublished and self._keeps_published:
            self._weights.republish(self.version)
        else:
            self._sync()
        self._resubmit()

    def _recovering(self, action: Callable[[], T], resyncs: bool = True) -> T:
        """Whenever the sampler is lost, replaces it and tries again. The trainer keeps its state."""
        loss = None
        while True:
            try:
                if loss is not None:
                    self._feed.forget_sampler()
                    self._weights.replace_sampler(loss)
                    if resyncs:
                        self._resync()
                return action()
            except SamplerLost as error:
                if stop_signal():  # which may be what ended it, and leaves no time to start another
                    raise Stopped(str(error)) from error
                loss = error
