"""Recurrent and convolutional layers: on the trainer's tree, in the sampler's slots, and through fla-core's calls."""

import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers.models.qwen3_5.modeling_qwen3_5 import torch_recurrent_gated_delta_rule as by_token

from syncline import Sample
from syncline.errors import InputError
from syncline.models.layers import delta_rule
from syncline.models.layers.delta_rule import DeltaInputs, Scan
from syncline.rollout import scheduler, states
from syncline.sampling import Request, Sampling
from tests import ranks, stock, tiny
from tests.models.families import TINY, as_saved
from tests.rollout.test_engine import assert_stock_logprobs

CPU = torch.device("cpu")
HYBRIDS = pytest.mark.parametrize("family", ["qwen3_5_text", "lfm2"])


def tokens(count, seed=0):
    return random.Random(seed).choices(range(3, tiny.END_TOKENS[1]), k=count)


@pytest.mark.parametrize(("seed", "longest"), [(0, 2), (1, 9), (2, 40), (3, 300)])
def test_a_scan_of_branching_runs_is_each_path_token_by_token(seed, longest):
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    lengths = np.array([rng.randint(1, longest) for _ in range(6)])
    parents, ends = np.array([rng.randrange(-1, run) for run in range(6)]), lengths.cumsum()
    leaves = [torch.randn(ends[-1], 2, *width, generator=generator) for width in ([4], [4], [3], [], [])]
    query, key, value, decay, strength = (each.requires_grad_() for each in leaves)
    inputs, paths, expected = (
        DeltaInputs(query, key, value, -(3 * decay - 3).exp(), strength.sigmoid()),
        [],
        [],
    )
    for length, parent, end in zip(lengths, parents, ends, strict=True):
        paths.append([*(paths[parent] if parent >= 0 else []), *range(end - length, end)])
        outputs, _ = by_token(*(each[None, paths[-1]] for each in inputs), use_qk_l2norm_in_kernel=True)
        expected.append(outputs[0, -length:])
    found, expected = Scan(lengths, parents, CPU)(inputs), torch.cat(expected)
    torch.testing.assert_close(found, expected)
    grad = torch.randn(found.shape, generator=generator)
    gradients = (torch.autograd.grad(each, leaves, grad, retain_graph=True) for each in (found, expected))
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-5)


@HYBRIDS
def test_8_samples_of_a_long_prompt_cost_the_tokens_of_their_tree(tiny_model, family, monkeypatch):
    folder, prompt, scanned, terms = (
        tiny_model(family, **TINY[family]),
        tokens(500),
        [],
        delta_rule._chunk_terms,
    )

    def counting(chunks):
        scanned.append(chunks.strength[:, 0].numel())
        return terms(chunks)

    monkeypatch.setattr(delta_rule, "_chunk_terms", counting)
    with ranks.start(folder) as run:
        with stock.counted_tokens() as sampled:
            completions = run.generate([Request(prompt, 40, key) for key in range(8)], Sampling())
        samples = [
            Sample(prompt_ids=prompt, completion_ids=c.token_ids.tolist(), advantage=1.0) for c in completions
        ]
        with stock.counted_tokens() as trained:
            gradients = run.gradients(samples)
    answers = [each.completion_ids for each in samples]
    tree = len(prompt) + len({tuple(ids[:n]) for ids in answers for n in range(1, len(ids))})
    assert sum(sampled) == sum(trained) == tree
    assert max(scanned, default=0) <= 1.3 * tree  # with the padding of its chunks
    stock.policy_loss(model := stock.load(folder), samples).backward()
    ranks.assert_shards_match(gradients, as_saved(model, lambda parameter: parameter.grad))


@HYBRIDS
def test_a_shared_start_is_filled_once_and_again_once_after_a_sync(tiny_model, family):
    folder, system = tiny_model(family, **TINY[family]), tokens(200)
    requests = [Request(system + tokens(5, key // 4), 12, key) for key in range(12)]
    with ranks.start(folder) as run, stock.counted_tokens() as passes:
        engine = run.trainers.call(lambda worker: worker.engine)[0]
        finished = engine.poll(dict(enumerate(requests)), set(), set(), 5)
        engine.set_version(1)
        finished |= engine.poll({}, set(), set(), 100)
    assert 2 * len(system) < sum(passes) < 2 * len(system) + 12 * (5 + 4 + 12)
    assert_stock_logprobs(folder, requests, [finished[key] for key in range(12)])


@HYBRIDS
def test_few_slots_and_short_passes_change_nothing(tiny_model, family, monkeypatch):
    monkeypatch.setattr(scheduler, "MAX_PASS_TOKENS", 23)
    folder = tiny_model(family, **TINY[family])
    requests = [Request(tokens(40) + tokens(key // 3, key // 3), 9, key) for key in range(9)]
    with ranks.start(folder, "rollout.kv_cache_mb=0.001") as run, pytest.raises(InputError) as refusal:
        run.generate(requests, Sampling())
    least = str(refusal.value).split("Set it to ")[1].split()[0]
    with ranks.start(folder, f"rollout.kv_cache_mb={least}") as run:
        completions = run.generate(requests, Sampling())
    assert_stock_logprobs(folder, requests, completions)


def test_states_take_no_room_from_pages_that_they_could_never_use(tiny_model):
    refusal = pytest.raises(InputError, match=r"holds 7\d{4} tokens")  # 10 MB hold 81,920 of 128 bytes
    with ranks.start(tiny_model("lfm2", **TINY["lfm2"]), "rollout.kv_cache_mb=10") as run, refusal:
        run.generate([Request([5], 10**6, 0)], Sampling())


def test_a_stage_with_no_attention_samples(tiny_model):
    folder = tiny_model("qwen3_5_text", **TINY["qwen3_5_text"] | {"layer_types": ["linear_attention"] * 4})
    requests = [Request(tokens(9), 5, key) for key in range(3)]
    with ranks.start(folder) as run:
        assert_stock_logprobs(folder, requests, run.generate(requests, Sampling()))


@pytest.mark.parametrize("keys", ["", "trainer.micro_batch_tokens=12"])  # with which prompts run apart
def test_the_calls_of_flas_kernels_give_the_same(tiny_model, monkeypatch, keys):
    """transformers' own loop stands in for the kernels, which need a GPU."""
    calls = []

    def chunked(*inputs, initial_state, cu_seqlens, **options):
        calls.append(len(cu_seqlens) - 1)
        runs = zip(*(each.split(cu_seqlens.diff().tolist(), 1) for each in inputs), strict=True)
        starts = [None] * calls[-1] if initial_state is None else initial_state.split(1)
        outputs, lasts = zip(
            *(by_token(*run, s, **options) for run, s in zip(runs, starts, strict=True)), strict=True
        )
        return torch.cat(outputs, 1), torch.cat(lasts)

    fla = SimpleNamespace(chunk_gated_delta_rule=chunked, fused_recurrent_gated_delta_rule=by_token)
    for module in (delta_rule, states):
        monkeypatch.setattr(module, "fla_kernels", lambda *_: fla)
    folder, examples = tiny_model("qwen3_5_text", **TINY["qwen3_5_text"]), stock.ragged_examples(groups=2)
    requests = [Request(tokens(3 + key % 3), 5, key) for key in range(6)]
    with ranks.start(folder, keys) as run:
        gradients = run.gradients(examples)
        assert_stock_logprobs(folder, requests, run.generate(requests, Sampling()))
    stock.policy_loss(model := stock.load(folder), examples).backward()
    ranks.assert_shards_match(gradients, as_saved(model, lambda parameter: parameter.grad))
    assert max(calls) > 2
