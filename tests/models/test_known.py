"""A model takes the tuned path only if every part of it is known."""

import pytest
import torch
import transformers
from torch import nn
from transformers.models.llama import modeling_llama

from syncline.models.families import FAMILIES
from syncline.models.known import why_general
from tests.models.families import TINY


@pytest.fixture
def llama(request):
    """A config of its own for each test, as what is found is kept."""
    return lambda **changes: transformers.LlamaConfig(num_hidden_layers=2, note=request.node.name, **changes)


@pytest.mark.parametrize("family", [name for name in FAMILIES if name != "granitemoehybrid"])
def test_a_familys_default_config_is_known(family):
    assert why_general(transformers.AutoConfig.for_model(family, num_hidden_layers=6)) is None


@pytest.mark.parametrize(
    ("changes", "part"),
    [
        ({"layer_types": ["attention", "mamba"] * 2}, "model.layers.1.mamba"),
        ({"num_local_experts": 2}, "model.layers.0.block_sparse_moe"),
        ({"position_embedding_type": "nope"}, "attention without rotary embeddings"),
    ],
)
def test_a_granite_4_is_known_only_with_plain_layers(changes, part):
    settings = TINY["granitemoehybrid"] | changes
    config = transformers.AutoConfig.for_model(
        "granitemoehybrid", num_hidden_layers=4, hidden_size=192, **settings
    )
    assert why_general(config) == f"the tuned path doesn't know its {part}"


@pytest.mark.parametrize(
    ("owner", "part", "path"),
    [
        ("LlamaAttention", lambda: nn.Parameter(torch.ones(4)), "model.layers.0.self_attn.extra"),
        ("LlamaMLP", lambda: nn.Buffer(torch.ones(4), persistent=False), "model.layers.0.mlp.extra"),
        ("LlamaDecoderLayer", nn.Tanh, "model.layers.0.extra"),
        ("LlamaModel", lambda: nn.LayerNorm(4), "model.extra"),
        ("LlamaForCausalLM", lambda: nn.Parameter(torch.ones(4)), "extra"),
    ],
)
def test_one_more_part_is_named(llama, monkeypatch, owner, part, path):
    build = getattr(modeling_llama, owner).__init__

    def with_more(self, *arguments, **options):
        build(self, *arguments, **options)
        self.extra = part()

    monkeypatch.setattr(getattr(modeling_llama, owner), "__init__", with_more)
    assert why_general(llama()) == f"the tuned path doesn't know its {path}"


def test_one_more_argument_of_attention_is_named(llama, monkeypatch):
    forward = modeling_llama.LlamaAttention.forward
    monkeypatch.setattr(modeling_llama.LlamaAttention, "forward", lambda *a, **k: forward(*a, alibi=1, **k))
    assert why_general(llama()) == "the tuned path doesn't know its attention argument alibi"


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"hidden_act": "xielu"}, "mlp.act_fn.alpha_p"),
        ({"layer_types": ["chunked_attention"] * 2}, "layers of the type chunked_attention"),
        (
            {"layer_types": ["sliding_attention"] * 2, "sliding_window": 4, "use_sliding_window": False},
            "without use_sliding_window",
        ),
        ({"per_layer_config": {1: {"rms_norm_eps": 0.1}}}, "rms_norm_eps differs between layers"),
    ],
)
def test_a_setting_that_changes_the_layers_is_named(llama, changes, reason):
    assert reason in why_general(llama(**changes))
