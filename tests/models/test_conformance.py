"""Every supported family against stock transformers: log-probs, gradients, a step, sync, decoding and export."""

import copy
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import pytest
import torch

from syncline.checkpoint.model_files import read_model_files, write_model_files
from syncline.config.inputs import ModelConfig
from syncline.errors import InputError
from syncline.models import head
from syncline.models.families import FAMILIES
from syncline.models.spec import find_model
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
        case(family, layout, always=layout != ("tp, pp" if index % 3 else "dp, tp"))
        for index, family in enumerate(FAMILIES)
        for layout in LAYOUTS
    ],
)
def test_conformance(tiny_model, family, layout, tmp_path):
    folder = tiny_model(family, **TINY[family])
    expected = reference(folder)
    with ranks.start(folder, f"{LAYOUTS[layout]} optimizer.name=sgd") as run:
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
    text = (Path(__file__).parents[2] / "docs/models.md").read_text()
    table = text.split("|---|---|---|")[1].split("\n\n")[0]
    assert dict(re.findall(r"^\| `(\w+)` \| ([^|]+?) \|", table, re.MULTILINE)) == FAMILIES
    assert TINY.keys() == FAMILIES.keys()
    assert all(f"`{overrides}`" in text for overrides in LAYOUTS.values() if overrides)


def test_soft_caps_over_many_tiles_and_recomputed_chunks(tiny_model, monkeypatch):
    monkeypatch.setattr(tree, "TILE_TOKENS", 7)
    monkeypatch.setattr(head, "CHUNK_LOGITS", 10 * tiny.VOCAB_SIZE)
    monkeypatch.setattr(head, "KEPT_LOGITS", 20 * tiny.VOCAB_SIZE)
    folder = tiny_model("gemma2", **TINY["gemma2"])
    with ranks.start(folder) as run:
        ranks.assert_shards_match(run.gradients(EXAMPLES, TEMPERATURE), reference(folder).gradients)


@pytest.mark.parametrize("family", ["gemma2", "gemma3_text", "phi3", "olmo2", "qwen3_moe", "mixtral"])
def test_bfloat16_stays_near_the_reference(tiny_model, family):
    folder = tiny_model(family, **TINY[family])
    with ranks.start(folder, "dtype=bfloat16") as run:
        found = run.logprobs(EXAMPLES, TEMPERATURE)
        (completion,) = run.generate([Request([1, 5, 9], 8, 0)], Sampling())
    gaps = torch.cat(
        [torch.tensor(a) - torch.tensor(b) for a, b in zip(found, reference(folder).logprobs, strict=True)]
    )
    wanted = stock.logprobs(stock.load(folder), [1, 5, 9], completion.token_ids)
    assert gaps.abs().mean() < 0.1
    assert (torch.tensor(completion.logprobs) - wanted).abs().mean() < 0.1


def test_an_encoder_is_refused(tiny_model):
    folder = tiny_model("gemma3_text", head_dim=8, use_bidirectional_attention=True)
    with pytest.raises(InputError, match="use_bidirectional_attention.*Use a causal model"):
        find_model(ModelConfig(path=str(folder)))
