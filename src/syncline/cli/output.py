"""All that the commands themselves print. It is inert, and a stream that has closed shows no traceback."""

import errno
import json
import logging
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from syncline.config.secrets import scrub
from syncline.report.scrubbing import inert


def say(text: str, end: str = "\n") -> None:
    encoding = sys.stdout.encoding or "utf-8"  # a row may have characters that the terminal lacks
    try:
        print(inert(text).encode(encoding, "backslashreplace").decode(encoding), end=end, flush=True)
    except OSError as error:
        if error.errno not in (errno.EPIPE, errno.EIO):  # a pipe's reader has gone, or the terminal
            raise
        sys.exit(128 + signal.SIGPIPE)


def say_json(values: dict[str, Any]) -> None:
    say(json.dumps({scrub(name): value for name, value in values.items()}))


def complain(kind: str, text: str) -> None:
    note(f"{kind}: {text}")


def note(text: str, end: str = "\n") -> None:
    # Looked up each time, because the progress bar swaps sys.stderr to keep lines above itself.
    with suppress(OSError):
        print(inert(text), end=end, file=sys.stderr, flush=True)


class _Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        complain("warning", record.getMessage())


@contextmanager
def terminal() -> Iterator[None]:
    """Shows syncline's warnings, and keeps a closed stream from changing the exit status."""
    for name in ("stdin", "stdout", "stderr"):
        if getattr(sys, name) is None:  # closed from the start, so the next file opened would take its place
            descriptor = os.open(os.devnull, os.O_RDWR)
            os.set_inheritable(descriptor, True)
            setattr(sys, name, os.fdopen(descriptor, "r" if name == "stdin" else "w"))
    logger, warnings = logging.getLogger("syncline"), _Warnings(logging.WARNING)
    logger.addHandler(warnings)
    try:
        yield
    finally:
        logger.removeHandler(warnings)
        for stream in (sys.stdout, sys.stderr):
            try:
                stream.flush()
            except OSError:  # Python would try again as it exits, and then exit with 120
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
