"""Each feature in a short run on a GPU, against the same run on the CPU."""

import json
from pathlib import Path

import pytest

import syncline
from syncline.config.load import load_config
from syncline.recipes.sample import sample
from tests import tiny
from tests.models.families import TINY
from tests.runtime import tokens

OFFLINE = Path(__file__).parents[2] / "examples" / "offline"
EXACT, ROUNDED = ("device=cuda", "dtype=float32"), ("device=cuda",)


def assert_same_steps(make):
    """A later step's figures hold only if the earlier updates were the same."""
    cpu, exact, rounded = make("cpu"), make("exact", *EXACT), make("rounded", *ROUNDED)
    for config in (cpu, exact, rounded):
        syncline.train(config)
    if cpu.algorithm.is_online:
        assert tiny.sampled_tokens(exact) == tiny.sampled_tokens(cpu)
    found, expected, coarse = (
        [line["grad_norm"] for line in tiny.step_metrics(each)] for each in (exact, cpu, rounded)
    )
    assert found == pytest.approx(expected, rel=2e-3)
    assert [norm > 0 for norm in coarse] == [norm > 0 for norm in expected]
    assert expected[-1] > 0


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        *(("llama", f"algorithm.loss_type={loss}") for loss in ("cispo", "sapo", "vespo")),
        ("llama", "algorithm.loss_type=luspo algorithm.importance_sampling_level=sequence"),
        ("llama", "algorithm.top_entropy_quantile=0.4 algorithm.entropy_coef=0.01"),
        ("llama", "algorithm.name=ppo algorithm.critic_warmup=1 roles.critic.lora.rank=4"),
        ("llama", "rollout.top_p=0.8 rollout.top_k=30"),
        ("qwen2", "model.add_tokens=[<new>] lora.rank=4 lora.modules_to_save=[lm_head]"),
        ("qwen3_moe", "algorithm.replay_routing=true"),
        ("gpt2", "algorithm.beta=0.1"),
        ("phi", "lora.rank=4"),
    ],
)
def test_rl(run_config, tiny_model, family, keys):
    common = f"model.path={tiny_model(family, **TINY.get(family, {}))}", "optimizer.learning_rate=0.01"
    assert_same_steps(lambda name, *more: run_config(name, *common, *keys.split(), *more))


@pytest.mark.parametrize(
    ("rows", "keys"),
    [
        ("chats", "algorithm.name=sft"),
        ("styles", "algorithm.name=dpo algorithm.loss_type=[ipo,sft,aot]"),
        ("labels", "algorithm.name=kto"),
        ("answers", "algorithm.name=reward_model"),
    ],
)
def test_offline(tiny_model, tmp_path, rows, keys):
    base = {"model": str(tiny_model()), "device": "cpu", "max_steps": 3, "batch_size": 4}
    base |= {"optimizer": tokens.SGD | {"learning_rate": 1e-3}}
    keys = [f"data.train={OFFLINE / f'{rows}-train.jsonl'}", *keys.split()]
    assert_same_steps(lambda name, *more: load_config(base, [f"output_dir={tmp_path / name}", *keys, *more]))


def test_going_on_from_an_adapter(run_config):
    syncline.train(first := run_config("first", "lora.rank=4"))
    adapter = f"lora.adapter={Path(first.output_dir, 'final', 'adapter')}"
    assert_same_steps(lambda name, *more: run_config(name, adapter, *more))


@pytest.mark.parametrize("kind", ["tied", "general with a bias"])
def test_a_loop_of_ones_own_with_added_tokens(tiny_model, kind):
    model = tokens.grown(folder := tokens.model_of(tiny_model, kind))
    tokens.stock_steps(model, 1)
    with syncline.Runtime(tokens.config_of(folder, device="cuda", dtype="float32")) as runtime:
        tokens.step(runtime)
        tokens.assert_gives(runtime.forward(tokens.SAMPLES), model)
        tokens.assert_samples_from(runtime, model)


def test_sample_writes_what_the_cpu_writes(run_config, tmp_path):
    texts = []
    for name, keys in (("cpu", ()), ("gpu", EXACT)):
        sample(run_config("unused", *keys), tmp_path / name, 4)
        lines = (tmp_path / name / "samples.jsonl").read_text().splitlines()
        texts.append([json.loads(line)["completion"] for line in lines])
    assert texts[0] == texts[1] != []
