"""Any layout, same run; and the proofs that the sampler holds the trainer's weights."""

import json
from pathlib import Path

import pytest
import torch

import syncline
from syncline.sampling import Request, Sampling
from tests import faults, ranks, stock, tiny

pytestmark = pytest.mark.usefixtures("reused_ranks", "no_report")

COMMON = (
    "algorithm.beta=0.1 rollout.temperature=0.8 rollout.max_completion_length=5 optimizer.max_grad_norm=1"
)
_one_process = {}


@pytest.fixture
def assert_same_run(run_config):
    def compare(layout, model):
        overrides = [f"model={model}", "max_steps=2", *COMMON.split()]
        if model not in _one_process:
            _one_process[model] = run_config("alone", *overrides)
            syncline.train(_one_process[model])
        alone, config = _one_process[model], run_config("split", *overrides, *layout.split())
        syncline.train(config)
        assert tiny.sampled_tokens(config) == tiny.sampled_tokens(alone)
        start = stock.weights(stock.load(model))
        stock.assert_same_update(tiny.final_weights(config), tiny.final_weights(alone), start)
        for found, expected in zip(tiny.step_metrics(config), tiny.step_metrics(alone), strict=True):
            assert found == pytest.approx(expected, rel=1e-4, abs=1e-4)
        return config

    return compare


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("llama", "trainer.dp=2 trainer.sharding.stage=0"),
        ("llama", "trainer.dp=3 trainer.sharding.stage=3 rollout.dp=1 rollout.tp=2 sync.bucket_mb=0.002"),
        ("llama", "trainer.dp=2 trainer.pp=2 trainer.pipeline.schedule=zero_bubble rollout.pp=3"),
        ("llama", "rollout.dp=2"),
        ("qwen3", "trainer.tp=4 rollout.tp=3"),
        ("qwen2", "trainer.dp=2 trainer.sharding.stage=2 rollout.tp=2 rollout.pp=2"),
    ],
)
def test_a_run_samples_the_same_tokens_and_ends_with_the_same_weights(
    assert_same_run, tiny_model, family, layout
):
    assert_same_run(layout, tiny_model(family, **({} if family == "qwen2" else ranks.depth(layout))))


@pytest.mark.exhaustive
def test_tp_2_by_pp_4_to_tp_8(assert_same_run, tiny_model):
    assert_same_run("trainer.tp=2 trainer.pp=4 rollout.tp=8", tiny_model("llama", num_attention_heads=8))


@pytest.mark.parametrize(("keys", "slots"), [("schedule=gpipe", 5), ("schedule=1f1b", 2), ("num_slots=1", 1)])
def test_peak_slots_and_the_timeline_of_a_real_step(assert_same_run, tiny_model, keys, slots):
    pipeline = [f"trainer.pipeline.{key}" for key in [keys, "num_micro_batches=5", "timeline_step=2"]]
    config = assert_same_run(" ".join(["trainer.pp=2", *pipeline]), tiny_model())
    assert {line["pipeline/peak_slots"] for line in tiny.read_log(config, "metrics")} == {slots}
    events = json.loads(Path(config.output_dir, "timeline.json").read_text())["traceEvents"]
    times = {(event["tid"], event["name"]): event["ts"] for event in events if event["ph"] == "X"}
    for i in range(5):
        order = [(1, f"forward {i}"), (2, f"forward {i}"), (2, f"backward {i}"), (1, f"backward {i}")]
        assert sorted(order, key=times.__getitem__) == order


@pytest.mark.parametrize("layout", ["", "trainer.dp=2 rollout.tp=2"])
def test_a_bfloat16_sampler_follows_a_float32_trainer(run_config, layout):
    config = run_config("run", "rollout.dtype=bfloat16", "rollout.max_completion_length=4", *layout.split())
    syncline.train(config)
    assert all(
        1e-4 < line["sampling/sampling_logp_difference/mean"] < 0.1 for line in tiny.step_metrics(config)
    )
    model, _ = stock.replay(config, tiny.read_log(config, "samples"))
    start = stock.weights(stock.load(config.model.path))
    stock.assert_same_update(tiny.final_weights(config), stock.weights(model), start)


def test_thirty_steps_with_avg_on_and_off_give_one_curve(run_config, tiny_model):
    overrides = (
        "max_steps=30 trainer.dp=2 batch_size=2 rollout.max_completion_length=2 algorithm.num_iterations=2"
    )
    overrides += f" model={tiny_model(num_hidden_layers=1)} rollout.dp=1"
    on, off = (
        run_config(
            avg, f"trainer.sharding.reduce_avg={avg}", "optimizer.learning_rate=0.01", *overrides.split()
        )
        for avg in ("true", "false")
    )
    syncline.train(on)
    syncline.train(off)
    assert len(tiny.step_metrics(on)) == 30
    assert max(abs(line["loss"]) for line in tiny.step_metrics(on)) > 0.01
    assert tiny.sampled_tokens(on) == tiny.sampled_tokens(off)
    for found, expected in zip(tiny.step_metrics(off), tiny.step_metrics(on), strict=True):
        assert found == pytest.approx(expected, rel=1e-5, abs=1e-6)


def test_a_sync_replaces_all_the_samplers_weights_and_leaves_no_stale_prefix(tiny_model):
    def wipe(worker):
        for shard in worker.engine.decoder.shards():
            shard.tensor.fill_(torch.nan)

    prompt, examples, model = list(range(3, 40)), stock.ragged_examples(groups=1), stock.load(tiny_model())
    for name, gradient in stock.gradients(tiny_model(), examples).items():
        model.get_parameter(name).data -= 0.1 * gradient
    layout = "trainer.pp=2 rollout.tp=2 optimizer.name=sgd optimizer.max_grad_norm=null"
    with ranks.start(tiny_model(), layout) as run:
        (before,) = run.generate([Request(prompt, 4, 0)], Sampling())
        run.step(examples, 0.1)
        run.trainers.call(wipe)
        run.sync(1)
        (after,) = run.generate([Request(prompt, 4, 0)], Sampling())
    assert after.logprobs == pytest.approx(stock.logprobs(model, prompt, after.token_ids).tolist(), abs=1e-4)
    assert abs(after.logprobs[0] - before.logprobs[0]) > 1e-3
    assert (set(before.versions), set(after.versions)) == ({0}, {1})


def test_a_wrong_shard_list_is_caught_by_the_log_probs_before_any_step(run_config, monkeypatch):
    faults.plant(monkeypatch, faults.sampler_lists_gate_as_up)
    config = run_config("run", "rollout.tp=2", "max_steps=1")
    with pytest.raises(syncline.RunError, match="log-probs differ from the trainer's"):
        syncline.train(config)
    assert not list(Path(config.output_dir).glob("checkpoints/step-*"))
    unchecked = syncline.train(run_config("unchecked", "rollout.tp=2", "max_steps=1", "sync.validate=false"))
    assert unchecked["sampling/sampling_logp_difference/max"] > 0.1
