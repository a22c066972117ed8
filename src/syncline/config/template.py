"""The names that `chat_template_kwargs` may not set, in a row or in the config."""

import re
from collections.abc import Iterable
from typing import Any

# What steers apply_chat_template, and then the names that a template has from it, from Jinja and the tokenizer.
_RESERVED = re.compile(
    r"self|conversations?|(chat|compiled)_template|add_generation_prompt|continue_final_message|tokenize"
    r"|sanitize_control_tokens|padding|truncation|max_length|tokenizer_kwargs"
    r"|return_(tensors|dict|assistant_tokens_mask)"
    r"|messages|strftime_now|raise_exception|range|dict|namespace|lipsum|cycler|joiner|\w+_token"
)
THINKING_SWITCHES = ("enable_thinking", "thinking")


def reserved(keys: Iterable[Any]) -> list[Any]:
    return [key for key in keys if not isinstance(key, str) or _RESERVED.fullmatch(key)]
