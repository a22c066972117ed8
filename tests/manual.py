"""The pages of the manual, and the code in them."""

import re
import shlex
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
QUOTES_SOURCE = ROOT / "docs/architecture.md"  # its Python is the project's own, and no program of a user's

FENCED = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.M | re.S)
_COMMAND = re.compile(r"^ *(\.venv/bin/)?(syncline|python3?|make|pip) ", re.M)


def fenced(page):
    """Each block's language and code. Plain text is output, unless a line of it starts as a command does."""
    for language, code in FENCED.findall(page.read_text(encoding="utf-8")):
        if language in ("", "text"):
            language = "sh" if _COMMAND.search(code) else "text"
        yield language, textwrap.dedent(code)


def blocks(page, language):
    return [code for found, code in fenced(page) if found == language]


def commands(script):
    """The words of each command, less the variables set before it and the folder of its program."""
    for line in re.split(r"\n| && ", script.replace("\\\n", " ")):
        words = shlex.split(line, comments=True)
        while words and re.match(r"\w+=", words[0]):
            words.pop(0)
        if words:
            yield [Path(words[0]).name, *words[1:]]
