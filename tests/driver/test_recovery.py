"""A lost rank ends in a finished run or a named error, and leaves no process behind."""

from collections import Counter

import psutil
import pytest
import torch

import syncline
from syncline.errors import RunError
from tests import tiny
from tests.driver import faults
from tests.matrix import case

pytestmark = pytest.mark.usefixtures("no_report")

APART = "driver.mode=disaggregated"
FOUR_RANKS = f"{APART} trainer.dp=2 rollout.dp=2"
# Each rank costs its start, so a fault gets only those that it needs.
LAYOUTS = {
    "trainer killed in a step": "trainer.dp=2 rollout.dp=1",
    "trainer killed in a sync": f"{APART} trainer.dp=2 rollout.dp=1",
    "trainer stopped": APART,
    "sampler killed in a sync": FOUR_RANKS,
    "sampler killed sampling": f"{APART} rollout.dp=2",
    "sampler killed evaluating": APART,
    "sampler stopped in a sync": APART,
}


@pytest.fixture
def config(quick_config, tmp_path):
    common = [
        "optimizer.name=adamw",
        "optimizer.learning_rate=1e-3",
        "checkpoint.every=1",
        "cluster.timeout_s=1",
    ]
    return lambda name, *overrides: quick_config(
        name, *common, f"data.eval={tmp_path}/train.jsonl", *overrides
    )


@pytest.fixture(scope="module")
def calm_runs():
    """The undisturbed run for each trainer.dp, once a test has made it."""
    return {}


def assert_all_ended(seen):
    assert not [pid for pid, _ in seen["trainer"] | seen["sampler"] if psutil.pid_exists(pid)]


@pytest.mark.parametrize(
    ("fault", "layout"),
    [
        *LAYOUTS.items(),
        *(case(fault, FOUR_RANKS, always=False) for fault in faults.FAULTS if LAYOUTS[fault] != FOUR_RANKS),
    ],
)
def test_the_run_finishes_with_the_undisturbed_weights(config, calm_runs, layout, fault, caplog):
    disturbed = config("disturbed", *layout.split())
    trainers, samplers = disturbed.trainer.dp, 2 if "rollout.dp=2" in layout else 1
    if trainers not in calm_runs:
        syncline.train(calm := config("calm", f"trainer.dp={trainers}", "rollout.dp=1"))
        calm_runs[trainers] = calm
    calm, last_rank = calm_runs[trainers], (samplers if fault.startswith("sampler") else trainers) - 1
    seen = faults.train(disturbed, fault)
    assert "error" not in seen
    assert (
        f"rank {last_rank}" in caplog.text
        and "restart 1 of 2" in caplog.text
        and "restart 2" not in caplog.text
    )
    assert tiny.sampled_tokens(disturbed) == tiny.sampled_tokens(calm)
    torch.testing.assert_close(tiny.final_weights(disturbed), tiny.final_weights(calm), rtol=0, atol=0)
    if fault.startswith("sampler"):  # the trainer lived through it, and made no step twice
        assert (len(seen["trainer"]), len(seen["sampler"]), seen["steps"]) == (trainers, 2 * samplers, 3)
    assert_all_ended(seen)


def test_async_trains_each_row_once_though_its_sampler_is_lost(config):
    run = config("run", "driver.mode=async", "max_steps=null", "epochs=3", "batch_size=2")
    seen = faults.train(run, "sampler killed in a sync", times=2)
    assert "error" not in seen and len(seen["sampler"]) == 3
    assert Counter(line["row"] for line in tiny.read_log(run, "samples")) == dict.fromkeys(range(7), 3 * 4)
    assert_all_ended(seen)


@pytest.mark.parametrize("fault", ["trainer killed in a step", "sampler killed in a sync"])
def test_past_max_restarts_the_run_fails_and_names_the_rank(config, fault):
    seen = faults.train(config("run", APART, "cluster.max_restarts=1"), fault, times=9)
    assert type(seen["error"]) is RunError
    assert f"{fault.split()[0]} rank 0" in str(seen["error"]) and "max_restarts=1" in str(seen["error"])
    assert_all_ended(seen)


def test_an_error_in_the_users_code_is_not_retried(config, caplog):
    with pytest.raises(syncline.InputError, match="ZeroDivisionError"):
        syncline.train(config("run", "driver.mode=async", "data.eval=null"), rewards=[lambda **_: 1 / 0])
    assert "restart" not in caplog.text
