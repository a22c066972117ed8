"""Whole runs of agents, against stock transformers on the samples that they logged."""

import json
import shutil
import signal
from itertools import groupby
from pathlib import Path

import pytest
import torch
import transformers

import syncline
from syncline.config.load import load_config
from syncline.recipes.sample import sample as sample_rows
from syncline.report.page import write_report
from tests import stock, tiny
from tests.driver import faults
from tests.episodes.agents import kit
from tests.recipes import plain, runs

pytestmark = pytest.mark.usefixtures("no_report", "reused_ranks")


@pytest.fixture(scope="module")
def configure(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("agents")
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in tiny.ROWS))
    base = {
        "model": str(tiny_model(num_hidden_layers=2)),
        "max_steps": 2,
        "batch_size": 2,
        "device": "cpu",
        "data": {"train": str(folder / "rows.jsonl")},
        "episodes": {"agent": f"{kit.__file__}:wandering"},
        "algorithm": {"num_generations": 4},
        "optimizer": {"name": "sgd", "learning_rate": 0.1, "max_grad_norm": None},
        "rollout": {"max_completion_length": 8, "temperature": 0.9},
        "checkpoint": {"every": 1, "keep": 9},
        "log": {"samples_per_step": "all"},
    }
    return lambda name, *overrides: load_config({**base, "output_dir": str(folder / name)}, overrides)


@pytest.fixture(scope="module")
def undisturbed(configure):
    syncline.train(config := configure("undisturbed"))
    return config


def episodes(config):
    found = [
        list(lines) for _, lines in groupby(tiny.read_log(config, "samples"), lambda line: line["episode"])
    ]
    for lines in found:
        assert len({(line["reward"], line["advantage"], line["group"]) for line in lines}) == 1
    return [lines[-1] | {"sequences": lines} for lines in found]


def own(line, name):
    return [value for value, is_own in zip(line[name], line["tool_mask"], strict=True) if is_own]


def has_tokens(episode):
    return any(episode["tool_mask"])


def assert_update(config, model):
    start = stock.weights(stock.load(config.model.path))
    stock.assert_same_update(tiny.final_weights(config), stock.weights(model), start)


def assert_grpo(config):
    """With an episode as one sample, whatever its sequences."""
    model, a = stock.load(config.model.path), config.algorithm
    step = plain.stepper(model, config.optimizer)

    def logprobs(episode):
        return plain.logprobs_and_entropies(model, episode, config.rollout.temperature)[0]

    for batch in plain.chunks(episodes(config), 8):
        rewards = torch.tensor([each["reward"] for each in batch]).view(2, 4)
        advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)
        assert [each["advantage"] for each in batch] == pytest.approx(advantages.flatten().tolist(), abs=1e-5)
        kept = [(each, logprobs(each).detach()) for each in batch if has_tokens(each)]
        for each, old in kept:
            sampled = [value for line in each["sequences"] for value in own(line, "logprobs")]
            assert sampled == pytest.approx(old.tolist(), abs=1e-4)
        for _ in range(a.num_iterations):
            losses = []
            for each, old in kept:
                gap = logprobs(each) - old
                ratio = (
                    gap.mean().expand_as(gap) if a.importance_sampling_level == "sequence" else gap
                ).exp()
                clipped = ratio.clamp(1 - a.epsilon, 1 + a.epsilon)
                losses.append(-torch.min(ratio * each["advantage"], clipped * each["advantage"]))
            step(
                sum(each.mean() for each in losses) / 8 if a.loss_type == "grpo" else torch.cat(losses).mean()
            )
    assert_update(config, model)


def test_an_agent_that_extends_streams_and_rewrites_learns_each_token_once_on_any_layout(configure, tmp_path):
    configs = [configure("one"), configure("split", "trainer.tp=2", "rollout.dp=2")]
    for config in configs:
        seen = tmp_path / Path(config.output_dir).name
        metrics = syncline.train(
            config, dataset=[row | {"seen": str(seen)} for row in tiny.ROWS], agent=kit.rewriting
        )
        assert (metrics["episodes/mean_sequences"], metrics["episodes/mean_turns"]) == (3, 5)
        had = [json.loads(line) for line in seen.read_text().splitlines()]
        learnt = [[own(line, "completion_ids") for line in each["sequences"]] for each in episodes(config)]
        assert sorted(learnt) == sorted([a + b + d, c, e] for a, b, c, d, e in had)
        assert len({str(each) for each in had}) == 16
        assert_grpo(config)
    assert tiny.sampled_tokens(configs[0]) == tiny.sampled_tokens(configs[1])


def test_failed_episodes_count_in_their_groups_and_the_report_shows_each_episode_once(undisturbed, tmp_path):
    found = episodes(undisturbed)
    errors = [each.get("episode_error", "") for each in found]
    assert any("never called" in each for each in errors) and any(
        "ZeroDivisionError" in each for each in errors
    )
    assert all(each["reward"] == 0 for each in found if "episode_error" in each) and len(found) == 16
    assert sum(line["episodes/failed"] for line in tiny.step_metrics(undisturbed)) == sum(map(bool, errors))
    assert_grpo(undisturbed)
    write_report([Path(undisturbed.output_dir)], page := tmp_path / "report.html")
    assert all(
        text in page.read_text() for text in ("ZeroDivisionError", "More.", "Be brief.", "sequence 2 of 2")
    )
    assert page.read_text().count("system:</small> Be brief.") == 4  # once for each group


@pytest.mark.parametrize("level", ["token", "sequence"])
def test_losses_that_weigh_or_clip_a_whole_episode_in_small_micro_batches(configure, level):
    keys = [f"importance_sampling_level={level}", "loss_type=grpo", "num_iterations=2", "epsilon=0.05"]
    syncline.train(
        config := configure(level, *(f"algorithm.{k}" for k in keys), "trainer.micro_batch_tokens=64")
    )
    assert tiny.step_metrics(config)[1]["clip_ratio/region_mean"] > 0
    assert_grpo(config)


def with_tokens(config):
    return [each if has_tokens(each) else each | {"reward": None} for each in episodes(config)]


def test_ppo(configure, tiny_model, tmp_path):
    plain.value_model(tiny_model(num_hidden_layers=2, num_labels=1)).save_pretrained(tmp_path)
    tiny.save_tokenizer(tmp_path)
    keys = ["algorithm.name=ppo", "algorithm.beta=0.1", f"roles.critic.model={tmp_path}"]
    syncline.train(config := configure("ppo", *keys))
    assert_update(config, plain.ppo(config, with_tokens(config))[0])


def test_online_dpo(configure):
    syncline.train(config := configure("dpo", "algorithm.name=online_dpo"))
    assert_update(config, plain.online_dpo(config, with_tokens(config))[0])


def test_rloo_and_a_flow_see_an_episode_as_one_sample(configure):
    def flow(groups, context):
        for group in groups:
            total = sum(sample.reward for sample in group)
            for sample in group:
                sample.advantage = sample.reward - (total - sample.reward) / 3
        samples = [sample for group in groups for sample in group]
        torch.testing.assert_close(
            context.forward(samples), [each.logprobs for each in samples], atol=1e-4, rtol=0
        )
        assert any(each.earlier for each in samples)
        context.step(samples, lambda logprobs, sample: -sample.advantage * logprobs, divisor=len(samples))

    keys = ["max_steps=1", "trainer.micro_batch_tokens=64"]
    syncline.train(own_flow := configure("flow", "algorithm.name=flow", *keys), flow=flow)
    syncline.train(rloo := configure("rloo", "algorithm.name=rloo", "algorithm.beta=0", *keys))
    model = stock.load(rloo.model.path)
    terms = [
        -e["advantage"] * plain.logprobs_and_entropies(model, e, 0.9)[0]
        for e in episodes(rloo)
        if has_tokens(e)
    ]
    plain.stepper(model, rloo.optimizer)(torch.cat(terms).sum() / 8)
    assert_update(rloo, model)
    assert_update(own_flow, model)


def test_a_lost_sampler_changes_nothing(new_ranks, configure, undisturbed, caplog):
    config = configure("lost", "driver.mode=disaggregated")
    assert "error" not in faults.train(config, "sampler killed sampling") and "restart 1 of 2" in caplog.text
    assert tiny.sampled_tokens(config) == tiny.sampled_tokens(undisturbed)
    torch.testing.assert_close(tiny.final_weights(config), tiny.final_weights(undisturbed))


def test_a_resume_trains_on_the_episodes_that_the_checkpoint_holds(configure):
    unbroken, resumed = (configure(name, "driver.mode=one_step_off") for name in ("unbroken", "resumed"))
    syncline.train(unbroken)
    shutil.copytree(
        unbroken.output_dir, resumed.output_dir, ignore=shutil.ignore_patterns("final", "step-*2")
    )
    assert '"earlier": [{' in Path(runs.checkpoint(resumed, 1), "lookahead.jsonl").read_text()
    syncline.train(resumed)
    assert tiny.read_log(resumed, "samples") == tiny.read_log(unbroken, "samples")
    runs.assert_same_bits(tiny.final_weights(resumed), tiny.final_weights(unbroken))

    def mended(base_url, api_key):
        return 10 + len(kit.ask(base_url, api_key, "Hi"))

    changed = configure("changed", "driver.mode=one_step_off")
    shutil.copytree(
        unbroken.output_dir, changed.output_dir, ignore=shutil.ignore_patterns("final", "step-*2")
    )
    syncline.train(changed, agent=mended)
    assert [each["reward"] >= 10 for each in episodes(changed)] == [False] * 8 + [True] * 8


@pytest.mark.parametrize("to_all", [True, pytest.param(False, marks=pytest.mark.exhaustive)])
def test_a_stop_in_the_middle_of_episodes_loses_no_row(configure, tmp_path, to_all):
    """A signal to the run alone leaves the agents running, and it stops waiting for them."""
    gate = tmp_path / "closed"
    (tmp_path / "rows.jsonl").write_text(
        "".join(json.dumps(row | {"gate": str(gate)}) + "\n" for row in tiny.ROWS)
    )
    keys = [f"episodes.agent={kit.__file__}:gated", f"data.train={tmp_path}/rows.jsonl"]
    unbroken, stopped = (configure(name, *keys, f"output_dir={tmp_path / name}") for name in ("a", "b"))
    gate.touch()
    with runs.Command(stopped) as command:
        runs.wait_until(gate.with_suffix(".reached").exists)
        assert command.stop(signal.SIGTERM, to_all) == 128 + signal.SIGTERM
        assert "saved at step 1" in command.output and "Traceback" not in command.output
    gate.unlink()
    for config in (unbroken, stopped):
        syncline.train(config)
    assert tiny.sampled_tokens(stopped) == tiny.sampled_tokens(unbroken)
    runs.assert_same_bits(tiny.final_weights(stopped), tiny.final_weights(unbroken))


def test_rows_are_the_agents_to_read_and_only_their_template_arguments_reach_the_model(configure):
    def agent(base_url, api_key, prompt, tools):
        return len(kit.ask(base_url, api_key, prompt[:2] + tools[0]))

    rows = [{"prompt": "long " * 50, "tools": ["search"], "chat_template_kwargs": {"mood": "Calm"}}] * 2
    config = configure("rows", "data.max_length=60", "max_steps=1")
    config = load_config(config, [f"model.chat_template={json.dumps('{{ mood }}' + tiny.CHAT_TEMPLATE)}"])
    assert syncline.train(config, dataset=rows, agent=agent)["episodes/failed"] == 0
    tokenizer = transformers.AutoTokenizer.from_pretrained(config.model.path)
    for line in tiny.read_log(config, "samples"):
        assert tokenizer.decode(line["prompt_ids"]).startswith("Calm<|im_start|>user\nlosearch<|im_end|>")


def test_a_request_gets_the_system_prompt_and_template_arguments_that_it_lacks(configure):
    def agent(base_url, api_key, prompt):
        return len(kit.ask(base_url, api_key, prompt))

    defaults = ["data.system_prompt=Be brief.", "data.chat_template_kwargs={mood: Calm}"]
    template = f"model.chat_template={json.dumps('{{ mood }}' + tiny.CHAT_TEMPLATE)}"
    config = load_config(configure("defaults", "max_steps=1"), [*defaults, template])
    assert syncline.train(config, dataset=[{"prompt": "Hi"}] * 2, agent=agent)["episodes/failed"] == 0
    tokenizer = transformers.AutoTokenizer.from_pretrained(config.model.path)
    assert {tokenizer.decode(line["prompt_ids"]) for line in tiny.read_log(config, "samples")} == {
        "Calm<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    }


def test_async_with_evaluations_and_a_reward_beside_an_agent_that_gives_none(configure):
    def agent(base_url, api_key, prompt):
        kit.ask(base_url, api_key, kit.ask(base_url, api_key, prompt[-1]["content"]) or "Nothing")

    def every_other(prompts, completions, **_):
        assert all(len(each) == 1 for each in prompts + completions)
        return [index % 2 == 0 for index in range(len(completions))]

    held_out = f"data.eval={configure('a').data.train}", "eval={every: 1, max_completion_length: 3}"
    config = configure("async", "driver.mode=async", *held_out)
    metrics = syncline.train(config, every_other, tiny.ROWS, agent=agent)
    assert metrics["eval/pass@1"] == metrics["eval/reward"] > 0 == metrics["episodes/failed"]
    assert len(episodes(config)) == 16
    assert max(line["completion_tokens"] for line in tiny.read_log(config, "eval_samples")) == 3
    assert max(sum(line["tool_mask"]) for line in tiny.read_log(config, "samples")) == 8


def test_sample_gives_each_sequence_of_the_best_episode_for_sft(configure):
    config = configure("sampled", "rollout.max_completion_length=30")
    sample_rows(config, Path(config.output_dir), 4)
    right = [
        each["sequences"] for each in episodes(config) if each["reward"] >= 1 and "episode_error" not in each
    ]
    expected = []
    for _, found in groupby(right, lambda lines: lines[0]["row"]):
        whole = [lines for lines in found if all(line["finish_reason"] == "stop" for line in lines)]
        expected += max(whole, key=lambda lines: lines[0]["reward"], default=[])
    assert [row["prompt"] + row["completion"] for row in tiny.read_log(config, "best")] == [
        line["prompt_messages"] + line["messages"] for line in expected
    ]
    assert len(expected) > len({line["row"] for line in expected})
