"""A run that goes on from an adapter which PEFT wrote starts where PEFT stands, or is refused by name."""

import json
from dataclasses import replace

import pytest
import torch

import syncline
from syncline.config.inputs import LoraConfig, ModelConfig
from syncline.models.finding import find_model
from syncline.pretrained.continued import with_continued_adapter
from tests.models.folders import save_adapter
from tests.runtime.tokens import exhaustive

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # PEFT's, about tied embeddings
PROMPT = [5, 9, 200, 31, 7]


def going_on(base, adapter):
    return syncline.Runtime({"model": str(base), "device": "cpu", "lora": {"adapter": str(adapter)}})


@pytest.mark.parametrize(
    "settings",
    [
        {
            "target_modules": "all-linear",
            "lora_dropout": 0.1,
            "use_rslora": True,
            "modules_to_save": ["norm"],
        },
        exhaustive({}),
        exhaustive({"target_modules": r".*\.(k|up)_proj", "init_lora_weights": "gaussian"}),
        exhaustive({"target_modules": "all-linear", "exclude_modules": ["o_proj"]}),
        exhaustive({"modules_to_save": ["embed_tokens", "lm_head"]}),
    ],
    ids=str,
)
def test_the_next_token_has_the_distribution_that_peft_gives(tiny_model, tmp_path, settings, caplog):
    model = save_adapter(base := tiny_model(), tmp_path, **settings)
    expected = model(torch.tensor([PROMPT])).logits[0, -1].log_softmax(0).detach()
    each_token = [
        syncline.Sample(prompt_ids=PROMPT, completion_ids=[token]) for token in range(len(expected))
    ]
    with going_on(base, tmp_path) as runtime:
        found = torch.cat(runtime.forward(each_token))
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-5)
    with model.disable_adapter():
        assert (model(torch.tensor([PROMPT])).logits[0, -1].log_softmax(0) - expected).abs().max() > 0.01
    assert caplog.text.count("lora_dropout=0.1") == ("lora_dropout" in settings)


@pytest.mark.parametrize(
    ("settings", "fault"),
    [
        ({"use_dora": True}, "use_dora=True"),
        ({"rank_pattern": {"q_proj": 2}}, "sets rank_pattern"),
        ({"alpha_pattern": {"q_proj": 2}}, "sets alpha_pattern"),
        ({"lora_bias": True}, "lora_bias=True"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights='pissa'"),
        ({"layers_to_transform": [0]}, "adapts every layer alike"),
        ({"target_modules": ["q_proj", "lm_head"]}, "'lm_head'"),
        ({"target_modules": ["q_proj", "embed_tokens"]}, "embed_tokens.lora_embedding_A"),
    ],
    ids=str,
)
def test_any_other_kind_is_refused_by_name(tiny_model, tmp_path, settings, fault):
    save_adapter(base := tiny_model(), tmp_path, **settings)
    with pytest.raises(syncline.InputError, match=f"lora.adapter.*{fault}"):
        going_on(base, tmp_path)


def test_only_another_base_on_the_hub_is_warned_of(tiny_model, tmp_path, caplog):
    save_adapter(base := tiny_model(), tmp_path)
    spec, file = find_model(ModelConfig(path=str(base))), tmp_path / "adapter_config.json"
    spec = replace(spec, source=spec.source.model_copy(update={"path": "org/base"}))
    for named in ("org/other", "Org/Base", "/elsewhere/base", None):
        file.write_text(json.dumps(json.loads(file.read_text()) | {"base_model_name_or_path": named}))
        with_continued_adapter(spec, LoraConfig(adapter=str(tmp_path)))
    assert caplog.messages == [
        f"lora.adapter: {tmp_path} was trained on org/other, and now lies on `model`, org/base."
    ]
