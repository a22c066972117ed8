"""example.txt: one row as the model sees it, with the learnt tokens between brackets."""

import re
from collections.abc import Iterable
from pathlib import Path

from syncline.report.excerpts import clipped
from syncline.report.folder import start_of
from syncline.report.scrubbing import inert

Piece = tuple[str, bool]  # text, and whether it is learnt

_OPEN, _CLOSE = "\u27e6", "\u27e7"
_BRACKET = re.compile(f"[{_OPEN}{_CLOSE}]")
_TITLE = f"One row as the model sees it. It learns what is between {_OPEN} and {_CLOSE}.\n"
_MOST_PIECES, _MOST_CHARACTERS = 40, 4000  # in a report or on a terminal
_MOST_BYTES = 2**25  # a few sequences, each of as much text as a row may have


def example_text(pieces: Iterable[Piece]) -> str:
    return _TITLE + "".join(
        _OPEN + _escaped(text) + _CLOSE if is_learnt else _escaped(text) for text, is_learnt in pieces
    )


def shortened(pieces: list[Piece]) -> list[Piece]:
    """Keeps both ends of each piece, and of the list."""
    if len(left_out := pieces[_MOST_PIECES // 2 : -_MOST_PIECES // 2]) > 1:
        gap = f" [\u2026 {sum(len(text) for text, _ in left_out):,} characters \u2026] "
        pieces = [*pieces[: _MOST_PIECES // 2], (gap, False), *pieces[-_MOST_PIECES // 2 :]]
    return [(clipped(text, _MOST_CHARACTERS), is_learnt) for text, is_learnt in pieces]


def is_example(path: Path) -> bool:
    """Whether this is a file that syncline wrote, and so may replace."""
    title = _TITLE.encode()
    return start_of(path, len(title)) == title


def read_example(path: Path) -> list[Piece]:
    """Empty if the run wrote none."""
    if not is_example(path):
        return []
    with path.open(encoding="utf-8", errors="replace") as file:
        texts = _BRACKET.split(file.read(_MOST_BYTES).removeprefix(_TITLE))
    return [(text, index % 2 == 1) for index, text in enumerate(texts)]


def _escaped(text: str) -> str:
    """A bracket in the row's own text mustn't pass for a mark."""
    return _BRACKET.sub(lambda found: ascii(found[0])[1:-1], inert(text))
