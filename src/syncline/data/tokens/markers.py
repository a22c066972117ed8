"""Which of a tokenizer's added tokens are markers: control tokens that only a chat template may write."""

import re
from collections.abc import Collection
from itertools import groupby
from typing import Any

# In a tokenizer's config: the tokens that `model.add_tokens` made, which rows may use whatever they look like.
OWN_TOKENS = "syncline_added_tokens"
# Many markers are not flagged as special: DeepSeek's roles, Mistral's [INST], Qwen's <tool_response>.
_SHAPED_AS_MARKER = re.compile(
    r"<[|\uff5c].*>|<.*[|\uff5c]>|\[/?[A-Z_]{3,}\]|<</?SYS>>|</?(\w+_of_\w+|tool\w*|system|user|assistant)>"
)
_TAG = re.compile(r"[<\[].*[>\]]")
_REASONING = re.compile(
    r"think|thought|reason|reflect|[</_](answer|solution)\|?>|<\|channel>|<channel\|>", re.I
)
_TOOL_CALL = re.compile(
    r'(tool|function).?(call|sep)|python_tag|arg_(key|value)|\[(ARGS|CALL_ID)\]|\|"\|', re.I
)


def find_markers(tokenizer: Any, picture_id: int | None = None) -> dict[int, Any]:
    """Each `AddedToken` by its id. Reasoning tags are not among them, nor words and spaces added as tokens."""
    templates, named = str(tokenizer.chat_template), getattr(tokenizer, "chat_control_tokens", None) or ()
    own = set(getattr(tokenizer, "init_kwargs", {}).get(OWN_TOKENS, ()))

    def is_marker(token: Any) -> bool:
        text = token.content
        if len(text.strip()) < 2 or _REASONING.search(text):  # a single character has no other spelling
            return False
        is_written = text in templates and is_tag(text)
        is_shaped = text not in own and _SHAPED_AS_MARKER.fullmatch(text)
        return bool(token.special or text in named or is_written or is_shaped)

    added = tokenizer.added_tokens_decoder.items()
    return {index: token for index, token in added if index == picture_id or is_marker(token)}


def is_tag(text: str) -> bool:
    return bool(_TAG.fullmatch(text))


def is_tool_call_tag(marker: str) -> bool:
    return bool(_TOOL_CALL.search(marker))


def any_of(texts: Collection[str]) -> str:
    """A pattern that matches where one of them starts. It is a tree, as a tokenizer may have thousands."""
    if "" in texts:
        return ""
    branches = [
        re.escape(first) + any_of([text[1:] for text in alike])
        for first, alike in groupby(sorted(texts), lambda text: text[0])
    ]
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches) or '(?!)'})"
