"""Checks all rows before a run starts, and picks a few to tokenise then: those likeliest to stop it midway.

They are the first of each shape, those that may have too much text, and those with a token that the model lacks.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import islice, pairwise
from typing import Any

from syncline.data.forms.arguments import template_arguments
from syncline.data.rows import Rows
from syncline.data.table import Row, RowError
from syncline.data.tokens.encoder import Arguments
from syncline.data.tokens.fitting import check_can_be_shown, has_text
from syncline.data.tokens.markers import any_of

MAX_SHAPES = 256
MAX_VALUES = 8  # of each key of chat_template_kwargs
MAX_TRIALS = 32  # of the rows that spell a token which the model lacks

_NESTING = ("parameters", "items")
_SCHEMA_FIELDS = ("description", "type", "properties", "required", *_NESTING)


def check_rows(
    rows: Rows, tokenizer: Any, vocab_size: int | None, contents_of: Callable[[Row], Iterable[Any]]
) -> list[int]:
    """Checks every row without tokenising it, and returns those to try. `contents_of` gives its texts or chats."""
    has_template, shapes = bool(tokenizer.chat_template), _Shapes()
    for index, row in enumerate(rows):
        try:
            arguments = template_arguments(row)
            for content in contents_of(row):
                check_can_be_shown(content, arguments, has_template)
                shapes.add(index, arguments, content)
        except RowError as error:
            raise rows.fault(index, error) from None
    added = tokenizer.get_added_vocab().items()
    unknown = [text for text, token in added if vocab_size is not None and token >= vocab_size]
    spelling = islice(rows.matching(any_of(unknown)), MAX_TRIALS) if unknown else ()
    return sorted({*shapes.first, *rows.large, *spelling})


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
            [_kind(each) if len(each) > 2 or not each["content"] else each["role"] for each in content]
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
    return message["role"], frozenset(message), has_text(message), calls
