"""Training and sampling on a GPU, against stock transformers on the CPU in float32."""

import random
from contextlib import contextmanager

import pytest
import torch

from syncline import kernels
from syncline.errors import RunError
from syncline.models.families import FAMILIES
from syncline.models.layers import head
from syncline.rollout import cache
from syncline.rollout.sampling import gumbel, noise_streams
from syncline.sampling import Request, Sampling, noise_key
from syncline.trainer import flash
from tests import ranks, stock, tiny
from tests.models.families import TINY, as_saved

EXAMPLES = stock.ragged_examples(groups=3, longest=150)
WIDE = {"hidden_size": 192, "head_dim": 128, "intermediate_size": 1200, "initializer_range": 0.04}
CUDA = torch.device("cuda", 0)


def requests(lengths, size, new_tokens):
    prompts = [random.Random(length).choices(range(3, tiny.VOCAB_SIZE), k=length) for length in lengths]
    return [Request(ids, new_tokens, noise_key(len(ids), i)) for ids in prompts for i in range(size)]


REQUESTS = requests([1, 8, 9, 70, 300], 4, 30)


def stock_gradients(folder):
    model = stock.load(folder)
    stock.policy_loss(model, EXAMPLES, 0.7).backward()
    return as_saved(model, lambda parameter: parameter.grad)


@torch.no_grad()
def gaps(folder, asked, completions):
    model = stock.load(folder)
    return torch.cat(
        [
            torch.tensor(found.logprobs) - stock.logprobs(model, request.prompt_ids, found.token_ids, 0.7)
            for request, found in zip(asked, completions, strict=True)
        ]
    ).abs()


def test_the_kernels_are_in_use_and_give_the_hosts_noise():
    assert kernels.run_on(CUDA)
    assert flash.fits(torch.empty((1, 128), device=CUDA, dtype=torch.bfloat16), None)
    arguments = [noise_key(index) for index in range(9)], range(9)
    torch.testing.assert_close(
        *(gumbel(noise_streams(*arguments, device), 700).cpu() for device in (CUDA, torch.device("cpu"))),
        rtol=0,
        atol=1e-6,
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_float32_matches_stock(tiny_model, family, monkeypatch):
    monkeypatch.setattr(head, "CHUNK_LOGITS", 5 * tiny.VOCAB_SIZE)
    monkeypatch.setattr(head, "KEPT_LOGITS", 10 * tiny.VOCAB_SIZE)
    folder = tiny_model(family, **TINY[family])
    with ranks.start(folder, "device=cuda dtype=float32") as run:
        ranks.assert_shards_match(run.gradients(EXAMPLES, 0.7), stock_gradients(folder))
        completions = run.generate(REQUESTS, Sampling(0.7))
    assert gaps(folder, REQUESTS, completions).max() < 2e-4


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {}),
        ("mistral", {}),
        ("qwen2", {}),
        ("qwen3", {}),
        ("gemma3_text", {"query_pre_attn_scalar": 100}),  # at 7, stock bfloat16 is itself off by 0.2
        ("olmo2", {}),
        ("lfm2", {}),
        # With fla-core, its kernels.
        ("qwen3_5_text", {"linear_key_head_dim": 32, "linear_value_head_dim": 32}),
        ("gpt_oss", {"intermediate_size": 96, "num_experts_per_tok": 5}),
        ("deepseek_v3", {"head_dim": 4, "qk_nope_head_dim": 28, "topk_group": 3, "num_experts_per_tok": 6}),
        ("mixtral", {"intermediate_size": 96, "num_experts_per_tok": 4}),  # so that rounding can't reroute
    ],
)
def test_bfloat16_stays_near_stock(tiny_model, family, changes):
    folder = tiny_model(family, **TINY[family] | WIDE | changes)
    with ranks.start(folder, "device=cuda trainer.micro_batch_tokens=600") as run:
        found = run.gradients(EXAMPLES, 0.7)
        completions = run.generate(REQUESTS, Sampling(0.7))
    assert {shard.tensor.dtype for shard in found[0]} == {torch.float32}
    ranks.assert_shards_match(found, stock_gradients(folder), tolerance=0.15)
    assert gaps(folder, REQUESTS, completions).mean() < 0.05


def test_entropies_have_the_stock_gradient(tiny_model):
    def loss(logprobs, sample, entropies):
        return (entropies.square() - 0.3 * logprobs).sum()

    model = stock.load(folder := tiny_model(vocab_size=9001))  # several blocks of the kernels
    for example in EXAMPLES:
        rows = stock.distributions(model, example.prompt_ids, example.completion_ids, 0.7)
        loss(rows[range(len(rows)), example.completion_ids], [], -(rows.exp() * rows).sum(1)).backward()
    with ranks.start(folder, "device=cuda dtype=float32") as run:
        found = run.gradients(EXAMPLES, 0.7, loss, 1)
    ranks.assert_shards_match(found, {name: weight.grad for name, weight in model.named_parameters()})


@pytest.mark.parametrize("overrides", ["", "rollout.kv_cache_mb=0.2"])
def test_graphs_outlive_the_cache_and_sample_what_the_cpu_samples(tiny_model, overrides):
    batches = [REQUESTS, requests([5, 200], 40, 12), requests([3], 1, 40), REQUESTS[::-1]]
    sampled = {}
    for device in ("cpu", "cuda"):
        with ranks.start(tiny_model(), f"device={device} dtype=float32 {overrides}") as run:
            sampled[device] = [
                [each.token_ids.tolist() for each in run.generate(batch, Sampling(0.9, top_p=0.95))]
                for batch in batches
            ]
    assert sampled["cuda"] == sampled["cpu"]


def test_without_triton_the_numbers_are_the_same(tiny_model, monkeypatch):
    monkeypatch.setattr(kernels, "run_on", lambda device: False)
    with ranks.start(folder := tiny_model("mistral"), "device=cuda dtype=float32") as run:
        ranks.assert_shards_match(run.gradients(EXAMPLES, 0.7), stock_gradients(folder))
        assert gaps(folder, REQUESTS, run.generate(REQUESTS, Sampling(0.7))).max() < 2e-4


@contextmanager
def no_waiting_in_layers():
    """Any read from the GPU raises from the embedding until the decoder's end."""
    seen = []

    def watch(module, args):
        if type(module).__name__ == "Embedding":
            seen.append(module)
            torch.cuda.set_sync_debug_mode("error")

    def relax(module, args, outputs):
        if type(module).__name__ == "Decoder":
            torch.cuda.set_sync_debug_mode("default")

    hooks = torch.nn.modules.module
    with hooks.register_module_forward_pre_hook(watch), hooks.register_module_forward_hook(relax):
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert seen


@pytest.mark.parametrize("family", ["qwen2", "gemma2", "mixtral"])
def test_no_layer_waits_for_the_gpu(tiny_model, family):
    if family == "mixtral" and torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("experts are run one by one on this GPU")
    with ranks.start(tiny_model(family, **TINY[family] | WIDE), "device=cuda") as run:
        run.step(EXAMPLES, 1e-3)  # each kernel's check waits, once
        with no_waiting_in_layers():
            run.step(EXAMPLES, 1e-3)
            run.generate(REQUESTS, Sampling())


def test_running_out_of_memory_names_the_setting(tiny_model, monkeypatch):
    def too_much(*arguments):
        return torch.empty(2**42, device=CUDA)

    monkeypatch.setattr(head, "head_logits", too_much)
    monkeypatch.setattr(cache.KVCache, "grow_to", too_much)
    with ranks.start(tiny_model(), "device=cuda") as run, pytest.raises(RunError, match="micro_batch_tokens"):
        run.step(EXAMPLES, 1e-3)
    with ranks.start(tiny_model(), "device=cuda") as run, pytest.raises(RunError, match="GPU.*kv_cache_mb"):
        run.generate(REQUESTS, Sampling())
