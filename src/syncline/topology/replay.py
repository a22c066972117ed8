"""What `algorithm.replay_sampling_mask` and `algorithm.replay_routing` come to, for a model and its sampler."""

from typing import NamedTuple

from syncline.config.schema import Config
from syncline.errors import InputError
from syncline.models.paths import routes_tokens
from syncline.models.spec import ModelSpec


class Replays(NamedTuple):
    """What the sampler reports for training. Servers that others started may still turn out not to."""

    mask: bool = False  # wherever a request cuts any token
    routing: bool = False
    warnings: tuple[str, ...] = ()  # of what `auto` would turn on, if the sampler could report it


def resolve_replays(config: Config, spec: ModelSpec, device_type: str) -> Replays:
    algorithm, rollout = config.algorithm, config.rollout
    if algorithm.replay_routing is True and not routes_tokens(spec):
        raise InputError("algorithm.replay_routing has no effect: the model has no experts. Remove it.")
    is_vllm, is_own = rollout.engine == "vllm", not rollout.vllm.urls
    no_mask = no_routing = ""
    if is_vllm and not rollout.top_k:
        no_mask = "vLLM reports the kept tokens only under top-k. Set rollout.top_k too, such as 1000"
    if is_vllm and is_own and device_type == "cpu":
        no_mask = "vLLM reports the kept tokens only on GPUs. Use rollout.engine=builtin"
    if is_vllm and rollout.pp > 1:
        no_routing = f"vLLM reports no experts with rollout.pp={rollout.pp}. Use rollout.tp"
    if spec.general:
        no_routing = (
            f"{spec.source.path} takes the general path, as {spec.general}. Use a family of the tuned path"
        )
    warnings = []

    def settle(key: str, applies: bool, obstacle: str) -> bool:
        if (asked := getattr(algorithm, key)) is True and obstacle:
            raise InputError(f"algorithm.{key}=true can't work: {obstacle}, or remove it.")
        if asked and applies and obstacle:
            warnings.append(f"algorithm.{key} is off: {obstacle}, or set it to false.")
        return bool(asked) and not obstacle

    mask = settle("replay_sampling_mask", rollout.cuts, no_mask)
    routing = routes_tokens(spec) and settle("replay_routing", True, no_routing)
    return Replays(mask, routing, tuple(warnings))
