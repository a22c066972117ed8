"""The terminal's side of `syncline chat`. Only the model's answers go to standard output."""

import io
import json
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING

from syncline.cli.output import complain, note, say
from syncline.data.table import MAX_TEXT_BYTES
from syncline.errors import InputError

if TYPE_CHECKING:
    from syncline.episodes.parsing import Turn
    from syncline.recipes.chat import Conversation

_HELP = "End a line with \\ to go on in the next. /clear starts anew, and /exit or Ctrl-D ends. Ctrl-C stops a reply."


def talk(conversation: "Conversation") -> None:
    """At a terminal, a fault or Ctrl-C costs only that turn."""
    is_typed = sys.stdin.isatty()
    if is_typed:
        note(_HELP)
    for text in _messages(_typed() if is_typed else _piped()):
        if text.strip() == "/exit":
            return
        if text.strip() == "/clear":
            conversation.messages = []
            continue
        try:
            _reply(conversation, text)
        except (InputError, KeyboardInterrupt) as error:
            if not is_typed:
                raise
            if isinstance(error, InputError):
                complain("error", f"{error} /clear starts anew.")
            else:
                note("\nStopped. That message and its reply are forgotten.")


def _reply(conversation: "Conversation", text: str) -> None:
    is_reasoning = False

    def show(more: "Turn") -> None:
        nonlocal is_reasoning
        if more.reasoning:
            note(more.reasoning if is_reasoning else f"(reasoning) {more.reasoning}", end="")
            is_reasoning = True
        if more.content and is_reasoning:
            note("\n")
            is_reasoning = False
        say(more.content, end="")

    choice = conversation.reply(text, show)
    if is_reasoning:
        note("")
    say("")
    if choice.finish_reason == "length":
        count = len(choice.exchange.sampled.token_ids)
        complain("warning", f"The reply was cut off after {count:,} tokens, by --max-tokens or the context.")


def _messages(lines: Iterator[str]) -> Iterator[str]:
    begun: list[str] = []
    size = 0
    for line in lines:
        if (size := size + len(line)) > MAX_TEXT_BYTES:
            raise InputError("A message is over 4 MiB, the limit. Shorten it.")
        begun.append(line.removesuffix("\\"))
        if not line.endswith("\\"):
            text, begun, size = "\n".join(begun), [], 0
            if text.strip():
                yield text
    if (text := "\n".join(begun)).strip():
        yield text


def _typed() -> Iterator[str]:
    is_shown = sys.stdout.isatty()  # `input` writes its prompt there
    with suppress(ImportError):
        if is_shown:
            import readline  # noqa: F401 (it gives `input` editing and a history)
    while True:
        note("" if is_shown else "> ", end="\n" if is_shown else "")
        try:
            yield input("> " if is_shown else "")
        except EOFError:
            note("")
            return


def _piped() -> Iterator[str]:
    stream = sys.stdin.buffer
    start = stream.peek(4)[:4] if isinstance(stream, io.BufferedReader) else b""
    file = io.TextIOWrapper(stream, json.detect_encoding(start))
    try:
        while line := file.readline(MAX_TEXT_BYTES + 2):
            yield line.removesuffix("\n")
    except UnicodeError:
        raise InputError("The input is not Unicode text. Convert it to UTF-8.") from None
    finally:
        file.detach()
