"""What makes a run the run that it is, by content and not by path. Checkpoints record it."""

from functools import cache
from pathlib import Path
from typing import Any, cast

import xxhash
from pydantic import BaseModel

from syncline.checkpoint.digest import weights_digest
from syncline.checkpoint.source import open_source
from syncline.data.rows import Rows
from syncline.errors import RunError
from syncline.models.identity import model_settings, template_digest, tokenizer_digest
from syncline.models.spec import ModelSpec
from syncline.pretrained.weights import stored_digest
from syncline.recipes.inputs import Inputs
from syncline.run.provenance import Provenance
from syncline.topology.roles import reward_role

ROWS = "rows.xxh3"  # in a checkpoint's folder: each row's digest


class ModelIdentity(BaseModel):
    weights: str
    settings: dict[str, Any]
    # Only of a model that reads text. The others are given the policy's tokens.
    tokenizer: str | None = None
    chat_template: str | None = None
    end_tokens: list[int] | None = None


class Identity(BaseModel):
    models: dict[str, ModelIdentity]  # by config key
    reward_models: dict[str, ModelIdentity]  # by name
    rows: str
    code: dict[str, list[str]]  # by config key
    resolved: dict[str, Any]  # the config keys that have several spellings of one value, such as `auto`
    load_from: str | None = None  # the weights that it started from


def identify(inputs: Inputs, rows: Rows, provenance: Provenance) -> Identity:
    """Reads all the weights of every model once."""
    setup, config, weights = inputs.setup, inputs.setup.config, cache(_weights)
    base = _bare(stored_digest(setup.spec, weights), setup.spec.config)
    models = {"model": _reading(base, inputs.tokenizer, sorted(setup.end_token_ids))}
    if config.algorithm.beta or config.roles.reference:  # with LoRA it may be no role of its own
        models["roles.reference.model"] = base
    for role in setup.companions.values():
        models[f"{role.key}.model"] = _bare(stored_digest(role.spec, weights), role.spec.config)
    reward_models = {}
    for name, each in setup.classifiers.items():
        ours = setup.roles.get(reward_role(name))
        digest = stored_digest(ours.spec, weights) if ours else weights(each.folder)
        reward_models[name] = _reading(_bare(digest, each.config), each.load_tokenizer(), None)
    return Identity(
        models=models,
        reward_models=reward_models,
        rows=xxhash.xxh3_128_hexdigest(row_digests(rows)),
        code=provenance.code_digests,
        resolved={
            "dtype": str(setup.dtype).removeprefix("torch."),
            "rollout.dtype": str(setup.sampler_dtype).removeprefix("torch."),
            "optimizer.learning_rate": config.peak_learning_rate,
            "data.max_length": inputs.max_length,
            "driver.mode": config.driver.mode.replace("disaggregated", "colocated"),  # the same samples
            "the names in roles.extra": sorted(config.roles.extra),
            **{
                f"{role.key}.optimizer.{name}": value
                for role in setup.companions.values()
                if role.optimizer is not None
                for name, value in role.optimizer.model_dump(mode="json").items()
            },
        },
    )


def require_same_base(spec: ModelSpec, identity: Identity | None) -> None:
    """Adapters are merged into the model's files, which something may have replaced since the run read them."""
    if spec.lora and identity and stored_digest(spec, _weights) != identity.models["model"].weights:
        raise RunError(
            f"model: the weights in {spec.folder} changed while the run was training its adapters on them. "
            "Put them back, and the same command writes the result."
        )


def row_digests(rows: Rows) -> bytes:
    """A view, since the digests are memory-mapped."""
    return cast(bytes, rows.digests.astype("<u8", copy=False).view("u1").data)


def _bare(weights: str, config: Any) -> ModelIdentity:
    return ModelIdentity(weights=weights, settings=model_settings(config))


def _reading(model: ModelIdentity, tokenizer: Any, end_tokens: list[int] | None) -> ModelIdentity:
    text = {"tokenizer": tokenizer_digest(tokenizer), "chat_template": template_digest(tokenizer)}
    return model.model_copy(update={**text, "end_tokens": end_tokens})


def _weights(folder: Path) -> str:
    return weights_digest(open_source(folder, "hf"))
