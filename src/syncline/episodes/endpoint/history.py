"""The replies that a client has had, and the one of them that a new request extends."""

import hashlib
import json
import math
from itertools import accumulate
from typing import Any

from syncline.episodes.record import Exchange
from syncline.pictures import Picture
from syncline.samples import Messages

_TOKEN_BYTES = 16  # as an exchange holds it, with its text


def chat_keys(context: Any, messages: Messages) -> list[bytes]:
    """One for each of the conversation's beginnings."""
    return [*accumulate(messages, key_after, initial=hashlib.blake2b(_as_json(context)).digest())][1:]


def key_after(key: bytes, message: dict[str, Any]) -> bytes:
    """By what the message says. Clients change call ids and drop reasoning."""
    calls = [call["function"] for call in message.get("tool_calls", ())]
    said = _as_json([message["role"], message["content"], calls])
    return hashlib.blake2b(key + said, digest_size=16).digest()


def _as_json(value: Any) -> bytes:
    """Raises UnicodeError for text that no tokenizer would take."""
    return json.dumps(value, sort_keys=True, ensure_ascii=False, default=_digest).encode()


def _digest(picture: Picture) -> str:
    return picture.digest


class History:
    """Past `most_bytes`, it forgets the oldest. A plain prompt's key is the prompt itself, with the reply."""

    def __init__(self, most_bytes: float = math.inf) -> None:
        self._room = most_bytes
        self._replies: dict[bytes, list[Exchange]] = {}
        self._entries: dict[Exchange, tuple[bytes, int]] = {}  # each one's key and size, the oldest first
        self._continued: set[Exchange | None] = set()

    def add(self, key: bytes, exchange: Exchange, tokens: int) -> None:
        """`tokens` are those of its whole sequence, which it keeps in memory, with its pictures."""
        size = len(key) + len(repr(exchange.asked)) + _TOKEN_BYTES * tokens
        size += sum(len(each.picture.data) for each in exchange.pictures())
        self._replies.setdefault(key, []).append(exchange)
        self._entries[exchange], self._room = (key, size), self._room - size
        if exchange.parent in self._entries:
            self._continued.add(exchange.parent)
        while self._room < 0:
            self.remove(next(iter(self._entries)))

    def remove(self, exchange: Exchange) -> None:
        if exchange in self._entries:
            key, size = self._entries.pop(exchange)
            self._room += size
            self._continued.discard(exchange)
            self._replies[key].remove(exchange)
            if not self._replies[key]:
                del self._replies[key]

    def extended_by_chat(self, keys: list[bytes], messages: Messages) -> tuple[Exchange | None, Messages]:
        """The reply at which the longest known beginning ends, and the messages after it."""
        for index in reversed(range(len(keys))):
            found = [
                each for each in self._replies.get(keys[index], ()) if _may_be(each.messages(), messages)
            ]
            if found:
                return self._likeliest(found, messages[index]), messages[index + 1 :]
        return None, messages

    def extended_by_plain(self, prompt: bytes) -> tuple[Exchange | None, bytes]:
        if not (key := max(filter(prompt.startswith, self._replies), key=len, default=b"")):
            return None, prompt
        return self._likeliest(self._replies[key], {}), prompt[len(key) :]

    def _likeliest(self, alike: list[Exchange], echoed: dict[str, Any]) -> Exchange:
        """Of replies that read the same: that with these call ids, then one not yet continued, then the latest."""
        calls = echoed.get("tool_calls")
        return max(
            alike[::-1],
            key=lambda each: (each.message.get("tool_calls") == calls, each not in self._continued),
        )


def _may_be(known: Messages, echoed: Messages) -> bool:
    """Reasoning may have been dropped, but not changed."""
    thoughts = (
        (each.get("reasoning_content", "").strip(), own) for own, each in zip(known, echoed, strict=False)
    )
    return all(not text or text == own.get("reasoning_content", "").strip() for text, own in thoughts)
