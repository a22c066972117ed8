"""A loop of one's own, as a user writes it. It also runs in a controller on another host."""

import torch
from safetensors.torch import load_file

import syncline
from tests import tiny

PROMPTS = [row["prompt"] for row in tiny.ROWS]


def policy_gradient(logprobs, sample):
    return -sample.advantage * logprobs


def exported(runtime, folder):
    runtime.export(folder)
    return {name: tensor for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}


def loop(config, until, folder, resume_from=None):
    """Uses all that a checkpoint must bring back. Returns the tokens that it drew, its state and its weights."""
    drawn = []
    with syncline.Runtime(config, resume_from=resume_from) as runtime:
        while runtime.steps_done < until:
            samples = sum(runtime.sample(PROMPTS[:2], n=3, max_tokens=6, temperature=0.7), [])  # noqa: RUF017
            drawn += [sample.completion_ids for sample in samples]
            baseline, values = runtime.state.get("baseline", 0.0), runtime.forward(samples, model="critic")
            for sample, value in zip(samples, values, strict=True):
                sample.reward = sum(sample.completion_ids) % 5 / 4
                sample.advantage = sample.reward - baseline - value
            runtime.forward_backward(samples, policy_gradient)
            runtime.forward_backward(samples, lambda value, s: (value - s.reward).square(), model="critic")
            runtime.optim_step()
            runtime.optim_step("critic")
            runtime.state["baseline"] = (baseline + sum(s.reward for s in samples) / len(samples)) / 2
        runtime.save(folder / "saved")
        values = torch.cat(runtime.forward(samples, model="critic"))
        return drawn, runtime.state, exported(runtime, folder / "model") | {"values": values}
