"""What a `Runtime` asks of its config, and of the checkpoint that it resumes, in a loop of one's own."""

import logging
import os

from syncline.checkpoint import flex
from syncline.checkpoint.folders import finish_replacing
from syncline.checkpoint.manifest import read_manifest
from syncline.checkpoint.source import Source, open_source
from syncline.config.schema import Config
from syncline.errors import InputError
from syncline.runtime.identity import (
    changed_fingerprints,
    changed_models,
    changed_roles,
    flattened,
    identify_models,
)
from syncline.runtime.inputs import Inputs, read_model
from syncline.runtime.loading import Weights, resumed_weights, starting_weights
from syncline.runtime.role_models import require_every_id
from syncline.runtime.saved_state import Pins, SavedState

logger = logging.getLogger(__name__)

# A change to these makes it another run.
_FIXED = (
    "seed",
    "lora",
    "model.add_tokens",
    "model.eos_token",
    "optimizer.name",
    "data.system_prompt",
    "data.chat_template_kwargs",
)
# `sample` isn't told which source a row is of.
_OF_A_SOURCE = ("columns", "chat", "system_prompt", "chat_template_kwargs")


def read_start(
    config: Config, resume_from: str | os.PathLike[str] | None
) -> tuple[Inputs, Weights, SavedState]:
    """The state has what every save will record of the config and the models."""
    _refuse_unread_keys(config)
    checkpoint = None if resume_from is None else _open(resume_from)
    saved = SavedState() if checkpoint is None else SavedState.of(checkpoint)
    inputs = read_model(config, started=saved.pins.started if saved.pins else None, must_fit="weights")
    if inputs.topology.sampler:
        require_every_id(inputs.topology.companions.values(), inputs.spec)
    state = SavedState(
        config=config.stored(), identity=identify_models(inputs), pins=Pins(started=inputs.started)
    )
    if checkpoint is None:
        return inputs, starting_weights(inputs), state
    _require_same_run(checkpoint, saved, state, inputs)
    return inputs, resumed_weights(inputs, checkpoint), state


def _refuse_unread_keys(config: Config) -> None:
    """A config may be shared with `syncline train`. Keys that would change what `sample` gives are refused."""
    refused = _changed(config, "episodes") + _changed(config, "sync", "every")
    refused += _changed(config, "driver", "dynamic_sampling")
    refused += ["driver.mode"] * (config.driver.mode in ("one_step_off", "async"))
    if refused:
        fix = "Use colocated or disaggregated" if refused[0] == "driver.mode" else "Remove it"
        raise InputError(
            f"{refused[0]} has no effect on a Runtime, whose `sample` gives one turn for each prompt, from the "
            f"current weights. {fix}, or write a flow, which syncline.train runs with it."
        )
    unread = _changed(config, "eval") + _changed(config, "log") + config.changed("epochs", "time_limit")
    unread += _changed(config, "checkpoint", "every", "keep", "keep_best")
    unread += _changed(config, "export", "push_to_hub", "private")
    unread += ["trainer.pipeline.timeline_step"] * bool(config.trainer.pipeline.timeline_step)
    for key, entry in config.data.entries.items():
        unread += [f"{key}.{name}" for name in entry.changed(*_OF_A_SOURCE)]
    if unread:
        logger.warning(
            "A Runtime doesn't read %s. Your loop finds the config in runtime.config.", ", ".join(unread)
        )


def _changed(config: Config, name: str, *keys: str) -> list[str]:
    section = getattr(config, name)
    return [f"{name}.{key}" for key in section.changed(*(keys or type(section).model_fields))]


def _open(path: str | os.PathLike[str]) -> Source:
    folder = finish_replacing(path)
    checkpoint = open_source(folder)
    if checkpoint.run_state is None:
        raise InputError(
            f"resume_from: {folder} holds only weights. Give what Runtime.save wrote, or start from these as `model`."
        )
    if checkpoint.format == "flex":
        flex.verify_all_but_tensors(folder, read_manifest(folder))
    return checkpoint


def _require_same_run(checkpoint: Source, saved: SavedState, asked: SavedState, inputs: Inputs) -> None:
    before, after = flattened(saved.config), flattened(asked.config)
    found = [
        f"{k} was {before[k]!r} and is now {after[k]!r}"
        for k in _FIXED
        if before.get(k, after[k]) != after[k]
    ]
    if saved.identity is None or asked.identity is None:
        found += [
            f"the contents of {key} have changed" for key in changed_fingerprints(saved.fingerprints, inputs)
        ]
    else:
        models = changed_models(saved.identity, asked.identity)
        found += [f"{key}: {change}" for key, changes in models.items() for change in changes]
    if found := found + list(changed_roles(inputs.topology, checkpoint)):
        raise InputError(
            f"resume_from: {checkpoint.path} belongs to another run:\n  " + "\n  ".join(found) + "\n"
            f"Undo that to resume it. To start anew from its weights, set checkpoint.load_from={checkpoint.path}."
        )
