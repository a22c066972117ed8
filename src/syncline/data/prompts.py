"""Rows as prompts to answer. Every row is checked at the start, and tokenised only when it is drawn."""

import copy
import math
from collections.abc import Callable
from typing import Any, Self

from syncline.data.forms.arguments import template_arguments
from syncline.data.forms.defaults import NO_DEFAULTS, Defaults
from syncline.data.forms.standard import continues, prompt_of
from syncline.data.forms.token_ids import prompt_ids_of
from syncline.data.placing import with_pictures
from syncline.data.rows import Rows
from syncline.data.stored_pictures import Stored
from syncline.data.table import Row, RowError
from syncline.data.tokenised import Tokenised
from syncline.data.tokens.parts import Processor
from syncline.errors import InputError
from syncline.pictures import Picture
from syncline.placeholders import Pictures
from syncline.samples import Messages, Prompt

_MOST_KEPT_TOKENS = 2**18  # for later epochs and evaluations: about 10 MB


class Prompts(Tokenised[Prompt]):
    """Rows as tokenised prompts. `max_length` bounds prompt and completion together."""

    too_long = "the prompt leaves no room to answer"
    _has_ids = False  # whether any row is already tokenised

    def __init__(
        self,
        rows: Rows,
        tokenizer: Any,
        max_length: int,
        max_completion_length: int,
        vocab_size: int | None = None,
        processor: Processor | None = None,
        defaults: Defaults = NO_DEFAULTS,
    ) -> None:
        super().__init__(rows, tokenizer, max_length, vocab_size, processor, defaults)
        self.max_completion_length = max_completion_length
        self._tools: list[dict[str, Any]] | None = None
        self._kept: dict[int, list[int]] = {}  # the ids of the rows without pictures that were drawn first
        self._kept_tokens = 0
        self._check_tokens()

    def with_tools(self, schemas: list[dict[str, Any]]) -> Self:
        """For episodes, which need the chat template: a prompt that is text becomes the user's message."""
        if "tools" in self.rows.column_names:
            raise InputError(
                f'{self.rows.key} has a "tools" column, but in episodes the model is shown the tools that can '
                "be run. Remove the column, or give it another name: data.columns.row_tools=tools."
            )
        self._require_text()
        offered = copy.copy(self)
        offered._tools, offered._kept, offered._kept_tokens = schemas, {}, 0
        offered._check_tokens()
        return offered

    def __getitem__(self, index: int) -> Prompt | None:
        """None if the prompt leaves no room to answer. Prompts are never cut."""
        row = self._row(index, Stored.load)
        token_ids, pictures = (self._kept[index], ()) if index in self._kept else self._tokenise(row, index)
        if index not in self._kept and self._kept_tokens < _MOST_KEPT_TOKENS and not pictures:
            self._kept[index], self._kept_tokens = token_ids, self._kept_tokens + len(token_ids)
        room = self.max_length - len(token_ids)
        if room < 1:
            return None
        if self._has_ids and prompt_ids_of(row):  # rewards get its text
            row["prompt"] = self.tokenizer.decode(token_ids, clean_up_tokenization_spaces=False)
        goes_on, content = continues(row), row.pop("prompt")
        max_new_tokens = min(self.max_completion_length, room)
        return Prompt(
            index, self.rows.place(index), content, row, token_ids, max_new_tokens, goes_on, pictures
        )

    def examples(self) -> list[Prompt]:
        """A few that differ in shape, to try another model's template on."""
        return [prompt for index in sorted({0, *self._trials}) if (prompt := self[index])]

    def _contents(self, row: Row) -> list[Any]:
        if (token_ids := prompt_ids_of(row)) is not None:
            self._has_ids = True
            self._check_ids(row, token_ids)
            return []
        prompt_of(row, self.rows.column_names)
        return [with_pictures(row, self._shown(row))]

    def _require_text(self) -> None:
        if self._has_ids:
            index = next(index for index, row in enumerate(self.rows) if prompt_ids_of(row))
            raise self.rows.fault(
                index, RowError("the prompt is token ids, but an episode needs text or messages. Give those.")
            )

    def _shown(self, row: Row) -> str | Messages:
        return self.defaults.shown(row, row["prompt"])[0]

    def _row(self, index: int, load: Callable[[Stored], Picture] = Stored.outline) -> Row:
        try:
            row = self.defaults.with_arguments(self.rows.loaded(index, load))
            if self._has_ids and prompt_ids_of(row):
                return row
            row["prompt"] = with_pictures(row, self._shown(row))
        except RowError as error:
            raise self.rows.fault(index, error) from None
        if self._tools is not None and isinstance(row["prompt"], str):
            row["prompt"] = [{"role": "user", "content": row["prompt"]}]
        return row

    def _check_tokens(self) -> None:
        for index in self._trials:
            self._tokenise(self._row(index), index)
        shortest = math.inf, 0
        for index in range(len(self)):
            shortest = min(shortest, (len(self._tokenise(self._row(index), index)[0]), index))
            if shortest[0] < self.max_length:
                return
        length, index = shortest
        raise InputError(
            f"data.max_length={self.max_length} leaves no row of {self.rows.key} room to answer: "
            f"the shortest prompt ({self.rows.place(index)}) has {length} tokens or more. "
            "Raise data.max_length, or shorten the prompts."
        )

    def _tokenise(self, row: Row, index: int) -> tuple[list[int], Pictures]:
        if self._has_ids and (given := prompt_ids_of(row)):
            return given, ()
        try:
            arguments = template_arguments(row) | ({"tools": self._tools} if self._tools else {})
            chat = self._chat(row["prompt"], arguments)
            token_ids = chat.prompt(row["prompt"], continues(row))
            if not token_ids:
                raise RowError("the prompt has no tokens. Check the row and model.chat_template.")
            self._check_vocabulary(token_ids)
            return token_ids, chat.pictures(row["prompt"], token_ids)
        except RowError as error:
            raise self.rows.fault(index, error) from None


class AgentPrompts(Prompts):
    """The agent decides what the model is shown, so no row is templated or too long, and `tools` is the agent's.

    All have the same few token ids, for what needs some: the check of the sampler, and an episode with no call.
    """

    def _check_rows(self) -> list[int]:
        for index, row in enumerate(self.rows):
            try:
                self._contents(row)
                agent_template_arguments(row)
            except RowError as error:
                raise self.rows.fault(index, error) from None
        self._require_text()
        return []

    def _shown(self, row: Row) -> str | Messages:
        return row["prompt"]  # the endpoint gives the run's system prompt to the agent's requests

    def _tokenise(self, row: Row, index: int) -> tuple[list[int], Pictures]:
        return self._chat("", {}).prompt("Hello"), ()


def agent_template_arguments(columns: Row) -> dict[str, Any]:
    """Those that a row gives each of its episode's requests, which bring their own tools."""
    arguments = template_arguments(columns | {"tools": None})
    if arguments.pop("tools"):
        raise RowError('"chat_template_kwargs" has "tools", but an agent sends its own. Remove them.')
    return arguments
