"""A run saves and exits before its time is up, and the jobs that resume it end as one long job would."""

import json
import time
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest

import syncline
from syncline import stopping
from syncline.checkpoint import store
from syncline.config.duration import seconds
from syncline.config.load import load_config
from syncline.errors import InputError, RunError, Stopped, WorkerLost
from syncline.recipes.sample import sample
from syncline.run import time_limit
from syncline.run.run import Run
from syncline.run.time_limit import TimeLimit
from syncline.runtime.runtime import Runtime
from syncline.stopping import raise_if_overdue, stop_signal
from tests import tiny
from tests.recipes.runs import STEPS, assert_same_bits, assert_same_run, saved_steps

pytestmark = pytest.mark.usefixtures("no_report")

AT_ONCE = "time_limit=0.001s"
ONLY_AT_THE_END = "checkpoint.every=auto"
EPOCH = 1_800_000_000


@pytest.mark.parametrize(
    ("text", "expected"),
    {
        "90s": 90,
        "5m": 300,
        "5 min": 300,
        "2 hours 30min": 9000,
        "1h30m": 5400,
        "1.5h": 5400,
        "2d": 172_800,
        "3:50:00": 13_800,
        "1-12:00:00": 129_600,
    }.items(),
)
def test_a_time_is_read_from_yaml_as_it_was_meant(tmp_path, text, expected):
    (path := tmp_path / "run.yaml").write_text(f"model: any\ntime_limit: {text}\n")
    config = load_config(path, [f"checkpoint.every={text}"])
    assert seconds(config.time_limit) == seconds(config.checkpoint.every) == expected


@pytest.mark.parametrize("text", ["240", "3:50", "0s", "5ms", "-1h", "3:61:00", "true", '""'])
def test_what_is_no_clear_time_is_refused(text):
    with pytest.raises(InputError, match=r"time_limit=.* must be a time \(such as 5m"):
        load_config({"model": "any"}, [f"time_limit={text}"])


@pytest.fixture
def clock(monkeypatch):
    """It moves only when a test moves it."""
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now, time=lambda: EPOCH + clock.now)
    for module in (time_limit, stopping, store):
        monkeypatch.setattr(module, "time", clock)
    return clock


def batches_made(limit, clock, batch_s, save_s=0.0):
    count = 0
    with limit:
        while not stop_signal() and count < 1000:
            limit.begin_batch()
            clock.now, count = clock.now + batch_s, count + 1
            limit.end_batch()
            limit.note_save(save_s)
    assert not stop_signal()
    return count


@pytest.mark.parametrize(
    ("setting", "slurm", "batch_s", "save_s", "expected"),
    [
        ("1h", None, 100, 0, 34),  # none starts after 3600 - 30 - 2 * 100
        ("1h", None, 100, 300, 28),  # nor after 600 s less
        ("1h", None, 5000, 0, 1),
        ("auto", EPOCH + 3600, 100, 0, 34),
        ("2h", EPOCH + 3600, 100, 0, 34),
        ("1h", EPOCH + 7200, 100, 0, 34),
        (None, EPOCH + 3600, 100, 0, 1000),
        ("auto", None, 100, 0, 1000),
        ("auto", EPOCH - 1, 100, 0, 1000),
        ("auto", "N/A", 100, 0, 1000),
    ],
)
def test_it_allows_for_how_long_batches_and_saves_take(
    clock, monkeypatch, setting, slurm, batch_s, save_s, expected
):
    monkeypatch.setenv("SLURM_JOB_END_TIME", str(slurm or ""))
    assert batches_made(TimeLimit(setting), clock, batch_s, save_s) == expected


def test_a_batch_that_takes_far_longer_than_others_is_dropped_while_there_is_time_to_save(clock):
    with (limit := TimeLimit("1h")):
        limit.begin_batch()
        clock.now = 100
        limit.end_batch()
        limit.note_save(300)
        clock.now = 2870  # 3600 - 30 - 2 * 300 - 100
        raise_if_overdue()
        clock.now += 1
        with pytest.raises(Stopped):
            raise_if_overdue()


def on_each_step(monkeypatch, action):
    step = Runtime.optim_step

    def stepping(runtime, *arguments, **options):
        action(runtime)
        return step(runtime, *arguments, **options)

    monkeypatch.setattr(Runtime, "optim_step", stepping)


@pytest.fixture
def slow_steps(clock, monkeypatch):
    on_each_step(monkeypatch, lambda _: setattr(clock, "now", clock.now + 100))
    monkeypatch.setattr(syncline, "time", clock)


def jobs_needed(train):
    for count in range(1, 20):
        try:
            train()
        except SystemExit as ending:
            assert ending.code == 75
        else:
            return count
    pytest.fail("It never finishes.")


def test_slurms_end_stops_a_run_that_has_timed_a_save(project, tmp_path, monkeypatch, request):
    project.unbroken  # noqa: B018 (made on the real clock)
    request.getfixturevalue("slow_steps")
    monkeypatch.setenv("SLURM_JOB_END_TIME", str(EPOCH + 580))
    monkeypatch.setattr(store.CheckpointStore, "longest_save_s", property(lambda self: self._last_step and 1))
    config = project.config(tmp_path / "run", ONLY_AT_THE_END)
    with pytest.raises(SystemExit, match="75"):
        syncline.train(config)
    assert saved_steps(config) == [3, 4] and not Path(config.output_dir, "final").exists()
    syncline.train(project.config(tmp_path / "run", ONLY_AT_THE_END, "time_limit=null"))
    assert_same_run(config, project.unbroken)


def test_saves_can_go_by_the_clock(quick_config, slow_steps):
    syncline.train(config := quick_config("run", "max_steps=5", "checkpoint={every: 3m, keep: 9}"))
    assert saved_steps(config) == [2, 4, 5]


def test_a_save_is_timed_until_it_is_whole(quick_config, monkeypatch):
    noted, name = [], store.StepFolders.name
    monkeypatch.setattr(store.StepFolders, "name", lambda *given: time.sleep(0.2) or name(*given))
    monkeypatch.setattr(TimeLimit, "note_save", lambda _, save_s: noted.append(save_s))
    syncline.train(quick_config("run", "max_steps=2", "checkpoint.every=1"))
    assert noted[0] == 0 and noted[-1] >= 0.2


def test_a_job_that_can_never_save_does_not_ask_to_be_run_again(quick_config, monkeypatch):
    def out_of_memory(workers, *_, **__):
        workers.trainers.close()
        raise WorkerLost("rank 0 was ended by signal 9.")

    monkeypatch.setattr("syncline.run.run.begin_save", out_of_memory)
    with pytest.raises(RunError, match="before a checkpoint could be saved"):
        syncline.train(quick_config("run", AT_ONCE))


@pytest.mark.exhaustive
def test_a_rank_that_is_lost_too_late_for_a_restart_leaves_it_to_the_next_job(
    quick_config, clock, monkeypatch
):
    def step(runtime):
        clock.now += 3500 if runtime.steps_done == 2 else 10
        if runtime.steps_done == 2:
            raise WorkerLost("rank 0 was lost.")

    on_each_step(monkeypatch, step)
    monkeypatch.setattr(syncline, "time", clock)
    monkeypatch.setattr(store.CheckpointStore, "longest_save_s", 40)
    with pytest.raises(SystemExit, match="75"):
        syncline.train(config := quick_config("run", "time_limit=1h", "checkpoint.every=1"))
    assert saved_steps(config) == [1, 2]


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "overrides",
    [[], ["driver.mode=one_step_off", "sync.every=2"], ["driver.mode=async", "driver.max_staleness=0"]],
)
def test_jobs_of_one_batch_each_end_as_an_unbroken_run(project, tmp_path, monkeypatch, overrides):
    evaluate = Run._evaluate  # this one is so short that it may end before it has looked at the clock
    monkeypatch.setattr(Run, "_evaluate", lambda run: raise_if_overdue() or evaluate(run))
    config = project.config(tmp_path / "run", *overrides, ONLY_AT_THE_END, AT_ONCE)
    assert jobs_needed(partial(syncline.train, config)) == STEPS + 1  # the last one only evaluates
    assert saved_steps(config) == list(range(1, STEPS + 1))
    assert_same_run(config, project.unbroken_with(*overrides))


def flow(groups, context):
    context.state["batches"] = context.state.get("batches", 0) + 1
    samples = [each for group in groups for each in group]
    context.step(samples, lambda logprobs, _: -logprobs, divisor=100 * context.state["batches"])


@pytest.mark.parametrize("name", ["sft", pytest.param("flow", marks=pytest.mark.exhaustive)])
def test_other_recipes_stop_and_resume_too(quick_config, name):
    keys, options = ["algorithm={name: flow, num_generations: 2}"], {"flow": flow}
    if name == "sft":
        keys = ["algorithm={name: sft}", "rewards=[]", "rollout={}", "log={}", "data={}"]
        options = {"dataset": [{"prompt": row["prompt"], "completion": "a"} for row in tiny.ROWS]}
    unbroken, config = (
        quick_config("one", *keys, "max_steps=2"),
        quick_config("two", *keys, "max_steps=2", AT_ONCE),
    )
    syncline.train(unbroken, **options)
    assert jobs_needed(partial(syncline.train, config, **options)) == 2
    assert_same_bits(tiny.final_weights(config), tiny.final_weights(unbroken))


@pytest.mark.exhaustive
def test_sampling_stops_and_resumes_too(quick_config, tmp_path):
    sample(quick_config("run"), tmp_path / "one", 2)
    assert jobs_needed(partial(sample, quick_config("run", AT_ONCE), tmp_path / "two", 2)) == -(
        -len(tiny.ROWS) // 3
    )
    one, two = ((tmp_path / name / "rows.jsonl").read_text().splitlines() for name in ("one", "two"))
    assert one and list(map(json.loads, one)) == list(map(json.loads, two))
