from pathlib import Path

import pytest
import torch

from syncline.config.inputs import ModelConfig
from syncline.models.finding import find_model
from syncline.models.layers import rotary
from syncline.models.original import Original
from syncline.recipes.comparisons import compare_gradients, compare_greedy
from syncline.rollout.cache import KVCache
from syncline.samples import Completion
from syncline.shards.box import Box, Shard, ShardSpec
from tests import faults
from tests.command import syncline
from tests.models.families import TINY

pytestmark = pytest.mark.usefixtures("reused_ranks")


def verdicts(ended):
    return {line.split()[1].rstrip(":,"): line.split()[0] for line in ended.out.splitlines()}


@pytest.fixture
def config(run_config):
    return run_config("run", "rollout.max_completion_length=4")


def test_a_sound_layout_passes_in_float32_whatever_the_dtype(config):
    ended = syncline("check", config, "trainer.dp=2", "trainer.pp=2", "rollout.tp=3", "dtype=bfloat16")
    assert ended.status == 0
    subjects = ["layout", "gradient", "sync", "greedy", "sampler", "transformers"]
    assert verdicts(ended) == dict.fromkeys(subjects, "ok")
    assert "trainer dp=2 tp=1 pp=2, sampler dp=1 tp=3 pp=1" in ended.out
    assert not Path(config.output_dir).exists()


@pytest.mark.parametrize(
    ("fault", "finding"),
    [(faults.loss_is_a_thousandth_too_large, "gradient"), (faults.sampler_lists_gate_as_up, "greedy")],
)
def test_a_planted_fault_fails(config, monkeypatch, fault, finding):
    faults.plant(monkeypatch, fault)
    ended = syncline("check", config, "trainer.tp=2")
    assert ended.status == 1
    assert [name for name, verdict in verdicts(ended).items() if verdict == "DIFFERS"] == [finding]


def test_a_fault_that_every_layout_shares_differs_from_transformers(config, monkeypatch):
    forward = rotary.RotaryTables.__call__
    monkeypatch.setattr(
        rotary.RotaryTables,
        "__call__",
        lambda own, like, positions, layers: forward(own, like, 2 * positions, layers),
    )
    ended = syncline("check", config)
    assert ended.status == 1
    differing = [line.split()[1:3] for line in ended.out.splitlines() if line.startswith("DIFFERS")]
    assert differing == [["transformers:", "log-probs"], ["transformers:", "gradient:"]]


def test_a_fault_in_the_cache_of_every_layout_differs_from_the_trainer(config, monkeypatch):
    monkeypatch.setattr(KVCache, "copy_pages", lambda *_: None)
    ended = syncline("check", config)
    assert ended.status == 1
    assert [name for name, verdict in verdicts(ended).items() if verdict == "DIFFERS"] == ["sampler"]


@pytest.mark.parametrize(
    ("family", "arguments"),
    [
        ("mixtral", "--layers=1"),
        ("gemma4_text", ""),
        ("lfm2", "lora.rank=2 --layers=3"),
        ("lfm2", "lora.target_modules=[q_proj] trainer.pp=2"),  # nothing on its first stage trains
        ("gpt_oss", "--layers=2"),
    ],
)
def test_families_agree_with_transformers(config, tiny_model, family, arguments):
    ended = syncline("check", config, f"model={tiny_model(family, **TINY[family])}", *arguments.split())
    assert ended.status == 0 and "ok      transformers: gradient" in ended.out, ended


def test_a_large_vocabulary_leaves_transformers_own_gradient_exact(tiny_model):
    """A softmax's gradient sums to zero, so the head's rows' gradients do."""
    folder = tiny_model("mistral", vocab_size=100_000, hidden_size=12, initializer_range=1.0)
    original = Original(find_model(ModelConfig(path=str(folder))), None, {}, str)
    original.outputs([5, 6], [7]).sum().backward()
    rows = original.gradients()[0]["lm_head.weight"].double()
    assert rows.sum(0).norm() < 2e-6 * rows.norm()


def test_layers_shortens_the_model(config, tiny_model):
    assert (
        syncline("check", config, f"model={tiny_model('qwen2')}", "trainer.pp=2", "--layers", "3").status == 0
    )
    for arguments, message in [
        ("trainer.pp=3 --layers=2", "has 2 layers"),
        ("--layers=5", "Use 1 to 4"),
        (
            f"model={tiny_model('gemma4_text', **TINY['gemma4_text'])} --layers=2",
            "whose layers share tensors",
        ),
        (
            f"model={tiny_model('lfm2', **TINY['lfm2'])} lora.target_modules=[q_proj] --layers=2",
            "leaves none of lora.target_modules",
        ),
    ]:
        ended = syncline("check", config, *arguments.split())
        assert ended.status == 2
        assert message in ended.err


def test_a_gradient_that_is_nan_or_missing_differs():
    def shard(name, value):
        return Shard(ShardSpec(name, (2,), Box.whole((2,))), torch.full((2,), value))

    sound = [shard("a", 1.0), shard("b", 2.0)]
    assert compare_gradients([sound, sound], sound).passed
    assert not compare_gradients([sound, [sound[0], shard("b", torch.nan)]], sound).passed
    assert not compare_gradients([sound[:1]], sound).passed


def test_greedy_outputs_may_part_only_at_a_near_tie():
    expected = Completion([5, 6, 7], [-1.0, -2.0, -3.0])
    assert compare_greedy([expected, Completion([5, 9, 9], [-1.0, -2.00001, -8.0])], [expected] * 2).passed
    assert not compare_greedy([expected, Completion([5, 9, 9], [-1.0, -2.1, -3.0])], [expected] * 2).passed
