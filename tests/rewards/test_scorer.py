import asyncio
import functools
import json
import math

import numpy as np
import pytest

from syncline.config.inputs import RewardConfig
from syncline.errors import InputError


def test_weighted_sum_leaves_out_none(scoring):
    score = scoring(
        RewardConfig(name="exact_match", weight=2),
        {"name": lambda completions: [len(c) or None for c in completions], "weight": -0.5},
    )
    assert score({"texts": ["ab", "c", ""], "answer": "ab"}, ["", "abcd"]) == [[1, -0.5, 0], [None, -2]]
    assert score.completions[0].scores == {"exact_match": 1, "lambda": 2}
    assert score.metrics == {"rewards/exact_match/failed": 0, "rewards/lambda/failed": 0}


def test_what_a_trl_function_is_given(scoring):
    def echo(completions, trainer_state, log_extra, log_metric, **rest):
        log_extra("given", [{"completions": completions, **rest}] * len(completions))
        log_metric("size", np.float32(len(completions)))
        return [trainer_state.global_step / trainer_state.max_steps] * len(completions)

    chat = [{"role": "user", "content": "Hi"}]
    score = scoring(echo)
    score.scorer.check_columns({"prompt", "level", "rare"}, "data.train")
    assert score({"texts": ["a", "b"], "level": 2}, {"texts": ["c"], "prompt": chat}) == [[0.3, 0.3], [0.3]]
    assert score.completions[0].extras["given"] == {
        "prompts": ["Q", "Q"],
        "completions": ["a", "b"],
        "completion_ids": [[97], [98]],
        "level": [2, 2],
        "rare": [None, None],
    }
    assert score.completions[2].extras["given"] == {
        "prompts": [chat],
        "completions": [[{"role": "assistant", "content": "c"}]],
        "completion_ids": [[99]],
        "level": [None],
        "rare": [None],
    }
    assert score.metrics["size"] == 1.5


def test_what_a_verl_function_is_given(scoring):
    def compute_score(data_source, solution_str, ground_truth, extra_info=None):
        return {"score": 1, "given": [data_source, solution_str, ground_truth, extra_info]}

    score = scoring(compute_score)
    verl_row = {"data_source": "gsm", "reward_model": {"ground_truth": "4"}, "extra_info": {"i": 1}}
    score({"texts": ["a"], "answer": "long", **verl_row}, {"texts": ["b"], "answer": 5})
    assert [c.extras["given"] for c in score.completions] == [
        ["gsm", "a", "4", {"i": 1, "num_turns": 2}],
        [None, "b", 5, {"num_turns": 2}],
    ]


def test_a_verl_function_may_mix_numbers_and_dicts(scoring):
    def mixed(solution_str, **_):
        return 1.0 if solution_str == "good" else {"score": 0, "acc": np.int64(0), "pred": "7", "z": math.nan}

    score = scoring(mixed)
    assert score(["bad"], ["good"]) == [[0], [1]]
    assert score(["good"], ["bad"]) == [[1], [0]]
    assert json.dumps([c.extras for c in score.completions]) == '[{}, {"acc": 0, "pred": "7", "z": null}]'
    assert score.metrics == {"rewards/mixed/acc": 0, "rewards/mixed/failed": 0}


def test_every_kind_of_callable(scoring):
    def scaled(completions, by):
        completions.append("a change that no other function may see")
        return np.full(len(completions) - 1, by)

    class Judge:
        async def __call__(self, completions):
            return (np.True_ for _ in completions)

    score = scoring(
        functools.partial(scaled, by=10),
        Judge(),
        lambda completions: [True] * len(completions),
        lambda solution_str: asyncio.sleep(0, np.array(0.5)),
    )
    assert score.scorer.names == ["scaled", "Judge", "lambda", "lambda_2"]
    assert score(["a", "b"]) == [[12.5, 12.5]]


def test_torch_values(scoring):
    def tensors(completions):
        import torch

        scores = torch.tensor([0.5, 2.0], dtype=torch.bfloat16, requires_grad=True)
        return scores if completions[0] == "whole" else list(scores)

    assert scoring(tensors)(["whole", ""], ["parts", ""]) == [[0.5, 2], [0.5, 2]]


def test_async_calls_overlap_across_rows_and_functions(scoring):
    barrier = asyncio.Barrier(6)  # opens only if all six calls wait at once

    async def per_group(completions):
        await barrier.wait()
        return [1] * len(completions)

    async def per_sample(solution_str):
        await barrier.wait()
        return 2

    score = scoring({"name": per_group, "timeout_s": 5}, {"name": per_sample, "timeout_s": 5})
    for _ in range(2):  # the barrier is now bound to the first batch's loop
        assert score(["a", "b"], ["c", "d"]) == [[3, 3], [3, 3]]


def test_what_is_not_a_score_is_refused(scoring):
    def trl_form(completions, trl):
        return [0, 0] if trl[0] is None else trl[0]

    def verl_form(solution_str, verl):
        return verl

    score = scoring(trl_form, verl_form)
    for form, value, message in [
        ("trl", ["1.0", 1], "'1.0' as a score"),
        ("trl", "10", "not a list"),
        ("trl", 1.0, "not a list"),
        ("trl", {0: 1, 1: 1}, "not a list"),
        ("trl", [1], "1 scores for 2 completions"),
        ("trl", [[1], [1]], r"\[1\] as a score"),
        ("verl", "1.0", "'1.0' as a score"),
        ("verl", {"acc": 1}, "keys.*acc.*score"),
        ("verl", np.array(["1"]), "as a score"),
    ]:
        with pytest.raises(InputError, match=f'"{form}_form" on train.jsonl, line 2.*{message}'):
            score(["a", "b"], {"texts": ["c", "d"], form: value})


def test_log_extra_needs_one_value_per_completion(scoring):
    with pytest.raises(InputError, match=r"1 values to log_extra\('x'\) for 2"):
        scoring(lambda log_extra: log_extra("x", [1]) or [0, 0])(["a", "b"])


def test_an_exception_names_the_users_line_not_the_librarys(scoring):
    def parses(solution_str):
        return json.loads(solution_str)

    line = parses.__code__.co_firstlineno + 1
    with pytest.raises(
        InputError, match=f'"parses" on .*line 2.*JSONDecodeError.*test_scorer.py, line {line}'
    ):
        scoring(parses)(["1"], ["{"])


def test_missing_columns_are_found_before_training(scoring):
    scorer = scoring("exact_match", lambda completions, level, hint=None, **_: []).scorer
    scorer.check_columns({"prompt", "answer", "level"}, "data.train")
    scorer.check_columns({"prompt", "reward_model", "level"}, "data.train")
    with pytest.raises(InputError, match=r"exact_match.*data.eval.*data.columns.answer=solution"):
        scorer.check_columns({"prompt", "solution"}, "data.eval")
    with pytest.raises(InputError, match=r"lambda.*data.columns.level"):
        scorer.check_columns({"prompt", "answer"}, "data.train")
