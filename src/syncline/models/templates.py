"""Chat templates as a run renders them: on a clock that stands still, and with a limit on what they write."""

from collections.abc import Iterator
from datetime import datetime
from functools import partial
from typing import Any

from transformers.utils.chat_template_utils import _compile_jinja_template

MAX_OUTPUT_CHARACTERS = 16 * 2**20  # more than is ever tokenised
_TOO_LONG = f"it writes over {MAX_OUTPUT_CHARACTERS:,} characters, the limit"


def pin_templates(tokenizer: Any, started: datetime) -> None:
    """From now on `strftime_now` gives `started` in this tokenizer's templates. Its files don't change."""
    tokenizer.apply_chat_template = partial(_apply, tokenizer, started)


def _apply(
    tokenizer: Any,
    started: datetime,
    conversation: Any,
    /,
    *,
    chat_template: str | None = None,
    **options: Any,
) -> Any:
    source = tokenizer.get_chat_template(chat_template, options.get("tools"))
    return type(tokenizer).apply_chat_template(
        tokenizer, conversation, chat_template=_stand_in(source, started), **options
    )


def _stand_in(source: str, started: datetime) -> str:
    """A text under which transformers' cache of compiled templates holds our version of `source`.

    transformers passes no function to a template, and each compiled template has an environment of its own.
    The text is a comment, so that nothing in it runs unchecked, and quotes the source, which transformers
    searches for keywords.
    """
    text = f"{{# {started.isoformat()} {source.replace('#}', '# }')} #}}"
    cached = _compile_jinja_template(text)
    if not isinstance(cached.root_render_func, partial):
        environment = cached.environment
        environment.globals["strftime_now"] = started.strftime
        environment.intercepted_binops = frozenset("*")
        environment.binop_table["*"] = _multiply
        compiled = environment.from_string(source)
        cached.blocks = compiled.blocks
        cached.root_render_func = partial(_limited, compiled.root_render_func)
    return text


def _limited(render: Any, context: Any) -> Iterator[str]:
    length = 0
    for piece in render(context):
        length += len(piece)
        if length > MAX_OUTPUT_CHARACTERS:
            raise OverflowError(_TOO_LONG)
        yield piece


def _multiply(left: Any, right: Any) -> Any:
    for items, count in ((left, right), (right, left)):
        is_repeat = isinstance(items, str | list | tuple) and isinstance(count, int)
        if is_repeat and len(items) * count > MAX_OUTPUT_CHARACTERS:
            raise OverflowError(_TOO_LONG)
    return left * right
