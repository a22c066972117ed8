import math

import pytest

from syncline.errors import InputError
from syncline.report.metrics import group_metrics, pass_metrics
from syncline.report.progress import Progress
from syncline.rewards.entries import read_entries
from tests.checkpoint.states import Run

ROW = {"texts": ["a", "b", "cc"], "answer": "a"}


def named(name, function):
    function.__name__ = name
    return function


def cosine(min_value_wrong=-10, max_value_wrong=0, min_value_correct=0.5, max_value_correct=0.9):
    def scaled(completions, answer):
        bounds = (min_value_wrong, max_value_wrong), (min_value_correct, max_value_correct)
        return [bounds[c != answer[0]][len(c) == 1] for c in completions]

    return scaled


CASES = {
    "right answers under 1, by known bounds": ([cosine()], [0, 1, 1]),
    "those bounds after a plain grader": ([cosine(), "exact_match"], [1, 0, 0]),
    "right answers under 1": ([lambda completions, answer: [0.9, 0.8, len(answer[0]) - 1]], None),
    "a length that reads the answer and gives 0 to all": (
        [named("len_reward", lambda completions, answer: [0 for _ in answer]), "exact_match"],
        [1, 0, 0],
    ),
    "a penalty that none has earned": ([named("repetition_penalty", lambda completions: [0, 0, 0])], None),
    "acc, and not the score": (
        [lambda solution_str: {"score": 5, "acc": solution_str == "b"}, "exact_match"],
        [0, 1, 0],
    ),
    "acc for some rows": (
        [lambda solution_str: {"score": 1, "acc": 0} if solution_str == "a" else 1],
        [0, 1, 1],
    ),
    "a length": ([lambda completions: [len(text) for text in completions]], None),
    "a length that happens to be 1": ([named("length_reward", lambda completions: [1, 1, 1])], None),
    "only a pattern": ([{"name": "regex", "args": {"pattern": "."}}], None),
    "a format score listed first": (
        [{"name": "regex", "args": {"pattern": "."}}, lambda completions: [1, 1, 1], "exact_match"],
        [1, 0, 0],
    ),
    "a length in verl's form": ([lambda solution_str, ground_truth: len(solution_str) / 10], None),
    "a length that is the same for all": ([lambda solution_str, ground_truth: 8], None),
    "0 and 1 under any name": ([named("short_style_tags", lambda completions: [0, 1, 0])], [0, 1, 0]),
    "0 and 1 after a length and a format": (
        [
            lambda solution_str, ground_truth: len(solution_str),
            named("format_reward", lambda completions: [1, 1, 1]),
            lambda completions: [False, True, False],
        ],
        [0, 1, 0],
    ),
    "the answer from **kwargs": (
        [lambda completions: [1, 1, 1], lambda completions, **row: [c in row["answer"] for c in completions]],
        [1, 0, 0],
    ),
    "partial credit": (
        [lambda completions, answer: [2 if c == answer[0] else 0.5 for c in completions]],
        [1, 0, 0],
    ),
    "a distance": (
        [
            lambda completions: [1, 1, 1],
            lambda completions, answer: [ord(answer[0]) - ord(c[0]) for c in completions],
        ],
        None,
    ),
    "a grader that scores none": (
        [lambda completions, answer: [None] * 3, named("format_reward", lambda completions: [1, 1, 1])],
        [None] * 3,
    ),
    "as the config says": (
        [
            {"name": "exact_match", "accuracy": False},
            {"name": lambda completions: [0.5, 2, 3], "accuracy": True},
        ],
        [0, 1, 1],
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_the_accuracy_comes_from_a_reward_that_tells_right_from_wrong(scoring, case):
    entries, expected = CASES[case]
    score = scoring(*entries)
    score(ROW)
    assert score.scorer.verdicts(score.groups) == (expected and [expected])


def test_asking_for_the_accuracy_makes_any_function_give_it(scoring):
    score = scoring(lambda completions: [0.5, 1, 3])
    score(ROW)
    assert score.scorer.verdicts(score.groups) is None
    assert score.scorer.verdicts(score.groups, is_asked_for=True) == [[0, 1, 1]]


def test_unscored_rows_are_left_out_and_counted(scoring, capsys):
    score = scoring("exact_match")
    score(*[{"texts": ["a"], "answer": "a"}, {"texts": ["a"], "answer": None}] * 2)
    metrics = pass_metrics(score.scorer.verdicts(score.groups))
    assert metrics == {"pass@1": 1, "unscored": 2}
    with Progress() as progress:
        progress.evaluation("4 rows", {f"eval/{name}": value for name, value in metrics.items()})
    assert capsys.readouterr().out == "4 rows: accuracy (pass@1) 100.0%, 2 unscored, left out\n"


def test_keep_best_needs_an_accuracy_at_the_start_and_later_passes_over_a_missing_one(tmp_path, caplog):
    store = Run(tmp_path, every=9, keep_best="eval/pass@1").store
    with pytest.raises(InputError, match="accuracy: true"):
        store.is_due(0, {"eval/reward": 3})
    assert store.is_due(0, {"eval/pass@1": 0.5})
    assert not store.is_due(1, {"eval/reward": 3}) and "passes over" in caplog.text


@pytest.mark.parametrize(("size", "weight"), [(1e308, 1), (1e30, 1), (1e10, -1e10)])
def test_a_reward_too_large_to_train_on_stops_the_run_with_the_functions_name(scoring, size, weight):
    score = scoring({"name": named("huge", lambda completions: [size, -size, 0]), "weight": weight})
    with pytest.raises(InputError, match=r'Reward "huge" on train.jsonl, line 1: it returned -?1e.*±1e\+15'):
        score(ROW)


@pytest.mark.parametrize(("size", "weight"), [(-1e308, 1), (1e308, 0), (-1e30, 1), (1e10, -1e10)])
def test_a_penalty_too_large_to_train_on_fails_with_the_functions_name(scoring, caplog, size, weight):
    def huge(completions, log_metric):
        for _ in completions:
            log_metric("size", size)
        return [size, size, size, 1]

    score = scoring({"name": huge, "weight": weight})
    score(list("abcd"))
    assert [each.failed for each in score.completions] == [True, True, True, False]
    assert f'Reward "huge" on train.jsonl, line 1: it returned {size:g}' in caplog.text
    assert all(map(math.isfinite, (group_metrics(score.groups) | score.metrics).values()))


@pytest.mark.parametrize(
    "keys", [{"weight": 1e308}, {"failure_score": -1e308}, {"weight": 1e9, "failure_score": 1e9}]
)
def test_a_weight_or_failure_score_too_large_is_refused(keys):
    with pytest.raises(InputError, match=r'rewards\[0\], "math": .* within ±1e\+15'):
        read_entries([{"name": "math", **keys}])
