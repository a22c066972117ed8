import tempfile

import pytest

from syncline.errors import InputError
from syncline.rewards.code import _program

TESTS = ["assert add(1, 2) == 3", "assert add(2, 2) == 4", "assert add(0, 0) == 0", "assert add(5, 0) == 5"]


def block(body):
    return f"```python\ndef add(a, b):\n    {body}\n```"


def test_the_score_is_the_share_of_tests_and_neighbours_dont_change_it(scoring):
    arguments = {"seconds": 0.3, "memory_mb": 128}
    score = scoring(
        {"name": "code", "args": arguments},
        {"name": "code", "args": arguments | {"all_or_nothing": True}, "weight": 10, "workers": 1},
    )
    texts = [
        "```\nimport os\nwhile True: os.fork()\n```",
        block("return a + b"),
        "```\nwhile True: pass\n```",
        block("return a * b"),
        block("return a + b if b else bytes(2**30)"),
        "def add(a, b): return a + b",
    ]
    assert score({"texts": texts, "tests": TESTS}, {"texts": texts[1:2]}) == [[0, 11, 0, 0.5, 0.5, 0], [None]]
    assert [each.extras["code_error"] for each in score.completions[:6]] == [
        "test 1: over the processes limit",
        None,
        "test 1: over the time limit",
        "test 1: AssertionError",
        "test 3: over the memory limit",
        "no fenced block",
    ]
    assert score.metrics == {"rewards/code/failed": 0, "rewards/code_2/failed": 0}
    assert score.scorer.verdicts(score.groups) == [[0, 1, 0, 0, 0, 0], [None]]
    with pytest.raises(InputError, match=r'"code" on train.jsonl, line 1: tests\[0\] is not Python'):
        score({"texts": ["no code"], "tests": ["assert ("]})
    with pytest.raises(InputError, match='needs the column "tests"'):
        score.scorer.check_columns({"prompt", "test_list"}, "data.train")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"seconds": "5 s"}, "args.seconds is '5 s'"),
        ({"memory_mb": 1}, "args.memory_mb is 1. Give a number from 64"),
        ({"isolation": None}, "args.isolation is None. Give auto, or none"),
        ({"all_or_nothing": 2}, "args.all_or_nothing is 2"),
    ],
)
def test_bad_arguments_are_refused(scoring, arguments, message):
    with pytest.raises(InputError, match=message):
        scoring({"name": "code", "args": arguments})


@pytest.mark.parametrize(
    ("prompt", "turn", "code"),
    [
        ("Q", "```python\na\n```\nOr:\n```\nb\n```\nDone.", "b\n"),
        ("Q", "```python\r\na\r\n```\r\n```python\r\ncut off", "a\n"),
        ("Q", "<think>```\na\n```</think>No idea.", None),
        ("Q", "<think>So:\n```\na\n```", None),
        ("Q", "<think>So.</think>```py\na\n```", "a\n"),
        ("Q", "<answer>```python\na\n```</answer>", "a\n"),
        ("Q", "Use ```a``` so:\n```python\nb```", "b\n"),
        ("Q", "1. Write:\n   ```python\n   if a:\n       b\n   ```", "if a:\n    b\n"),
        ("Q", "````\n'''\n```\n'''\n````", "'''\n```\n'''\n"),
        (
            "Q",
            "~~~ python title=a\nif a:\n    '''\n    ~~~\n    '''\n~~~",
            "if a:\n    '''\n    ~~~\n    '''\n",
        ),
        ("Q\n```python\ndef f():\n", "    a\n```\nSo.", "def f():\n    a\n"),
        ([{"role": "assistant", "content": "```python\n"}], "a\n```", "a\n"),
        ("Q\n```python\n", "Sure.\n```python\na\n```", "a\n"),
        ("Start with ```python", "```\na\n```", "a\n"),
        ("Like this:\n```\na\n```\n", "No.", None),
    ],
)
def test_which_program_is_run(prompt, turn, code):
    assert _program(prompt, turn) == code


def test_a_program_that_a_deadline_cuts_short_leaves_no_folder(scoring, monkeypatch, tmp_path):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    score = scoring({"name": "code", "workers": 1, "timeout_s": 0.3})
    assert score({"texts": ["```\nimport time; time.sleep(9)\n```"], "tests": TESTS}) == [[0]]
    score.scorer.close()
    assert not list(tmp_path.glob("syncline-program-*"))
