"""Escapes the control characters in text from a model, a tool or a data file, before it is shown."""

import re

from syncline.config.secrets import scrub

# Controls but tab and newline, the marks that break or reorder lines, and halves of surrogate pairs.
_STEERING = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def inert(text: str) -> str:
    r"""With each such character spelt out, as in `\x1b`, and with credentials hidden."""
    return _STEERING.sub(lambda found: ascii(found[0])[1:-1], scrub(text))


def one_line(text: str) -> str:
    """For a name, which mustn't be able to pass for further lines of a listing."""
    return inert(text).replace("\n", r"\n").replace("\t", r"\t")
