"""The text model of a multimodal checkpoint trains, and all that is written loads where the source did."""

import copy
import json
import shutil

import peft
import pytest
import torch
import transformers

import syncline
from syncline.checkpoint.convert import convert
from syncline.checkpoint.tensorfile import DamageError
from syncline.checkpoint.verify import verify
from syncline.config.checkpoint import Drop
from syncline.config.load import load_config
from syncline.errors import InputError
from syncline.models.multimodal import MULTIMODAL, text_config, text_prefixes, whole_model
from syncline.models.saving import exported_config
from syncline.models.variants import with_score_head
from syncline.runtime.adapters import stack_on_named_base
from syncline.runtime.inputs import read_model
from syncline.runtime.loading import starting_weights
from tests import stock, tiny, vision
from tests.matrix import case
from tests.models import every_type
from tests.models.folders import (
    TOKENS,
    assert_same_logits,
    edit_json,
    edit_weights,
    our_tensors,
    read_all,
    spec_of,
    weights_in,
)
from tests.recipes.lessons import offline_config

pytestmark = [pytest.mark.filterwarnings("ignore::UserWarning"), pytest.mark.usefixtures("no_report")]
TEXT = "Twenty-five letters here."
SIGLIP = {"model_type": "siglip_vision_model", "hidden_size": 24}
LORA = "lora={rank: 2, alpha: 40}"
MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}}
QWEN = {
    "text_config": MROPE,
    "vision_config": {"depth": 1, "out_hidden_size": 32, "deepstack_visual_indexes": []},
}
CHANGES = {
    "gemma3": {"vision_config": {"image_size": 32, "patch_size": 8}, "mm_tokens_per_image": 4},
    "qwen2_5_vl": {"text_config": MROPE, "vision_config": {"depth": 1, "out_hidden_size": 32}},
    "qwen3_vl_moe": QWEN,
    "qwen3_5": {"vision_config": QWEN["vision_config"]},
    "qwen3_5_moe": {"vision_config": QWEN["vision_config"]},
}


def save_whole(folder, family, **text):
    torch.manual_seed(0)
    config = every_type.tiny_config(family, **CHANGES.get(family, {}))
    config.text_config.update(text)
    if family == "gemma4":  # whose default has no tower
        config.vision_config = every_type.tiny_config("gemma4_vision")
    model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    tiny.save_tokenizer(folder)
    (folder / "preprocessor_config.json").write_text('{"size": 32}')
    return folder


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    """Its files have other names than transformers' model, and its tower has the text model's module names."""
    folder = save_whole(tmp_path_factory.mktemp("gemma3"), "gemma3")
    edit_weights(
        folder, lambda tensors: tensors.update({n: t.half() for n, t in tensors.items() if "vision" in n})
    )
    return folder


def one_step(model, run, *overrides, algorithm="sft"):
    rows = [{"text": TEXT}] if algorithm == "sft" else None
    keys = ["max_steps=1", "batch_size=1", "optimizer.max_grad_norm=null", "data.eval=null", *overrides]
    return offline_config(model, run, algorithm, *keys, rows=rows)


def tower_of(folder):
    return {name: tensor for name, tensor in weights_in(folder).items() if "language_model" not in name}


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        *(case(each, [], always=True) for each in ("gemma3", "qwen3_vl_moe", "qwen3_5")),
        *(case(each, [], always=False) for each in ("gemma4", "qwen3_5_moe", "mistral3", "llava", "smolvlm")),
        *(case(each, [], always=False) for each in ("qwen2_5_vl", "llama4", "fuyu")),
        case("qwen3_vl_moe", ["trainer={tp: 2, dp: 2, ep: 2, sharding: {stage: 3}}"], always=False),
        case("gemma3", ["trainer={tp: 2, pp: 2}"], always=False),
    ],
)
def test_a_step_is_the_whole_models_and_every_writer_keeps_the_sources_form(tmp_path, caplog, family, layout):
    source = save_whole(tmp_path / "source", family)
    model = vision.load(source)
    token_ids = transformers.AutoTokenizer.from_pretrained(source)(TEXT + "<|im_end|>")["input_ids"]
    (-stock.logprobs(model, token_ids[:1], token_ids[1:]).mean()).backward()
    torch.optim.SGD(model.parameters(), 0.02).step()

    syncline.train(one_step(source, tmp_path / "run", "checkpoint.save_formats=both", *layout))
    assert "doesn't use" not in caplog.text
    convert(saved := tmp_path / "run/checkpoints/step-000001", tmp_path / "converted", "hf")
    final = weights_in(tmp_path / "run/final")
    assert {n: t.shape for n, t in final.items()} == {n: t.shape for n, t in weights_in(source).items()}
    torch.testing.assert_close(vision.load(tmp_path / "run/final").state_dict(), model.state_dict())
    for folder in (saved, tmp_path / "converted", tmp_path / "run/final"):
        torch.testing.assert_close(weights_in(folder), final, rtol=0, atol=0)
        for name in ("config.json", "preprocessor_config.json"):
            assert (folder / name).read_bytes() == (source / name).read_bytes()


def test_the_tower_outlasts_its_source_in_its_own_dtype(gemma, tmp_path):
    source = shutil.copytree(gemma, tmp_path / "source")
    with syncline.Runtime(
        {"model": str(source), "device": "cpu", "export": {"dtype": "bfloat16"}}
    ) as runtime:
        (source / "model.safetensors").write_bytes(b"gone")
        runtime.export(tmp_path / "export")
        runtime.save(tmp_path / "saved")
    for old, new in [("saved", "dcp"), ("dcp", "flex"), ("flex", "hf")]:
        convert(tmp_path / old, tmp_path / new, new)
    for folder in ("export", "hf"):
        torch.testing.assert_close(tower_of(tmp_path / folder), tower_of(gemma), rtol=0, atol=0)
    torch.testing.assert_close(weights_in(tmp_path / "hf"), weights_in(gemma), rtol=0, atol=0)
    assert (
        transformers.AutoModelForImageTextToText.from_pretrained(tmp_path / "export").dtype == torch.bfloat16
    )

    carried = tmp_path / "saved/carried.safetensors"
    carried.write_bytes(carried.read_bytes()[:-2] + b"!!")
    for check in (verify, lambda folder: convert(folder, tmp_path / "again", "hf")):
        with pytest.raises(DamageError, match="carried.safetensors"):
            check(tmp_path / "saved")


def test_experts_that_are_stored_transposed_leave_so(tmp_path):
    """As Qwen3-VL's were released."""
    source = save_whole(tmp_path / "source", "qwen3_vl_moe", moe_intermediate_size=12)
    edit_weights(
        source,
        lambda tensors: tensors.update(
            {n: t.mT.contiguous() for n, t in tensors.items() if ".experts." in n}
        ),
    )
    with syncline.Runtime({"model": str(source), "device": "cpu"}) as runtime:
        found = runtime.forward([syncline.Sample(prompt_ids=[1], completion_ids=TOKENS[0, 1:].tolist())])
        runtime.export(tmp_path / "export")
    expected = stock.logprobs(vision.load(source), [1], TOKENS[0, 1:])
    torch.testing.assert_close(torch.as_tensor(found[0]), expected, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(weights_in(tmp_path / "export"), weights_in(source), rtol=0, atol=0)


def test_convert_follows_remap_rules_or_refuses(tmp_path):
    source = save_whole(tmp_path / "source", "qwen3_vl_moe")
    with syncline.Runtime({"model": str(source), "device": "cpu"}) as runtime:
        runtime.save(tmp_path / "saved")
    convert(tmp_path / "saved", tmp_path / "a", "hf", remap=[Drop(drop="lm_head.weight")])
    assert weights_in(source).keys() - weights_in(tmp_path / "a").keys() == {"lm_head.weight"}
    with pytest.raises(InputError, match="made from .*experts.1.up_proj.weight, which the remap rules drop"):
        convert(
            tmp_path / "saved",
            tmp_path / "b",
            "hf",
            remap=[Drop(drop="model.layers.0.mlp.experts.1.up_proj.weight")],
        )


def test_load_from_takes_an_export_unless_its_tower_would_be_lost(gemma, tmp_path):
    other = shutil.copytree(gemma, tmp_path / "other")
    edit_weights(
        other, lambda tensors: [t.add_(1) for name, t in tensors.items() if "language_model" in name]
    )
    config = one_step(
        gemma, tmp_path / "run", f"checkpoint.load_from={other}", "checkpoint.load_state=weights"
    )
    found, expected = read_all(starting_weights(read_model(config)).sources["policy"][0]), our_tensors(other)
    torch.testing.assert_close({name: found[name] for name in expected}, expected, rtol=0, atol=0)
    edit_weights(other, lambda tensors: tensors[min(tower_of(gemma))].add_(1))
    with pytest.raises(InputError, match="has its own .*Give this folder as `model`"):
        starting_weights(read_model(config))


@pytest.mark.parametrize("start", ["plain", "adapter"])
def test_lora(gemma, tmp_path, recwarn, start):
    """The adapter that it starts from changes the tower too."""
    before, model = vision.load(gemma), gemma
    if start == "adapter":
        before = peft.get_peft_model(
            before, peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
        )
        before.save_pretrained(model := tmp_path / "adapter")
        assert_same_logits(before.eval(), lambda tokens: text_model(model)(tokens))
    syncline.train(one_step(model, tmp_path / "run", LORA))
    saved = tmp_path / "run/checkpoints/step-000001"
    convert(saved, tmp_path / "converted", "hf", stack=stack_on_named_base)
    final = vision.load(tmp_path / "run/final")
    assert not torch.allclose(final(TOKENS).logits, before(TOKENS).logits, atol=1e-3)
    for adapter in (tmp_path / "run/final/adapter", tmp_path / "converted"):
        merged = peft.PeftModel.from_pretrained(vision.load(gemma), adapter).merge_and_unload()
        torch.testing.assert_close(merged.state_dict(), final.state_dict(), rtol=1e-3, atol=1e-4)
    assert not [each for each in recwarn if "missing" in str(each.message)]
    for adapter in (tmp_path / "run/final/adapter", saved):
        assert_same_logits(text_model(adapter), final)


def test_an_adapter_loads_whole_or_raises_where_the_causal_class_is_the_text_model(tmp_path):
    source, adapter = save_whole(tmp_path / "source", "qwen3_5"), tmp_path / "run/final/adapter"
    syncline.train(one_step(source, tmp_path / "run", LORA))
    assert_same_logits(peft.AutoPeftModelForCausalLM.from_pretrained(adapter), vision.load(adapter.parent))
    with pytest.raises(ValueError, match="Target modules .* not found"):
        peft.PeftModel.from_pretrained(transformers.AutoModelForCausalLM.from_pretrained(source), adapter)


def text_model(folder):
    model = transformers.AutoModelForCausalLM.from_config(spec_of(folder).config, dtype=torch.float32)
    model.load_state_dict(our_tensors(folder), strict=False)
    return model.eval()


@pytest.mark.parametrize("lora", [[], [LORA]])
def test_a_reward_model_leaves_as_a_text_model(gemma, tmp_path, lora):
    syncline.train(one_step(gemma, tmp_path / "run", *lora, algorithm="reward_model"))
    kind = transformers.AutoModelForSequenceClassification
    final, report = kind.from_pretrained(tmp_path / "run/final", output_loading_info=True)
    assert type(final).__name__ == "Gemma3TextForSequenceClassification" and not any(report.values())
    assert not (tmp_path / "run/final/preprocessor_config.json").exists()
    if lora:
        base = kind.from_pretrained(gemma, num_labels=1, dtype=torch.float32)
        assert_same_logits(peft.PeftModel.from_pretrained(base, tmp_path / "run/final/adapter"), final)


def test_a_multimodal_classifier_keeps_its_one_label(gemma):
    source = json.loads((gemma / "config.json").read_text()) | {"id2label": {"0": "LABEL_0"}}
    assert len(exported_config(with_score_head(spec_of(gemma)), source, [], 0)["id2label"]) == 1


def test_a_reward_model_can_load_from_a_folder_with_tensors_that_it_wouldnt_keep(gemma, tmp_path):
    source = shutil.copytree(gemma, tmp_path / "source")
    edit_weights(source, lambda tensors: tensors.update({"mtp.fc.weight": torch.ones(2, 2)}))
    keys = [f"checkpoint.load_from={source}", "checkpoint.load_state=weights"]
    weights = starting_weights(
        read_model(one_step(source, tmp_path / "run", *keys, algorithm="reward_model"))
    )
    assert "mtp.fc.weight" not in weights.sources["policy"][0].tensors


def test_a_reward_models_adapter_that_peft_couldnt_load_is_refused(tmp_path):
    source = save_whole(tmp_path / "source", "llava")
    with pytest.raises(InputError, match="lora: .* no sequence classifier for llava"):
        syncline.train(one_step(source, tmp_path / "run", LORA, algorithm="reward_model"))


def test_ppo_resumes_and_its_critic_is_a_text_classifier(gemma, quick_config, tmp_path):
    config = quick_config("run", f"model={gemma}", "algorithm.name=ppo", "max_steps=1")
    syncline.train(config)
    syncline.train(load_config(config, ["max_steps=2"]))
    torch.testing.assert_close(tower_of(tmp_path / "run/final"), tower_of(gemma), rtol=0, atol=0)
    convert(tmp_path / "run/checkpoints/step-000002", tmp_path / "critic", "hf", role="critic")
    kind = transformers.AutoModelForSequenceClassification
    assert not any(kind.from_pretrained(tmp_path / "critic", output_loading_info=True)[1].values())


def test_end_tokens_and_a_template_that_only_the_whole_model_has(gemma, tmp_path):
    folder = shutil.copytree(gemma, tmp_path / "source")
    edit_json(folder / "config.json", eos_token_id=[2, 77])
    (folder / "chat_template.jinja").unlink()
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": tiny.CHAT_TEMPLATE}))
    tokenizer = spec_of(folder).load_tokenizer()
    assert tokenizer.chat_template == tiny.CHAT_TEMPLATE
    assert 77 in spec_of(folder).end_token_ids(tokenizer)


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", MULTIMODAL)
def test_each_listed_family_gives_its_text_models_logits(family):
    """The towers keep their full size, in memory that is never touched."""
    kind, torch_seed = transformers.CONFIG_MAPPING[family], torch.manual_seed(0)
    needs_timm = family in ("fast_vlm", "gemma3n")
    whole = kind(vision_config={"model_type": "siglip_vision_model"}) if family == "aya_vision" else kind()
    if needs_timm:
        vars(whole)["vision_config"] = transformers.SiglipVisionConfig(
            **whole.vision_config.to_dict() | SIGLIP
        )
    text = whole.text_config.model_type
    small = every_type.tiny_config(text, **MROPE if "_vl_" in text and "qwen" in text else {})
    for key, value in {"final_logit_softcapping": 2.0, "logit_scale": 0.5, "logits_scaling": 3.0}.items():
        if hasattr(small, key):
            setattr(small, key, value)
    whole.text_config = small
    alone = transformers.AutoModelForCausalLM.from_config(
        text_config("model", whole), dtype=torch.float32, attn_implementation="eager"
    )
    model = copy.deepcopy(whole_model(whole)).to_empty(device="cpu").float()
    model.tie_weights()
    for ours, theirs in text_prefixes(model, alone).items():
        part = model.get_submodule(theirs[:-1])
        for module in part.modules():  # the tables that a state dict lacks
            model.get_decoder()._init_weights(module)
        part.load_state_dict(alone.get_submodule(ours[:-1]).state_dict())
    tokens = torch.randint(3, 250, (1, 20), generator=torch_seed)
    expected = model.eval()(input_ids=tokens, attention_mask=torch.ones_like(tokens), use_cache=False).logits
    torch.testing.assert_close(alone.eval()(tokens, use_cache=False).logits, expected)
