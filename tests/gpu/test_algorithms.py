"""The other algorithms and models on a GPU, against the same run on the CPU."""

import json
from pathlib import Path

import pytest

import syncline
from syncline.recipes.check import check
from tests import stock, tiny
from tests.gpu.test_ranks import shared_gpus  # noqa: F401
from tests.recipes.test_flow import reinforce
from tests.runtime.test_reward_models import save_bert, trained  # noqa: F401

GPU = "device=cuda"
NAGGING = Path(stock.__file__).with_name("recipes") / "patchy_reward.py:Nagging"


@pytest.mark.parametrize("name", ["ppo", "rloo", "online_dpo", "flow"])
def test_episodes_with_reward_models(run_config, trained, tmp_path, name):  # noqa: F811
    rewards = [str(trained), str(save_bert(tmp_path / "bert"))]
    common = [f"algorithm.name={name}", f"rewards={json.dumps(rewards)}", "max_steps=2", "batch_size=2"]
    common += [f"episodes.environment_factory={NAGGING}", "rollout.max_completion_length=40"]
    common += ["optimizer.learning_rate=0.003", *([] if name == "flow" else ["algorithm.beta=0.1"])]
    cpu, exact = run_config("cpu", *common), run_config("exact", *common, GPU, "dtype=float32")
    rounded = run_config("rounded", *common, GPU)
    for config in (cpu, exact, rounded):
        syncline.train(config, flow=reinforce if name == "flow" else None)
    assert tiny.sampled_tokens(exact) == tiny.sampled_tokens(cpu)
    start = stock.weights(stock.load(cpu.model.path))
    stock.assert_same_update(tiny.final_weights(exact), tiny.final_weights(cpu), start, 2e-3)
    assert [line["grad_norm"] > 0 for line in tiny.step_metrics(rounded)] == [True, True]


@pytest.mark.parametrize("divergence", ["reverse_kl", "forward_kl", "jsd"])
def test_distillation_beside_a_reward_with_a_replayed_mask(run_config, tiny_model, divergence):
    common = [
        "algorithm.name=distill",
        f"algorithm.divergence={divergence}",
        "rollout.top_k=20",
        "max_steps=2",
    ]
    common += [f"roles.teacher.model={tiny_model('qwen3', hidden_size=36)}", "optimizer.learning_rate=0.01"]
    cpu, exact = run_config("cpu", *common), run_config("exact", *common, GPU, "dtype=float32")
    rounded = run_config("rounded", *common, GPU)
    for config in (cpu, exact, rounded):
        syncline.train(config)
    start = stock.weights(stock.load(cpu.model.path))
    stock.assert_same_update(tiny.final_weights(exact), tiny.final_weights(cpu), start, 2e-3)
    first, expected = (tiny.step_metrics(config)[0]["divergence"] for config in (rounded, cpu))
    assert first == pytest.approx(expected, rel=0.2)


def test_check_compares_ranks_with_one_process(run_config):
    findings = check(run_config("run", GPU, "algorithm.name=ppo", "trainer.tp=2"), None)
    assert all(finding.passed for finding in findings), findings
