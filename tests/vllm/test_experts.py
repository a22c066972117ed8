"""Mixtures of experts, on servers that keep them as they were loaded."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch

import syncline
from syncline.errors import InputError, RunError
from syncline.recipes.plan import make_plan
from syncline.vllm.launch import serve_command
from syncline.vllm.support import require_support
from tests import stock, tiny
from tests.runtime.tokens import exhaustive
from tests.vllm.settings import settings_of

pytestmark = pytest.mark.usefixtures("no_report", "reused_ranks")

SIZES = {"num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 20, "num_experts_per_tok": 2}
OWN = {
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 6, "mlp_only_layers": [0]},
    "mixtral": {"num_local_experts": 4},
}


@pytest.fixture
def model(tiny_model, request):
    family = getattr(request, "param", "qwen3_moe")
    return tiny_model(family, **SIZES, **OWN[family])


@pytest.mark.parametrize(
    ("model", "keys"),
    [
        ("qwen3_moe", ""),
        exhaustive("mixtral", "lora.rank=2"),
        exhaustive("mixtral", "trainer.dp=2 trainer.ep=2 trainer.tp=2"),
        exhaustive("qwen3_moe", "trainer.dp=2 trainer.ep=2 lora.rank=2"),
    ],
    indirect=["model"],
)
def test_a_server_holds_the_trained_experts(config, serve, keys):
    mock = serve(tp=2, moe_backend="triton")
    syncline.train(run := config("run", [mock], *keys.split()))
    assert all(0 < line["sampling/sampling_logp_difference/max"] < 1e-4 for line in tiny.step_metrics(run))
    final = stock.load(Path(run.output_dir, "final"))
    torch.testing.assert_close(mock.model.state_dict(), final.state_dict(), rtol=0, atol=0)


def test_one_wrong_element_of_one_expert_is_caught(config, serve):
    mock = serve(tp=2, moe_backend="triton")
    weight = mock.model.model.layers[1].mlp.experts.gate_up_proj
    mock.faults["/weight_checker"] = [lambda: weight.data[2, -1, 0].neg_() is None or None]
    with pytest.raises(RunError, match="tp1:model.layers.1.mlp.experts.routed_experts.w13_weight. .* 1 of"):
        syncline.train(config("run", [mock]))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "moe_backend=auto, which may repack .* --moe-backend triton"),
        ({"moe_backend": "triton", "expert_parallel": True}, "without --enable-expert-parallel"),
    ],
)
def test_a_server_that_holds_them_otherwise_is_refused(config, serve, settings, message):
    with pytest.raises(InputError, match=message):
        syncline.train(config("run", [serve(**settings)]))


@pytest.mark.parametrize("command", [syncline.train, make_plan])
def test_a_cpu_build_is_refused(config, command):
    with pytest.raises(InputError, match="On a CPU, .* experts: vLLM packs them .* first load only"):
        command(config("run", []))


def test_the_runs_own_servers_keep_them_plain_and_split_them_evenly(config, program):
    settings = replace(settings_of(config("run", [], program.key, "rollout.tp=4")), device_type="cuda")
    assert "--moe-backend triton" in " ".join(serve_command(settings, Path("socket")))
    with pytest.raises(InputError, match=r"use one of 1, 2\."):
        require_support(settings)
