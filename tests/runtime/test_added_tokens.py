"""`model.add_tokens` and `model.eos_token`, against stock transformers."""

import json
import shutil
from functools import partial

import pytest
import torch
import transformers

import syncline
from syncline import InputError, Sample
from syncline.checkpoint.convert import convert
from syncline.checkpoint.source import open_source
from syncline.config.inputs import ModelConfig
from syncline.config.load import load_config
from syncline.models.finding import find_model
from syncline.models.identity import tokenizer_digest
from syncline.runtime.inputs import read_model
from tests import stock, tiny
from tests.command import syncline as command
from tests.recipes.lessons import offline_config, turn
from tests.runtime.loops import policy_gradient
from tests.runtime.tokens import (
    ADDING,
    SAMPLES,
    assert_gives,
    assert_samples_from,
    config_of,
    exhaustive,
    grown,
    model_of,
    step,
    stock_steps,
)

pytestmark = pytest.mark.usefixtures("reused_ranks", "no_report")


@pytest.fixture(scope="module")
def models(tiny_model):
    return partial(model_of, tiny_model)


@pytest.mark.parametrize(
    ("kind", "trainer"),
    [
        ("tied", {"pp": 2}),
        ("untied", {"tp": 2}),
        ("padded", {}),
        ("general with a bias", {}),
        exhaustive("tied", {"tp": 2}),
        exhaustive("untied", {"pp": 2}),
        exhaustive("tied and partly padded", {"dp": 2, "sharding": {"stage": 3}}),
        exhaustive("general and tied", {"dp": 2}),
    ],
)
def test_added_tokens_give_the_update_of_transformers(models, tmp_path, kind, trainer):
    start = stock_steps(model := grown(models(kind)))
    with syncline.Runtime(config_of(models(kind), trainer=trainer, roles={"reference": {}})) as runtime:
        step(runtime)
        step(runtime)
        assert_gives(runtime.forward(SAMPLES, model="reference"), grown(models(kind)))
        assert_samples_from(runtime, model)
        runtime.export(tmp_path)
    stock.assert_same_update(stock.weights(stock.load(tmp_path)), stock.weights(model), start, 1e-3)


def test_a_stage_learns_its_tags_and_the_next_can_name_them_again(models, tmp_path):
    answer = "<think>a</think><|plan|>b"
    rows = [{"prompt": turn("user", "Hi"), "completion": turn("assistant", answer)}]
    rows += [{"prompt": "Go", "completion": "on"}] * 2
    config = offline_config(models("tied"), tmp_path / "run", "sft", *ADDING, "max_steps=1", rows=rows)
    syncline.train(config)
    final, model = tmp_path / "run/final", grown(models("tied"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(final)
    chat = tokenizer.apply_chat_template(turn("user", "Hi"), add_generation_prompt=True)["input_ids"]
    a, b = tokenizer.encode("ab")
    pairs = [
        (chat, [259, a, 260, 261, b, 2]),
        *[(tokenizer.encode("Go"), [*tokenizer.encode("on"), 262])] * 2,
    ]
    loss = -torch.cat([stock.logprobs(model, *each) for each in pairs]).mean().item()
    assert tiny.step_metrics(config)[0]["loss"] == pytest.approx(loss, rel=1e-5)
    assert tokenizer.decode(tokenizer.encode(answer + "<|done|>"), skip_special_tokens=True) == answer
    trained = stock.load(final)
    assert tokenizer.eos_token_id == trained.config.eos_token_id == 262
    assert trained.generation_config.eos_token_id == [262, *tiny.END_TOKENS]

    first, again = read_model(config), read_model(load_config(config, [f"model.path={final}"]))
    assert again.spec.added.new == () and again.end_token_ids == first.end_token_ids >= {2, 262}
    assert (
        tokenizer_digest(first.tokenizer) == tokenizer_digest(again.tokenizer) == tokenizer_digest(tokenizer)
    )
    checkpoint = tmp_path / "run/checkpoints/step-000001"
    convert(checkpoint, tmp_path / "hf", "hf")
    torch.testing.assert_close(stock.weights(stock.load(tmp_path / "hf")), stock.weights(trained))
    with pytest.raises(InputError, match=r"model\.add_tokens was"):
        syncline.train(load_config(config, ['model.add_tokens=["</think>", "<think>", "<|plan|>"]']))


@pytest.mark.parametrize("kind", ["padded", exhaustive("tied")])
def test_load_from_keeps_the_rows_that_it_has_and_starts_the_others(models, tmp_path, kind):
    fewer = {"path": str(models(kind)), "add_tokens": ["<think>"]}
    with syncline.Runtime(config_of("", model=fewer)) as runtime:
        runtime.forward_backward(
            [Sample(prompt_ids=[259], completion_ids=[259], advantage=1)], policy_gradient
        )
        runtime.optim_step()
        runtime.save(tmp_path / "saved")
        runtime.export(tmp_path / "first")
    loading = {"checkpoint": {"load_from": str(tmp_path / "saved"), "load_state": "weights"}}
    with syncline.Runtime(config_of(models(kind), **loading)) as runtime:
        runtime.export(tmp_path / "second")
    before, after = (stock.load(tmp_path / name).lm_head.weight for name in ("first", "second"))
    torch.testing.assert_close(after[:263], torch.cat([before[:260], before[:260].mean(0).expand(3, -1)]))
    for other in ([], ["<a>"]):
        with pytest.raises(InputError, match="has the token '<think>' as id 259"):
            syncline.Runtime(config_of("", model=fewer | {"add_tokens": other}, **loading))


def test_load_from_with_the_optimizer_gives_new_rows_the_mean_moments(models, tmp_path):
    config = config_of(models("tied"), optimizer={"name": "adamw"})
    with syncline.Runtime(config | {"model": str(models("tied"))}) as runtime:
        step(runtime, SAMPLES[:-2])
        runtime.save(tmp_path / "before")
    loading = {"load_from": str(tmp_path / "before"), "load_state": "all"}
    with syncline.Runtime(config | {"checkpoint": loading}) as runtime:
        runtime.save(tmp_path / "after")
    before, after = (
        open_source(tmp_path / name, "flex").tensors["model.embed_tokens.weight@exp_avg_sq"].read()
        for name in ("before", "after")
    )
    expected = torch.cat([before, before.mean(0).expand(4, -1)])
    torch.testing.assert_close(after, expected, rtol=1e-5, atol=0)


def test_other_roles_get_the_tokens_and_resume_with_them(models, tmp_path):
    other = shutil.copytree(models("untied"), tmp_path / "other")
    config = config_of(models("tied"), roles={"reference": {"model": str(other)}, "critic": {}})
    stock_steps(model := grown(models("tied")))
    with syncline.Runtime(config) as runtime:
        assert_gives(runtime.forward(SAMPLES, model="reference"), grown(other))
        step(runtime)
        runtime.save(tmp_path / "saved")
    with syncline.Runtime(config | {"trainer": {"tp": 2}}, resume_from=tmp_path / "saved") as runtime:
        step(runtime)
        assert_gives(runtime.forward(SAMPLES), model)


@pytest.mark.exhaustive
@pytest.mark.parametrize("algorithm", ["dpo", "reward_model"])
def test_check_and_eval_take_added_tokens(models, tmp_path, algorithm):
    rows = [{"prompt": "a<think>", "chosen": "b</think>", "rejected": text} for text in "cde"]
    config = offline_config(models("tied"), tmp_path / "run", algorithm, *ADDING, "max_steps=1", rows=rows)
    assert command("check", config, "trainer.tp=2").status == 0
    loss = syncline.train(config)["eval/loss"]
    scored = command("eval", config, f"model={{path: {tmp_path / 'run/final'}}}", "--json")
    assert json.loads(scored.out.splitlines()[-1])["eval/loss"] == pytest.approx(loss, rel=1e-5)


def test_rewards_see_the_tags_and_sampling_ends_at_the_eos_token(quick_config):
    seen = []
    config = quick_config("run", *ADDING, "max_steps=1", "algorithm.num_generations=200", "rewards=[]")
    syncline.train(config, rewards=[tags])
    for line in tiny.read_log(config, "samples"):
        assert line["reward"] == line["completion_ids"].count(259) and 262 not in line["completion_ids"][:-1]
        seen += line["completion_ids"]
    assert {259, 262} <= set(seen)
    with pytest.raises(InputError, match=r"urls start from the model's files.*model\.add_tokens"):
        syncline.train(
            quick_config("vllm", *ADDING, "rollout.engine=vllm", "rollout.vllm.urls=http://127.0.0.1:1")
        )


def tags(completions, **_):
    return [each[-1]["content"].count("<think>") for each in completions]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"add_tokens": ["<é>"]}, r"model\.add_tokens: '<é>' can't be a token"),
        ({"eos_token": "\n"}, r"model\.eos_token: .* is one token .* already, 'Ċ'.*rollout\.stop"),
    ],
)
def test_a_text_that_cannot_be_a_new_token_is_refused(models, keys, message):
    with pytest.raises(InputError, match=message):
        find_model(ModelConfig(path=str(models("tied")), **keys))
