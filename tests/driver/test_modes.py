"""Whole runs in the four modes, on real processes."""

import time
from collections import Counter
from pathlib import Path

import pytest
import torch

import syncline
from syncline.checkpoint.source import open_source
from syncline.runtime.model import Model
from syncline.runtime.sampler import BuiltinSampler
from tests import stock, tiny

pytestmark = pytest.mark.usefixtures("no_report", "reused_ranks")
MODES = ["colocated", "disaggregated", "one_step_off", "async"]
ADAMW = ["optimizer.name=adamw", "optimizer.learning_rate=1e-3"]
OVERLAP = ["version_span_mean", "partial_ratio", "off_policy_consumed"]


def run(config, **arguments):
    syncline.train(config, **arguments)
    return config


def assert_identical(a, b):
    assert tiny.read_log(a, "samples") == tiny.read_log(b, "samples")
    assert tiny.step_metrics(a) == tiny.step_metrics(b)
    torch.testing.assert_close(tiny.final_weights(a), tiny.final_weights(b), rtol=0, atol=0)


@pytest.mark.parametrize("layout", ["", "trainer.dp=2 rollout.tp=2", "trainer.pp=2 rollout.dp=2"])
def test_disaggregated_is_colocated(quick_config, tiny_model, layout):
    shared = [f"model={tiny_model(num_hidden_layers=2)}", "max_steps=2"]
    together = run(quick_config("together", *shared))
    apart = run(quick_config("apart", *shared, "driver.mode=disaggregated", *layout.split()))
    assert tiny.sampled_tokens(apart) == tiny.sampled_tokens(together)
    start = stock.weights(stock.load(apart.model.path))
    stock.assert_same_update(tiny.final_weights(apart), tiny.final_weights(together), start)
    assert {line[name] for line in tiny.step_metrics(apart) for name in OVERLAP} == {0}
    assert all(line["sync/bytes"] > 0 for line in tiny.read_log(apart, "metrics"))


@pytest.mark.parametrize("extra", ["", "sync.every=2 driver.dynamic_sampling=true"])
def test_one_step_off_repeats_bit_for_bit_across_a_resume(quick_config, extra):
    overrides = ["driver.mode=one_step_off", *ADAMW, *extra.split()]
    straight = run(quick_config("straight", *overrides, "max_steps=6"))
    run(quick_config("resumed", *overrides, "max_steps=2"))
    assert_identical(run(quick_config("resumed", *overrides, "max_steps=6")), straight)
    if not extra:
        versions = {
            (line["step"], v) for line in tiny.read_log(straight, "samples") for v in line["versions"]
        }
        assert versions == {(1, 0), (2, 0), (3, 1), (4, 2), (5, 3), (6, 4)}


@pytest.mark.parametrize("mode", MODES)
def test_batches_that_make_0_1_1_1_steps_leave_adam_at_step_3(quick_config, mode):
    def late(completion_ids, n, **_):
        return [None if row < 2 else float(len(ids)) for ids, row in zip(completion_ids, n, strict=True)]

    rows = [{"prompt": f"Row {n}", "n": n} for n in range(20)]
    overrides = [f"driver.mode={mode}", "batch_size=2", "data.shuffle=false", *ADAMW]
    if mode == "async":
        overrides.append("driver.max_staleness=0")  # so that rows 0 and 1 are sure to make one batch
    config = run(quick_config("run", *overrides, "optimizer.schedule=linear"), rewards=[late], dataset=rows)
    assert sorted({line["row"] for line in tiny.read_log(config, "samples")}) == [2, 3, 4, 5, 6, 7]
    assert [line["learning_rate"] for line in tiny.step_metrics(config)] == pytest.approx(
        [1e-3, 2e-3 / 3, 1e-3 / 3]
    )
    state = open_source(Path(config.output_dir, "checkpoints/step-000003")).run_state
    assert (state["optimizer_steps"], state["version"]) == (3, 3)


def test_a_slow_sampler_overlaps_training_and_each_token_has_its_own_versions_logprob(
    quick_config, monkeypatch
):
    calls = {"poll": [], "step": []}

    def slowed(name, method, delay_s):
        def call(*args):
            started = time.monotonic()
            time.sleep(delay_s)
            result = method(*args)
            calls[name].append((started, time.monotonic()))
            return result

        return call

    def slow_passes(worker):
        run_passes = worker.engine._run_passes
        worker.engine._run_passes = lambda *args: time.sleep(0.015) or run_passes(*args)

    def sync(runtime, version, sync=syncline.Runtime.sync):
        if version == 0:
            runtime.workers.sampler.workers.call(slow_passes)
        return sync(runtime, version)

    monkeypatch.setattr(syncline.Runtime, "sync", sync)
    monkeypatch.setattr(BuiltinSampler, "poll", slowed("poll", BuiltinSampler.poll, 0))
    monkeypatch.setattr(Model, "optim_step", slowed("step", Model.optim_step, 0.05))
    overrides = ["driver.mode=async", "max_steps=6", "batch_size=2", "rollout.max_completion_length=60"]
    saves = ["checkpoint.every=1", "checkpoint.keep=9", "checkpoint.save_formats=[flex,hf]"]
    config = run(quick_config("run", *overrides, *saves))

    assert any(a < d and c < b for a, b in calls["poll"] for c, d in calls["step"])
    assert all(max(line[name] for line in tiny.step_metrics(config)) > 0 for name in OVERLAP)
    folders = [config.model.path, *sorted(Path(config.output_dir, "checkpoints").glob("step-*"))]
    models = [stock.load(folder) for folder in folders]
    for line in tiny.read_log(config, "samples"):
        assert line["step"] - 1 - line["versions"][0] <= 2
        by_version = {
            v: stock.logprobs(models[v], line["prompt_ids"], line["completion_ids"])
            for v in set(line["versions"])
        }
        expected = [by_version[version][position].item() for position, version in enumerate(line["versions"])]
        assert line["logprobs"] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    "mode", ["token_truncate", "token_mask", "sequence_truncate", "sequence_mask", "none"]
)
def test_stale_samples_are_weighted_by_the_samplers_logprobs(quick_config, mode):
    overrides = [
        f"algorithm.off_policy_correction={mode}",
        *["algorithm.importance_cap=1.2"] * (mode != "none"),
    ]
    config = run(quick_config("run", "sync.every=3", *overrides))
    model, samples = stock.load(config.model.path), tiny.read_log(config, "samples")
    start = {name: tensor.clone() for name, tensor in stock.weights(model).items()}
    for step, line in enumerate(tiny.step_metrics(config), 1):
        losses, weights = [], []
        for sample in (sample for sample in samples if sample["step"] == step):
            logprobs = stock.logprobs(model, sample["prompt_ids"], sample["completion_ids"])
            gap = logprobs.detach() - torch.tensor(sample["logprobs"])
            ratio = (gap.sum().expand_as(gap) if mode.startswith("sequence") else gap).exp()
            weight = ratio * (ratio <= 1.2) if mode.endswith("mask") else ratio.clamp(max=1.2)
            losses.append(-sample["advantage"] * logprobs * (1 if mode == "none" else weight))
            weights += [weight] if sample["advantage"] else []  # the metric is over tokens with a gradient
        model.zero_grad()
        torch.cat(losses).mean().backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
        if mode != "none":
            flat = torch.cat(weights)
            share = flat.sum() ** 2 / flat.square().sum() / len(flat)
            assert line["sampling/effective_sample_size"] == pytest.approx(share.item(), rel=1e-3)
    stock.assert_same_update(tiny.final_weights(config), stock.weights(model), start)


@pytest.mark.parametrize(
    ("first", "second"), [("async", "async"), ("async", "colocated"), ("one_step_off", "async")]
)
def test_rows_in_flight_are_trained_exactly_once_after_a_resume(quick_config, first, second):
    rows = [{"prompt": f"Row {n}"} for n in range(8)]
    run(quick_config("run", f"driver.mode={first}", "batch_size=2", "max_steps=1"), dataset=rows)
    config = quick_config("run", f"driver.mode={second}", "batch_size=2", "max_steps=null", "epochs=1")
    assert open_source(Path(config.output_dir, "checkpoints/step-000001")).run_state["pending"]
    run(config, dataset=rows)
    assert Counter(line["row"] for line in tiny.read_log(config, "samples")) == dict.fromkeys(range(8), 4)


def test_async_evaluates_beside_unfinished_sequences(quick_config, tmp_path):
    config = run(
        quick_config("run", "driver.mode=async", f"data.eval={tmp_path}/train.jsonl", "eval.every=1")
    )
    lines = [line for line in tiny.read_log(config, "metrics") if "eval/reward" in line]
    again = run(
        quick_config("again", f"model={config.output_dir}/final", f"data.eval={tmp_path}/train.jsonl")
    )
    assert [line["step"] for line in lines] == [0, 1, 2, 3]
    assert lines[-1]["eval/reward"] == tiny.read_log(again, "metrics")[0]["eval/reward"]


def test_offloaded_moments_give_the_same_run_across_a_resume(quick_config):
    plain = run(quick_config("plain", *ADAMW))
    run(quick_config("offloaded", *ADAMW, "optimizer.offload=true", "max_steps=2"))
    assert_identical(run(quick_config("offloaded", *ADAMW, "optimizer.offload=true")), plain)


def test_raising_epochs_after_a_short_last_batch_loses_no_row(quick_config):
    run(quick_config("run", "batch_size=2", "max_steps=null", "epochs=1"))
    config = run(quick_config("run", "batch_size=2", "max_steps=null", "epochs=2"))
    assert Counter(line["row"] for line in tiny.read_log(config, "samples")) == dict.fromkeys(range(7), 2 * 4)
