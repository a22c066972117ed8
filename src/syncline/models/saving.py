"""What training changes in a model's config.json and generation_config.json, both as plain JSON objects."""

import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import transformers

from syncline.config.rollout import RolloutConfig
from syncline.models.multimodal import whole_model
from syncline.models.spec import STOP_TOKEN_IDS, ModelSpec, classifier_name, token_ids
from syncline.models.variants import leaves_whole
from syncline.models.vocabulary import SIZE_KEYS

Settings = Mapping[str, Any]

# The keys of a generation config that have no say in which tokens are drawn.
_NEUTRAL_KEYS = {
    "bos_token_id",
    "eos_token_id",
    "pad_token_id",
    "use_cache",
    "cache_implementation",
    "cache_config",
    "max_cache_len",
    "compile_config",
    "disable_compile",
    "prefill_chunk_size",
    "max_length",
    "max_new_tokens",
    "transformers_version",
}
_GENERATORS = ("ForCausalLM", "ForConditionalGeneration", "LMHeadModel")
_SERVERS_KEYS = {"presence_penalty", "frequency_penalty"}  # transformers doesn't know them


def exported_config(
    spec: ModelSpec, source: Settings, files: Collection[str], pad_id: int | None, eos_id: int | None = None
) -> Settings:
    """`files` are the names of those that go with it. `eos_id` is that of `model.eos_token`."""
    config = _without_quantization(source) if spec.quantization else dict(source)
    if spec.scores:
        kind = spec.classifier
        if leaves_whole(spec):
            if kind := classifier_name(spec.multimodal):
                config = _with_text_setting(config, "pad_token_id", pad_id)
            kind = kind or type(whole_model(spec.multimodal)).__name__
        elif spec.multimodal:
            config = json.loads(spec.config.to_json_string(use_diff=False)) | {"dtype": "float32"}
        architectures = [kind] if kind else None
        if source.get("architectures") != architectures and not spec.own_classes:
            config.pop("auto_map", None)  # it has no class with the new head
        config |= {"architectures": architectures, "pad_token_id": pad_id}
        if len(config.get("id2label") or ()) != 1:
            config |= {"id2label": {"0": "LABEL_0"}, "label2id": {"LABEL_0": 0}}
        if "num_labels" in source:
            config["num_labels"] = 1
    elif not all(name.endswith(_GENERATORS) for name in source.get("architectures") or ()):
        config["architectures"] = [
            type(whole_model(spec.multimodal) if spec.multimodal else spec.skeleton).__name__
        ]
    if spec.untied:
        config["tie_word_embeddings"] = False
        if spec.multimodal and "text_config" in config:
            config["text_config"] = config["text_config"] | {"tie_word_embeddings": False}
    for key in SIZE_KEYS if spec.is_resized else ():
        if hasattr(spec.config, key):
            config = _with_text_setting(config, key, spec.config.vocab_size)
    if eos_id is not None:
        config = _with_text_setting(config, "eos_token_id", eos_id)
    classes = [name for name in (config.get("auto_map") or {}).values() if isinstance(name, str)]
    if any("--" not in name and f"{name.split('.')[0]}.py" not in files for name in classes):
        del config["auto_map"]  # readers then use transformers' own classes, as training did
    return config


def _with_text_setting(config: dict[str, Any], key: str, value: int | None) -> dict[str, Any]:
    """A multimodal model's config may have it twice."""
    if not isinstance(text := config.get("text_config"), dict):
        return config | {key: value}
    return config | {"text_config": text | {key: value}} | ({key: value} if key in config else {})


def _without_quantization(source: Settings) -> dict[str, Any]:
    """With a key for the dtype, which is set as the weights are written."""
    config = {key: value for key, value in source.items() if key != "quantization_config"}
    if isinstance(text := config.get("text_config"), dict):
        config["text_config"] = {key: value for key, value in text.items() if key != "quantization_config"}
    return config if config.keys() & {"dtype", "torch_dtype"} else config | {"dtype": "float32"}


def generation_keys(config: Settings) -> Settings:
    """What `generate` takes from config.json, when there is no generation_config.json."""
    known = vars(transformers.GenerationConfig())
    return {key: value for key, value in config.items() if key in known and value is not None}


def exported_generation_config(
    spec: ModelSpec,
    source: Settings,
    tokenizer: Any,
    end_token_ids: frozenset[int],
    rollout: RolloutConfig | None,
) -> Settings:
    """It stops at each of the end tokens and, if a sampler ran with `rollout`, draws tokens as that did."""
    settings = dict(source) if rollout is None else _sampling_as(spec, source, rollout)
    outdated = set(settings.pop(STOP_TOKEN_IDS, ()))
    if stops := _tokens_holding(rollout.stop if rollout else (), tokenizer) - end_token_ids:
        settings[STOP_TOKEN_IDS] = sorted(stops)
    listed = token_ids(source.get("eos_token_id"))
    ends = [token for token in listed if token not in outdated]  # first, as the first one pads by default
    ends += [*sorted(end_token_ids.difference(ends)), *sorted(stops)]
    if spec.source.eos_token:  # as in TRL
        ends.sort(key=lambda token: token != tokenizer.eos_token_id)
    if ends != listed:
        settings["eos_token_id"] = ends
        # With this, transformers 4 may discard the file for the keys in config.json.
        settings.pop("_from_model_config", None)
    return settings


def _sampling_as(spec: ModelSpec, source: Settings, rollout: RolloutConfig) -> dict[str, Any]:
    steering = (vars(transformers.GenerationConfig()).keys() | _SERVERS_KEYS) - _NEUTRAL_KEYS
    # Each key that is set here has a default of its own in `generate` or in `pipeline`.
    settings = {key: value for key, value in source.items() if key not in steering} | {
        "do_sample": True,
        "temperature": rollout.temperature,
        "top_k": rollout.top_k or spec.config.vocab_size,  # SGLang and older vLLM refuse 0, transformers -1
        "top_p": rollout.top_p,
    }
    # vLLM takes max_new_tokens as a limit on every request, so none is added. It ignores max_length.
    if source.get("max_new_tokens"):
        return settings | {"max_new_tokens": max(source["max_new_tokens"], rollout.max_completion_length)}
    return settings | {"max_length": max(source.get("max_length") or 0, spec.context_length)}


def _tokens_holding(strings: Collection[str], tokenizer: Any) -> set[int]:
    """As `stop_strings`, the strings themselves would make `pipeline` and a plain `generate` raise."""
    if not strings:
        return set()
    texts = tokenizer.decode([[token] for token in range(len(tokenizer))], clean_up_tokenization_spaces=False)
    return {token for token, text in enumerate(texts) if any(string in text for string in strings)}


def save_as_first_release(spec: ModelSpec, folder: Path) -> None:
    """The config and the tokenizer as the first release exported them, to tell which a user has edited since."""
    config = transformers.AutoConfig.from_pretrained(spec.config_folder, trust_remote_code=False)
    tokenizer = spec.load_tokenizer()
    if spec.scores:
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        config.architectures, config.num_labels = [classifier_name(config)], 1
        config.pad_token_id = tokenizer.pad_token_id
    config.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
