"""Reasoning in an assistant's message, and how it is put back where a chat template cuts it."""

import re
from typing import Any

from syncline.reasoning_tags import TAGS

KEYS = ("reasoning_content", "thinking", "reasoning")  # ours, and what other templates read

_USUAL = "<think>"
_TAIL = 64  # characters at a prompt's end that may be tags


def in_tags(reasoning: str, template: str) -> str:
    opening = next((opening for opening, closing in TAGS.items() if closing in template), _USUAL)
    return opening + "\n" + reasoning.strip("\n") + "\n" + TAGS[opening] + "\n\n" * (opening == _USUAL)


class Reasoning:
    """Finds and restores reasoning for one chat template, by that template's own tags and the usual pair."""

    def __init__(self, template: str) -> None:
        self._template = template
        self.is_named = any(closing in template for closing in TAGS.values())
        own = [opening for opening, closing in TAGS.items() if closing in template or opening == _USUAL]
        self._opening = opening = "|".join(map(re.escape, own))
        self._closing = closing = "|".join(re.escape(TAGS[each]) for each in own)
        self._tag = re.compile(f"{opening}|{closing}")
        self._only_tags = re.compile(rf"(?:\s*(?:{opening}|{closing}))*\s*")
        self._last_tags = re.compile(rf"(?:(?:{opening}|{closing})\s*)*\Z")
        self._opened = re.compile(rf"(?:{opening})\s*\Z")
        self._opens = re.compile(rf"\A\s*(?:{opening})\n*")
        self._through_closing = re.compile(rf".*(?:{closing})\s*", re.S)

    def split(self, message: dict[str, Any]) -> tuple[str, dict[str, Any]]:
        """The reasoning with its tags, or "", and the message without it."""
        content = message["content"] or ""
        found = self._through_closing.match(content)
        inline = found[0] if found else content * self.is_unfinished(content)
        apart = in_tags(message[KEYS[0]], self._template) if message.get(KEYS[0]) else ""
        rest = {key: value for key, value in message.items() if key not in KEYS}
        return apart + inline, rest | ({"content": content[len(inline) :]} if inline else {})

    def is_only_tags(self, text: str) -> bool:
        return bool(self._only_tags.fullmatch(text))

    def is_opened(self, prompt: str) -> bool:
        return bool(self._opened.search(prompt[-_TAIL:]))

    def is_unfinished(self, content: str) -> bool:
        return bool(self._opens.match(content)) and not self._through_closing.match(content)

    def is_kept(self, reasoning: str, asked: str, prompt: str, answer: str, answer_without: str) -> bool:
        """Whether the template wrote all of it, with no tag twice. `asked` has the generation prompt."""
        texts = [text.strip() for text in self._tag.split(reasoning) if text.strip()]
        turn = self._ending(prompt) + answer
        for tag in (self._opening, self._closing):
            if len(re.findall(tag, turn)) > max(1, len(re.findall(tag, reasoning))):
                return False
        if self.is_opened(asked) and not re.search(self._opening, turn):
            return False
        is_there = bool(texts or self._tag.search(turn))
        return is_there and all(answer.count(text) > answer_without.count(text) for text in texts)

    def put_back(self, reasoning: str, asked: str, prompt: str, answer: str) -> tuple[str, str]:
        """The prompt and the answer of a turn that was written without `reasoning`, with it."""
        answer = self._only_tags.sub("", answer, count=1)
        if self.is_opened(asked):
            return asked, self._opens.sub("", reasoning) + answer
        return prompt.removesuffix(self._ending(prompt)), reasoning + answer

    def _ending(self, prompt: str) -> str:
        return self._last_tags.findall(prompt[-_TAIL:])[0]
