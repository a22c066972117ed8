"""The pages of the manual, and the code in them."""

import re
import shlex
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]

_FENCED = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.M | re.S)
_STARTS_AS_COMMAND = re.compile(r"(\.venv/bin/)?(syncline|python3?|make|pip) ")


def blocks(page, *languages):
    found = _FENCED.findall(page.read_text(encoding="utf-8"))
    return [textwrap.dedent(code) for language, code in found if language in languages]


def scripts(page):
    """A block with no language is output, unless it starts as a command does."""
    return [
        textwrap.dedent(code)
        for language, code in _FENCED.findall(page.read_text(encoding="utf-8"))
        if language in ("sh", "bash", "shell") or (not language and _STARTS_AS_COMMAND.match(code.lstrip()))
    ]


def commands(script):
    """The words of each command, less the variables set before it and the folder of the virtual environment."""
    for line in re.split(r"\n| && ", script.replace("\\\n", " ")):
        words = shlex.split(line, comments=True)
        while words and re.match(r"[A-Z_]+=", words[0]):
            words.pop(0)
        if words:
            yield [words[0].removeprefix(".venv/bin/"), *words[1:]]
