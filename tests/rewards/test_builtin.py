from datetime import datetime

import pytest

from syncline.errors import InputError
from tests.rewards.kit import hurry_alarms


def test_exact_match(scoring):
    score = scoring("exact_match")
    assert score(
        {"texts": [" Oslo\n", "oslo", "Oslo."], "answer": "Oslo"},
        {"texts": ["7", "8"], "answer": 7},
        {"texts": ["70", "70.0", "7"], "answer": 70.0},
        {"texts": ["0", ""], "answer": 0},
        {"texts": ["a", "b"], "reward_model": {"ground_truth": "a"}},
        {"texts": ["a", "b"], "answer": "b", "reward_model": {"ground_truth": "a"}},
        {"texts": ["None"]},
        {"texts": ["", "a"], "answer": " "},
        {"texts": ["caf\xe9", "cafe"], "answer": "cafe\u0301"},
        {"texts": ["007", "7"], "answer": "007"},
    ) == [[1, 0, 0], [1, 0], [1, 1, 0], [1, 0], [1, 0], [0, 1], [None], [None, None], [1, 0], [1, 0]]
    assert score({"texts": ["2020-01-02", "2020-01-01"], "answer": datetime(2020, 1, 2)}) == [[1, 0]]
    with pytest.raises(InputError, match=r"exact_match.*line 1.*one text or number"):
        score({"texts": ["a"], "answer": ["a", "b"]})


def test_regex_searches_the_text_and_needs_no_answer(scoring):
    score = scoring({"name": "regex", "args": {"pattern": r"<a>\d+</a>"}})
    score.scorer.check_columns({"prompt"}, "data.train")
    chat = [{"role": "user", "content": "Q"}]
    assert score({"texts": ["so <a>12</a>.", "<a>x</a>"], "prompt": chat}) == [[1, 0]]


def test_math(scoring, capfd, caplog):
    cases = [  # answer, a right completion, a wrong one
        ("3 * 6 = <<3*6=18>>18 pens, at $2 or $3.\n#### 18", "3 boxes make 18 pens.", "It is 6."),
        ("Add them.\n#### 1,250", r"\boxed{1250}", "250"),
        ("#### -4", "2 - 6 = -4\n#### -4", "4"),
        ("18", "$9$ twice\n#### 18\nChecked 2 times", "18 halves\n#### 9"),
        ("18", "#### 1. Multiply\nThe answer is 18", "#### 18. Multiply\nThe answer is 3"),
        (7, "The answer is 7.", "no idea"),
        (0.00001, "0.00001", "1"),
        (r"\frac{1}{2}", "0.5", "2"),
        (r"2\sqrt{3}", r"$\sqrt{12}$", "2"),
        (r"So it is $\boxed{x+1}$.", "$1 + x$", "$x$"),
        ("The answer is 12", "12", "13"),
        ("1,000", "1000", "1"),
        ("1\xa0200", "1200", "200"),
        ("1e3", "1000", "3"),
        ("1e-05", "0.00001", "1"),
        ("\uff11\uff18", "18", "8"),
    ]
    rows = [{"texts": [right, wrong], "answer": answer} for answer, right, wrong in cases]
    score = scoring("math", hurry_alarms)
    assert score(*rows, {"texts": ["1"], "answer": ""}) == [[1, 0]] * len(cases) + [[None]]

    score(["hurry"])
    slow = [r"\boxed{9^{9^{9^{9}}}}", "$" + "(9^x+1)" * 3000 + "$"]  # to compare, and to parse
    assert score({"texts": [*slow, "18"], "answer": "18"}) == [[0, 0, 1]]
    assert score.metrics["rewards/math/failed"] == 2
    assert "math-verify's comparison" in caplog.text and "math-verify's parser" in caplog.text
    assert capfd.readouterr() == ("", "") and "9^" not in caplog.text
