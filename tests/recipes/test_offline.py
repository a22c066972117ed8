import json
import math
import shutil
from pathlib import Path

import pytest
import torch
import transformers

import syncline
from syncline.config.load import load_config
from syncline.errors import InputError
from syncline.rollout.engine import Engine
from tests import stock, tiny
from tests.command import syncline as command
from tests.configs import dump_config
from tests.recipes.lessons import PAIRS, offline_config, turn

pytestmark = pytest.mark.usefixtures("reused_ranks")


@pytest.fixture
def make(tiny_model, tmp_path):
    return lambda name, *arguments, **rows: offline_config(
        tiny_model(num_hidden_layers=1), tmp_path / name, *arguments, **rows
    )


@pytest.mark.parametrize("lora", ["null", "{rank: 2}"])
def test_a_resumed_run_is_the_run_that_never_stopped(lora, make, monkeypatch):
    monkeypatch.setattr(Engine, "__init__", lambda *_: pytest.fail("an offline run made a sampler"))
    overrides = [
        "dpo",
        "optimizer={learning_rate: 0.001}",
        "data.shuffle=true",
        "max_steps=4",
        f"lora={lora}",
    ]
    straight, stopped = make("straight", *overrides), make("stopped", *overrides)
    syncline.train(straight)
    syncline.train(load_config(stopped, ["max_steps=2"]))
    syncline.train(stopped)
    assert tiny.step_metrics(stopped) == tiny.step_metrics(straight)
    evaluations = [
        [line for line in tiny.read_log(c, "metrics") if "eval/loss" in line] for c in (straight, stopped)
    ]
    assert evaluations[0] == evaluations[1]
    torch.testing.assert_close(tiny.final_weights(stopped), tiny.final_weights(straight), rtol=0, atol=0)
    # The reference is what the policy was at step 0, whatever training and resuming did since.
    first, last = evaluations[1]
    assert last["eval/loss"] < first["eval/loss"] == pytest.approx(math.log(2), abs=1e-5)
    reference = last["eval/logps/chosen"] - last["eval/rewards/chosen"] / 0.1
    assert reference == pytest.approx(first["eval/logps/chosen"], rel=1e-6)


def test_a_pairs_prompt_is_computed_once(make):
    rows = [{"prompt": "p" * 50, "chosen": "abc", "rejected": "de"}]
    config = make(
        "run",
        "dpo",
        "max_steps=1",
        "batch_size=1",
        "data.eval=null",
        "trainer.micro_batch_tokens=8",
        "trainer.activation_checkpointing=false",
        rows=rows,
    )
    with stock.counted_tokens() as passes:
        syncline.train(config)
    assert passes == [55, 55, 3]  # the reference's, the policy's, and the check of its outputs before a save


@pytest.mark.parametrize("algorithm", ["dpo", "reward_model"])
def test_a_pair_with_too_long_a_prompt_is_skipped_and_counted(algorithm, make):
    rows = [PAIRS[0], {**PAIRS[1], "prompt": turn("user", "x" * 99)}, PAIRS[2]]
    config = make("run", algorithm, "max_steps=null", "data.max_length=60", rows=rows)
    metrics = syncline.train(config)  # it also has fewer rows than a batch
    assert (metrics["step"], metrics["skipped_rows"], metrics["eval/skipped_rows"]) == (1, 1, 1)
    assert math.isfinite(metrics["loss"])
    ended = command("train", make("none", algorithm, "data.max_length=5"))
    assert ended.status == 2 and "data.max_length=5" in ended.err


def test_a_reward_model_loads_as_a_classifier_and_scores_the_same(make):
    config = make("run", "reward_model")
    metrics, final = syncline.train(config), Path(config.output_dir, "final")
    model, report = transformers.AutoModelForSequenceClassification.from_pretrained(
        final, output_loading_info=True
    )
    assert not any(report.values())
    tokenizer = transformers.AutoTokenizer.from_pretrained(final)
    talks = [pair["prompt"] + pair[side] for pair in PAIRS for side in ("chosen", "rejected")]
    scores = model(**tokenizer.apply_chat_template(talks, padding=True, return_tensors="pt")).logits
    assert scores.mean().item() == pytest.approx(metrics["eval/mean_reward"], abs=1e-5)
    ended = command("eval", config, f"model={final}", "--json")
    assert json.loads(ended.out.splitlines()[-1]) == {
        k: v for k, v in metrics.items() if k.startswith("eval/")
    }


def test_a_reward_model_whose_tokenizer_has_no_padding_token_takes_batches(tiny_model, tmp_path):
    base = shutil.copytree(tiny_model(pad_token_id=None), tmp_path / "base")
    transformers.AutoTokenizer.from_pretrained(base, pad_token=None).save_pretrained(base)
    rows = [{"chosen": "a long one", "rejected": "short"}]
    metrics = syncline.train(offline_config(base, tmp_path / "run", "reward_model", "max_steps=1", rows=rows))
    model = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "run/final")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "run/final")
    texts = [text + tokenizer.eos_token for text in rows[0].values()]
    chosen, rejected = model(**tokenizer(texts, padding=True, return_tensors="pt")).logits
    assert (chosen - rejected).item() == pytest.approx(metrics["eval/margin"], abs=1e-5)


@pytest.mark.parametrize(
    ("family", "algorithm", "overrides"),
    [
        (
            "qwen3",
            "sft",
            "trainer={dp: 2, sharding: {stage: 2}, activation_checkpointing: true}|lora={target_modules: [v_proj]}",
        ),
        ("phi3", "dpo", "trainer={tp: 3}|lora={}"),
        ("llama", "reward_model", "trainer={dp: 2, pp: 2}|lora={rank: 1}"),
    ],
)
def test_check_and_plan(family, algorithm, overrides, tiny_model, tmp_path):
    config = offline_config(tiny_model(family), tmp_path / "run", algorithm, *overrides.split("|"))
    ended = command("check", config, "--layers=3")
    assert ended.status == 0 and "ok      gradient" in ended.out, ended
    ended = command("plan", config, "--json")
    plan = json.loads(ended.out.splitlines()[-1])
    assert (len(plan["ranks"]), plan["sync_bytes"]) == (config.trainer.ranks, 0)
    assert "sampler " not in ended.out


def test_a_step_that_is_not_finite_changes_nothing(make, caplog):
    config = make("run", "sft", "optimizer.learning_rate=1e30", "data.eval=null")
    ended = command("train", config)
    assert ended.status == 1 and "Lower the learning rate" in ended.err
    assert "did not change after step 1: the gradient was not finite. Lower the" in caplog.text
    assert all(math.isfinite(line["grad_norm"]) for line in tiny.step_metrics(config))


@pytest.mark.parametrize(
    "override",
    [
        "rewards=[exact_match]",
        "rollout.top_k=3",
        "driver.mode=async",
        "sync.validate=false",
        "algorithm.beta=0.2",
        "algorithm.num_generations=4",
        "eval.temperature=1",
        "log.samples_per_step=all",
    ],
)
def test_keys_without_effect_are_refused(override, make):
    with pytest.raises(InputError, match=f"{override.split('=')[0]} has no effect with algorithm.name=sft"):
        make("run", "sft", override)


def test_rewards_from_python_are_refused(make):
    with pytest.raises(InputError, match="rewards has no effect"):
        syncline.train(make("run", "sft"), rewards=[len])


@pytest.mark.parametrize(
    ("name", "rate", "beta"), [("sft", 2e-5, 0), ("dpo", 1e-6, 0.1), ("reward_model", 1e-4, 0)]
)
def test_defaults_follow_the_algorithm_and_survive_a_dump(name, rate, beta, tmp_path):
    config = load_config({"model": "a/b", "algorithm": {"name": name}, "lora": {"target_modules": "q_proj"}})
    assert (config.algorithm.learning_rate, config.algorithm.beta) == (rate, beta)
    (tmp_path / "config.yaml").write_text(dump_config(config))
    assert load_config(tmp_path / "config.yaml") == config


def test_dpos_eval_measures_loaded_weights_against_the_model(make):
    config = make("run", "dpo")
    metrics = syncline.train(config)
    ended = command("eval", config, f"checkpoint.load_from={config.output_dir}/final", "--json")
    assert json.loads(ended.out.splitlines()[-1])["eval/loss"] == pytest.approx(
        metrics["eval/loss"], rel=1e-5
    )
    assert command("eval", config, "--show=2").status == 2


def test_a_long_text_is_all_learnt_and_counted_across_a_resume(make):
    rows = [{"text": "x" * 99}, {"text": "ab"}, {"text": "cd", "label": False}]
    for steps in (1, 2):
        config = make("run", "sft", f"max_steps={steps}", "batch_size=2", "data.max_length=16", rows=rows)
        metrics = syncline.train(config)
    assert (metrics["scored_tokens"], metrics["split_rows"], metrics["skipped_rows"]) == (101, 2, 1)
    assert (metrics["eval/scored_tokens"], metrics["eval/split_rows"]) == (101, 1)


def test_dpo_sums_the_assistant_s_turns_of_a_side_over_its_sequences(make, tmp_path):
    template = tiny.CHAT_TEMPLATE.replace("m.content", "m.content if loop.last else m.content.split('~')[-1]")
    chosen = (
        turn("assistant", "r~b")
        + turn("tool", "c")
        + turn("assistant", "d")
        + turn("user", "e")
        + turn("assistant", "f")
    )
    row = {"prompt": turn("user", "a"), "chosen": chosen, "rejected": turn("assistant", "g")}
    (tmp_path / "template.jinja").write_text(template)
    overrides = [f"model.chat_template={tmp_path / 'template.jinja'}", "max_steps=1", "batch_size=1"]
    config = make("run", "dpo", *overrides, rows=[row])
    metrics = syncline.train(config)
    model = transformers.AutoModelForCausalLM.from_pretrained(config.model.path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(config.model.path)
    tokenizer.chat_template, expected = template, 0.0
    for at in (0, 2, 4):
        asked = tokenizer.apply_chat_template(row["prompt"] + chosen[:at], add_generation_prompt=True)[
            "input_ids"
        ]
        said = tokenizer.encode(chosen[at]["content"] + "<|im_end|>\n")
        logprobs = model(torch.tensor([asked + said])).logits[0, len(asked) - 1 : -1].log_softmax(-1)
        expected += logprobs[range(len(said)), said].sum().item()
    assert metrics["logps/chosen"] == pytest.approx(expected, rel=1e-5)
    assert metrics["loss"] == pytest.approx(math.log(2), abs=1e-5)
