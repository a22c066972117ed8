"""A user's samples, away from the call that drew them."""

import pytest
import torch

import syncline
from tests import stock
from tests.models.families import TINY

pytestmark = pytest.mark.usefixtures("reused_ranks")


@pytest.fixture(scope="module")
def config(tiny_model):
    model = tiny_model("mixtral", **TINY["mixtral"], num_hidden_layers=2)
    return {"model": model, "device": "cpu", "rollout": {"top_k": 2}, "optimizer": {"learning_rate": 0.05}}


@pytest.fixture(scope="module")
def saved(config, tmp_path_factory):
    """A save with samples in its state, those, and their log-probs after a step that moves the routers."""
    with syncline.Runtime(config) as runtime:
        runtime.state["buffer"] = samples = runtime.sample(["Go"], n=2, max_tokens=6)[0]
        runtime.forward_backward(samples, lambda logprobs, sample: logprobs)
        runtime.optim_step()
        runtime.save(folder := tmp_path_factory.mktemp("samples") / "saved")
        return folder, samples, runtime.forward(samples)


def test_those_in_a_saved_state_keep_their_choices(config, saved):
    folder, samples, expected = saved
    with syncline.Runtime(config, resume_from=folder) as runtime:
        for each in (runtime.state["buffer"], samples):
            torch.testing.assert_close(runtime.forward(each), expected, rtol=0, atol=0)


@pytest.mark.parametrize(("layers", "algorithm"), [(2, "sft"), (3, "grpo")])
def test_a_runtime_that_could_not_have_drawn_them_replays_nothing(tiny_model, saved, layers, algorithm):
    model, samples = tiny_model("mixtral", **TINY["mixtral"], num_hidden_layers=layers), saved[1]
    with syncline.Runtime({"model": model, "device": "cpu", "algorithm": {"name": algorithm}}) as runtime:
        for each, found in zip(samples, runtime.forward(samples), strict=True):
            expected = stock.logprobs(stock.load(model), each.prompt_ids, each.completion_ids)
            assert found.tolist() == pytest.approx(expected.tolist(), abs=1e-4)
