"""Pass rates and stages: which rows a run draws."""

import json
import os
import shutil
from collections import Counter
from pathlib import Path
from statistics import fmean

import numpy as np
import pytest

import syncline
from syncline.config.inputs import PassRateConfig
from syncline.config.load import load_config
from syncline.data.stream import PromptStream
from syncline.driver.rollout import RolloutDriver
from tests import tiny
from tests.recipes import runs
from tests.rows import Alone

pytestmark = pytest.mark.usefixtures("no_report", "reused_ranks")
RIGHT = f"{Path(__file__).parents[1] / 'recipes/right_reward.py'}:right"
KINDS = ["easy", "mixed", "hard", "mixed", "easy", "mixed", "hard", "mixed"]
ROWS = [{"prompt": f"Row {row}", "answer": kind} for row, kind in enumerate(KINDS)]
RANGE = "data.pass_rate={min: 0.1, max: 0.9}"
DYNAMIC, AHEAD = "driver.dynamic_sampling=true", "driver.mode=one_step_off"


@pytest.fixture
def configure(quick_config, tmp_path):
    def make(name, *overrides, rows=ROWS):
        (folder := tmp_path / f"{name}-rows").mkdir(exist_ok=True)
        (path := folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        fixed = [f"data.train={path}", "data.chat=false", f"rewards=[{RIGHT}]", "batch_size=2"]
        return quick_config(name, *fixed, "rollout.max_completion_length=2", *overrides)

    return make


def drawn(config):
    return list({line["group"]: line["row"] for line in tiny.read_log(config, "samples")}.values())


def stored(config, step):
    return np.load(runs.checkpoint(config, step) / "pass_rates.npy")


def test_a_row_out_of_range_rests_for_some_epochs_and_an_unseen_one_is_drawn():
    stream = PromptStream(
        Alone(range(4)), shuffle=False, seed=0, epochs=8, pass_rate=PassRateConfig(min=0.1, max=0.9)
    )
    rates, epochs = [0.0, 0.1, 1.0, None], [[], [], [], []]
    while draws := stream.take(1):
        [(_, row)] = draws
        epochs[row].append(int(stream.epoch - 0.1))
        stream.note_pass_rate(row, rates[row])
    assert epochs == [[0, 5], [*range(8)], [0, 7], [*range(8)]] and stream.passed_over == 12


@pytest.mark.parametrize("shuffle", [False, True])
def test_the_draws_that_are_left_are_counted_from_any_position(shuffle):
    wanted = PassRateConfig(min=0.1, max=0.9)
    stream = PromptStream(Alone(range(9)), shuffle=shuffle, seed=0, epochs=5.5, pass_rate=wanted)
    for row, rate in enumerate([0, 1, 0.5, None, 0, 0.9, 1, 0, 0.1]):
        stream.rates.note(row, rate, -1)
    counts = [stream.most_draws(0)]
    while stream.take(1):
        counts.append(stream.most_draws(stream.state()["position"]))
    assert counts == list(range(len(counts)))[::-1] and stream.passed_over > 20


def test_with_no_row_in_range_each_is_tried_in_turn(caplog):
    stream = PromptStream(
        Alone(range(8)), shuffle=True, seed=0, epochs=None, pass_rate=PassRateConfig(min=0.1)
    )
    counts = Counter()
    for _ in range(200):
        [(_, row)] = stream.take(1)
        stream.note_pass_rate(row, 0.0)
        counts[row] += 1
    assert min(counts.values()) >= 20 and stream.passed_over <= 7 * 200
    assert caplog.text.count("No row was last seen") == 1


def test_every_run_keeps_the_rates_of_dropped_groups_too_and_logs_the_reward_before_the_filter(configure):
    syncline.train(config := configure("run", DYNAMIC, "data.shuffle=false", "max_steps=1"))
    [line], samples = tiny.step_metrics(config), tiny.read_log(config, "samples")
    rates = dict(stored(config, 1)[["row", "pass_rate"]].tolist())
    assert (rates[0], rates[2]) == (1, 0) and len(rates) == 2 + line["dropped_uniform"]
    assert all(rates[row] == fmean(s["reward"] for s in samples if s["row"] == row) for row in drawn(config))
    assert line["unfiltered/reward"] == line["unfiltered/rewards/right/mean"] == fmean(rates.values())
    assert line["unfiltered/frac_reward_zero_std"] == line["dropped_uniform"] / len(rates)


@pytest.mark.parametrize(
    "overrides",
    [
        [DYNAMIC],
        pytest.param([], marks=pytest.mark.exhaustive),
        pytest.param([AHEAD], marks=pytest.mark.exhaustive),
        pytest.param([AHEAD, DYNAMIC], marks=pytest.mark.exhaustive),
    ],
)
def test_a_run_that_is_stopped_and_resumed_draws_the_same_rows(configure, monkeypatch, overrides):
    def half_done(driver, groups):
        note(driver, groups)
        if driver.budget.step == 5:
            for row in range(len(ROWS)):
                driver.stream.note_pass_rate(row, 1.0)
            raise syncline.InputError("a fault after the batch has changed the rates")

    settings = [RANGE, "max_steps=12", *overrides]
    syncline.train(unbroken := configure("unbroken", *settings))
    assert tiny.step_metrics(unbroken)[-1]["passed_over_rows"] > 4
    config, note = configure("broken", *settings), RolloutDriver._note_pass_rates
    monkeypatch.setenv("RIGHT_TRAP", json.dumps({"steps_done": 2, "signal": "SIGTERM", "pid": os.getpid()}))
    with pytest.raises(SystemExit):
        syncline.train(config)
    monkeypatch.delenv("RIGHT_TRAP")
    with monkeypatch.context() as patch, pytest.raises(syncline.InputError, match="a fault after"):
        patch.setattr(RolloutDriver, "_note_pass_rates", half_done)
        syncline.train(config)
    assert runs.saved_steps(config)[-1] == 5
    syncline.train(config)
    assert tiny.read_log(config, "samples") == tiny.read_log(unbroken, "samples")
    assert tiny.step_metrics(config) == tiny.step_metrics(unbroken)
    assert stored(config, 12).tolist() == stored(unbroken, 12).tolist()


def test_it_starts_from_the_column_and_rows_passed_over_count_towards_epochs(configure):
    rates = [1, "0.5", 0, None, 0.95, 0.9, 0, 0.25]
    rows = [row | {"pass_rate": rate} for row, rate in zip(ROWS, rates, strict=True)]
    settings = [RANGE, "max_steps=null", "epochs=1", "optimizer.schedule=linear"]
    syncline.train(config := configure("run", *settings, rows=rows))
    assert sorted(drawn(config)) == [1, 3, 5, 7]
    first, second = (line["learning_rate"] for line in tiny.step_metrics(config))
    assert second == first / 2  # the schedule spans the two steps that there are
    assert syncline.train(config) == {}
    for rate, message in ((0, "no row of data.train has"), (50, 'line 1: "pass_rate" is 50')):
        with pytest.raises(syncline.InputError, match=message):
            syncline.train(configure("refused", RANGE, rows=[ROWS[0] | {"pass_rate": rate}]))


def test_it_is_refused_where_it_could_not_choose(configure):
    with pytest.raises(syncline.InputError, match="needs a reward that tells right from wrong"):
        syncline.train(configure("run", RANGE, f"rewards=[{tiny.REWARDS}:letters]"))
    with pytest.raises(syncline.InputError, match=r"data\.pass_rate has no effect with algorithm\.name=sft"):
        load_config({"model": "a/b"}, [RANGE, "algorithm.name=sft"])
    with pytest.raises(syncline.InputError, match="all right or all wrong"):
        load_config({"model": "a/b"}, [RANGE, "algorithm={name: ppo, num_generations: 1}"])


def test_the_reward_that_decides_stays_when_its_scores_would_rule_it_out(configure):
    def tests(completions, trainer_state, **_):
        return [0.5 * trainer_state.global_step] * len(completions)

    def tidy(completions, **_):
        return [1] * len(completions)

    syncline.train(config := configure("run", "max_steps=2"), [tests, tidy])
    assert stored(config, 2)["pass_rate"].tolist() == [0] * 4


def test_a_stage_on_other_rows_begins_them_and_resumes(configure):
    syncline.train(first := configure("first", "max_steps=3"))
    start = f"checkpoint.load_from={runs.checkpoint(first, 3)}"
    settings = [
        start,
        DYNAMIC,
        RANGE,
        "max_steps=null",
        "epochs=2",
        "checkpoint.every=1",
        "checkpoint.keep=9",
    ]
    syncline.train(fresh := configure("fresh", *settings, rows=ROWS[::-1]))
    settings.append("checkpoint.load_state=all")
    syncline.train(stage := configure("stage", *settings, rows=ROWS[::-1]))
    assert drawn(stage) == drawn(fresh) and tiny.step_metrics(stage)[0]["step"] == 4
    runs.assert_same_bits(tiny.final_weights(stage), tiny.final_weights(fresh))  # SGD has no state

    # The schedule spans the stage's epochs, however many rows were dropped before a resume.
    syncline.train(config := configure("cosine", *settings, "optimizer.schedule=cosine", rows=ROWS[::-1]))
    unbroken = tiny.step_metrics(config)
    shutil.rmtree(Path(config.output_dir, "final"))
    for step in runs.saved_steps(config)[1:]:
        shutil.rmtree(runs.checkpoint(config, step))
    syncline.train(config)
    assert tiny.step_metrics(config) == unbroken and len(unbroken) > 1


def test_rl_after_sft_on_the_same_rows_begins_them(configure):
    rows = [row | {"completion": "!"} for row in ROWS[:4]]
    config = configure("rl", "max_steps=null", rows=rows)
    shared = config.model_dump(include={"model", "data", "optimizer", "batch_size", "device"})
    sft = load_config(shared, [f"output_dir={config.output_dir}-sft", "algorithm.name=sft"])
    syncline.train(sft)
    syncline.train(
        load_config(config, [f"checkpoint.load_from={runs.checkpoint(sft, 2)}", "checkpoint.load_state=all"])
    )
    assert sorted(drawn(config)) == [0, 1, 2, 3] and [line["step"] for line in tiny.step_metrics(config)] == [
        3,
        4,
    ]
