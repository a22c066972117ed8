"""Whole runs in one process, judged by the files they write."""

import logging
import shutil
from collections import Counter
from functools import partial
from pathlib import Path

import pytest
import torch
import transformers

import syncline
from syncline.config.load import load_config
from tests import stock, tiny
from tests.recipes.runs import column, train
from tests.recipes.trl_runs import trained_on_samples

pytestmark = pytest.mark.usefixtures("no_report")

ADAMW = "optimizer.name=adamw optimizer.learning_rate=0.003 optimizer.eps=1e-4"


@pytest.fixture(scope="module")
def tiny_model(tiny_model):
    return partial(tiny_model, num_hidden_layers=2)


def assert_replays(config):
    samples = tiny.read_log(config, "samples")
    model, steps = stock.replay(config, samples)
    start = stock.weights(stock.load(config.model.path))
    stock.assert_same_update(tiny.final_weights(config), stock.weights(model), start)
    assert column(config, "step") == list(range(1, config.max_steps + 1))
    assert column(config, "loss") == pytest.approx([loss for loss, _ in steps], abs=1e-5)
    assert column(config, "grad_norm") == pytest.approx([norm for _, norm in steps], rel=1e-4)
    assert max(column(config, "sampling/sampling_logp_difference/max")) < 1e-4
    for sample in samples:
        assert sample["advantage"] == pytest.approx(sample["own_advantage"], abs=1e-9)
        assert sample["logprobs"] == pytest.approx(sample["old"].tolist(), abs=1e-4)


def marked(*marks):
    return [{**row, "mark": mark} for row, mark in zip(tiny.ROWS, marks, strict=False)]


def by_mark(**scores):
    """A reward that gives rows of some marks a fixed list of scores, and others scores that differ."""
    return lambda completion_ids, mark, **_: [
        scores[m][i % 4] if m in scores else sum(ids) % 11 / 11
        for i, (ids, m) in enumerate(zip(completion_ids, mark, strict=True))
    ]


@pytest.mark.parametrize(
    "overrides",
    [
        "",
        "rollout.temperature=0.7 rollout.top_k=20 algorithm.replay_sampling_mask=false trainer.micro_batch_tokens=80",
        "algorithm.loss_type=grpo algorithm.scale_rewards=batch algorithm.mask_truncated_completions=true",
        "algorithm.loss_type=dr_grpo algorithm.scale_rewards=none optimizer.learning_rate=2",
        "algorithm.beta=0.3 algorithm.mask_truncated_completions=true rollout.temperature=0.7",
        "algorithm.num_minibatches=3 algorithm.beta=0.1 optimizer.learning_rate=0.03 max_steps=6",
        f"{ADAMW} optimizer.max_grad_norm=0.5 optimizer.weight_decay=0.5 optimizer.betas=[0.8,0.9]",
    ],
)
def test_steps_give_the_weights_that_stock_transformers_gives(run_config, overrides):
    assert_replays(train(run_config("run", *overrides.split())))


def test_reused_batches_are_clipped_and_max_steps_ends_a_batch_early(run_config):
    keys = "num_minibatches=2 num_iterations=2 epsilon=0.05 epsilon_high=0.1"
    config = train(
        run_config(
            "run",
            "max_steps=7",
            "optimizer.learning_rate=0.03",
            *(f"algorithm.{key}" for key in keys.split()),
        )
    )
    assert_replays(config)
    assert max(column(config, "clip_ratio/low_mean")) > 0 < max(column(config, "clip_ratio/high_mean"))
    versions = {(s["step"], version) for s in tiny.read_log(config, "samples") for version in s["versions"]}
    assert versions == {(1, 0), (2, 0), (5, 1), (6, 1)}


@pytest.mark.filterwarnings("ignore")
def test_trl_makes_the_same_steps_from_the_same_samples(run_config):
    config = train(
        run_config("run", "algorithm.beta=0.3", "rollout.temperature=0.7", "optimizer.max_grad_norm=1")
    )
    trainer = trained_on_samples(config, num_generations=4, beta=0.3)
    start = stock.weights(stock.load(config.model.path))
    stock.assert_same_update(tiny.final_weights(config), stock.weights(trainer.model), start)
    for name in ["loss", "grad_norm", "kl", "entropy", "reward", "reward_std", "completions/mean_length"]:
        theirs = [line[name] for line in trainer.state.log_history[:3]]
        assert column(config, name) == pytest.approx(theirs, rel=1e-3, abs=1e-4), name


def test_zero_advantage_samples_cost_no_forward_and_stay_in_the_denominator(run_config):
    config = run_config("run", "max_steps=1", "sync.validate=false")
    with stock.counted_tokens() as passes:
        syncline.train(config, rewards=[by_mark(flat=[0.35] * 4)], dataset=marked("flat", "mixed", "flat"))
    samples = tiny.read_log(config, "samples")
    useful = [sample for sample in samples if sample["advantage"]]
    assert {sample["row"] for sample in useful} == {1}

    def prefixes(samples):
        sequences = [sample["prompt_ids"] + sample["completion_ids"] for sample in samples]
        return len({tuple(ids[:stop]) for ids in sequences for stop in range(1, len(ids))})

    *sampling, update, check_before_saving = passes
    assert (update, check_before_saving) == (prefixes(useful), 3)
    assert sum(sampling) < prefixes(samples) + 3 * 8  # the sampler's, which shares whole pages of 8
    assert_replays(config)


def test_a_batch_of_zero_advantages_is_a_step_in_which_momentum_goes_on(run_config):
    config = run_config("run", "batch_size=1", "data.shuffle=false", *ADAMW.split())
    rewards = [by_mark(flat=[1] * 4, gaps=[1, None, 0, None])]
    syncline.train(config, rewards=rewards, dataset=marked("mixed", "flat", "gaps"))
    assert column(config, "frac_reward_zero_std") == [0, 1, 0]
    assert column(config, "grad_norm")[1] == 0
    model, _ = stock.replay(config, tiny.read_log(config, "samples"))
    start = stock.weights(stock.load(config.model.path))
    stock.assert_same_update(tiny.final_weights(config), stock.weights(model), start)


IDLE = [([None] * 4, "no reward function gave"), ([1e30, 0, 0, 0], "not finite")]


@pytest.fixture
def any_score(monkeypatch):
    """Lets a reward overflow the gradient."""
    monkeypatch.setattr("syncline.rewards.scorer.MAX_SCORE", 1e30)


@pytest.mark.parametrize(("scores", "reason"), IDLE)
def test_batches_of_0_1_1_1_steps_spend_a_budget_of_3(run_config, any_score, caplog, scores, reason):
    config = run_config(
        "run", "batch_size=1", "data.shuffle=false", "algorithm.scale_rewards=none", *ADAMW.split()
    )
    with caplog.at_level(logging.WARNING):
        syncline.train(config, rewards=[by_mark(idle=scores)], dataset=marked("idle", *["mixed"] * 6))
    assert reason in caplog.text
    seen = {(s["step"], s["row"], s["versions"][0]) for s in tiny.read_log(config, "samples")}
    assert seen == {(1, 1, 0), (2, 2, 1), (3, 3, 2)}
    assert_replays(config)  # Adam's bias correction would show a fourth step


@pytest.mark.parametrize(("scores", "reason"), IDLE)
def test_a_long_row_of_idle_batches_stops_the_run_with_the_reason(run_config, any_score, scores, reason):
    config = run_config(
        "run", "batch_size=1", "algorithm.scale_rewards=none", "rollout.max_completion_length=2"
    )
    with pytest.raises(syncline.RunError, match=f"in a row made no optimizer step.*{reason}"):
        syncline.train(config, rewards=[by_mark(idle=scores)], dataset=marked("idle"))
    assert not Path(config.output_dir, "final").exists()


def test_with_every_completion_masked_nothing_changes_and_nothing_is_nan(run_config, tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model(), tmp_path / "model")
    (folder / "generation_config.json").unlink()  # which leaves one end token
    overrides = "max_steps=1 algorithm.mask_truncated_completions=true rollout.max_completion_length=1"
    config = train(run_config("run", f"model={folder}", *overrides.split()))
    assert column(config, "completions/clipped_ratio") == [1]
    assert column(config, "loss") == column(config, "grad_norm") == [0]
    start = stock.weights(stock.load(config.model.path))
    torch.testing.assert_close(tiny.final_weights(config), start, rtol=0, atol=0)


def test_epochs_draw_every_row_once_each_and_end_with_a_short_batch(run_config):
    config = train(run_config("run", "max_steps=null", "epochs=2", "rollout.max_completion_length=2"))
    samples = tiny.read_log(config, "samples")
    assert Counter(sample["step"] for sample in samples) == {1: 12, 2: 12, 3: 12, 4: 12, 5: 8}
    rows = list({sample["group"]: sample["row"] for sample in samples}.values())
    assert sorted(rows[:7]) == sorted(rows[7:]) == list(range(7))
    assert rows[:7] != rows[7:]


def test_a_schedule_over_a_fraction_of_an_epoch_spans_the_steps_that_happen(run_config):
    overrides = (
        "max_steps=null epochs=0.56 batch_size=7 optimizer.schedule=linear rollout.max_completion_length=1"
    )
    # 0.56 * 25 > 14 in floats.
    config = train(run_config("run", *overrides.split()), dataset=[{"prompt": "a"}] * 25)
    assert column(config, "learning_rate") == pytest.approx([0.1, 0.05])


@pytest.mark.parametrize(("overrides", "groups"), [("max_steps=2", 6), ("max_steps=null epochs=1", 2)])
def test_fewer_rows_than_a_batch_are_trained_on(run_config, overrides, groups):
    config = train(run_config("run", *overrides.split()), dataset=tiny.ROWS[:2])
    samples = tiny.read_log(config, "samples")
    assert len({sample["group"] for sample in samples}) == groups
    # A row drawn twice differs.
    assert len({str(sample["completion_ids"]) for sample in samples}) > 3 * groups


def test_a_row_with_no_room_to_answer_is_skipped_and_no_prompt_is_cut(run_config):
    rows = [{"prompt": "a" * length} for length in (5, 20, 18)]
    config = train(run_config("run", "max_steps=null", "epochs=1", "data.max_length=20"), dataset=rows)
    samples = tiny.read_log(config, "samples")
    assert {(sample["row"], len(sample["prompt_ids"])) for sample in samples} == {(0, 5), (2, 18)}
    assert max(len(sample["completion_ids"]) for sample in samples if sample["row"] == 2) == 2
    assert column(config, "skipped_rows") == [1]


@pytest.mark.parametrize("schedule", ["constant", "linear", "cosine"])
def test_schedules_are_those_of_transformers(run_config, schedule):
    overrides = "max_steps=6 batch_size=1 optimizer.warmup_steps=2 rollout.max_completion_length=1"
    config = train(run_config("run", f"optimizer.schedule={schedule}", *overrides.split()))
    optimizer = torch.optim.SGD([torch.zeros(1)], 0.1)
    theirs = transformers.get_scheduler(schedule.replace("constant", "constant_with_warmup"), optimizer, 2, 6)
    assert column(config, "learning_rate") == pytest.approx([0.1 * theirs.lr_lambdas[0](i) for i in range(6)])


@pytest.mark.parametrize(("family", "dtype"), [("llama", "float32"), ("qwen2", "bfloat16")])
def test_final_loads_in_stock_transformers(run_config, tiny_model, family, dtype):
    config = train(run_config("run", f"model={tiny_model(family)}", "max_steps=1", f"export.dtype={dtype}"))
    final = Path(config.output_dir, "final")
    model, faults = transformers.AutoModelForCausalLM.from_pretrained(final, output_loading_info=True)
    assert not any(faults.values())
    assert model.dtype == getattr(torch, dtype)
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == (family == "llama")
    assert model.generation_config.eos_token_id == tiny.END_TOKENS
    torch.testing.assert_close(stock.weights(model), tiny.final_weights(config), rtol=0, atol=0)
    sample, tokenizer = tiny.read_log(config, "samples")[0], transformers.AutoTokenizer.from_pretrained(final)
    prompt = tokenizer.apply_chat_template(tiny.ROWS[sample["row"]]["prompt"], add_generation_prompt=True)
    assert prompt["input_ids"] == sample["prompt_ids"]
    written = [token for token in sample["completion_ids"] if token not in tiny.END_TOKENS]
    assert tokenizer.decode(written) == sample["completion"]
    assert load_config(Path(config.output_dir, "config.yaml")) == config


def test_evaluations_come_first_last_and_when_due_and_leave_training_alone(run_config, tmp_path):
    overrides = f"data.eval={tmp_path / 'train.jsonl'} eval.every=2 eval.temperature=1 eval.num_generations=4"
    rewards = [lambda completions, **_: [float(i % 4 == 0) for i in range(len(completions))]]
    config, plain = run_config("run", *overrides.split()), run_config("plain")
    latest = syncline.train(config, rewards=rewards)
    lines = tiny.read_log(config, "metrics")
    assert [(line["step"], "loss" in line) for line in lines] == [
        (0, False),
        (1, True),
        (2, True),
        (2, False),
        (3, True),
        (3, False),
    ]
    assert [lines[-1][f"eval/pass@{k}"] for k in (1, 2, 4)] == pytest.approx([0.25, 0.5, 1])
    assert latest["eval/reward"] == lines[-1]["eval/reward"] == 0.25
    assert tiny.sampled_tokens(train(plain, rewards=rewards)) == tiny.sampled_tokens(config)


def test_keep_best_by_accuracy_takes_a_reward_with_partial_credit(run_config, tmp_path):
    overrides = f"data.eval={tmp_path / 'train.jsonl'} eval.temperature=1 eval.num_generations=4 max_steps=1"
    config = run_config("run", *overrides.split(), "checkpoint.keep_best=eval/pass@1")
    assert (
        syncline.train(config, rewards=[lambda completions: [i / 2 for i in range(len(completions))]])[
            "eval/pass@1"
        ]
        == 0.5
    )


def test_the_seed_changes_the_samples_and_the_log_keeps_as_many_as_asked(run_config):
    overrides = ["max_steps=1", "data.shuffle=false", "log.samples_per_step=5"]
    a, b = (tiny.sampled_tokens(train(run_config(f"run{s}", f"seed={s}", *overrides))) for s in (0, 1))
    assert len(a) == len(b) == 5
    assert a != b
