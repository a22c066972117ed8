"""`model` is a PEFT adapter's folder."""

import json
import shutil

import peft
import pytest
from safetensors.torch import load_file, save_file

from syncline.config.inputs import LoraConfig
from syncline.errors import InputError
from syncline.models.variants import with_adapters
from syncline.pretrained.stacked import stack_adapters
from syncline.pretrained.weights import stored_digest
from syncline.runtime.fresh import fresh_tensors
from syncline.runtime.identity import _weights
from tests.models.folders import (
    assert_same_logits,
    edit_json,
    our_tensors,
    ours,
    plain_model,
    save_adapter,
    spec_of,
    stock_model,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # PEFT's, about tied embeddings
KINDS = {
    "plain": {},
    "patterns": {
        "target_modules": "all-linear",
        "use_rslora": True,
        "rank_pattern": {"q_proj": 2, r"layers\.1\..*up_proj": 3},
        "alpha_pattern": {"layers.2.self_attn.v_proj": 20, "down_proj": 1},
    },
    "saved head": {"modules_to_save": ["lm_head", "input_layernorm", "o_proj"]},
    "saved embedding": {"modules_to_save": ["embed_tokens"]},
    "saved and tied": {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    "on the embedding": {"target_modules": ["embed_tokens", "q_proj"]},
    "on the head": {"target_modules": ["lm_head"]},
    "on both, tied": {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
    "tokens": {"trainable_token_indices": [200, 5]},
    "tokens by module": {"trainable_token_indices": {"embed_tokens": [7]}},
    "biases": {"bias": "all"},
}


@pytest.fixture
def base(tiny_model):
    return tiny_model("qwen2", tie_word_embeddings=True)


@pytest.mark.parametrize("kind", KINDS)
def test_a_lone_adapter_gives_the_model_that_peft_trained(base, tmp_path, kind):
    trained = save_adapter(base, tmp_path, **KINDS[kind])
    assert_same_logits(ours(tmp_path), trained)


@pytest.mark.parametrize("save", [{"safe_serialization": False}, {"save_embedding_layers": True}], ids=str)
def test_other_ways_to_save_one(base, tmp_path, save):
    trained = save_adapter(base, tmp_path, save, **KINDS["tokens"])
    assert_same_logits(ours(tmp_path), trained)


def test_an_adapter_beside_the_weights_is_applied_as_from_pretrained_applies_it(base, tmp_path):
    save_adapter(base, shutil.copytree(base, tmp_path / "both"))
    edit_json(tmp_path / "both/adapter_config.json", base_model_name_or_path="/gone")
    assert_same_logits(ours(tmp_path / "both"), stock_model(tmp_path / "both"))


def test_an_adapters_own_tokenizer_and_end_tokens_come_before_its_bases(base, tmp_path):
    save_adapter(base, tmp_path)
    tokenizer = spec_of(tmp_path).load_tokenizer()
    tokenizer.chat_template = "{{ messages[0].content }}"
    tokenizer.save_pretrained(tmp_path)
    (tmp_path / "generation_config.json").write_text(
        '{"eos_token_id": [8, 9], "rollout_stop_token_ids": [9]}'
    )
    spec = spec_of(tmp_path)
    assert spec.load_tokenizer().chat_template == tokenizer.chat_template
    assert spec.end_token_ids(tokenizer) == {2, 8}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"use_dora": True}, "use_dora=True.*merge_and_unload"),
        ({"peft_type": "IA3"}, "peft_type='IA3'"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights='pissa'"),
        ({"target_parameters": ["mlp.experts.down_proj"]}, "target_parameters"),
        ({"base_model_name_or_path": None}, "names no base"),
        (
            {"base_model_name_or_path": "/gone"},
            "its base model: /gone is not a folder.*base_model_name_or_path",
        ),
    ],
)
def test_what_is_not_merged_is_refused_by_name(base, tmp_path, changes, message):
    peft.LoraConfig(base_model_name_or_path=str(base)).save_pretrained(tmp_path)
    edit_json(tmp_path / "adapter_config.json", **changes)
    with pytest.raises(InputError, match=message):
        spec_of(tmp_path)


def test_an_adapter_of_another_base_is_refused(base, tiny_model, tmp_path):
    save_adapter(base, tmp_path, target_modules=["q_proj"])
    edit_json(tmp_path / "adapter_config.json", base_model_name_or_path=str(tiny_model("qwen3")))
    with pytest.raises(InputError, match=r"q_proj.weight as \[48, 48\], and its base has it as \[72, 48\]"):
        our_tensors(tmp_path)


def test_identity_follows_an_adapters_tensors_and_scale(base, tmp_path):
    save_adapter(base, tmp_path)
    digests = [stored_digest(spec_of(folder), _weights) for folder in (base, tmp_path)]
    edit_json(tmp_path / "adapter_config.json", lora_alpha=7)
    digests.append(stored_digest(spec_of(tmp_path), _weights))
    path = tmp_path / "adapter_model.safetensors"
    save_file({name: tensor * 2 for name, tensor in load_file(path).items()}, path)
    assert len({*digests, stored_digest(spec_of(tmp_path), _weights)}) == 4


@pytest.mark.parametrize("kind", ["patterns", "saved head", "on the embedding", "tokens", "biases"])
def test_a_new_adapter_on_an_old_one_is_exported_as_one_that_peft_loads(base, tmp_path, kind):
    save_adapter(base, tmp_path / "old", **KINDS[kind])
    spec = with_adapters(spec_of(tmp_path / "old"), LoraConfig(rank=2, target_modules=("o_proj", "q_proj")))
    trained = {name: t.read() for name, t in fresh_tensors(spec, 0, inert=False).items()}
    expected = our_tensors(tmp_path / "old")
    for name in (name for name in trained if "lora_A" in name):
        product = trained[name.replace("lora_A", "lora_B")] @ trained[name]
        expected[name.replace("lora_A.", "")] += spec.lora.scale * product

    config, tensors = stack_adapters(spec, {"peft_type": "LORA", "r": 2, "lora_alpha": 32}, trained)
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    save_file(
        {f"base_model.model.{n}": t for n, t in tensors.items()}, tmp_path / "adapter_model.safetensors"
    )
    expected = plain_model(spec.config, expected)
    assert config["base_model_name_or_path"] == str(base)
    assert_same_logits(peft.PeftModel.from_pretrained(stock_model(base), tmp_path), expected)
    assert_same_logits(ours(tmp_path), expected)
