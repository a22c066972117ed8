"""What vLLM can do for a run: its models, its splits, its kinds of log-probs and its reports."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace

from syncline.config.rollout import VLLM_LACKS_LOGPROBS, RolloutConfig
from syncline.errors import InputError
from syncline.models.families import FAMILIES
from syncline.models.paths import routes_tokens, tensor_shapes
from syncline.models.sizes import expert_count
from syncline.models.spec import ModelSpec
from syncline.sampling import Sampling
from syncline.topology.replay import Replays
from syncline.vllm.server import Server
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


def logprob_modes(sampling: RolloutConfig | Sampling) -> list[str]:
    """vLLM's modes that give log-probs after temperature and before top-k and top-p. The first is preferred."""
    return [PROCESSED] * (not sampling.cuts) + [RAW] * (sampling.temperature == 1)


def wanted_modes(settings: VllmSettings, reports_kept: bool) -> list[str]:
    """Of a run's server. Where none will do, it goes by the cut, as it would with the kept tokens."""
    return [PROCESSED] if reports_kept else logprob_modes(settings.rollout) or [PROCESSED]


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
