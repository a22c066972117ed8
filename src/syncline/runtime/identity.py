"""Whether the models are those that a checkpoint was trained with, by content and not by path."""

import hashlib
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from syncline.checkpoint.digest import weights_digest
from syncline.checkpoint.source import Source, open_source
from syncline.checkpoint.stored import PUBLISHED, is_moment
from syncline.errors import RunError
from syncline.models.classifier import Classifier
from syncline.models.identity import model_settings, processor_digest, template_digest, tokenizer_digest
from syncline.models.spec import ModelSpec
from syncline.pretrained.weights import stored_digest
from syncline.runtime.inputs import Inputs
from syncline.runtime.saved_state import Identity, ModelIdentity
from syncline.topology.topology import Topology, reward_role
from syncline.trainer.optimizer import MOMENTS


def identify_models(inputs: Inputs) -> Identity:
    """Reads all the weights of every model once."""
    topology, weights = inputs.topology, cache(_weights)
    base = _bare(stored_digest(inputs.spec, weights), inputs.spec)
    models = {"model": _reading(base, inputs.tokenizer, sorted(inputs.end_token_ids))}
    if inputs.config.has_reference:  # with LoRA it may be no role of its own
        models["roles.reference.model"] = base
    if start := inputs.spec.start:
        models["lora.adapter"] = _bare(stored_digest(start, weights), start)
    for role in topology.companions.values():
        models[f"{role.key}.model"] = _bare(stored_digest(role.spec, weights), role.spec)
    reward_models = {}
    for name, each in topology.classifiers.items():
        ours = topology.roles.get(reward_role(name))
        digest = stored_digest(ours.spec, weights) if ours else weights(each.folder)
        reward_models[name] = _reading(_bare(digest, each), inputs.transcribers[name].tokenizer, None)
    return Identity(models=models, reward_models=reward_models)


def changed_models(was: Identity, now: Identity) -> dict[str, list[str]]:
    """In words, by config key. The roles follow `model` by default, so if that has changed it stands alone."""
    found = {
        key: list(model_changes(was.models[key], now.models[key])) for key in now.models if key in was.models
    }
    return {
        key: changes for key, changes in found.items() if changes and (key == "model" or not found["model"])
    }


def model_changes(was: ModelIdentity, now: ModelIdentity) -> Iterator[str]:
    if was.weights != now.weights:
        yield "its weights have changed"
    if was.settings.get("model_type") != now.settings.get("model_type"):
        yield "it is of another family"
    else:
        before, after = flattened(was.settings), flattened(now.settings)
        for name in before.keys() & after.keys():  # another release of transformers may know other settings
            if before[name] != after[name]:
                yield f"{name} in its config.json was {before[name]!r} and is now {after[name]!r}"
    if was.code != now.code:
        yield "its own code has changed" if was.code and now.code else "its trust_remote_code has changed"
    if was.tower != now.tower:
        yield f"its tower (model.tower) was {was.tower!r} and is now {now.tower!r}"
    if was.processor != now.processor:
        yield f"its processor (model.processor) was {was.processor} and is now {now.processor}"
    elif was.processor_files and now.processor_files not in (None, was.processor_files):
        yield "its processor's files have changed"
    if was.tokenizer != now.tokenizer:
        yield "its tokenizer has changed"
    if was.chat_template != now.chat_template:
        yield "its chat template (model.chat_template, or the tokenizer's) has changed"
    if was.end_tokens != now.end_tokens:
        yield f"its end tokens were {was.end_tokens} and are now {now.end_tokens}"


def changed_fingerprints(was: Mapping[str, str], inputs: Inputs) -> list[str]:
    """The config keys whose models differ from those in a checkpoint of the first release."""
    now = {
        "model": _sampled_digest(inputs.spec.weights_folder),
        "model.chat_template": hashlib.sha256(repr(inputs.tokenizer.chat_template).encode()).hexdigest()[:16],
    }
    if now["model"] == was.get("model"):  # or the roles differ too, as they follow `model` by default
        now["roles.reference.model"] = now["model"]
        roles = inputs.topology.companions.values()
        now |= {f"{role.key}.model": _sampled_digest(role.spec.weights_folder) for role in roles}
    return [name for name, value in now.items() if was.get(name, value) != value]


def changed_roles(topology: Topology, checkpoint: Source) -> Iterator[str]:
    """A trained model that came or went would start afresh, or be lost with the next checkpoint."""
    for name in checkpoint.roles:
        if name not in (*topology.trained_roles, PUBLISHED):
            yield f"it trained {name}, and this run doesn't"
    for name in topology.trained_roles[1:]:
        role = topology.roles[name]
        assert role.optimizer is not None
        if name not in checkpoint.roles:
            yield f"this run trains {name}, and it didn't"
        elif any(map(is_moment, checkpoint.of_role(name).tensors)) != bool(MOMENTS[role.optimizer.name]):
            yield f"{role.key}.optimizer.name is now {role.optimizer.name!r}, and was not"


def require_same_base(spec: ModelSpec, identity: Identity | None) -> None:
    """Adapters are merged into the model's files, which something may have replaced since the run read them."""
    if spec.lora and identity and stored_digest(spec, _weights) != identity.models["model"].weights:
        raise RunError(
            f"model: the weights in {spec.folder} changed while the run was training its adapters on them. "
            "Put them back, and the same command writes the result."
        )


def flattened(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """By dotted key."""
    found: dict[str, Any] = {}
    for key, value in values.items():
        if key == "lora" and isinstance(value, dict):
            # A stored config may lack the newer keys, and an adapter counts by its contents.
            value = {name: name == "adapter" or each for name, each in value.items() if each}
        is_section = isinstance(value, dict) and key not in (
            "columns",
            "lora",
            "pass_rate",
            "chat_template_kwargs",
        )
        found |= flattened(value, f"{prefix}{key}.") if is_section else {prefix + key: value}
    return found


def _bare(weights: str, model: ModelSpec | Classifier) -> ModelIdentity:
    code = model.code.digest if model.code else None
    spec = model.decoder if isinstance(model, Classifier) else model
    return ModelIdentity(
        weights=weights,
        settings=model_settings(model.config),
        code=code,
        processor_files=processor_digest(spec) if spec and not spec.why_blind else None,
        **model.source.model_dump(mode="json", include={"tower", "processor"}),
    )


def _reading(model: ModelIdentity, tokenizer: Any, end_tokens: list[int] | None) -> ModelIdentity:
    text = {"tokenizer": tokenizer_digest(tokenizer), "chat_template": template_digest(tokenizer)}
    return model.model_copy(update={**text, "end_tokens": end_tokens})


def _weights(folder: Path) -> str:
    return weights_digest(open_source(folder, "hf"))


def _sampled_digest(folder: Path) -> str:
    digest = hashlib.sha256()
    for path in sorted(folder.glob("model*.safetensors")):
        size = path.stat().st_size
        with path.open("rb") as file:
            for offset in range(0, size, size // 256 + 1):
                file.seek(offset)
                digest.update(file.read(4096))
    return digest.hexdigest()[:16]
