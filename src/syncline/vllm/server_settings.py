"""What a server says of itself, and whether that gives a run the numbers that it needs."""

import logging
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any

from syncline.config.rollout import VLLM_LEAST_TEMPERATURE
from syncline.errors import InputError
from syncline.models.paths import routes_tokens
from syncline.sampling import Sampling
from syncline.shards.box import dtype_name
from syncline.vllm.server import Refusal, Server
from syncline.vllm.settings import VllmSettings
from syncline.vllm.support import (
    PLAIN_EXPERTS,
    PROCESSED,
    REPORT_EXPERTS,
    REPORT_KEPT,
    logprob_modes,
    wanted_modes,
)

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ServerSettings:
    """What a server says of itself."""

    tp: int
    max_length: int
    logprob_mode: str
    reports_kept: bool  # for every request, each of which must then have a top-k and a temperature
    reports_experts: bool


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
    lacks_logprobs = server.logprob_mode not in logprob_modes(settings.rollout)
    for key, options in _missing_reports(server, settings).items():
        if (key == "replay_sampling_mask" and lacks_logprobs) or getattr(settings.algorithm, key) is True:
            return f"doesn't report what algorithm.{key} needs. Start it with {options}"
    takes_kept = settings.sampler.replays.mask if settings.trains else settings.rollout.top_k
    if server.reports_kept and not takes_kept:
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
    if (dtype := dtype_name(model["dtype"])) != wanted:
        other = f", or set rollout.dtype={dtype}" if dtype in ("float32", "bfloat16") else ""
        return f"runs in {dtype}, but the run samples in {wanted}. Start it with --dtype {wanted}{other}"
    if model["logprobs_mode"] not in modes:
        return (
            f"gives {model['logprobs_mode']}, which with this rollout.temperature, top_k and top_p are not "
            f"the log-probs that training needs. Start it with --logprobs-mode {modes[0]}"
        )
    return None
