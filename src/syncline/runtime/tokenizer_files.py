"""A tokenizer's files, edited only where a run changed it: its template, its tokens and its padding."""

from typing import Any

from syncline.checkpoint.model_files import settings_in, with_settings
from syncline.config.inputs import ModelConfig
from syncline.data.tokens.markers import OWN_TOKENS
from syncline.shards.files import ADDED_TOKENS, TOKENIZER_BACKEND, TOKENIZER_CONFIG

Files = dict[str, bytes]
_SPECIAL = "special_tokens_map.json"
_FIELDS = ("content", "single_word", "lstrip", "rstrip", "normalized", "special")


def with_template(files: Files, template: str) -> Files:
    """It takes the place of every template that the source has. Any reader finds one in the tokenizer's config."""
    files = {name: data for name, data in files.items() if not name.startswith("additional_chat_templates/")}
    places = [
        name
        for name in (TOKENIZER_CONFIG, "chat_template.json", "processor_config.json")
        if "chat_template" in settings_in(files, name)
    ]
    if "chat_template.jinja" in files:
        files["chat_template.jinja"] = template.encode()
    else:
        places.append(TOKENIZER_CONFIG)
    for name in places:
        files = with_settings(files, name, settings_in(files, name) | {"chat_template": template})
    return files


def with_tokens(files: Files, tokenizer: Any, source: ModelConfig) -> Files:
    """In each place where the source lists its added tokens."""
    added = {
        index: {field: getattr(token, field) for field in _FIELDS}
        for index, token in sorted(tokenizer.added_tokens_decoder.items())
    }
    config = settings_in(files, TOKENIZER_CONFIG)
    if TOKENIZER_BACKEND in files:
        listed = [{"id": index, **token} for index, token in added.items()]
        files = with_settings(
            files, TOKENIZER_BACKEND, settings_in(files, TOKENIZER_BACKEND) | {"added_tokens": listed}
        )
    if ADDED_TOKENS in files or not (TOKENIZER_BACKEND in files or "added_tokens_decoder" in config):
        ids = {token["content"]: index for index, token in added.items() if token["content"] in source.tokens}
        files = with_settings(files, ADDED_TOKENS, settings_in(files, ADDED_TOKENS) | ids)
    if "added_tokens_decoder" in config:
        config["added_tokens_decoder"] = {str(index): token for index, token in added.items()}
    if own := tokenizer.init_kwargs.get(OWN_TOKENS):
        config[OWN_TOKENS] = own
    files = with_settings(files, TOKENIZER_CONFIG, config)
    for name in _naming_special_tokens(files) if source.eos_token else ():
        files = with_settings(files, name, settings_in(files, name) | {"eos_token": source.eos_token})
    return files


def padding_with(files: Files, eos_token: str) -> Files:
    for name in _naming_special_tokens(files):
        settings = settings_in(files, name)
        files = with_settings(files, name, settings | {"pad_token": settings.get("eos_token") or eos_token})
    return files


def _naming_special_tokens(files: Files) -> set[str]:
    return {TOKENIZER_CONFIG} | ({_SPECIAL} & files.keys())
