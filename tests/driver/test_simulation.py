"""The driver against a scripted sampler, with random delays, failures and step counts."""

import itertools
import random
import threading
import time
from collections import Counter
from contextlib import closing, contextmanager
from types import SimpleNamespace

import pytest

from syncline.config.load import load_config
from syncline.data.stream import PromptStream
from syncline.driver.base import DriverState
from syncline.driver.budget import Budget
from syncline.driver.producer import RolloutProducer
from syncline.driver.rollout import RolloutDriver
from syncline.samples import Completion, Prompt
from syncline.sampling import SamplerLost
from tests.rows import Alone

MODES = ["colocated", "disaggregated", "one_step_off", "async"]


class Prompts(Alone):
    def __init__(self, count):
        super().__init__(Prompt(row, f"rows, line {row + 1}", "", {}, [row], 40) for row in range(count))


class World:
    """A sampler that adds a token a call, its weights, a tokenizer and a reward, all on one script."""

    def __init__(self, seed, crashes=0.0, uniform_rows=()):
        self.rng, self.crashes = random.Random(seed), crashes
        self.uniform_rows, self.running, self.version, self.dead = uniform_rows, {}, None, False
        self.publishes, self.replacements = [], 0

    def as_runtime(self, config):
        inputs = SimpleNamespace(correction=None)
        return SimpleNamespace(config=config, sync=self.sync, workers=self, inputs=inputs, logprob_check=None)

    def _maybe_die(self):
        self.dead |= self.rng.random() < self.crashes
        if self.dead:
            raise SamplerLost("scripted")

    def submit(self, requests):
        assert not requests.keys() & self.running.keys()
        self.running |= {request_id: (request, []) for request_id, request in requests.items()}

    def cancel(self, request_ids):
        self.running = {each: state for each, state in self.running.items() if each not in request_ids}

    def poll(self, request_ids, passes):
        self._maybe_die()
        assert self.version is not None, "sampling before the first sync"
        assert self.running.keys() == set(request_ids)
        time.sleep(self.rng.random() * 2e-4)
        finished = {}
        for request_id, (request, versions) in list(self.running.items()):
            versions.append(self.version)
            if len(versions) >= (20 if request.noise_key % 11 == 0 else 1 + request.noise_key % 3):
                del self.running[request_id]
                finished[request_id] = Completion(
                    [request.noise_key % 1000] * len(versions), versions=versions
                )
        return finished

    def wake(self):
        pass

    def sync(self, version):
        self._maybe_die()
        self.version = version
        self.publishes.append(version)
        return 0

    def keep_published(self):
        pass

    def republish(self, version):
        self._maybe_die()
        self.version = version

    def replace_sampler(self, loss):
        self.version, self.dead = None, False
        self.replacements += 1

    has_parser = False

    def text(self, before, token_ids):
        return ""

    def texts(self, before, sequences):
        return [""] * len(sequences)

    def grader(self, groups, earlier):
        return "scripted"

    def score(self, groups, state):
        time.sleep(self.rng.random() * 2e-4)
        for group in groups:
            for index, completion in enumerate(group.completions):
                completion.reward = 0 if group.prompt.row in self.uniform_rows else index
                completion.scores = {"scripted": completion.reward}


def simulate(world, overrides, steps, rows=23, epochs=2, total=10**6, resume=None, stop_after=None):
    """[(version trained at, groups, metrics)], and what a checkpoint would then hold."""
    config = load_config({"model": "m", "batch_size": 3, "algorithm": {"num_generations": 2}}, overrides)
    state, lookahead = resume or (DriverState(), [])
    stream = PromptStream(Prompts(rows), shuffle=True, seed=0, epochs=epochs)
    stream.restore(state.stream)
    trained = []
    with closing(RolloutProducer(config, world, world, world)) as producer:
        driver = RolloutDriver(world.as_runtime(config), producer, stream, Budget(total))
        driver.start(state, {group.draw: group for group in lookahead})
        for batch in itertools.islice(driver.batches(), stop_after):
            version = driver.version
            time.sleep(world.rng.random() * 1e-3)
            trained.append((version, batch.groups, batch.metrics | driver.commit(next(steps), "scripted")))
        return trained, (driver.mark(), driver.lookahead())


def random_overrides(rng):
    mode = rng.choice(MODES)
    overrides = [
        f"driver.mode={mode}",
        f"sync.every={rng.choice([1, 1, 2, 3])}",
        f"batch_size={rng.randint(1, 4)}",
    ]
    bound = {"one_step_off": 1, "async": rng.randint(0, 3)}.get(mode, 0)
    if mode == "async":
        overrides += [f"driver.max_staleness={bound}", f"driver.partial_rollout={rng.random() < 0.7}"]
    return overrides, mode, bound


@pytest.mark.parametrize("seed", range(60))
def test_no_deadlock_no_row_lost_or_doubled_and_the_bound_kept(seed):
    rng, resume, rows = random.Random(seed), None, Counter()
    for stop_after in (rng.randint(1, 4), None):  # the resume may be in another mode
        overrides, mode, bound = random_overrides(rng)
        fails = seed % 2 and mode != "colocated"
        world = World(seed, crashes=0.02 * fails)
        steps = itertools.chain([0, 1, 1, 1], (rng.choice([0, 1, 1, 2]) for _ in itertools.count()))
        trained, saved = simulate(world, overrides, steps, resume=resume, stop_after=stop_after)
        for version, groups, metrics in trained:
            rows.update((group.draw, group.prompt.row) for group in groups)
            for completion in (completion for group in groups for completion in group.completions):
                assert version - bound <= completion.versions[0] <= completion.versions[-1] <= version
            if "driver.partial_rollout=True" not in overrides and not resume:
                assert metrics["partial_ratio"] == 0
            assert fails or resume or metrics["dropped_stale"] == 0
        resume = saved
    assert sorted(draw for draw, _ in rows.elements()) == list(range(46))
    assert Counter(row for _, row in rows.elements()) == dict.fromkeys(range(23), 2)


@pytest.mark.parametrize("mode", MODES)
def test_a_batch_with_no_step_spends_nothing_and_publishes_nothing(mode):
    world = World(0)
    trained, _ = simulate(world, [f"driver.mode={mode}"], iter([0, 1, 1, 1]), total=3)
    assert [version for version, _, _ in trained] == [0, 0, 1, 2]
    assert world.publishes == [0, 1, 2, 3]


def test_sync_every_counts_batches_that_made_a_step_and_the_end_publishes():
    trained, (state, _) = simulate(World(0), ["sync.every=2"], iter([1, 0, 1, 1, 1, 1]), total=5)
    assert [version for version, _, _ in trained] == [0, 0, 0, 1, 1, 2]
    assert state.version == 3


@pytest.mark.parametrize("dynamic", [False, True])
def test_one_step_off_never_depends_on_timing(dynamic):
    def history(seed):
        overrides = ["driver.mode=one_step_off", f"driver.dynamic_sampling={dynamic}"]
        trained, _ = simulate(World(seed, uniform_rows=range(8)), overrides, itertools.cycle([1, 1, 0]))
        return [
            [(group.draw, [c.versions.tolist() for c in group.completions]) for group in groups]
            for _, groups, _ in trained
        ]

    assert history(1) == history(2) == history(3)


def test_async_lets_finished_groups_overtake_a_straggler_and_counts_what_is_off_policy():
    trained, _ = simulate(World(0), ["driver.mode=async"], itertools.repeat(1))
    draws = [group.draw for _, groups, _ in trained for group in groups]
    stale = sum(
        c.versions[0] < version for version, groups, _ in trained for g in groups for c in g.completions
    )
    assert draws != sorted(draws)
    assert trained[-1][2]["off_policy_consumed"] == stale > 0


@pytest.mark.parametrize("mode", MODES)
def test_dynamic_sampling_fills_the_batch_with_groups_that_differ(mode):
    overrides = [f"driver.mode={mode}", "driver.dynamic_sampling=true"]
    trained, _ = simulate(
        World(0, uniform_rows=range(7)), overrides, itertools.repeat(1), epochs=None, total=6
    )
    assert all(len(groups) == 3 and not any(group.is_uniform for group in groups) for _, groups, _ in trained)
    assert sum(metrics["dropped_uniform"] for _, _, metrics in trained) > 0


def test_dynamic_sampling_stops_dropping_at_its_limit():
    overrides = ["driver.dynamic_sampling=true", "driver.max_draw_batches=3"]
    trained, _ = simulate(World(0, uniform_rows=range(23)), overrides, itertools.repeat(1), total=1)
    assert [group.draw for group in trained[0][1]] == [6, 7, 8]


@contextmanager
def started(world, overrides, state, lookahead=()):
    config = load_config({"model": "m", "batch_size": 3, "algorithm": {"num_generations": 2}}, overrides)
    stream = PromptStream(Prompts(23), shuffle=True, seed=0, epochs=None)
    stream.restore(state.stream)
    with closing(RolloutProducer(config, world, world, world)) as producer:
        driver = RolloutDriver(world.as_runtime(config), producer, stream, Budget(100))
        driver.start(state, {group.draw: group for group in lookahead})
        yield driver


def test_nothing_is_sampled_from_the_weights_that_a_broken_sync_left(monkeypatch):
    class Torn(World):
        """The link breaks halfway through a sync, and the sampler lives on."""

        def sync(self, version):
            if version == 1 and not self.replacements:
                self.version = "torn"
                raise SamplerLost("scripted")
            return super().sync(version)

        def poll(self, request_ids, passes):
            used.add(self.version)
            if self.version != 0:
                return super().poll(request_ids, passes)
            # Only the first batch ends, so the sync finds unfinished sequences and the next step waits for them.
            time.sleep(1e-3)
            first = [each for each in self.running if each[0] < 3]
            self.cancel(first)
            return {each: Completion([1], versions=[0]) for each in first}

    used, forget = set(), RolloutProducer.forget_sampler
    monkeypatch.setattr(
        RolloutProducer, "forget_sampler", lambda producer: (time.sleep(0.05), forget(producer))
    )
    simulate(Torn(0), ["driver.mode=async"], itertools.repeat(1), total=3)
    assert {0, 1} <= used and "torn" not in used


@pytest.mark.parametrize("mode", MODES)
def test_a_finished_group_is_scored_while_others_are_sampled(mode):
    class Waiting(World):
        """Samples nothing but the first row until that has been scored."""

        def poll(self, request_ids, passes):
            if scored.is_set():
                return super().poll(request_ids, passes)
            first = [each for each in self.running if each[0] == 0]
            assert first or scored.wait(60)
            self.cancel(first)
            return {each: Completion([1], versions=[0]) for each in first}

        def score(self, groups, state):
            super().score(groups, state)
            scored.set()

    scored = threading.Event()
    simulate(Waiting(0), [f"driver.mode={mode}"], itertools.repeat(1), total=1)


def test_outside_async_an_evaluation_never_interrupts_a_batch():
    """It would drop the KV cache at a token that timing picks, and a rebuilt one rounds differently."""
    overrides, world = ["driver.mode=one_step_off"], World(0)
    _, (state, _) = simulate(World(0), overrides, itertools.repeat(1), stop_after=1)
    with started(world, overrides, state) as driver:
        while not world.running and not all(draw.is_sampled for draw in driver._draws):
            time.sleep(0)
        assert driver.while_paused(lambda: len(world.running)) == 0


def test_groups_from_a_checkpoint_are_not_held_to_the_trainers_logprobs():
    """A resume may change the temperature or the dtype, and the version doesn't show that."""
    overrides = ["driver.mode=one_step_off"]
    _, saved = simulate(World(0), overrides, iter([0]), stop_after=1)
    with started(World(0), overrides, *saved) as driver:
        assert [batch.trainer_version for batch in itertools.islice(driver.batches(), 2)] == [None, 0]


def test_saved_groups_that_a_resume_has_no_room_for_are_counted_as_dropped():
    _, saved = simulate(World(0), ["driver.mode=one_step_off"], iter([1]), stop_after=1)
    trained, _ = simulate(World(0), ["batch_size=1"], itertools.repeat(1), resume=saved, stop_after=3)
    assert [groups[0].draw for _, groups, _ in trained] == [3, 4, 5]
    assert trained[-1][2]["dropped_stale"] == 3 * 2
