"""What vLLM can do for a run, and what a run needs of a server."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from http import HTTPStatus
from typing import Any

from syncline.config.rollout import VLLM_LACKS_LOGPROBS, VLLM_LEAST_TEMPERATURE, RolloutConfig
from syncline.errors import InputError
from syncline.models.families import FAMILIES
from syncline.models.paths import routes_tokens, tensor_shapes
from syncline.models.sizes import expert_count
from syncline.models.spec import ModelSpec
from syncline.sampling import Sampling
from syncline.shards.box import dtype_name
from syncline.topology.replay import Replays
from syncline.vllm.server import Refusal, Server
from syncline.vllm.settings import VllmSettings

logger = logging.getLogger(__name__)

RAW, PROCESSED = "raw_logprobs", "processed_logprobs"
REPORT_KEPT, REPORT_EXPERTS = "--return-sampling-mask", "--enable-return-routed-experts"
# How vLLM begins to say that its other options, or its machine, rule one of those out.
_REFUSALS = {
    "mask": ("sampling distribution replay ", "return_sampling_mask is set"),
    "routing": ("AuxOutput Connector ", f"{REPORT_EXPERTS} is incompatible", "Routed-experts capture "),
}
_KEYS = {"mask": "replay_sampling_mask", "routing": "replay_routing"}
PLAIN_EXPERTS = "triton"  # the back end that computes with experts as they were loaded


@dataclass(frozen=True)
class ServerSettings:
    """What a server says of itself."""

    tp: int
    max_length: int
    logprob_mode: str
    reports_kept: bool  # for every request, each of which must then have a top-k and a temperature
    reports_experts: bool


def logprob_modes(sampling: RolloutConfig | Sampling) -> list[str]:
    """vLLM's modes that give log-probs after temperature and before top-k and top-p. The first is preferred."""
    return [PROCESSED] * (not sampling.cuts) + [RAW] * (sampling.temperature == 1)


def wanted_modes(settings: VllmSettings, reports_kept: bool) -> list[str]:
    """Of a run's server. Where none will do, it goes by the cut, as it would with the kept tokens."""
    return [PROCESSED] if reports_kept else logprob_modes(settings.rollout) or [PROCESSED]


def require_logprobs(server: ServerSettings, sampling: Sampling) -> None:
    """For settings other than the config's, with which the servers were started."""
    mode = server.logprob_mode
    is_right = mode in logprob_modes(sampling) or (server.reports_kept and sampling.reports_kept)
    if sampling.temperature and (not is_right or sampling.temperature < VLLM_LEAST_TEMPERATURE):
        raise InputError(
            f"vLLM gives {mode}, which at temperature={sampling.temperature:g}, top_k={sampling.top_k} and "
            f"top_p={sampling.top_p:g} are not the log-probs that training needs. Set those under `rollout`, "
            "or use rollout.engine=builtin."
        )
    if server.reports_kept and sampling.temperature and not sampling.cuts:
        raise InputError(
            f"With neither top_k nor top_p, a vLLM that has {REPORT_KEPT} would send the whole vocabulary with "
            "each token. Give one of them, or set algorithm.replay_sampling_mask=false."
        )


def refused_report(servers: Sequence[Server], settings: VllmSettings) -> str | None:
    """Of servers that didn't start: a report that they refused, which only `auto` asked for and the run can spare."""
    for report, key in _KEYS.items():
        is_spare = getattr(settings.algorithm, key) == "auto" and getattr(settings.sampler.replays, report)
        if is_spare and (report != "mask" or logprob_modes(settings.rollout)):
            for reason in filter(None, (server.has_said(_REFUSALS[report]) for server in servers)):
                logger.warning(
                    "algorithm.%s is off, as vLLM says: %s. Set it to false to save a start.",
                    key,
                    reason.rstrip("."),
                )
                return report
    return None


def without_reports(settings: VllmSettings, reports: Sequence[str]) -> VllmSettings:
    mask, routing, warnings = settings.sampler.replays
    replays = Replays(mask and "mask" not in reports, routing and "routing" not in reports, warnings)
    return replace(settings, sampler=replace(settings.sampler, replays=replays))


def require_support(settings: VllmSettings) -> None:
    """Refuses a model, or a split of it, that vLLM can't take."""
    spec, urls = settings.sampler.spec, settings.rollout.vllm.urls
    if settings.trains and not settings.sampler.replays.mask and not logprob_modes(settings.rollout):
        raise InputError(VLLM_LACKS_LOGPROBS)  # where `device: auto` found no GPU
    if kind := _unchecked_kind(spec):
        raise InputError(
            f"rollout.engine=vllm doesn't take {kind}: vLLM's copy of its weights can't be checked. "
            "Use rollout.engine=builtin."
        )
    if routes_tokens(spec) and settings.device_type == "cpu" and not urls:
        raise InputError(
            "On a CPU, rollout.engine=vllm doesn't take a model with experts: vLLM packs them for its kernel at the "
            "first load only, so it would compute wrongly after a sync. Use GPUs, or rollout.engine=builtin."
        )
    if urls and _has_new_tokens(spec):
        raise InputError(
            "The servers of rollout.vllm.urls start from the model's files, which lack the tokens that "
            "model.add_tokens, model.eos_token or an adapter adds. Let the run start the servers, or start from the "
            "final/ of a run that added them."
        )
    if urls and spec.untied:
        raise InputError(
            "The servers of rollout.vllm.urls would tie the model's head to its embedding, as config.json says, but "
            "their values differ, or will with lora.modules_to_save. Let the run start the servers, or use a copy of "
            "the model that stores both and has tie_word_embeddings=false."
        )
    _require_even_split(settings)


def needs_own_folder(settings: VllmSettings) -> bool:
    """Whether the run's servers couldn't start from the model's files, or then couldn't take the trainer's weights."""
    spec = settings.sampler.spec
    differs = _has_new_tokens(spec) or spec.untied or spec.chain[-1].adapter is not None
    return differs and not settings.rollout.vllm.urls


def _has_new_tokens(spec: ModelSpec) -> bool:
    return spec.is_resized or bool(spec.added and spec.added.new)


def _unchecked_kind(spec: ModelSpec) -> str | None:
    if spec.multimodal:
        return "a multimodal checkpoint"
    if spec.quantization:
        return "a quantised checkpoint"
    family = FAMILIES[spec.config.model_type]
    return None if family.on_vllm else f"a model of the {family.name} family"


def _require_even_split(settings: VllmSettings) -> None:
    model = settings.sampler.spec.config
    heads, kv_heads = model.num_attention_heads, model.num_key_value_heads
    shapes = tensor_shapes(settings.sampler.spec)
    features = math.gcd(
        *(shapes[name][1] for name in shapes if name.endswith(("down_proj.weight", "w2.weight")))
    )
    sizes = [
        tp
        for tp in range(1, min(heads, expert_count(model) or heads) + 1)
        if heads % tp == features % tp == max(tp, kv_heads) % min(tp, kv_heads) == 0
    ]
    if settings.sampler.layout.tp not in sizes:
        raise InputError(
            f"rollout.tp={settings.sampler.layout.tp}, but vLLM must split heads and MLP features evenly. "
            f"With this model, use one of {', '.join(map(str, sizes))}."
        )


def read_settings(server: Server, settings: VllmSettings) -> ServerSettings:
    """Refuses a server that would give this run wrong numbers, or none."""
    try:
        config = server.call("/server_info?config_format=json", method="GET")["vllm_config"]
        model, tp = config["model_config"], config["parallel_config"]["tensor_parallel_size"]
        reports = model["return_sampling_mask"], config["aux_output_config"]["enable_return_routed_experts"]
        found = ServerSettings(tp, model["max_model_len"], model["logprobs_mode"], *reports)
        fault = (
            _fault_in_reports(found, settings)
            or _fault(model, settings)
            or (routes_tokens(settings.sampler.spec) and _fault_in_experts(config))
        )
    except Refusal as error:
        if error.status != HTTPStatus.NOT_FOUND:
            raise
        fault = "has no control routes. Start it with VLLM_SERVER_DEV_MODE=1"
    except (LookupError, TypeError):
        fault = "doesn't describe itself as vLLM 0.33 does. Use that version"
    if fault:
        raise InputError(f"{server.name} {fault}.")
    for key, options in _missing_reports(found, settings).items():
        logger.warning(
            "algorithm.%s is off for %s. Start it with %s, or set that to false.", key, server.name, options
        )
    return found


def _missing_reports(server: ServerSettings, settings: VllmSettings) -> dict[str, str]:
    """By the key that asks for each, the options that the server lacks."""
    replays, missing = settings.sampler.replays, {}
    if replays.mask and not server.reports_kept:
        missing["replay_sampling_mask"] = f"{REPORT_KEPT} --logprobs-mode {PROCESSED}"
    if replays.routing and not server.reports_experts:
        missing["replay_routing"] = REPORT_EXPERTS
    return missing


def _fault_in_reports(server: ServerSettings, settings: VllmSettings) -> str | None:
    for key, options in _missing_reports(server, settings).items():
        is_needed = key == "replay_sampling_mask" and server.logprob_mode not in logprob_modes(
            settings.rollout
        )
        if is_needed or getattr(settings.algorithm, key) is True:
            return f"doesn't report what algorithm.{key} needs. Start it with {options}"
    if server.reports_kept and not (
        settings.sampler.replays.mask if settings.trains else settings.rollout.top_k
    ):
        return (
            f"has {REPORT_KEPT}, which needs rollout.top_k and algorithm.replay_sampling_mask, and which "
            "`syncline check` can't use. Start it without"
        )
    return None


def _fault_in_experts(config: dict[str, Any]) -> str | None:
    parallel = config["parallel_config"]
    if (backend := config["kernel_config"]["moe_backend"]) != PLAIN_EXPERTS:
        return (
            f"has moe_backend={backend}, which may repack the experts, so that its copy can't be checked. "
            f"Start it on GPUs with --moe-backend {PLAIN_EXPERTS}"
        )
    if parallel["enable_expert_parallel"] or parallel["data_parallel_size"] > 1:
        return (
            "spreads its experts otherwise than by tp, so that its copy can't be checked. "
            "Start it without --enable-expert-parallel and --data-parallel-size"
        )
    return None


def _fault(model: dict[str, Any], settings: VllmSettings) -> str | None:
    wanted, modes = dtype_name(settings.sampler.dtype), wanted_modes(settings, model["return_sampling_mask"])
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
