"""A run that the first release began goes on as it ran: with no replay or centring, and its args as they were read."""

from collections.abc import Mapping
from typing import Any

from syncline.config.schema import Config
from syncline.errors import InputError
from syncline.run.provenance import pins_of

BEGAN_WITHOUT = {"replay_sampling_mask", "replay_routing", "center_values"}  # which are on by default
_SWITCHES = {"yes": True, "on": True, "no": False, "off": False}


def with_stored_switches(config: Config, state: Mapping[str, Any]) -> Config:
    """That release read `no` in a reward's args as false, and a run that it began goes on with that."""
    if not pins_of(state).first_release:
        return config
    rewards = list(config.rewards)
    for index, stored in enumerate(state.get("config", {}).get("rewards", [])[: len(rewards)]):
        args = _switched(rewards[index].args, stored["args"])
        rewards[index] = rewards[index].model_copy(update={"args": args})
    return config.model_copy(update={"rewards": tuple(rewards)})


def without_newer_defaults(config: Config, state: Mapping[str, Any]) -> Config:
    algorithm = config.algorithm
    if not pins_of(state).first_release or not algorithm.is_online:
        return config
    keys = [key for key in sorted(BEGAN_WITHOUT) if key not in algorithm.unread_keys]
    for key in keys:
        if getattr(algorithm, key) is True and key in algorithm.model_fields_set:
            raise InputError(
                f"algorithm.{key}=true, but the run in {config.output_dir} began without it. Remove it, or choose "
                "another output_dir and set checkpoint.load_from."
            )
    return config.model_copy(update={"algorithm": algorithm.model_copy(update=dict.fromkeys(keys, False))})


def _switched(value: Any, stored: Any) -> Any:
    if type(value) is dict and isinstance(stored, dict):
        return {key: _switched(item, stored.get(key)) for key, item in value.items()}
    if type(value) is list and isinstance(stored, list) and len(value) == len(stored):
        return list(map(_switched, value, stored))
    is_switch = isinstance(value, str) and isinstance(stored, bool)
    return _SWITCHES.get(value.lower(), value) if is_switch else value
