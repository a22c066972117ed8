"""Tiny models with added tokens, and stock transformers' steps on them."""

import json
from functools import partial

import pytest
import torch

from syncline import Sample
from tests import stock, tiny
from tests.runtime.loops import policy_gradient

exhaustive = partial(pytest.param, marks=pytest.mark.exhaustive)

TOKENS = {"add_tokens": ["<think>", "</think>", "<|plan|>"], "eos_token": "<|done|>"}
NEW = list(range(tiny.VOCAB_SIZE, tiny.VOCAB_SIZE + 4))
ADDING = [f"model.{key}={json.dumps(value)}" for key, value in TOKENS.items()]
SAMPLES = [
    *stock.ragged_examples(2),
    Sample(prompt_ids=[1, 261, 9], completion_ids=[259, 8, 260, 261, 5, 262], advantage=1.5),
    Sample(prompt_ids=[262, 259], completion_ids=[260, 260, 7], advantage=-0.7),
]
MODELS = {
    "tied": ("llama", {}),
    "untied": ("qwen2", {}),
    "padded": ("qwen2", {"vocab_size": 270}),
    "tied and partly padded": ("llama", {"vocab_size": 261}),
    "general and tied": ("gpt2", {}),
    "general with a bias": ("phi", {}),
}
SGD = {"name": "sgd", "learning_rate": 0.1, "max_grad_norm": None}


def model_of(tiny_model, kind):
    return tiny_model(MODELS[kind][0], num_hidden_layers=2, **MODELS[kind][1])


def config_of(folder, **keys):
    return {"model": {"path": str(folder), **TOKENS}, "device": "cpu", "optimizer": SGD, **keys}


def grown(folder):
    model = stock.load(folder).eval()
    model.resize_token_embeddings(max(model.config.vocab_size, NEW[-1] + 1), mean_resizing=False)
    with torch.no_grad():
        for tensor in [model.get_input_embeddings().weight, *model.get_output_embeddings().parameters()]:
            tensor[NEW] = tensor[: NEW[0]].mean(0)
    return model


def stock_steps(model, count=2, samples=SAMPLES):
    """Returns the weights that it had."""
    start = {name: tensor.clone() for name, tensor in stock.weights(model).items()}
    optimizer = torch.optim.SGD(model.parameters(), SGD["learning_rate"])
    for _ in range(count):
        optimizer.zero_grad()
        stock.policy_loss(model, samples).backward()
        optimizer.step()
    return start


def step(runtime, samples=SAMPLES):
    runtime.forward_backward(samples, policy_gradient)
    runtime.optim_step()


def assert_gives(found, model, samples=SAMPLES):
    expected = [stock.logprobs(model, each.prompt_ids, each.completion_ids).detach() for each in samples]
    torch.testing.assert_close(torch.cat(found), torch.cat(expected), rtol=0, atol=1e-4)


def assert_samples_from(runtime, model):
    (samples,) = runtime.sample(["a<think>"], n=2, max_tokens=4)
    assert samples[0].prompt_ids[-1] == NEW[0]
    assert_gives([each.logprobs for each in samples], model, samples)
