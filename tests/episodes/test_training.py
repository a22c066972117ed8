"""Whole runs. The random model calls tools because some of its tokens are whole calls."""

import json
import os
import shutil
import time
from pathlib import Path

import pytest
import torch
import transformers

import syncline
from syncline.config.load import load_config
from syncline.data.offline_examples import Demonstrations
from syncline.data.rows import load_rows
from syncline.episodes.runner import EpisodeRunner
from syncline.recipes.commands import evaluate
from syncline.recipes.sample import sample as sample_rows
from syncline.runtime.model import Model
from tests import stock, tiny
from tests.driver import faults
from tests.episodes import kit
from tests.recipes import runs

pytestmark = pytest.mark.usefixtures("no_report", "reused_ranks")
CALLS = [
    *(f'<tool_call>{{"name": "add", "arguments": {{"a": {a}}}}}</tool_call>' for a in range(8)),
    *(f'<tool_call>{" " * spaces}{{"name": "roll"}}</tool_call>' for spaces in range(8)),
    "<tool_call>{</tool_call>",
]
ENVIRONMENT = [f"episodes.environment_factory={kit.__file__}:Counter", f"episodes.tools={kit.__file__}:roll"]


@pytest.fixture(scope="module")
def configure(tmp_path_factory, template):
    folder = tmp_path_factory.mktemp("tools")
    # Qwen's words are tokens, or the prompts would be too long for a quick test.
    words = template("qwen2_5").replace("\\n", "\n").replace('\\"', '"').split("\n")
    tokens = [*CALLS, *(line for line in words if line.startswith(("You ", "For ")))]
    model = tiny.save_model(
        folder / "model", "qwen2", vocab_size=tiny.VOCAB_SIZE + len(tokens), num_hidden_layers=1
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    tokenizer.add_tokens(tokens)
    tokenizer.chat_template = template("qwen2_5")
    tokenizer.save_pretrained(model)
    for name, rows in (("train", tiny.ROWS), ("eval", tiny.ROWS[:2])):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    base = {
        "model": str(model),
        "max_steps": 2,
        "batch_size": 2,
        "device": "cpu",
        "data": {"train": str(folder / "train.jsonl"), "eval": str(folder / "eval.jsonl")},
        "rewards": [f"{kit.__file__}:calls"],
        "episodes": {
            "tools": [f"{kit.__file__}:add", f"{kit.__file__}:roll"],
            "max_tool_calling_iterations": 2,
        },
        "algorithm": {"num_generations": 4},
        "optimizer": {"name": "sgd", "learning_rate": 0.1, "max_grad_norm": None},
        "rollout": {"max_completion_length": 250},
        "checkpoint": {"every": 1, "keep": 9},
        "eval": {"temperature": 1.0, "num_generations": 3},
        "log": {"samples_per_step": "all"},
    }
    return lambda name, *overrides: load_config({**base, "output_dir": str(folder / name)}, overrides)


@pytest.fixture(scope="module")
def plain(configure):
    syncline.train(config := configure("plain"))
    return config


def own(sample, per_token):
    return [value for value, is_own in zip(per_token, sample["tool_mask"], strict=True) if is_own]


def test_an_episodes_tokens_are_computed_once_and_the_trainer_gets_the_caches_memory(configure, monkeypatch):
    computed, update = [], Model.forward_backward

    def noting(model, *arguments):
        computed.append(sum(passes))
        assert not any(model._workers.call(lambda worker: worker.engine._cache))
        return update(model, *arguments)

    def after_the_start_up_checks(runner, requests, submit=EpisodeRunner.submit):
        if requests:
            passes.clear()
        submit(runner, requests)

    monkeypatch.setattr(Model, "forward_backward", noting)
    monkeypatch.setattr(EpisodeRunner, "submit", after_the_start_up_checks)
    config = configure("counted", "max_steps=1", "data.eval=null", "eval={}")
    with stock.counted_tokens() as passes:
        syncline.train(config)
    samples = tiny.read_log(config, "samples")
    assert tiny.step_metrics(config)[0]["episodes/mean_turns"] > 1
    prompts = {tuple(each["prompt_ids"]) for each in samples}
    assert (
        0
        < computed[0]
        <= 1.2 * (sum(map(len, prompts)) + sum(len(each["completion_ids"]) for each in samples))
    )


def test_the_update_is_stock_transformers_on_the_models_own_tokens(plain):
    model, samples = stock.load(plain.model.path), tiny.read_log(plain, "samples")
    start = {name: tensor.clone() for name, tensor in stock.weights(model).items()}
    tokenizer = transformers.AutoTokenizer.from_pretrained(plain.model.path)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for line in tiny.step_metrics(plain):
        batch, terms = [sample for sample in samples if sample["step"] == line["step"]], []
        for sample in batch:
            logprobs = torch.stack(
                own(sample, stock.logprobs(model, sample["prompt_ids"], sample["completion_ids"]))
            )
            assert own(sample, sample["logprobs"]) == pytest.approx(logprobs.tolist(), abs=1e-4)
            terms.append(-sample["advantage"] * logprobs)
            question = tiny.ROWS[sample["row"]]["prompt"]
            asked = tokenizer.apply_chat_template(question, [kit.add, kit.roll], add_generation_prompt=True)
            assert sample["prompt_ids"] == asked["input_ids"]
            assert sample["reward"] == kit.calls([sample["messages"]])[0]
        optimizer.zero_grad()
        torch.cat(terms).mean().backward()
        optimizer.step()
        roles = [message["role"] for sample in batch for message in sample["messages"]]
        assert line["completions/mean_length"] == sum(map(len, terms)) / 8
        assert line["episodes/mean_turns"] == roles.count("assistant") / 8 > 1
        assert line["tools/call_frequency"] >= roles.count("tool") / 8 > 0
    stock.assert_same_update(tiny.final_weights(plain), stock.weights(model), start)


def test_the_eval_command_plays_the_episodes_that_a_run_starts_with(plain):
    metrics = evaluate(plain, 0)
    assert {"step": 0, **metrics} == runs.evaluations(plain)[0]
    assert metrics["eval/tools/call_frequency"] > 0


def test_another_layout_with_functions_from_python_has_the_same_samples(configure, plain):
    config = configure(
        "split", "trainer.tp=2", "rollout.dp=2", "episodes.tools=[]", "episodes.max_concurrency=1"
    )
    syncline.train(config, tools=[kit.add, kit.roll])
    assert tiny.sampled_tokens(config) == tiny.sampled_tokens(plain)
    torch.testing.assert_close(tiny.final_weights(config), tiny.final_weights(plain))


def test_a_lost_sampler_changes_nothing(new_ranks, configure, plain, caplog):
    config = configure("lost", "driver.mode=disaggregated")
    assert "error" not in faults.train(config, "sampler killed sampling")
    assert "restart 1 of 2" in caplog.text
    runs.assert_same_run(config, plain)


def test_a_resume_trains_on_the_episodes_that_the_checkpoint_holds(configure):
    overrides = [
        *ENVIRONMENT,
        "driver.mode=one_step_off",
        "max_steps=3",
        "data.eval=null",
        "episodes.max_concurrency=5",
    ]
    unbroken, resumed = configure("unbroken", *overrides), configure("resumed", *overrides)
    assert syncline.train(unbroken)["rewards/Counter/mean"] > 0
    shutil.copytree(
        unbroken.output_dir, resumed.output_dir, ignore=shutil.ignore_patterns("final", "step-00000[23]")
    )
    assert "Reach" in Path(runs.checkpoint(resumed, 1), "lookahead.jsonl").read_text()
    syncline.train(resumed)
    runs.assert_same_run(resumed, unbroken)


def test_async_trains_on_an_episode_that_a_publish_found_waiting_for_its_environment(configure, tmp_path):
    overrides = ["episodes.tools=[]", "driver.mode=async", "batch_size=1", "data.eval=null", "max_steps=null"]
    config, waiting = configure("async", *overrides, "algorithm.num_generations=2"), tmp_path / "waiting"
    waiting.mkdir()
    first_step = Path(config.output_dir, "checkpoints", "step-000001")

    class Gate:
        def reset(self, is_slow):
            self.is_slow = is_slow

        def get_reply(self, text):
            if self.is_slow:
                (waiting / str(os.getpid())).touch()
            while not (first_step.exists() if self.is_slow else len(list(waiting.iterdir())) == 2):
                time.sleep(0.01)
            return "Go on."

    rows = [{"prompt": "Hi", "is_slow": is_slow} for is_slow in (True, False)]
    syncline.train(
        config, lambda completion_ids: list(map(len, completion_ids)), rows, environment_factory=Gate
    )
    samples = tiny.read_log(config, "samples")
    assert [(sample["step"], sample["row"]) for sample in samples] == [(1, 1), (1, 1), (2, 0), (2, 0)]
    for sample in samples[2:]:
        first_turn = sample["tool_mask"].index(0)
        assert sample["versions"] == [0] * first_turn + [1] * (len(sample["completion_ids"]) - first_turn)
    assert tiny.step_metrics(config)[1]["partial_ratio"] == 1


@pytest.mark.parametrize("name", ["rloo", "ppo", "online_dpo"])
def test_other_algorithms_train_on_the_same_episodes(configure, plain, name):
    size = [] if name != "online_dpo" else ["algorithm.num_generations=2"]
    syncline.train(
        config := configure(name, f"algorithm.name={name}", "max_steps=1", "data.eval=null", *size)
    )
    found = tiny.sampled_tokens(config)
    assert found and all(sample in tiny.sampled_tokens(plain) for sample in found)
    [line] = tiny.step_metrics(config)
    assert line["grad_norm"] > 0 and line["sampling/sampling_logp_difference/max"] < 1e-4


def test_an_offline_algorithm_refuses_tools(tmp_path):
    config = {"model": "m", "algorithm": {"name": "sft"}, "output_dir": str(tmp_path)}
    with pytest.raises(syncline.InputError, match="tools has no effect with algorithm.name=sft"):
        syncline.train(config, tools=[kit.add])
    with pytest.raises(syncline.InputError, match="episodes.tools has no effect"):
        load_config(config, ["episodes.tools=tools.py:add"])


def test_the_best_episodes_of_sample_are_learnt_after_the_prompts_with_their_tools(configure):
    config = configure("sampled")
    sample_rows(config, out := Path(config.output_dir), 4)
    tokenizer = transformers.AutoTokenizer.from_pretrained(config.model.path)
    rows = load_rows(str(out / "best.jsonl"), {}, "data.train")
    examples = Demonstrations(rows, tokenizer, 9999, frozenset([2]), len(tokenizer))
    lines = [line for line in tiny.read_log(config, "samples") if line["reward"] >= 1]
    for index, row in enumerate(rows):
        assert "tool" in [message["role"] for message in row["completion"]]
        assert examples[index].sequences[0].prompt_ids in [line["prompt_ids"] for line in lines]
