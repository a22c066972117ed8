"""The rate of each step, and the steps at which a run evaluates and saves."""

import pytest
import torch
import transformers

import syncline
from syncline.config.trainer import OptimizerConfig
from syncline.trainer.optimizer import learning_rate
from tests import tiny
from tests.recipes.runs import evaluations, saved_steps

pytestmark = pytest.mark.usefixtures("no_report")
PEAK, FLOOR = 3e-3, 5e-4


def stock_rates(schedule, total, ratio, floor, peak=PEAK):
    name, arguments = {
        "constant": ("constant_with_warmup", {}),
        "linear": ("polynomial", {"lr_end": floor, "power": 1.0}) if floor else ("linear", {}),
        "cosine": ("cosine_with_min_lr", {"min_lr": floor}),
    }[schedule]
    settings = transformers.TrainingArguments.__new__(transformers.TrainingArguments)
    settings.warmup_steps = ratio
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=peak)
    scheduler = transformers.get_scheduler(
        name, optimizer, settings.get_warmup_steps(total), total, arguments
    )
    for _ in range(total):
        yield scheduler.get_last_lr()[0]
        optimizer.step()
        scheduler.step()


@pytest.mark.parametrize(
    ("schedule", "floor"),
    [("constant", 0), ("linear", 0), ("linear", FLOOR), ("cosine", 0), ("cosine", FLOOR)],
)
def test_every_rate_is_that_of_transformers(schedule, floor):
    for total, ratio in [(1, 0), (7, 0), (7, 0.03), (30, 0.1), (100, 0.07), (10, 0.5)]:
        config = OptimizerConfig(
            learning_rate=PEAK, schedule=schedule, warmup_ratio=ratio, min_learning_rate=floor
        )
        rates = [learning_rate(config, done, total) for done in range(total)]
        assert rates == pytest.approx(list(stock_rates(schedule, total, ratio, floor)), rel=1e-12)


def test_the_policy_and_the_critic_each_follow_their_own_schedule(quick_config):
    config = quick_config(
        "run",
        "max_steps=5",
        "algorithm={name: ppo, num_generations: 2, vf_coef: 1}",
        f"optimizer={{learning_rate: {PEAK}, schedule: cosine, warmup_ratio: 0.3, min_learning_rate: {FLOOR}}}",
        "roles.critic.optimizer={learning_rate: 0.01, schedule: linear, warmup_ratio: 0.1, min_learning_rate: 0.002}",
    )
    syncline.train(config)
    lines = tiny.read_log(config, "metrics")
    assert [line["learning_rate"] for line in lines] == pytest.approx([*stock_rates("cosine", 5, 0.3, FLOOR)])
    critic = [*stock_rates("linear", 5, 0.1, 0.002, peak=0.01)]
    assert [line["critic/learning_rate"] for line in lines] == pytest.approx(critic)


def test_a_loop_of_ones_own_needs_max_steps_for_a_ratio(tiny_model):
    config = {"model": str(tiny_model(num_hidden_layers=1)), "optimizer": {"warmup_ratio": 0.1}}
    with (
        syncline.Runtime(config) as runtime,
        pytest.raises(syncline.InputError, match="ratio=0.1 needs to know"),
    ):
        runtime.optim_step()


@pytest.mark.parametrize(
    ("override", "fault"),
    [
        ("optimizer={warmup_ratio: 0.1, warmup_steps: 2}", "are both set"),
        ("optimizer.warmup_ratio=10", "warmup_ratio=10 must be"),
        ("optimizer.min_learning_rate=1e-7", "no effect with schedule=constant"),
        ("optimizer={schedule: cosine, min_learning_rate: 0.1}", "above the learning rate, 1e-06"),
        ("checkpoint.every=epochs", 'Did you mean "epoch"'),
    ],
)
def test_settings_that_make_no_sense_are_refused(quick_config, override, fault):
    with pytest.raises(syncline.InputError, match=fault):
        quick_config("run", override)


@pytest.mark.parametrize(
    ("driver", "steps"),
    [
        ("driver.mode=colocated", [3, 5, 7]),
        pytest.param("sync.every=2", [4, 6, 7], marks=pytest.mark.exhaustive),  # both wait for a publish
        pytest.param("driver.mode=one_step_off", [3, 5, 7], marks=pytest.mark.exhaustive),
        pytest.param("driver.mode=async", [3, 5, 7], marks=pytest.mark.exhaustive),
    ],
)
def test_an_epoch_ends_with_the_batch_that_trains_on_its_last_row(project, tmp_path, driver, steps):
    """Of 7 rows, in batches of 3."""
    by_epoch = ["eval.every=epoch", "checkpoint.every=epoch", "max_steps=null", "epochs=3"]
    config = project.train(tmp_path, *by_epoch, driver)
    assert saved_steps(config) == steps
    assert [line["step"] for line in evaluations(config)] == [0, *steps]


@pytest.mark.parametrize("mode", ["one_step_off", pytest.param("colocated", marks=pytest.mark.exhaustive)])
def test_rows_that_are_skipped_ahead_end_no_epoch(project, tmp_path, mode):
    rows = [{"prompt": "Hi" * (99 if row < 4 else 1), "answer": "a"} for row in range(9)]
    keys = ["data={shuffle: false, max_length: 30}", "eval={}", "checkpoint.every=epoch", "batch_size=2"]
    config = project.config(tmp_path, *keys, "max_steps=4", f"driver.mode={mode}")
    syncline.train(config, dataset=rows)
    assert saved_steps(config) == [3, 4]
