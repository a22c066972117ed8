"""What prompts and offline examples share: all rows are checked before a run starts, and tokenised when drawn.

A few are tried at the start, which are the likeliest to stop it midway: the first of each shape, those that may
have too much text, and those with a token that the model lacks or a picture's placeholder.
No picture is decoded until its row is drawn.
"""

import logging
import math
import re
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import islice, pairwise
from typing import Any, Generic, TypeVar

from syncline.data.forms.arguments import template_arguments
from syncline.data.forms.defaults import Defaults
from syncline.data.forms.pictures import PICTURE_COLUMNS, stored_in
from syncline.data.rows import Rows
from syncline.data.table import Row, RowError
from syncline.data.tokens.chat import Chat
from syncline.data.tokens.encoder import Arguments, Encoder
from syncline.data.tokens.fitting import check_can_be_shown, has_text, template_of
from syncline.data.tokens.markers import any_of
from syncline.data.tokens.parts import Processor

logger = logging.getLogger(__name__)

T = TypeVar("T", covariant=True)

MAX_SHAPES = 256
MAX_VALUES = 8  # of each key of chat_template_kwargs
MAX_TRIALS = 32  # of the rows that spell a token which the model lacks

_NESTING = ("parameters", "items")
_SCHEMA_FIELDS = ("description", "type", "properties", "required", *_NESTING)


class Tokenised(ABC, Generic[T]):
    """Rows as prompts or as offline examples, for a model that embeds `vocab_size` tokens."""

    too_long: str  # what is wrong with a row that is skipped for its length
    _end_token_ids: frozenset[int] = frozenset()

    def __init__(
        self,
        rows: Rows,
        tokenizer: Any,
        max_length: int,
        vocab_size: int | None,
        processor: Processor | None,
        defaults: Defaults,
    ) -> None:
        self.rows, self.tokenizer, self.max_length = rows, tokenizer, max_length
        self.vocab_size, self._encoder = vocab_size or math.inf, Encoder(tokenizer, processor)
        self.processor, self.defaults = processor, defaults.for_source(rows.source)
        self._trials = self._check_rows()

    def __len__(self) -> int:
        return len(self.rows)

    @abstractmethod
    def __getitem__(self, index: int) -> T | None:
        """None if the row is to be skipped."""

    def why_skipped(self, index: int) -> str:
        return (
            f"{self.too_long} within data.max_length={self.max_length}. "
            "Such rows are skipped and counted; raise data.max_length to use them."
        )

    @abstractmethod
    def _contents(self, row: Row) -> Iterable[Any]:
        """Its texts or conversations. Raises RowError."""

    def _check_rows(self) -> list[int]:
        """Checks every row without tokenising it, and returns those to try."""
        rows, has_template, shapes = self.rows, bool(self.tokenizer.chat_template), _Shapes()
        picture_id, spelt = self._encoder.picture_id, []
        placeholder = None if picture_id is None else self.tokenizer.convert_ids_to_tokens(picture_id)
        for index, row in enumerate(rows):
            try:
                arguments = template_arguments(self.defaults.with_arguments(row))
                for content in self._contents(row):
                    check_can_be_shown(content, arguments, has_template)
                    shapes.add(index, arguments, content)
                    if placeholder and isinstance(content, str) and placeholder in content:
                        spelt.append(index)
            except RowError as error:
                raise rows.fault(index, error) from None
        added = self.tokenizer.get_added_vocab().items()
        unknown = [text for text, token in added if token >= self.vocab_size]
        spelling = islice(rows.matching(any_of(unknown)), MAX_TRIALS) if unknown else ()
        return sorted({*shapes.first, *rows.large, *spelling, *spelt[:MAX_TRIALS]})

    def _chat(self, content: Any, arguments: Arguments) -> Chat:
        if isinstance(content, list):
            template_of(self.tokenizer, arguments).check_arguments(
                arguments, content, self.defaults.arguments
            )
        return Chat(self._encoder, self._end_token_ids, arguments, self.max_length)

    def _check_ids(self, row: Row, token_ids: list[int]) -> None:
        """Those that a row brings. No template sees them, so nothing can be added."""
        if self.defaults:
            self.defaults.refuse("it is token ids", "Put that into the ids")
        if (token := max(token_ids)) >= self.vocab_size:
            raise RowError(
                f"the row has the id {token}, but the model has embeddings for {self.vocab_size} tokens. "
                "Tokenise it with the model's own tokenizer."
            )
        has_pictures = self.rows.has_pictures and any(stored_in(row.get(name)) for name in PICTURE_COLUMNS)
        if has_pictures or self._encoder.picture_id in token_ids:
            raise RowError("the row has token ids and a picture or its placeholder. Give it as messages.")

    def _check_vocabulary(self, token_ids: list[int]) -> None:
        """Refuses a token that only the tokenizer has, which the model would embed as zeros."""
        if (token := max(token_ids)) >= self.vocab_size:
            raise RowError(
                f"the row has the token {self.tokenizer.decode([token])!r} (id {token}), but the model has "
                f"embeddings for {self.vocab_size} tokens. Use the model's own tokenizer, or list it in "
                "model.add_tokens."
            )


def suggest_chat(rows: Rows, tokenizer: Any, *, is_online: bool) -> bool:
    """Warns, and returns True, if any prompt is bare text: a chat model often ends at once on that."""
    if not tokenizer.chat_template or "prompt" not in rows.column_names:
        return False
    # A prompt with the template's own tokens has been through it by hand.
    is_templated = re.compile(any_of([*filter(str.strip, tokenizer.get_added_vocab())])).search
    for index, row in enumerate(rows):
        prompt = row.get("prompt")
        if not isinstance(prompt, str) or is_templated(prompt):
            continue
        # Offline, messages beside it make it a turn already.
        answers = (row.get(column) for column in ("completion", "chosen", "messages"))
        if is_online or not isinstance(next(filter(None, answers), None), list):
            logger.warning(
                "%s: the prompt is plain text, so the model's chat template is not used, and a chat model may "
                "answer with nothing. Set data.chat=true to use it, or data.chat=false to keep plain text.",
                rows.place(index),
            )
            return True
    return False


class _Shapes:
    """Finds the first row with each order of roles and each field, as those are what a template refuses."""

    def __init__(self) -> None:
        self._seen: set[Any] = set()
        self._traits: set[Any] = set()
        self.first: list[int] = []
        self._values: defaultdict[str, set[Any]] = defaultdict(set)

    def add(self, index: int, arguments: Arguments, content: Any) -> None:
        """`content` is the row's text or messages."""
        if isinstance(content, str) or len(self.first) >= MAX_SHAPES:
            return
        kinds = tuple(
            [
                each["role"]
                if len(each) == 2 and type(text := each["content"]) is str and text
                else _kind(each)
                for each in content
            ]
        )
        extras = frozenset(self._extras(arguments))
        if (kinds, extras) in self._seen:
            return
        if len(self._seen) < MAX_SHAPES:
            self._seen.add((kinds, extras))
        traits = {(pair, bool(arguments.get("tools"))) for pair in pairwise(("", *kinds, ""))} | extras
        if not traits <= self._traits:
            self._traits |= traits
            self.first.append(index)

    def _extras(self, arguments: Arguments) -> Iterator[Any]:
        """A template may take only some values of a key, and may need a schema's optional fields."""
        for key, value in arguments.items():
            if key == "tools":
                yield from (field for tool in value or () for field in _fields(tool["function"]))
            elif value is not None:
                value = value if isinstance(value, str | int) else bool(value)
                if len(self._values[key]) < MAX_VALUES:
                    self._values[key].add(value)
                yield key, value if value in self._values[key] else None


def _fields(schema: Any) -> Iterator[Any]:
    """For a function, and for each schema in it: which usual fields it has, and of what type."""
    if not isinstance(schema, dict):
        yield type(schema)
        return
    yield tuple([type(schema.get(field)) for field in _SCHEMA_FIELDS])
    properties = schema.get("properties")
    for inner in (*(properties.values() if isinstance(properties, dict) else ()), *map(schema.get, _NESTING)):
        if inner is not None:
            yield from _fields(inner)


def _kind(message: dict[str, Any]) -> Any:
    calls = min(2, len(message.get("tool_calls") or ()))
    return message["role"], frozenset(message), has_text(message), calls, isinstance(message["content"], list)
