"""Who runs when. The four modes differ in their staleness bound, and in whether the sampler has its own ranks."""

import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from statistics import fmean
from typing import TypeVar

from syncline.data.stream import PromptStream
from syncline.driver.base import Driver, DriverState, Pending
from syncline.driver.batch import RolloutBatch
from syncline.driver.budget import Budget
from syncline.driver.buffer import Draw, StalenessBound
from syncline.driver.lookahead import dump_lookahead
from syncline.driver.producer import RolloutProducer
from syncline.errors import InputError, Stopped, SynclineError
from syncline.report.metrics import group_metrics, unfiltered_metrics
from syncline.rewards.scorer import TrainerState, logged_metrics
from syncline.rewards.verdicts import pass_rate, verdicts_of
from syncline.runtime.runtime import Runtime
from syncline.samples import Group, Prompt, all_failed, by_source, of_source
from syncline.sampling import SamplerLost
from syncline.stopping import stop_signal

T = TypeVar("T")


class RolloutDriver(Driver):
    def __init__(
        self, runtime: Runtime, producer: RolloutProducer, stream: PromptStream[Prompt], budget: Budget
    ) -> None:
        super().__init__(stream, budget, runtime.config.batch_size)
        self._runtime, self._producer = runtime, producer
        self._config = config = runtime.config
        self._bound = StalenessBound(
            config.batch_size, config.driver.staleness_bound, config.driver.mode != "async"
        )
        self._draws: list[Draw] = []  # in draw order
        self._owed: deque[tuple[int, Prompt]] = deque()  # drawn before a resume, and waiting for room
        self._gaps: dict[int, int] = {}  # the stream's, of the draws that may be in flight
        self.version = 0
        self._off_policy_consumed = self._dropped_stale = 0
        self._graders: dict[int, str | None] = {}
        self._batch: list[Group] = []
        self._marked: list[Draw] = []  # in flight at the last `mark`
        self._interruption: SynclineError | None = None  # of the last publish
        # Whether a stop can find the sampler still in need of weights that the trainer has moved on from:
        # between publishes, or when the stop ends the tools or servers that a look-ahead batch waits for.
        is_fragile = producer.runs_episodes or config.rollout.engine == "vllm"
        self._keeps_published = config.sync.every > 1 or (config.driver.mode == "one_step_off" and is_fragile)
        self._waited_s = 0.0

    @property
    def is_done(self) -> bool:
        return not self.budget.left or (self.stream.ended and not self._draws and not self._owed)

    def start(
        self, state: DriverState, sampled: Mapping[int, Group], check: Callable[[], None] = lambda: None
    ) -> None:
        """Syncs the starting weights, runs `check` on them, and takes up what a checkpoint left in flight.

        If `state.unpublished`, the trainer must have loaded the checkpoint's published weights as its copy.
        """
        self._off_policy_consumed, self._dropped_stale = state.off_policy_consumed, state.dropped_stale
        self._graders, self._gaps = dict(state.graders), {each.draw: each.gap for each in state.pending}
        lags = bool(state.unpublished) and self._keeps_published
        self.version = state.version + bool(state.unpublished and not lags)

        def sync() -> None:
            self._runtime.sync(self.version)
            check()
            if lags:
                self._runtime.workers.republish(self.version)
            elif self._keeps_published:
                self._runtime.workers.keep_published()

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
            if len(self._draws) == self._bound.capacity:
                self._owed.append((pending.draw, prompt))
                self._dropped_stale += len(group.completions) if group else 0
            else:
                self._draws.append(self._restored(pending, prompt, group))
        self._resubmit()
        self._producer.score([draw for draw in self._draws if draw.restored])

    def batches(self) -> Iterator[RolloutBatch]:
        """Scored groups within the staleness bound, until the budget or the data is spent."""
        while True:
            if self._interruption:
                raise self._interruption
            if self.is_done:
                self._recovering(self._publish)  # if the run was stopped between publishes
                return
            self._batch_started = time.perf_counter()
            draws, dropped = self._assemble()
            if not draws:  # the rest of the data was skipped or dropped
                self._recovering(self._publish)
                return
            now = time.perf_counter()
            self._batch = [draw.group for draw in draws if draw.group]
            self._waited_s = now - self._batch_started
            scoring_s = min(self._waited_s, now - max(draw.sampled_at for draw in draws))
            spans = [len(versions) - 1 for versions in self._versions()] or [0]
            metrics = logged_metrics(self._batch) | {
                "time/sample": self._waited_s - scoring_s,
                "time/score": scoring_s,
                "epoch": self.stream.epoch,
                "skipped_rows": self.stream.skipped,
                "version_span_mean": fmean(spans),
                "partial_ratio": fmean(span > 0 for span in spans),
            }
            if self._config.driver.dynamic_sampling:
                metrics |= {"dropped_uniform": len(dropped), **unfiltered_metrics(self._batch + dropped)}
            if self._config.data.pass_rate:
                metrics["passed_over_rows"] = self.stream.passed_over
            metrics |= self._by_source()
            comparable = not self.unpublished and not any(draw.restored for draw in draws)
            yield RolloutBatch(
                self._runtime, self._batch, metrics, self.version if comparable else None, self.budget.left
            )

    def commit(
        self, steps: int, idle_reason: str, is_fault: bool = True, trains_policy: bool = True
    ) -> dict[str, float]:
        """Spends the steps that the batch really made, and publishes if that is due."""
        self.budget.spend(steps, idle_reason, is_fault)
        started, moved = time.perf_counter(), 0
        if steps and trains_policy:
            self.unpublished += 1
            self._off_policy_consumed += sum(each.start < self.version for each in self._versions())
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

    def while_paused(self, use: Callable[[], T]) -> T:
        """Calls `use` while the sampler does nothing else, and again if the sampler is lost meanwhile."""

        def paused() -> T:
            # `use` drops the KV cache, and a rebuilt one rounds differently: timing must not say where.
            with self._producer.paused(drain=self._bound.in_order):
                return use()

        return self._recovering(paused)

    def mark(self) -> DriverState:
        self._marked = list(self._draws)
        self.stream.rates.mark()
        pending = [
            Pending(
                draw=draw.draw,
                row=draw.prompt.index,
                version=draw.version,
                step=draw.trainer_state.global_step,
                epoch=draw.trainer_state.epoch,
            )
            for draw in self._draws
        ]
        pending += [
            Pending(draw=number, row=prompt.index, version=self.version) for number, prompt in self._owed
        ]
        for each in pending:
            each.gap = self._gaps.get(each.draw, 0)
        self._gaps = {each.draw: each.gap for each in pending}
        unpublished = self.unpublished * self._keeps_published
        first_sync_publishes = self.unpublished > unpublished  # on a resume
        return DriverState(
            version=self.version + first_sync_publishes,
            unpublished=unpublished,
            stream=self.stream.state(),
            pending=pending,
            off_policy_consumed=self._off_policy_consumed,
            dropped_stale=self._dropped_stale,
            graders=dict(self._graders),
        )

    def files(self) -> dict[str, bytes]:
        return dump_lookahead(self.lookahead()) | self.stream.rates.dump()

    def lookahead(self) -> list[Group]:
        """The sampled groups of the last `mark`. Outside `async` it waits for them all, if the sampler lives."""
        if self._bound.in_order and not all(draw.is_sampled for draw in self._marked):
            with suppress(SynclineError):
                self._producer.finish_sampling()
        return [self._producer.group_of(draw) for draw in self._marked if draw.is_sampled]

    def _is_time_to_publish(self) -> bool:
        return bool(self.unpublished) and (self.unpublished >= self._config.sync.every or self.is_done)

    def _versions(self) -> list[range]:
        """Of each of the batch's completions that has tokens."""
        return [found for group in self._batch for each in group.completions if (found := each.version_range)]

    def _by_source(self) -> dict[str, float]:
        metrics = self.stream.source_metrics(group.source for group in self._batch)
        for name, groups in by_source(self._batch).items() if self.stream.listed else ():
            metrics |= of_source(name, logged_metrics(groups) | group_metrics(groups))
        return metrics

    def _assemble(self) -> tuple[list[Draw], list[Group]]:
        """A batch, and the groups that dynamic sampling dropped on the way."""
        driver = self._config.driver
        limit = (driver.max_draw_batches - 1) * self._config.batch_size if driver.dynamic_sampling else 0
        dropped: list[Group] = []
        while True:
            self._admit()
            chosen = self._wait_for(lambda: self._bound.choose(self._draws, self.version))
            uniform = [draw for draw in chosen if draw.group and draw.group.is_uniform][
                : limit - len(dropped)
            ]
            if all_failed(groups := [draw.group for draw in chosen if draw.group]):
                uniform = []  # a fault, which dropping would hide
            else:
                for own in by_source(groups).values():
                    self._note_pass_rates(own)
            leaving = set(uniform or chosen)
            self._draws = [draw for draw in self._draws if draw not in leaving]
            if not uniform:
                return chosen, dropped
            dropped += [draw.group for draw in uniform if draw.group]

    def _note_pass_rates(self, groups: list[Group]) -> None:
        """Of one source. Here, and not as they are scored, so that the next rows never depend on timing."""
        if not any(each.reward is not None for group in groups for each in group.completions):
            return
        source = self.stream.prompts.source_of(groups[0].prompt.index)
        grader = self._producer.grader(groups, earlier := self._graders.get(source))
        if grader is None and self._config.data.pass_rate:
            where = f"of {groups[0].prompt.source_key}" if self.stream.listed else "here"
            raise InputError(
                f"data.pass_rate needs a reward that tells right from wrong, and none {where} does. "
                "Set accuracy: true on the one whose score of 1 or more means a right answer, or remove data.pass_rate."
            )
        if earlier not in (None, grader):
            self.stream.forget_pass_rates(source)
        self._graders[source] = grader
        for group, verdicts in zip(groups, verdicts_of(groups, grader) if grader else (), strict=False):
            self.stream.note_pass_rate(group.prompt.index, pass_rate(verdicts))

    def _wait_for(self, find: Callable[[], T | None]) -> T:
        return self._recovering(lambda: self._producer.wait_for(find))

    def _admit(self) -> None:
        room = self._bound.capacity - len(self._draws)
        owed = [self._owed.popleft() for _ in range(min(room, len(self._owed)))]
        draws = [
            self._new_draw(number, prompt) for number, prompt in owed + self.stream.take(room - len(owed))
        ]
        self._draws += draws
        self._gaps |= self.stream.gaps
        self._submit(draws)

    def _restored(self, pending: Pending, prompt: Prompt, group: Group | None) -> Draw:
        draw = self._new_draw(pending.draw, prompt)
        # The first release didn't record the step, which follows from the version if every batch made its steps.
        steps_per_version = self._config.sync.every * self._config.algorithm.steps_per_batch
        estimate = max(0, self.budget.step - (self.version - pending.version) * steps_per_version)
        step = estimate if pending.step is None else pending.step
        draw.trainer_state = TrainerState(step, self.budget.total, pending.epoch or self.stream.epoch)
        if group:
            draw.version, draw.completions, draw.restored = pending.version, [*group.completions], group
        return draw

    def _new_draw(self, number: int, prompt: Prompt) -> Draw:
        return Draw(
            number, prompt, self.version, self.trainer_state, [None] * self._config.algorithm.num_generations
        )

    def _submit(self, draws: Sequence[Draw]) -> None:
        for start in range(0, len(draws), self._config.batch_size):
            self._producer.submit(draws[start : start + self._config.batch_size])

    def _resubmit(self) -> None:
        """After a resume or a failure, which may have left samples too old to be trained on in time."""
        for place, draw in enumerate(self._draws):
            if not self._bound.can_wait(draw, place, self.version):
                self._dropped_stale += sum(completion is not None for completion in draw.completions)
                self._draws[place] = self._new_draw(draw.draw, draw.prompt)
        self._submit([draw for draw in self._draws if not draw.is_sampled])

    def _publish(self) -> tuple[int, float]:
        """The bytes moved, and the seconds spent waiting for the sampler."""
        if not self.unpublished:  # replacing a lost sampler has seen to it
            return 0, 0.0
        started, driver = time.perf_counter(), self._config.driver
        with self._producer.paused(drain=driver.mode != "async" or not driver.partial_rollout):
            blocked_s = time.perf_counter() - started
            return self._sync(), blocked_s

    def _sync(self) -> int:
        version = self.version + bool(self.unpublished)
        moved = self._runtime.sync(version)
        self.version, self.unpublished = version, 0
        if self._keeps_published:
            self._runtime.workers.keep_published()
        return moved

    def _resync(self) -> None:
        if self.unpublished and self._keeps_published:
            self._runtime.workers.republish(self.version)
        else:
            self._sync()
        self._resubmit()

    def _recovering(self, action: Callable[[], T], resyncs: bool = True) -> T:
        """Whenever the sampler is lost, replaces it and tries again. The trainer keeps its state."""
        loss = None
        while True:
            try:
                if loss is not None:
                    self._producer.forget_sampler()
                    self._runtime.workers.replace_sampler(loss)
                    if resyncs:
                        self._resync()
                return action()
            except SamplerLost as error:
                if stop_signal():  # which may be what ended it, and leaves no time to start another
                    raise Stopped(str(error)) from error
                loss = error
