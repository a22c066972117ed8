import pytest

from syncline.config.load import load_config
from syncline.errors import InputError
from syncline.rewards.scorer import Scorer
from syncline.run.task import Task

SOURCE = """
from neighbour import UNIT
seen = []
LIMIT = 3
def remember(completions, scale=1):
    seen.extend(completions)
    return [scale * UNIT] * len(completions)
def count(completions):
    return [len(seen)] * len(completions)
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(SOURCE)
    (tmp_path / "neighbour.py").write_text("UNIT = 10")
    (tmp_path / "typo.py").write_text("x = 1\ndef f(:\n")
    (tmp_path / "needy.py").write_text("\nimport not_installed_here\n")
    (tmp_path / "dies.py").write_text("import os\nos._exit(3)\n")
    (tmp_path / "runs.py").write_text("from syncline.rewards.scorer import Scorer\nScorer(['exact_match'])\n")
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("by_file", [True, False])
def test_functions_of_a_module_share_state_that_lasts(scoring, tmp_path, by_file):
    where = tmp_path / "mine.py" if by_file else "mine"
    score = scoring({"name": f"{where}:remember", "args": {"scale": 2}}, f"{where}:count")
    assert score.scorer.names == ["remember", "count"]
    assert score({"texts": ["a"], "scale": 5}) == [[21]]
    assert score(["b"]) == [[22]]


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("exact_mach", 'Did you mean "exact_match"'),
        ("absent.py:f", "no file .*absent.py"),
        ("absent:f", "No module named 'absent'"),
        ("typo.py:f", r"SyntaxError.*typo.py, line 2"),
        ("needy.py:f", r"not_installed_here.*needy.py, line 2"),
        ("dies.py:f", "crashed.*exit status 3"),
        ("runs.py:f", "starts a run of its own"),
        ("mine.py:cuont", 'no function "cuont".*Did you mean "count"'),
        ("mine.py:LIMIT", "Name a function"),
        ({"name": "mine.py:remember", "args": {"scael": 2}}, "args.scael.*scale"),
        ({"name": "exact_match", "args": {"case": 2}}, "args.case"),
        ("regex", "args.pattern"),
        ({"name": "regex", "args": {"pattern": "("}}, "not a regular expression"),
        ({"name": "regex", "args": {"pattern": 7}}, "quotes"),
        ({"name": len, "wieght": 2}, "wieght.*weight"),
        (len, "positional-only"),
        (7, "Give a name"),
    ],
)
def test_a_bad_entry_is_refused_at_once(entry, message):
    with pytest.raises(InputError, match=rf"rewards\[1\].*{message}"):
        Scorer(["exact_match", entry])


def test_no_rewards():
    with pytest.raises(InputError, match="rewards is empty"):
        Task(load_config({"model": "any"}), [])


def test_no_is_false_only_to_a_parameter_that_takes_a_bool(scoring):
    def given(solution_str, word, typed: bool, strict=True):
        return {"score": 0, "got": [word, typed, strict]}

    score = scoring({"name": given, "args": {"word": "no", "typed": "On", "strict": "no"}})
    score(["a"])
    assert score.completions[0].extras["got"] == ["no", True, False]
