"""The tokens with which a chat template closes an assistant's turn. A base model's files seldom list them."""

from itertools import takewhile
from typing import Any

from syncline.data.table import RowError
from syncline.data.tokens.fitting import template_of
from syncline.data.tokens.markers import find_markers, is_tag, is_tool_call_tag
from syncline.samples import Messages, common_prefix

_SAID, _NEXT, _CALL_ID = "Zq7said", "Zq7next", "call00001"
_QUESTION = {"role": "user", "content": "Hello"}
_ANSWER = {"role": "assistant", "content": _SAID}
_FUNCTION = {"name": "probe", "arguments": {"text": _SAID}}
_CALL = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"id": _CALL_ID, "type": "function", "function": _FUNCTION}],
}
_RESULT = {"role": "tool", "name": "probe", "tool_call_id": _CALL_ID, "content": _NEXT}
_PARAMETERS = {"type": "object", "properties": {"text": {"type": "string", "description": "A text."}}}
_TOOLS = [
    {"type": "function", "function": {"name": "probe", "description": "A tool.", "parameters": _PARAMETERS}}
]


def closing_token_ids(tokenizer: Any) -> set[int]:
    """Markers and tags only: a newline or a word that follows a turn may also stand inside one."""
    if not tokenizer.chat_template:
        return set()
    markers = {i for i, token in find_markers(tokenizer).items() if not is_tool_call_tag(token.content)}
    markers.discard(tokenizer.unk_token_id)  # which stands for whatever else follows a turn
    # A tag may also be a plain word of the vocabulary.
    words = takewhile(lambda token: token not in markers, _tail(tokenizer, [_ANSWER]))
    plain = set(words).difference(tokenizer.added_tokens_decoder)
    markers |= {token for token in plain if is_tag(tokenizer.decode([token]))}
    closing = _closes_answer(tokenizer, markers)
    return closing | _closes_call(tokenizer, markers, closing)


def _closes_answer(tokenizer: Any, markers: set[int]) -> set[int]:
    last = _tail(tokenizer, [_ANSWER])
    followed = _tail(tokenizer, [_ANSWER, {"role": "user", "content": _NEXT}])
    # What only a last turn has closes the conversation, as Phi-3's second token does.
    shared = [token for token in last[: common_prefix(last, followed)] if token in markers]
    has_words = bool(tokenizer.decode([token for token in last if token not in markers]).strip())
    if shared and not has_words:
        return {shared[-1]}  # an earlier one closes a part of the turn
    return set([token for token in last if token in markers][:1])  # later ones may open the next turn


def _closes_call(tokenizer: Any, markers: set[int], known: set[int]) -> set[int]:
    last, followed = _tail(tokenizer, [_CALL], _TOOLS), _tail(tokenizer, [_CALL, _RESULT], _TOOLS)
    if not last or known.intersection(followed):
        return set()
    shared = common_prefix(last, followed)
    written = [token for token in last[:shared] if tokenizer.decode([token]).strip()]
    return set([token for token in written[-1:] + followed[shared:] if token in markers][:1])


def _tail(tokenizer: Any, messages: Messages, tools: list[Any] | None = None) -> list[int]:
    """The tokens between what the assistant said and the next message's text, or the end."""
    try:
        text = template_of(tokenizer, {"tools": tools}).write([_QUESTION, *messages], {"tools": tools})
    except RowError:
        return []
    return tokenizer(text.partition(_SAID)[2].partition(_NEXT)[0], add_special_tokens=False)["input_ids"]
