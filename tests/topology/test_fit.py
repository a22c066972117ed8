"""Verdicts and layouts for real models' sizes, against sums worked by hand."""

import json
import shlex

import pytest

from syncline.config.load import load_config
from syncline.errors import InputError
from syncline.recipes.plan import make_plan
from syncline.runtime.hardware import card_bytes
from syncline.runtime.inputs import read_model
from syncline.runtime.role_models import find_models
from syncline.topology.advice import advice
from syncline.topology.resolve import resolve_topology
from syncline.topology.topology import Hardware
from tests.command import syncline
from tests.manual import ROOT

GIB, PARAMETERS = 2**30, 8_190_735_360
SFT, GRPO = "algorithm.name=sft data.max_length=16384", "rollout.max_completion_length=16384"


@pytest.fixture
def qwen(config_only, tmp_path):
    base = {"model": str(config_only["Qwen/Qwen3-8B"]), "output_dir": str(tmp_path / "run")}
    return lambda keys: load_config(base, keys.split())


def plan(config, *arguments):
    ended = syncline("plan", config, "--json", *arguments)
    assert ended.status == 0, ended.err
    *_, verdict, figures = ended.out.splitlines()
    return json.loads(figures), verdict


def resolved(config, gpu_gib=80):
    return resolve_topology(config, find_models(config, []), Hardware(gpu_gib * GIB))


def on(monkeypatch, hardware):
    monkeypatch.setattr("syncline.runtime.inputs.find_hardware", lambda *_: hardware)


@pytest.mark.parametrize("keys", [SFT, GRPO])
def test_qwen3_8b_at_16k_tokens_does_not_fit_one_gpu_and_gets_a_layout_for_eight(qwen, keys):
    for arguments in (["device=cuda"], ["--gpu-gb", "80"], ["--gpus", "1"]):
        alone, verdict = plan(qwen(keys), *arguments)
        assert (alone["fits"], alone["overrides"], alone["parameters"]) == (False, [], PARAMETERS)
        assert verdict.startswith("Verdict: it does not fit")
        assert alone["ranks"][0]["peak"] > 16 * PARAMETERS
    picked, verdict = plan(qwen(keys), "--gpus", "8")
    assert picked["fits"]
    assert verdict.startswith("Verdict: it fits on 8 GPUs")
    assert shlex.split(verdict.partition("Use: ")[2]) == picked["overrides"]
    again, _ = plan(qwen(keys), *picked["overrides"])
    assert (again["fits"], again["ranks"]) == (True, picked["ranks"])
    assert len(again["ranks"]) == 8
    assert max(rank["peak"] for rank in again["ranks"]) < 80e9


@pytest.mark.parametrize("keys", [GRPO, f"{SFT} trainer.micro_batch_tokens=16384"])
def test_auto_checkpointing_is_planned_as_the_run_would_do_it(qwen, keys):
    config = qwen(f"{keys} device=cuda trainer.dp=8 trainer.sharding.stage=3")
    auto, on, off = (
        make_plan(load_config(config, [f"trainer.activation_checkpointing={each}"]))
        for each in ("auto", "true", "false")
    )
    assert (auto.fits, on.fits, off.fits) == (True, True, False)
    # For a token in a layer: 4 residual streams, Q and K before and after their norms, V, attention's output, the MLP.
    inputs, layer = 16384 * 36 * 4096 * 2, 16384 * (4 * 4096 + 3 * 4096 + 3 * 1024 + 3 * 12288) * 2
    assert inputs + layer < auto.ranks[0].activations < inputs + 2 * layer
    assert off.ranks[0].activations == pytest.approx(36 * layer, rel=0.07)


def test_cp_shares_out_activations_and_multiplies_the_budget(qwen):
    whole, split = (
        make_plan(
            qwen(f"{SFT} device=cuda trainer.sharding.stage=3 trainer.activation_checkpointing=true {keys}")
        )
        for keys in ("trainer.dp=8", "trainer.dp=2 trainer.cp=4 batch_size=2")
    )
    assert 0.25 < split.ranks[0].activations / whole.ranks[0].activations < 0.35
    assert split.topology.roles["policy"].token_budget == 4 * whole.topology.roles["policy"].token_budget


def test_the_kv_cache_takes_what_a_batch_needs_and_must_hold_one_sample(qwen):
    keys, token_bytes = f"{GRPO} device=cuda trainer.dp=8", 36 * 8 * 128 * 2 * 2
    assert make_plan(qwen(keys)).ranks[0].kv_cache == pytest.approx((256 + 8 * 16384) * token_bytes, rel=0.1)
    full = make_plan(qwen(f"{keys} batch_size=256"))
    assert full.fits
    assert full.ranks[0].kv_cache < 80 * GIB - (12 / 8 + 2) * PARAMETERS
    small, verdict = plan(qwen(f"{keys} rollout.kv_cache_mb=2000"))
    assert not small["fits"]
    assert "Raise rollout.kv_cache_mb" in verdict


@pytest.mark.parametrize(
    ("keys", "gpus", "kept", "ranks"),
    [
        (f"{GRPO} trainer.tp=2 rollout.tp=4", 8, ("trainer.tp", "rollout.tp"), 8),
        (f"{GRPO} trainer.tp=2", 7, ("trainer.tp",), 6),
        (f"{SFT} trainer.dp=64 trainer.sharding.stage=3", 8, ("trainer.sharding",), 8),
        (f"{SFT} trainer.dp=8 trainer.sharding.stage=0", 8, (), 8),
        (f"{GRPO} driver.mode=async", 8, ("driver",), 8),
        (f"{GRPO} rollout.engine=vllm", 8, ("rollout.engine",), 8),
        (f"{GRPO} algorithm.name=ppo algorithm.beta=0.1 roles.critic.trainer.dp=32", 8, (), 8),
        (f"{SFT} lora={{}}", 1, ("lora",), 1),
    ],
)
def test_a_picked_layout_fits_and_keeps_what_it_can(qwen, keys, gpus, kept, ranks):
    picked = make_plan(qwen(keys), gpus)
    again = make_plan(load_config(qwen(keys), picked.overrides))
    assert (picked.fits, again.fits, len(again.ranks)) == (True, True, ranks)
    assert not [each for each in picked.overrides if each.startswith(kept)]


def test_a_mode_that_needs_more_gpus_and_a_size_that_is_none(qwen):
    planned, verdict = plan(qwen("driver.mode=async lora={}"), "--gpus", "1")
    assert not planned["fits"]
    assert "driver.mode take 2" in verdict
    assert syncline("plan", qwen(""), "--gpu-gb", "0").status == 2


@pytest.mark.parametrize(("name", "gpus"), [("qwen3-8b", 8), ("qwen3-30b-a3b", 32)])
def test_the_ready_configs_fit_with_room_to_spare(config_only, name, gpus):
    config = load_config(ROOT / f"examples/gpu/{name}.yaml")
    planned = make_plan(
        load_config(config, [f"model={config_only[config.model.path]}"]), gpu_bytes=card_bytes(80)
    )
    assert (planned.fits, planned.verdict.is_roomy, len(planned.ranks)) == (True, True, gpus)
    assert round(planned.parameters / 1e8) == {8: 82, 32: 305}[gpus]


@pytest.mark.parametrize(
    ("keys", "gpu_gib", "stage"),
    [
        ("", 141, "auto"),
        ("", 80, 2),
        ("", 60, 3),
        ("trainer.sharding.stage=1", 80, 1),
        # The sampler's GPU is the fullest at any stage.
        ("driver.mode=async rollout.kv_cache_mb=59000 batch_size=64", 83, 2),
    ],
)
def test_an_unset_stage_is_the_lowest_that_fits(qwen, keys, gpu_gib, stage):
    roles = resolved(qwen(f"{GRPO} algorithm.beta=0.1 trainer.dp=8 {keys}"), gpu_gib).roles
    assert [role.trainer.sharding.stage for role in roles.values()] == [stage, stage]


def test_a_run_says_which_stage_it_picked(qwen, monkeypatch, caplog):
    on(monkeypatch, Hardware(80 * GIB))
    with pytest.raises(InputError, match="tokenizer"):
        read_model(qwen(f"{GRPO} trainer.dp=8"))
    assert "Using trainer.sharding.stage=2" in caplog.text
    critic = "algorithm.name=ppo trainer.dp=8 trainer.sharding.stage=3 roles.critic.trainer.dp=8"
    assert list(resolved(qwen(f"{GRPO} {critic}")).picked_stages) == ["roles.critic.trainer"]


def test_a_verdict_is_for_a_real_card_and_advises_only_what_would_change_it(qwen):
    """torch finds 79.2 GiB on a card of 80 GB. A sample is recomputed already, and runs alone."""
    for arguments in (["device=cuda"], ["--gpu-gb", "80"]):
        planned, verdict = plan(qwen(f"{SFT} trainer.tp=2"), *arguments)
        assert "of a GPU's 78.80 GiB" in verdict
        assert not planned["fits"]
        assert verdict.partition("GiB. ")[2].startswith("Split long samples")
    assert "GiB. Lower rollout.max_completion_length" in plan(qwen(GRPO), "--gpus", "2")[1]


def test_a_picked_sampler_is_one_that_vllm_takes(qwen, config_only, tmp_path):
    model = json.loads((config_only["Qwen/Qwen3-8B"] / "config.json").read_text())
    (tmp_path / "config.json").write_text(
        json.dumps(model | {"num_attention_heads": 40, "num_key_value_heads": 10})
    )
    picked = make_plan(qwen(f"model={tmp_path} rollout.engine=vllm lora={{}}"), 4, 24 * GIB)
    assert picked.fits
    assert picked.topology.sampler.layout.tp == 2


@pytest.mark.parametrize(
    ("keys", "hardware", "must_fit", "is_refused"),
    [
        ("", Hardware(16 * PARAMETERS - 1), "step", True),
        ("", Hardware(16 * PARAMETERS), "step", False),
        ("", Hardware(12 * PARAMETERS), "weights", False),
        ("", Hardware(GIB, is_assumed=True), "step", False),
        ("trainer.tp=4", Hardware(None, 15 * PARAMETERS), "step", True),
        ("trainer.tp=4", Hardware(None, 17 * PARAMETERS), "step", False),
        ("trainer.tp=4", Hardware(None, 15 * PARAMETERS, swap_bytes=2 * PARAMETERS), "step", False),
        ("trainer.tp=4", Hardware(None, 9 * PARAMETERS, other_hosts_bytes=9 * PARAMETERS), "step", False),
        ("optimizer.offload=true", Hardware(None, 8 * PARAMETERS), "step", False),
    ],
)
def test_a_run_is_refused_only_on_what_it_must_hold(qwen, monkeypatch, keys, hardware, must_fit, is_refused):
    """One that isn't gets as far as the tokenizer, which the folder lacks."""
    on(monkeypatch, hardware)
    with pytest.raises(InputError, match="doesn't fit.*optimizer.offload" if is_refused else "tokenizer"):
        read_model(qwen(f"{SFT} {keys}"), must_fit=must_fit)


def test_advice_leaves_out_what_is_set(qwen):
    keys = ["trainer.activation_checkpointing=true", "trainer.sharding.stage=3", "optimizer.offload=true"]
    plain, lean = (
        advice(resolved(qwen(f"{SFT} trainer.dp=8 {each}")), "step") for each in ("", " ".join(keys))
    )
    assert [(key in plain, key in lean) for key in keys] == [(True, False)] * 3
    assert "rollout" not in plain
    critic = resolved(qwen("algorithm.name=ppo trainer.dp=8 roles.critic.trainer.tp=8"))
    assert "roles.critic.trainer.micro_batch_tokens" in advice(critic, "step", "critic")
