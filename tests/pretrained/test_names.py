"""Any family's files give what from_pretrained gives, and are written back as they were."""

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

import syncline
from syncline.checkpoint import hf_writing
from syncline.checkpoint.convert import convert
from syncline.checkpoint.form import in_file_form
from syncline.checkpoint.stored import Stored
from syncline.config.inputs import ModelConfig
from syncline.errors import InputError
from syncline.models.finding import find_model
from syncline.models.paths import buffer_dtypes
from syncline.models.variants import with_score_head
from syncline.pretrained.form import carried_tensors, file_assemblies
from syncline.shards.assembly import Assembly
from syncline.shards.box import Box, Shard, ShardSpec
from tests.checkpoint.states import lay_out
from tests.matrix import case
from tests.models import every_type
from tests.models.folders import (
    assert_same_logits,
    edit_json,
    edit_weights,
    our_tensors,
    ours,
    save_adapter,
    spec_of,
    stock_model,
    weights_in,
)
from tests.recipes.lessons import offline_config

BIAS = "model.layers.1.mlp.gate.e_score_correction_bias"
# Tied with legacy names; renamed; experts stacked; chunked; split unevenly; joined; transposed.
QUICK = ("gpt2", "gpt_neox", "phimoe", "hrm_text", "sarvam_moe", "olmo_hybrid", "ergo")
OTHERS = ("bert", "mamba", "zamba2", "ernie4_5_moe", "granitemoe", "lara_mini", "dory", "kimi_linear")


def assert_written_back(folder, target):
    """By ranks, and from a checkpoint."""
    spec, tensors = spec_of(folder), our_tensors(folder)
    assemblies, carried = file_assemblies(spec), carried_tensors(spec)
    shards, cpu = lay_out(tensors)[0], torch.device("cpu")
    hf_writing.write_weights(
        target / "a", shards, torch.float32, cpu, buffers=buffer_dtypes(spec), assemblies=assemblies
    )
    if carried:
        hf_writing.add_carried(target / "a", carried)
    hf_writing.write_stored(
        target / "b", in_file_form({n: Stored.of(t) for n, t in tensors.items()}, assemblies), carried
    )
    for written in "ab":
        torch.testing.assert_close(weights_in(target / written), weights_in(folder), rtol=0, atol=0)


@pytest.mark.parametrize("family", [case(each, always=each in QUICK) for each in QUICK + OTHERS])
def test_a_family_loads_as_in_from_pretrained_and_leaves_as_it_came(tmp_path, family):
    folder = every_type.save_model(tmp_path / "model", family)
    expected, tensors = stock_model(folder).state_dict(), our_tensors(folder)
    torch.testing.assert_close(tensors, {name: expected[name] for name in tensors}, rtol=0, atol=0)
    assert_written_back(folder, tmp_path)


def test_gpt2_as_it_was_released(tmp_path, caplog):
    folder = every_type.save_model(tmp_path / "model", "gpt2")
    expected = our_tensors(folder)
    old = {name.removeprefix("transformer."): tensor for name, tensor in expected.items()}
    save_file(old | {"h.0.attn.bias": torch.ones(1, 1, 4, 4).tril()}, folder / "model.safetensors")
    torch.testing.assert_close(our_tensors(folder), expected, rtol=0, atol=0)
    assert "doesn't use" not in caplog.text
    assert_written_back(folder, tmp_path)
    assert not file_assemblies(with_score_head(spec_of(folder)))  # a reward model leaves with the prefix


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe", "olmoe"])
def test_stacked_experts_leave_stacked(tmp_path, family):
    stock_model(every_type.save_model(tmp_path / "apart", family)).save_pretrained(
        folder := tmp_path / "stacked", save_original_format=False
    )
    assert any(name.endswith("gate_up_proj") for name in weights_in(folder))
    torch.testing.assert_close(our_tensors(folder), our_tensors(tmp_path / "apart"), rtol=0, atol=0)
    assert_written_back(folder, tmp_path)


@pytest.mark.parametrize("lost", ["1.gate_proj", "1.down_proj"])
def test_a_missing_expert_is_refused(tmp_path, lost):
    folder = every_type.save_model(tmp_path, "olmoe")
    edit_weights(folder, lambda tensors: tensors.pop(f"model.layers.2.mlp.experts.{lost}.weight"))
    with pytest.raises(InputError, match="model.layers.2.mlp.experts"):
        our_tensors(folder)


def test_a_conversion_that_needs_whole_tensors_is_refused(tmp_path):
    with pytest.raises(InputError, match="by Interleave"):
        our_tensors(every_type.save_model(tmp_path, "inkling2_text"))


def test_what_an_export_keeps_of_the_tensors_that_were_skipped(tmp_path):
    folder = every_type.save_model(tmp_path, "llama", tie_word_embeddings=True)
    edit_json(folder / "config.json", num_hidden_layers=2, num_nextn_predict_layers=1)
    tensors = load_file(folder / "model.safetensors")
    kept = {"mtp.layers.7.fc.weight": torch.full((2, 3), torch.inf).half(), "vision.max": torch.tensor(7)}
    stale = {
        "lm_head.weight": tensors["model.embed_tokens.weight"].clone(),
        "v_head.summary.weight": torch.ones(1, 32),
        "score.weight": torch.ones(1, 32),
        "model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4),
    }
    edit_weights(folder, lambda tensors: tensors.update(kept | stale))
    kept |= {name: tensor.clone() for name, tensor in weights_in(folder).items() if ".layers.2." in name}
    carried = {name: each.read(dtype=each.dtype) for name, each in carried_tensors(spec_of(folder)).items()}
    torch.testing.assert_close(carried, kept, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("family", "expected"),
    [("gpt2", 256), ("mpt", 256), ("roberta", 255), ("bloom", 2**20), ("mamba", 2**20)],
)
def test_the_context_under_any_name(tmp_path, family, expected):
    every_type.tiny_config(family).to_json_file(tmp_path / "config.json")
    assert find_model(ModelConfig(path=str(tmp_path))).context_length == expected


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_adapters_on_transposed_layers_in_and_out(tmp_path):
    """GPT-2's `attn.c_proj` is square, so only values can tell. The run's adapter lies on another."""
    base = every_type.save_model(tmp_path / "gpt2", "gpt2")
    before = save_adapter(base, tmp_path / "adapter", target_modules=["c_proj"], modules_to_save=["c_fc"])
    assert_same_logits(ours(tmp_path / "adapter"), before)
    for start in (base, tmp_path / "adapter"):
        run = tmp_path / f"from-{start.name}"
        syncline.train(offline_config(start, run, "sft", "max_steps=1", "lora={rank: 2, alpha: 40}"))
        final = stock_model(run / "final")
        with pytest.raises(AssertionError):
            assert_same_logits(final, ours(start))
        assert_same_logits(peft.PeftModel.from_pretrained(stock_model(base), run / "final/adapter"), final)
        assert_same_logits(ours(run / "checkpoints/step-000001"), final)


@pytest.mark.parametrize("lora", ["null", "{rank: 2}"])
def test_buffers_keep_their_dtype_in_an_export(tmp_path, lora):
    folder = every_type.save_model(tmp_path / "model", "deepseek_v3", num_hidden_layers=2)
    edit_weights(folder, lambda tensors: tensors[BIAS].uniform_())
    keys = ["max_steps=1", "optimizer.name=adamw", "export.dtype=bfloat16", f"lora={lora}"]
    syncline.train(offline_config(folder, tmp_path / "run", "sft", *keys))
    final = weights_in(tmp_path / "run/final")
    torch.testing.assert_close(final.pop(BIAS), weights_in(folder)[BIAS], rtol=0, atol=0)
    assert {tensor.dtype for tensor in final.values()} == {torch.bfloat16}


def test_scalars_and_integers_are_written_exactly(tmp_path):
    tensors = {"scale": torch.tensor(0.1), "table": torch.tensor([2**40 + 1]), "weight": torch.ones(2, 3)}
    buffers = {name: tensors[name].dtype for name in ("scale", "table")}
    shards = [Shard(ShardSpec(n, tuple(t.shape), Box.whole(t.shape)), t) for n, t in tensors.items()]
    renamed = {"old": Assembly.copy_of("scale", ())}
    hf_writing.write_weights(
        tmp_path / "a", shards, torch.half, torch.device("cpu"), buffers=buffers, assemblies=renamed
    )
    for old, new in [("a", "flex"), ("flex", "dcp"), ("dcp", "hf")]:
        convert(tmp_path / old, tmp_path / new, new)
    expected = {"old": tensors["scale"], "table": tensors["table"], "weight": tensors["weight"].half()}
    torch.testing.assert_close(weights_in(tmp_path / "hf"), expected, rtol=0, atol=0)
