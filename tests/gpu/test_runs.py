"""Whole runs on one GPU."""

import pytest
import torch

import syncline
from tests import stock, tiny

ADAMW = ("optimizer.name=adamw", "optimizer.learning_rate=1e-3")


def test_float32_makes_the_update_that_stock_transformers_makes(run_config):
    config = run_config("run", "device=cuda", "dtype=float32", "algorithm.beta=0.1")
    syncline.train(config)
    model, _ = stock.replay(config, tiny.read_log(config, "samples"))
    start = stock.weights(stock.load(config.model.path))
    stock.assert_same_update(tiny.final_weights(config), stock.weights(model), start, 2e-4)


@pytest.mark.parametrize("extra", [(), ("lora.rank=4",), ("optimizer.offload=true",)])
def test_bfloat16_trains_and_its_sampler_follows(run_config, extra):
    config = run_config("run", "device=cuda", *ADAMW, *extra)
    syncline.train(config)
    steps = tiny.step_metrics(config)
    assert [line["step"] for line in steps] == [1, 2, 3]
    assert max(line["sampling/sampling_logp_difference/mean"] for line in steps) < 0.1
    assert {tensor.dtype for tensor in tiny.final_weights(config).values()} == {torch.bfloat16}


@pytest.mark.parametrize("devices", [("cuda", "cpu"), ("cpu", "cuda")])
def test_a_run_resumes_on_the_other_kind_of_device(run_config, devices):
    whole = run_config("whole", *ADAMW)
    syncline.train(whole)
    for device, steps in zip(devices, (2, 3), strict=True):
        moved = run_config("moved", f"device={device}", "dtype=float32", f"max_steps={steps}", *ADAMW)
        syncline.train(moved)
    assert tiny.sampled_tokens(moved) == tiny.sampled_tokens(whole)
    start = stock.weights(stock.load(whole.model.path))
    stock.assert_same_update(tiny.final_weights(moved), tiny.final_weights(whole), start, 1e-2)
