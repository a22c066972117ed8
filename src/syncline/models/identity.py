"""A model's settings, and digests of its tokenizer, template and processor, that outlast an upgrade of transformers."""

import json
from typing import Any

import xxhash

from syncline.models.processor_files import processor_settings
from syncline.models.spec import ModelSpec

# These say how the files were written, or how a new model would start.
_IDLE_SETTINGS = {
    "_name_or_path",
    "architectures",
    "bos_token_id",
    "dtype",
    "eos_token_id",  # compared together with the tokenizer's and the generation config's
    "initializer_range",
    "transformers_version",
    "use_cache",
}
_PROBE = " Don't  GO:\t12345.67 + 8=9?\r\n\n   naïve e\u0301 \ufb01 東京 \U0001f642 a_b-c/d </x> "


def model_settings(config: Any) -> dict[str, Any]:
    """transformers' config, with its defaults filled in."""
    settings = json.loads(config.to_json_string(use_diff=False))
    return {name: value for name, value in settings.items() if name not in _IDLE_SETTINGS}


def tokenizer_digest(tokenizer: Any) -> str:
    """Hashes its tokens, its merges and its ids for an awkward text. Its files change form with releases."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    merges = json.loads(backend.to_str())["model"].get("merges") if backend else None
    token_ids = tokenizer(_PROBE)["input_ids"]
    parts = [
        sorted(tokenizer.get_vocab().items()),
        merges,
        sorted(index for index, token in tokenizer.added_tokens_decoder.items() if token.special),
        [tokenizer.bos_token, tokenizer.eos_token],
        token_ids,
        tokenizer.decode(token_ids, skip_special_tokens=True),
    ]
    return xxhash.xxh3_128_hexdigest(json.dumps(parts).encode())


def processor_digest(spec: ModelSpec) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(processor_settings(spec), sort_keys=True).encode())


def template_digest(tokenizer: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(tokenizer.chat_template, sort_keys=True).encode())
