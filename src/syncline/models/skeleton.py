"""transformers' own model of a config, with no memory for its weights."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

_KEPT = 16
_built: dict[tuple[Any, ...], Any] = {}


def skeleton(config: Any, trust_remote_code: bool = False, kind: str = "AutoModelForCausalLM") -> Any:
    """`kind` names an auto class. Callers share the result, so none may change it."""
    key = (kind, type(config), trust_remote_code, config.name_or_path, config.to_json_string(use_diff=False))
    if key not in _built:
        if len(_built) >= _KEPT:
            _built.clear()
        with torch.device("meta"):
            _built[key] = getattr(transformers, kind).from_config(
                copy.deepcopy(config), trust_remote_code=trust_remote_code, attn_implementation="eager"
            )
    return _built[key]


@contextmanager
def parameters_on_meta() -> Iterator[None]:
    """Modules that are built meanwhile get real buffers, and parameters with no memory."""

    def moved(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter:
        return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    with register_module_parameter_registration_hook(moved):  # type: ignore[arg-type]
        yield


def module_name(model: nn.Module, module: nn.Module | None) -> str | None:
    return next((name for name, each in model.named_modules() if each is module), None)


def is_transposed(model: nn.Module, name: str) -> bool:
    """Whether the linear layer of that name holds its weight as [in, out], as GPT-2's do."""
    try:
        return isinstance(model.get_submodule(name), transformers.pytorch_utils.Conv1D)
    except AttributeError:
        return False
