"""What a sample gets when scoring fails on it, and what its neighbours get."""

import asyncio
import copy
import json
import math
import os
import sys
import threading
import time

import pytest

from syncline.algorithms.advantages import group_advantages
from syncline.errors import InputError
from syncline.rewards.names import is_own_metric
from syncline.rewards.outcome import Outcome
from syncline.rewards.retries import try_again
from syncline.rewards.runner import Lost, Runner
from syncline.rewards.scorer import TrainerState
from syncline.samples import EpisodeRecord
from tests import tiny
from tests.command import syncline
from tests.rewards import kit
from tests.rewards.kit import is_first_time, run_code

STATE = TrainerState(0, 1, 0)


def test_a_crash_gets_what_a_wrong_answer_gets_and_its_neighbours_are_scored(scoring, caplog):
    score = scoring({"name": "regex", "args": {"pattern": "^$"}}, run_code)
    ways = {
        "os._exit(3)": "crashed its process (exit status 3)",
        "os.kill(os.getpid(), 15)": "crashed its process (Terminated)",
        "sys.exit(0)": "raised SystemExit: 0",
        "os.kill(os.getpid(), 2)": "raised KeyboardInterrupt",
        "bytes(2**60)": "raised MemoryError",
        "(lambda f: f(f))(lambda f: f(f))": "raised RecursionError",
        "nan": "returned nan",
        "inf": "returned inf",
        "-inf": "returned -inf",
    }
    rewards = score(*(["1", "0", way, "1"] for way in ways))
    assert rewards == [[1, 0, 0, 1]] * len(ways)
    assert group_advantages(rewards, "none")[0] == [0.5, -0.5, -0.5, 0.5]
    assert [c.failed for c in score.completions] == [False, False, True, False] * len(ways)
    assert score.metrics == {"rewards/regex/failed": 0, "rewards/run_code/failed": len(ways)}
    final = [message for message in caplog.messages if message.endswith("Failed samples: 1.")]
    for line, (message, reason) in enumerate(zip(final, ways.values(), strict=True), 1):
        assert message.startswith(f'Reward "run_code" on train.jsonl, line {line}: it {reason}')


def test_however_many_fail_the_last_of_the_group_is_scored(scoring):
    score = scoring(lambda solution_str: run_code([solution_str])[0])
    assert score(["os._exit(1)"] * 3 + ["1"]) == [[0, 0, 0, 1]]


def test_the_failure_score_is_the_worst_of_zero_and_the_group_unless_it_is_given(scoring):
    score = scoring(
        {"name": run_code, "weight": 2},
        {"name": run_code, "weight": -1},
        {"name": run_code, "failure_score": 7, "accuracy": True},
    )
    rows = [["-1", "3", "nan"], ["2", "nan"], ["-2", "nan"], ["None", "nan"], ["nan"]]
    assert score(*rows) == [[-2, 6, -2 - 3 + 7], [4, 0 - 2 + 7], [-4, -4 - 0 + 7], [None, 7], [7]]
    assert score.completions[2].scores == {"run_code": -1, "run_code_2": 3, "run_code_3": 7}
    assert score.scorer.verdicts(score.groups[1:2]) == [[1, 0]]


def test_scoring_again_gives_what_scoring_once_gives(scoring):
    def logging(solution_str, answer):
        return {"score": float(answer), "length": len(solution_str)}

    score = scoring(logging)
    score({"texts": ["a", "bc"], "answer": "1"})
    once = copy.deepcopy(score.groups)
    score({"texts": ["a", "bc"], "answer": "nan"})
    score.groups[0].prompt.columns["answer"] = "1"
    score.scorer.score(score.groups, STATE)
    assert repr(score.groups) == repr(once)


def test_a_failure_that_does_not_come_again_costs_nothing(scoring, tmp_path):
    score = scoring(lambda solution_str: os._exit(1) if is_first_time(tmp_path / "once") else 1)
    assert score(["a", "b"]) == [[1, 1]]
    assert score.metrics == {"rewards/lambda/failed": 0}


def test_async_neighbours_lose_nothing_to_a_call_that_holds_their_semaphore_or_exits(scoring):
    one_at_a_time = asyncio.Semaphore(1)

    async def leave():
        sys.exit(1)

    async def group_size(completions):
        async with one_at_a_time:
            await asyncio.sleep(1000 if "wait" in completions else 0)
        await asyncio.gather(asyncio.sleep(0.01), *(leave() for text in completions if text == "exit"))
        return [len(completions)] * len(completions)

    score = scoring({"name": group_size, "timeout_s": 0.5})
    for fault in ("wait", "exit"):
        assert score([fault], ["a", "b"]) == [[0], [2, 2]]  # the innocent group stays whole


def test_a_judge_that_hangs_on_everything_costs_five_deadlines(scoring, monkeypatch):
    async def hang(completions):
        await asyncio.Event().wait()

    sizes, run = [], Runner.run
    monkeypatch.setattr(Runner, "run", lambda self, calls: sizes.append(len(calls)) or run(self, calls))
    score = scoring({"name": hang, "timeout_s": 0.3})
    assert score(*[["a"] * 8] * 4) == [[0] * 8] * 4
    assert score.metrics == {"rewards/hang/failed": 32}
    assert sizes == [4, 4, 1, 32, 1]


@pytest.mark.parametrize("way", ["semaphore", "thread"])
def test_a_sample_that_waits_between_hung_ones_is_scored(scoring, way):
    turn, lock = asyncio.Semaphore(1), threading.Lock()

    def work(text):
        with lock:
            time.sleep(1000 * (text == "hang"))

    async def judge(solution_str):
        if way == "thread":
            await asyncio.to_thread(work, solution_str)
        async with turn:
            return await asyncio.sleep(1000 * (solution_str == "hang"), 1)

    assert scoring({"name": judge, "timeout_s": 0.4})(["hang", "a", "b", "hang"]) == [[0, 1, 1, 0]]


@pytest.mark.parametrize("place", ["reading the reply", None])
def test_a_shared_cause_that_cannot_be_seen_costs_no_neighbour(place):
    def server(texts):
        """One bad request stalls all, and so do too many."""
        stalls = "bad" in texts or len(texts) > 3
        return [Lost("hung", len(texts) > 1, place) if stalls else Outcome(1, [1]) for _ in texts]

    texts = ["a", "bad", "b", "c", "d", "e", "f", "bad", "g", "h"]
    assert [isinstance(result, Lost) for result in try_again(texts, server)] == [t == "bad" for t in texts]


def test_an_exception_still_stops_the_run_when_a_sample_is_tried_alone(scoring):
    with pytest.raises(InputError, match=r"line 1, given one completion.*ZeroDivisionError"):
        scoring(run_code)(["sys.exit()", "1 / 0"])


def test_a_reward_models_nan_and_a_broken_environment_are_failures(scoring, tmp_path):
    (tmp_path / "config.json").write_text("{}")
    score, name = scoring(run_code, tmp_path), tmp_path.name

    def model(groups):
        scores = {"1": 2.0, "-1": -3.0, "0": math.nan}
        return [Outcome(len(g.completions), [scores[c.text] for c in g.completions]) for g in groups]

    score.scorer.reward_models[name] = model
    assert score(["1", "-1", "0", "1"]) == [[3, -4, -3, 3]]
    score.completions[3].episode = EpisodeRecord([], fault="its get_reward hung")
    assert score.scorer.score(score.groups, STATE) == {
        "rewards/run_code/failed": 1,
        f"rewards/{name}/failed": 2,
    }
    assert [(c.reward, c.failed) for c in score.completions] == [
        (3, False),
        (-4, False),
        (-3, True),
        (-4, True),
    ]


def test_a_run_trains_on_the_failure_score_and_evaluates_the_sample_as_wrong(run_config, tmp_path):
    (rows := tmp_path / "eval.jsonl").write_text(json.dumps(tiny.ROWS[0]))
    config = run_config(
        "run",
        f"rewards=[{{name: '{kit.__file__}:right_wrong_crash', failure_score: 1}}]",
        *("max_steps=1", "batch_size=1", "algorithm.num_generations=6", "rollout.max_completion_length=1"),
        *(f"data.eval={rows}", "eval.temperature=1", "eval.num_generations=8"),
    )
    assert syncline("train", config).status == 0
    samples, [line] = tiny.read_log(config, "samples"), tiny.step_metrics(config)
    kinds = [sample["completion_ids"][0] % 3 for sample in samples]
    assert set(kinds) == {0, 1, 2}
    assert [sample["reward"] for sample in samples] == [min(kind, 1) for kind in kinds]
    assert line["rewards/right_wrong_crash/failed"] == kinds.count(2)
    first = tiny.read_log(config, "metrics")[0]
    failed = first["eval/rewards/right_wrong_crash/failed"]
    assert failed and first["eval/pass@1"] == first["eval/reward"] - failed / 8
    assert first["eval/logged/right_wrong_crash/accuracy"] == 123 and "eval/accuracy" not in first
    assert [name for name in [*line, *first] if not is_own_metric(name)] == []
