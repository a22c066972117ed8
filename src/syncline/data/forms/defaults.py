"""A run's system prompt and template arguments, for the rows and requests that have none of their own."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NoReturn, Self

from syncline.config.inputs import DataConfig
from syncline.data.forms.arguments import own_arguments
from syncline.data.forms.context import SYSTEM_COLUMNS, TEMPLATED
from syncline.data.forms.messages import turn
from syncline.data.table import DataSource, Row, RowError
from syncline.samples import Messages


@dataclass(frozen=True)
class Defaults:
    system_prompt: str | None = None
    arguments: Mapping[str, Any] = field(default_factory=dict)
    keeps_text: bool = False  # data.chat=false

    @classmethod
    def of(cls, data: DataConfig) -> Self:
        return cls(data.system_prompt, data.chat_template_kwargs, data.chat is False)

    def for_source(self, source: DataSource) -> Self:
        return type(self)(
            source.system_prompt or self.system_prompt,
            {**self.arguments, **source.chat_template_kwargs},
            self.keeps_text if source.chat is None else not source.chat,
        )

    def __bool__(self) -> bool:
        return bool(self.system_prompt or self.arguments)

    def with_arguments(self, row: Row) -> Row:
        """A null of the row's counts as none, as Parquet gives every row each key that any row has."""
        if not self.arguments:
            return row
        own = {k: v for k, v in own_arguments(row).items() if v is not None or k not in self.arguments}
        return row | {"chat_template_kwargs": {**self.arguments, **own}}

    def with_system(self, messages: Messages) -> Messages:
        if not self.system_prompt or messages[0]["role"] in ("system", "developer"):
            return messages
        return [turn("system", self.system_prompt), *messages]

    def shown(self, row: Row, prompt: Any, *wholes: Any) -> tuple[Any, ...]:
        """The row's prompt, or None, and the whole texts or conversations that begin with it. Raises RowError."""
        parts = prompt, *wholes
        if not self:
            return parts
        has_own = any(isinstance(row.get(name), str) and row[name].strip() for name in SYSTEM_COLUMNS)
        if isinstance(parts[-1], str):
            if prompt is None or self.keeps_text or TEMPLATED.search(prompt):
                return self._in_text(has_own, *parts)
            asked = [turn("user", prompt)]
            parts = asked, *([*asked, turn("assistant", whole[len(prompt) :])] for whole in wholes)
        return parts if has_own else tuple(each and self.with_system(each) for each in parts)

    def refuse(self, reason: str, fix: str) -> NoReturn:
        key = "data.chat_template_kwargs" if self.arguments else "data.system_prompt"
        raise RowError(f"{key} has no effect on this row, as {reason}. {fix}, or remove that key.")

    def _in_text(self, has_own: bool, prompt: str | None, *wholes: str) -> tuple[Any, ...]:
        parts = prompt, *wholes
        text, system = prompt or wholes[0], str(self.system_prompt).strip()
        is_there = system in text if TEMPLATED.search(text) else text.startswith(f"{system}\n")
        if not self.arguments and (has_own or is_there):
            return parts
        if prompt is None:
            self.refuse("it is text with no prompt", 'Give it as "messages" or with a "prompt"')
        if TEMPLATED.search(prompt):
            self.refuse("its prompt has been through a chat template", "Give the bare text or messages")
        if self.arguments:
            self.refuse("data.chat=false keeps its text from the chat template", "Leave out data.chat")
        return tuple(f"{self.system_prompt}\n\n{each}" for each in parts)


NO_DEFAULTS = Defaults()
