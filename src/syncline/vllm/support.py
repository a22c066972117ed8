"""What vLLM can do for a run, and what a run needs of a server."""

from dataclasses import dataclass
from http import HTTPStatus
from typing import Any

from syncline.config.rollout import RolloutConfig
from syncline.errors import InputError
from syncline.models.families import expert_layers
from syncline.topology.topology import Setup
from syncline.vllm.server import Refusal, Server

RAW, PROCESSED = "raw_logprobs", "processed_logprobs"


@dataclass(frozen=True)
class Settings:
    """What a server says of itself."""

    tp: int
    max_length: int
    logprob_mode: str


def dtype_name(setup: Setup) -> str:
    return str(setup.sampler_dtype).removeprefix("torch.")


def logprob_modes(rollout: RolloutConfig) -> list[str]:
    """Those of vLLM's modes that give log-probs after temperature and before top-k and top-p."""
    return [RAW] * (rollout.temperature == 1) + [PROCESSED] * (not rollout.truncates)


def require_support(setup: Setup) -> None:
    """Refuses a model, or a split of it, that vLLM can't take."""
    if expert_layers(setup.spec.config):
        raise InputError(
            "rollout.engine=vllm doesn't take a model with experts: vLLM repacks them for its kernels, so "
            "its copy can't be checked. Use rollout.engine=builtin."
        )
    if setup.spec.untied:
        raise InputError(
            "rollout.engine=vllm would tie the model's head to its embedding, as config.json says, but their "
            "values differ. Use rollout.engine=builtin, or a copy of the model that stores both and has "
            "tie_word_embeddings=false."
        )
    if setup.spec.chain[-1].adapter and not setup.config.rollout.vllm.urls:
        raise InputError(
            f"rollout.engine=vllm can't start from {setup.spec.config_folder}, where an adapter lies beside "
            "the weights. Move the adapter's files to a folder of their own, and give that as `model`."
        )
    _require_even_split(setup)


def _require_even_split(setup: Setup) -> None:
    model = setup.spec.config
    heads, kv_heads = model.num_attention_heads, model.num_key_value_heads
    sizes = [
        tp
        for tp in range(1, heads + 1)
        if heads % tp == model.intermediate_size % tp == max(tp, kv_heads) % min(tp, kv_heads) == 0
    ]
    if setup.sampler.tp not in sizes:
        raise InputError(
            f"rollout.tp={setup.sampler.tp}, but vLLM must split heads and MLP features evenly. "
            f"With this model, use one of {', '.join(map(str, sizes))}."
        )


def read_settings(server: Server, setup: Setup) -> Settings:
    """Refuses a server that would give this run wrong numbers, or none."""
    try:
        config = server.call("/server_info?config_format=json", method="GET")["vllm_config"]
        model, tp = config["model_config"], config["parallel_config"]["tensor_parallel_size"]
        fault = _fault(model, setup)
        settings = Settings(tp, model["max_model_len"], model["logprobs_mode"])
    except Refusal as error:
        if error.status != HTTPStatus.NOT_FOUND:
            raise
        fault = "has no control routes. Start it with VLLM_SERVER_DEV_MODE=1"
    except (LookupError, TypeError):
        fault = "doesn't describe itself as vLLM 0.33 does. Use that version"
    if fault:
        raise InputError(f"{server.name} {fault}.")
    return settings


def _fault(model: dict[str, Any], setup: Setup) -> str | None:
    wanted, modes = dtype_name(setup), logprob_modes(setup.config.rollout)
    if model["quantization"]:
        return f"is quantised ({model['quantization']}), so it can't hold the trainer's weights. Start it without"
    if (dtype := model["dtype"].removeprefix("torch.")) != wanted:
        other = f", or set rollout.dtype={dtype}" if dtype in ("float32", "bfloat16") else ""
        return f"runs in {dtype}, but the run samples in {wanted}. Start it with --dtype {wanted}{other}"
    if model["logprobs_mode"] not in modes:
        return (
            f"gives {model['logprobs_mode']}, which with this rollout.temperature, top_k and top_p are not "
            f"the log-probs that training needs. Start it with --logprobs-mode {modes[0]}"
        )
    return None
