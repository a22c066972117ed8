"""The tree's calls of FlashAttention. torch's CPU kernels, a sequence at a time, stand in for the GPU's."""

from itertools import pairwise

import numpy as np
import pytest
import torch

from syncline.trainer import flash
from tests import ranks, stock
from tests.models.families import TINY, as_saved

aten = torch.ops.aten


def sequences(query_ends, key_ends, window_size_left=None, **_):
    """Each one's queries and keys, and a causal mask that ends at its last key."""
    for queries, keys in zip(pairwise(query_ends.tolist()), pairwise(key_ends.tolist()), strict=True):
        distance = torch.arange(queries[0] - queries[1], 0)[:, None] - torch.arange(keys[0] - keys[1], 0)
        hidden = (distance < 0) | (distance > (window_size_left or 10**6))
        yield slice(*queries), slice(*keys), torch.zeros(hidden.shape).masked_fill(hidden, -torch.inf)


def batch(*tensors):
    return [each.transpose(0, 1)[None].contiguous() for each in tensors]


def forward(query, key, value, query_ends, key_ends, *_, scale, **window):
    parts = [
        aten._scaled_dot_product_flash_attention_for_cpu(
            *batch(query[q], key[k], value[k]), attn_mask=mask, scale=scale
        )
        for q, k, mask in sequences(query_ends, key_ends, **window)
    ]
    outputs, log_totals = (torch.cat(each, 2)[0] for each in zip(*parts, strict=True))
    return outputs.transpose(0, 1), log_totals, None, None, None


def backward(grad, query, key, value, outputs, log_totals, query_ends, key_ends, *_, scale, **window):
    kernel, parts = aten._scaled_dot_product_flash_attention_for_cpu_backward, []
    for q, k, mask in sequences(query_ends, key_ends, **window):
        inputs = batch(grad[q], query[q], key[k], value[k], outputs[q])
        parts.append(kernel(*inputs, log_totals[None, :, q], 0.0, False, attn_mask=mask, scale=scale))
    return [torch.cat(each, 2)[0].transpose(0, 1) for each in zip(*parts, strict=True)]


@pytest.mark.parametrize("gathered", [1, 50, 10**6])
@pytest.mark.parametrize("family", ["gpt_oss", "deepseek_v3"])
def test_sinks_windows_and_unequal_widths_have_stocks_gradient(tiny_model, family, gathered, monkeypatch):
    monkeypatch.setattr(flash, "GATHERED_TOKENS", gathered)
    monkeypatch.setattr(flash, "fits", lambda query, cap: True)
    monkeypatch.setattr(flash, "_kernels_for", flash._OnGpu)
    monkeypatch.setattr(aten, "_flash_attention_forward", forward)
    monkeypatch.setattr(aten, "_flash_attention_backward", backward)
    folder, examples = tiny_model(family, **TINY[family]), stock.ragged_examples(groups=2)
    with ranks.start(folder) as run:
        found = run.gradients(examples)
    stock.policy_loss(model := stock.load(folder), examples).backward()
    ranks.assert_shards_match(found, as_saved(model, lambda parameter: parameter.grad))


def test_a_prompt_is_not_copied_for_all_its_answers_at_once(monkeypatch):
    seen = []
    monkeypatch.setattr(flash, "GATHERED_TOKENS", 100)
    monkeypatch.setattr(
        aten,
        "_flash_attention_forward",
        lambda *given, **named: seen.append(len(given[1])) or forward(*given, **named),
    )
    runs = [(np.r_[:40, 40 + answer], 1) for answer in range(30)]
    query, keys = torch.ones(30, 1, 8), torch.ones(70, 1, 8)
    flash._OnGpu(runs, 1, torch.device("cpu")).forward(query, keys, keys, flash._Scoring(1.0, None, None))
    assert sum(seen) == 30 * 41 and max(seen) <= 100
