"""An edit that changes what a function does changes its digest, and no other does."""

import pytest

from syncline.config.inputs import RewardConfig
from syncline.run.code_digest import code_digest

METHOD = "class R:\n def __init__(s, n): s.n = n\n def __call__(s, c): return len(c) > s.n\n"


def digest(source, runs_here=False):
    names = {"__name__": "notebook"}
    exec("import functools, re\n" + source, names)
    return code_digest(names["f"], runs_here=runs_here)


@pytest.mark.parametrize(
    "source",
    [
        "target = X\nf = lambda c: c == target",
        "WORDS = ['a', X]\nf = lambda c: c in WORDS",
        "W = {'a': X}\nf = lambda c: W[c]",
        "P = re.compile('X')\nf = lambda c: P.match(c)",
        "f = lambda c: c in {'a', 'X'}",
        "f = (lambda words: lambda c: c in words)([X])",
        "def g(c): return X\ndef f(c): return [g(x) for x in c]",
        "def f(c, n=X): return n",
        "f = functools.partial(lambda c, n: n, n=X)",
        METHOD + "f = R(X)",
        METHOD + "f = R(X).__call__",
        "class f:\n limit = X",
    ],
)
def test_an_edit_is_noticed(source):
    assert (
        digest(source.replace("X", "1"))
        == digest(source.replace("X", "1"))
        != digest(source.replace("X", "2"))
    )


@pytest.mark.parametrize(
    ("source", "runs_here"),
    [
        ("lower = X\nf = lambda c: c.lower()  # X", False),
        ("api_key = 'sk-Xabcdefghijklmnopqrstuvwx'\nf = lambda c: api_key", False),
        ("calls = X\ndef f(c):\n global calls\n calls += 1", True),
        ("seen = [X]\nf = lambda c: seen.append(c)", True),
    ],
)
def test_what_changes_nothing_is_not(source, runs_here):
    assert digest(source.replace("X", "1"), runs_here) == digest(source.replace("X", "2"), runs_here)


@pytest.mark.parametrize(("variable", "counts"), [("MARK", True), ("JUDGE_KEY", False)])
def test_a_variable_counts_unless_it_is_a_credential(monkeypatch, variable, counts):
    entry, digests = RewardConfig(name="regex", args={"pattern": f"${{{variable}}}"}), set()
    for value in ("first-0123456789abcdef", "other-0123456789abcdef"):
        monkeypatch.setenv(variable, value)
        digests.add(code_digest(entry, runs_here=False))
    assert len(digests) == 1 + counts
