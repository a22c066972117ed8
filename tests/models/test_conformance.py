"""Every tuned family against stock transformers: log-probs, gradients, a step, sync, decoding and export."""

import copy
from dataclasses import dataclass
from functools import cache
from typing import Any

import pytest
import torch

from docs.make_models import PAGE, page
from syncline.checkpoint.model_files import read_model_files, write_model_files
from syncline.config.inputs import ModelConfig
from syncline.errors import InputError
from syncline.models.families import FAMILIES
from syncline.models.finding import find_model
from syncline.models.layers import head
from syncline.recipes.plan import make_plan
from syncline.runtime.worker import Worker
from syncline.sampling import Request, Sampling
from syncline.trainer import tree
from tests import ranks, stock, tiny
from tests.matrix import case
from tests.models.families import TINY, as_saved, read_files

pytestmark = pytest.mark.usefixtures("reused_ranks")

EXAMPLES = stock.ragged_examples(groups=2)
TEMPERATURE, RATE = 0.7, 0.05
# With 6 query heads and 2 KV heads, tp=3 shares both KV heads between ranks, and tp=4 is uneven.
LAYOUTS = {
    "one process": "",
    "tp, pp": "trainer.tp=3 trainer.pp=2 trainer.pipeline.schedule=zero_bubble rollout.tp=4",
    "dp, tp": "trainer.dp=2 trainer.tp=2 trainer.sharding.stage=3 rollout.pp=2",
}
SPLITS = "tp, pp", "dp, tp", "dp, tp"
# Each is cut among ranks just as another family is.
ALIKE = ["mistral", "ministral3", "gemma2", "olmo3", "smollm3", "granite", "qwen3_moe", "granitemoehybrid"]


@dataclass
class Reference:
    logprobs: list[list[float]]
    gradients: dict[str, torch.Tensor]
    grad_norm: float
    stepped: Any  # the model after one SGD step


@cache
def reference(folder):
    model = stock.load(folder)
    logprobs = [stock.logprobs(model, e.prompt_ids, e.completion_ids, TEMPERATURE).tolist() for e in EXAMPLES]
    stock.policy_loss(model, EXAMPLES, TEMPERATURE).backward()
    gradients = as_saved(model, lambda parameter: parameter.grad)
    stepped = copy.deepcopy(model)
    stepped.zero_grad()
    stock.policy_loss(stepped, EXAMPLES).backward()
    norm = torch.nn.utils.clip_grad_norm_(stepped.parameters(), 1.0)
    torch.optim.SGD(stepped.parameters(), RATE).step()
    return Reference(logprobs, gradients, norm.item(), stepped)


@torch.no_grad()
def assert_stock_decoding(run, model, length):
    requests = [Request(example.prompt_ids, length, key) for key, example in enumerate(EXAMPLES[:4])]
    for temperature in (0, TEMPERATURE):
        completions = run.generate(requests, Sampling(temperature))
        for request, completion in zip(requests, completions, strict=True):
            tokens = completion.token_ids.tolist()
            wanted = stock.distributions(model, request.prompt_ids, tokens, temperature or 1.0)
            assert completion.logprobs == pytest.approx(wanted[range(len(tokens)), tokens].tolist(), abs=1e-4)
            assert temperature or tokens == wanted.argmax(1).tolist()


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        case(family, layout, always=layout in ("one process", family not in ALIKE and SPLITS[index % 3]))
        for index, family in enumerate(FAMILIES)
        for layout in LAYOUTS
    ],
)
def test_conformance(tiny_model, family, layout, tmp_path):
    folder = tiny_model(family, **TINY[family])
    expected = reference(folder)
    with ranks.start(folder, f"{LAYOUTS[layout]} optimizer.name=sgd") as run:
        assert run.inputs.spec.general is None
        for found, wanted in zip(run.logprobs(EXAMPLES, TEMPERATURE), expected.logprobs, strict=True):
            assert found == pytest.approx(wanted, abs=1e-4)
        ranks.assert_shards_match(run.gradients(EXAMPLES, TEMPERATURE), expected.gradients)
        assert run.step(EXAMPLES, RATE)["grad_norm"] == pytest.approx(expected.grad_norm, rel=1e-4)
        run.sync(1)
        assert_stock_decoding(run, expected.stepped, 4 if LAYOUTS[layout] else 12)
        run.trainers.call(Worker.export, tmp_path, torch.float32)
        write_model_files(tmp_path, read_model_files(folder), [])
    assert read_files(tmp_path).keys() == read_files(folder).keys()
    torch.testing.assert_close(
        stock.weights(stock.load(tmp_path)), stock.weights(expected.stepped), rtol=0, atol=1e-6
    )


def test_the_manual_lists_the_families_and_layouts_that_are_tested():
    assert (text := PAGE.read_text(encoding="utf-8")) == page(), "Run `python docs/make_models.py`."
    assert all(f"`{family}`" in text for family in FAMILIES)
    assert TINY.keys() == FAMILIES.keys()
    assert all(f"`{overrides}`" in text for overrides in LAYOUTS.values() if overrides)


@pytest.mark.parametrize("family", ["gemma2", "gpt_oss"])
def test_soft_caps_and_sinks_over_many_tiles_and_recomputed_chunks(tiny_model, family, monkeypatch):
    monkeypatch.setattr(tree, "TILE_TOKENS", 7)
    monkeypatch.setattr(head, "CHUNK_LOGITS", 10 * tiny.VOCAB_SIZE)
    monkeypatch.setattr(head, "KEPT_LOGITS", 20 * tiny.VOCAB_SIZE)
    folder = tiny_model(family, **TINY[family])
    with ranks.start(folder) as run:
        ranks.assert_shards_match(run.gradients(EXAMPLES, TEMPERATURE), reference(folder).gradients)


@pytest.mark.parametrize("family", FAMILIES)
def test_bfloat16_stays_near_the_reference(tiny_model, family):
    # With groups, rounding changes a router's choice too often: there every token takes every expert.
    every = {"topk_group": 3, "num_experts_per_tok": 6} if "topk_group" in TINY[family] else {}
    folder = tiny_model(family, **TINY[family] | every)
    with ranks.start(folder, "dtype=bfloat16") as run:
        found = run.logprobs(EXAMPLES, TEMPERATURE)
        (completion,) = run.generate([Request([1, 5, 9], 8, 0)], Sampling())
    gaps = torch.cat(
        [torch.tensor(a) - torch.tensor(b) for a, b in zip(found, reference(folder).logprobs, strict=True)]
    )
    wanted = stock.logprobs(stock.load(folder), [1, 5, 9], completion.token_ids)
    assert gaps.abs().mean() < 0.1
    assert (torch.tensor(completion.logprobs) - wanted).abs().mean() < 0.1


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("gemma4_text", {"enable_moe_block": False, "attention_k_eq_v": False, "num_kv_shared_layers": 1}),
        ("gemma4_text", {"hidden_size_per_layer_input": 0, "num_kv_shared_layers": 0}),
        (
            "deepseek_v3",
            {"q_lora_rank": None, "rope_interleave": False, "v_head_dim": 16, "attention_bias": True},
        ),
        (
            "qwen3_5_text",
            {"linear_num_key_heads": 6, "linear_conv_kernel_dim": 2, "tie_word_embeddings": True},
        ),
    ],
)
@pytest.mark.parametrize(
    "layout", ["one process", case("tp, pp", always=False), case("dp, tp", always=False)]
)
def test_a_familys_other_forms_with_layers_recomputed(tiny_model, family, changes, layout):
    folder = tiny_model(family, **TINY[family] | changes)
    with ranks.start(folder, f"{LAYOUTS[layout]} trainer.activation_checkpointing=true") as run:
        assert run.inputs.spec.general is None
        ranks.assert_shards_match(run.gradients(EXAMPLES, TEMPERATURE), reference(folder).gradients)
        assert_stock_decoding(run, stock.load(folder), 4)


def test_latent_attention_caches_only_latents(tiny_model):
    with ranks.start(tiny_model("deepseek_v3", **TINY["deepseek_v3"])) as run:
        engine = run.trainers.call(lambda worker: worker.engine)[0]
        engine.poll({0: Request([5] * 9, 8, 0)}, set(), set(), 1)
        keys, _ = engine._cache
        assert [each[:, 0, 0].numel() for each in keys.layers.values()] == [14 + 4] * 4
        assert make_plan(run.config).kv_bytes_per_token == 4 * (14 + 4) * 4


def test_an_encoder_is_refused(tiny_model):
    folder = tiny_model("gemma3_text", head_dim=8, use_bidirectional_attention=True)
    with pytest.raises(InputError, match="use_bidirectional_attention.*Use a causal"):
        find_model(ModelConfig(path=str(folder)))
