"""Builds transformers' own model with no memory for its weights, and finds its parts."""

import copy
from collections import Counter
from typing import Any

import torch
import transformers
from torch import nn

from syncline.errors import InputError
from syncline.models.skeleton import parameters_on_meta
from syncline.models.spec import ModelSpec

# Set wherever a config has the key.
_SETTINGS = {
    "rescale_every": 0,  # outside training, RWKV would divide its weights in place
    "output_attentions": False,
    "output_hidden_states": False,
    "output_router_logits": False,
    "return_dict": True,
}
# Mamba-2's scan pads each row to whole chunks, and keeps a chunk's square for each head. Any size gives one result.
_MOST_SCAN_CHUNK = 64
# For what a probe of forward passes can't find.
_REFUSED = {
    "reformer": "it has no backward pass outside training mode, where its dropout and hashing are random"
}


def refusal(spec: ModelSpec, reason: str) -> InputError:
    """`reason` is a clause about the model."""
    return InputError(f"model: {spec.source.path} ({spec.config.model_type}) can't be used: {reason}")


def as_run(config: Any) -> Any:
    """A copy of the config, with the settings that training needs."""
    config = copy.deepcopy(config)
    config.update({key: value for key, value in _SETTINGS.items() if hasattr(config, key)})
    return config


def build_model(spec: ModelSpec, dtype: torch.dtype) -> Any:
    """Parameters are on the meta device. Buffers and other tensors are on torch's default one, with their values."""
    if reason := _REFUSED.get(spec.config.model_type):
        raise refusal(spec, f"{reason}. Use another model.")
    config = as_run(spec.config)
    options = {"dtype": dtype, "trust_remote_code": spec.source.trust_remote_code}
    if getattr(config, "attn_logit_softcapping", None):  # torch's fused attention would leave the cap out
        options["attn_implementation"] = "eager"
    if spec.scores:  # some families tie more than their head by this key
        config.tie_word_embeddings = spec.tied_in_files
    try:
        with parameters_on_meta(), torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0)  # so that a random buffer is the same on every rank
            model = transformers.AutoModelForCausalLM.from_config(config, **options)
    except Exception as error:
        raise refusal(spec, f"transformers can't build it as a causal model ({summary(error)}).") from error
    _freeze(model)
    for scan in chunked_scans(model):
        scan.chunk_size = min(scan.chunk_size, _MOST_SCAN_CHUNK)
    if spec.scores:
        base = base_name(model)
        for name, _ in [*model.named_children(), *model.named_parameters(recurse=False)]:
            if name != base:
                delattr(model, name)
    if scalars := [name for name, each in model.named_parameters() if each.ndim == 0]:
        raise refusal(spec, f"its parameter {scalars[0]} has no dimension to shard. Give it the shape [1].")
    return model.eval()  # dropout would make the trainer and the sampler disagree


def summary(error: BaseException) -> str:
    return f"{type(error).__name__}: {next(iter(str(error).strip().splitlines()), '')[:200]}"


def _freeze(model: nn.Module) -> None:
    """A parameter that the model itself keeps from training becomes a buffer of the same name."""
    for module in model.modules():
        for name, parameter in [*module.named_parameters(recurse=False)]:
            if not parameter.requires_grad:
                delattr(module, name)
                module.register_buffer(name, parameter.data)


def base_name(model: Any) -> str:
    """Of the child that gives hidden states."""
    children = dict(model.named_children())
    if model.base_model_prefix in children:
        return model.base_model_prefix
    return max(children, key=lambda name: len([*children[name].parameters()]))


def find_layers(module: nn.Module) -> list[nn.Module]:
    """The blocks in the outermost lists of modules. Every pass runs them in the same order, whatever its tokens."""
    found = []
    for child in module.children():
        is_block = isinstance(module, nn.ModuleList) and not isinstance(child, nn.ModuleList | nn.ModuleDict)
        found += [child] if is_block and any(True for _ in child.children()) else find_layers(child)
    return list(dict.fromkeys(found))


def self_contained(model: nn.Module, layers: list[nn.Module]) -> list[nn.Module]:
    """Those that share no parameter with the rest of the model."""

    def uses(module: nn.Module) -> Counter[nn.Parameter]:
        return Counter(each for _, each in module.named_parameters(remove_duplicate=False))

    everywhere = uses(model)
    return [layer for layer in layers if all(everywhere[each] == n for each, n in uses(layer).items())]


def stored_names(model: Any, embedding: nn.Module | None) -> dict[str, torch.Tensor]:
    """`state_dict`, with a tied tensor once: under the input embedding's name, or else its first."""
    own = next((f"{name}.weight" for name, each in model.named_modules() if each is embedding), None)
    names: dict[torch.Tensor, str] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if tensor not in names or name == own:
            names[tensor] = name
    return {name: tensor for tensor, name in names.items()}


def chunked_scans(model: nn.Module) -> list[Any]:
    """Its Mamba-2 blocks."""
    keys = ("A_log", "chunk_size", "ssm_state_size", "num_heads", "head_dim")
    return [module for module in model.modules() if all(hasattr(module, key) for key in keys)]


def has_experts(model: nn.Module) -> bool:
    return any("expert" in name for name, _ in model.named_parameters())
