"""Keeps credentials and control characters out of all that a run shows: text, errors and log records."""

import logging
import re
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from syncline.config.secrets import scrub
from syncline.errors import RunError, SynclineError

# Controls but tab and newline, the marks that break or reorder lines, and halves of surrogate pairs.
_STEERING = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def inert(text: str) -> str:
    r"""Text from outside, with each such character spelt out, as in `\x1b`, and with credentials hidden."""
    return _STEERING.sub(lambda found: ascii(found[0])[1:-1], scrub(text))


def one_line(text: str) -> str:
    """For a name, which mustn't be able to pass for further lines of a listing."""
    return inert(text).replace("\n", r"\n").replace("\t", r"\t")


@contextmanager
def scrubbed() -> Iterator[None]:
    """Covers every logger of the process, since a library may log a URL with its key."""
    make_record = logging.getLogRecordFactory()
    logging.setLogRecordFactory(partial(_scrubbed_record, make_record))
    try:
        yield
    except BaseException as error:
        _scrub_error(error)
        if not isinstance(error, Exception) or not _leaks(error):
            raise
        # It makes its text from more than its arguments, so another has to stand in for it.
        stand_in = RunError(inert(_as_text(error)))
        try:
            raise stand_in from None
        finally:
            stand_in.__context__ = None
    finally:
        logging.setLogRecordFactory(make_record)


def _scrubbed_record(make_record: Callable[..., logging.LogRecord], *args: Any, **kwargs: Any) -> Any:
    record = make_record(*args, **kwargs)
    with suppress(Exception):  # a message that can't be formatted is for its handler to report
        message = record.getMessage()
        clean = inert(message) if record.name.partition(".")[0] == "syncline" else scrub(message)
        if clean != message:
            record.msg, record.args = clean, ()
        if record.exc_info and (error := record.exc_info[1]) and _leaks(error):
            record.exc_info, record.exc_text = None, scrub(_as_text(error))
    return record


def _scrub_error(error: BaseException) -> None:
    clean = inert if isinstance(error, SynclineError) else scrub
    error.args = tuple(clean(part) if type(part) is str else part for part in error.args)
    if any(earlier and _leaks(earlier) for earlier in (error.__cause__, error.__context__)):
        error.__cause__ = error.__context__ = None


def _leaks(error: BaseException) -> bool:
    """By its own text, or that of an error behind it. Lines of source don't count."""
    text = "".join(traceback.format_exception_only(error))
    behind, seen = [error], {id(error)}
    for each in behind:
        for earlier in (each.__cause__, each.__context__, *getattr(each, "exceptions", ())):
            if isinstance(earlier, BaseException) and id(earlier) not in seen:
                seen.add(id(earlier))
                behind.append(earlier)
                text += "".join(traceback.format_exception_only(earlier))
    return scrub(text) != text


def _as_text(error: BaseException) -> str:
    return "".join(traceback.format_exception(error)).rstrip()
