import json
from functools import partial
from pathlib import Path

import peft
import pytest
import torch

import syncline
from syncline.checkpoint.source import open_source
from syncline.config.load import load_config
from syncline.errors import InputError
from syncline.recipes.plan import make_plan
from syncline.sampling import Request, Sampling
from tests import ranks, stock, tiny
from tests.command import syncline as command
from tests.recipes.lessons import offline_config

pytestmark = pytest.mark.usefixtures("reused_ranks", "no_report")

LORA = "lora={rank: 3, alpha: 12}"


@pytest.fixture(scope="module")
def tiny_model(tiny_model):
    return partial(tiny_model, num_hidden_layers=2)


def with_adapters(config, load=stock.load):
    adapter = Path(config.output_dir, "final", "adapter")
    return peft.PeftModel.from_pretrained(load(config.model.path), adapter, is_trainable=True)


def adapters(model):
    return {name: tensor for name, tensor in stock.weights(model).items() if "lora_" in name}


def test_grpo_trains_adapters_as_peft_does_and_syncs_only_those(run_config, monkeypatch):
    start = run_config("start", LORA, "max_steps=1", "optimizer.learning_rate=0")
    configs = [
        run_config(name, LORA, "algorithm.beta=0.5", *layout)
        for name, layout in (("alone", []), ("apart", ["driver.mode=disaggregated", "rollout.tp=2"]))
    ]
    for config in (start, *configs):
        syncline.train(config)
    monkeypatch.setattr(stock, "load", lambda _: with_adapters(start))
    for config in configs:
        model, steps = stock.replay(config, tiny.read_log(config, "samples"))
        lines = tiny.step_metrics(config)
        assert [line["grad_norm"] for line in lines] == pytest.approx([norm for _, norm in steps], rel=1e-4)
        assert lines[-1]["kl"] > 1e-4
        stock.assert_same_update(
            adapters(with_adapters(config)), adapters(model), adapters(with_adapters(start)), 1e-3
        )
    moved, adapter_bytes = (
        tiny.read_log(config, "metrics")[-1]["sync/bytes"],
        4 * sum(map(torch.numel, adapters(model).values())),
    )
    assert adapter_bytes < moved < 2 * adapter_bytes  # both tp ranks have the whole of one factor
    assert moved == sum(rank.sync_received for rank in make_plan(config).ranks)


def _wipe(worker, frozen_too):
    for shard in worker.engine.decoder.shards():
        if frozen_too or "lora_" in shard.spec.name:
            shard.tensor.fill_(torch.nan)


def test_a_sync_mends_a_sampler_full_of_nan(tiny_model):
    with ranks.start(
        tiny_model(), "lora.rank=3 trainer.dp=2 rollout.tp=2 optimizer.name=sgd", publish=False
    ) as run:
        for version in (0, 1):
            run.step(stock.ragged_examples(), 0.3)
            run.trainers.call(_wipe, version == 0)
            run.sync(version)
            (sampled,) = run.generate([Request([5, 6, 7], 6, 1)], Sampling(1.0))
            (expected,) = run.logprobs(
                [syncline.Sample(prompt_ids=[5, 6, 7], completion_ids=sampled.token_ids.tolist())]
            )
            assert sampled.logprobs == pytest.approx(expected, abs=1e-4)


def test_a_checkpoint_holds_only_what_trains(tiny_model, tmp_path):
    overrides = ["lora={target_modules: [q_proj]}", "optimizer.name=adamw", "max_steps=1"]
    config = offline_config(tiny_model(), tmp_path / "run", "reward_model", *overrides)
    first = syncline.train(config)
    checkpoint = tmp_path / "run/checkpoints/step-000001"
    weights = [f"model.layers.{i}.self_attn.q_proj.lora_{side}.weight" for i in range(2) for side in "AB"]
    assert open_source(checkpoint).tensors.keys() == {
        name + moment for name in [*weights, "score.weight"] for moment in ("", "@exp_avg", "@exp_avg_sq")
    }
    onward = load_config(config, [f"output_dir={tmp_path / 'onward'}", f"checkpoint.load_from={checkpoint}"])
    syncline.train(onward)
    assert tiny.read_log(onward, "metrics")[0]["eval/loss"] == first["eval/loss"]
    for base, changes, message in [
        (config, ["lora.alpha=4"], "belongs to another run"),
        (config, ["lora=null"], "belongs to another run"),
        (onward, [f"output_dir={tmp_path / 'a'}", "lora=null"], "holds LoRA adapters"),
        (onward, [f"output_dir={tmp_path / 'c'}", "lora.alpha=4"], "trained with lora.alpha="),
        (onward, [f"output_dir={tmp_path / 'b'}", f"checkpoint.load_from={tiny_model()}"], "has no adapters"),
        (config, ["lora.target_modules=[lm_head]"], "'lm_head'.*q_proj, k_proj"),
        (config, ["checkpoint.save_formats=both"], "holds only the adapters"),
    ]:
        with pytest.raises(InputError, match=message):
            syncline.train(load_config(base, changes))


def test_a_model_with_experts_gets_adapters_in_attention(tiny_model, tmp_path):
    model = tiny_model("mixtral", num_local_experts=4)
    config = offline_config(model, tmp_path / "run", "sft", LORA, "trainer={dp: 2, ep: 2}")
    alone = load_config(config, [f"output_dir={tmp_path / 'alone'}", "trainer={}"])
    assert syncline.train(config)["eval/loss"] == pytest.approx(syncline.train(alone)["eval/loss"], rel=1e-5)
    merged = stock.weights(with_adapters(config).merge_and_unload())
    torch.testing.assert_close(stock.weights(stock.load(tmp_path / "run/final")), merged, rtol=0, atol=1e-6)
    with pytest.raises(InputError, match="only attention"):
        syncline.train(load_config(config, ["lora.target_modules=[up_proj]"]))


def test_eval_and_check_take_a_grpo_runs_adapters(run_config, tmp_path):
    config = run_config("run", LORA, "max_steps=1", f"data.eval={tmp_path / 'train.jsonl'}")
    metrics = syncline.train(config)
    loading = f"checkpoint.load_from={tmp_path / 'run/checkpoints/step-000001'}"
    scored = json.loads(command("eval", config, loading, "--json").out.splitlines()[-1])
    assert scored == pytest.approx({name: metrics[name] for name in scored})
    apart = command("check", config, "trainer.tp=2", "algorithm.beta=0.1", "roles.reference.trainer.dp=1")
    assert apart.status == 0 and "reference (dp=1 tp=1 pp=1)" in apart.out


def test_bfloat16_compute_stays_close_to_float32(tiny_model, tmp_path):
    overrides = [LORA, "max_steps=1", "data.eval=null", "trainer.dp=2"]
    exact, rounded = (
        syncline.train(offline_config(tiny_model(), tmp_path / dtype, "sft", f"dtype={dtype}", *overrides))
        for dtype in ("float32", "bfloat16")
    )
    assert rounded["grad_norm"] == pytest.approx(exact["grad_norm"], rel=0.1)
