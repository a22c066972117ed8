"""What reward functions log: its names, its size, and the credentials in it."""

import functools
import itertools
import json
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from syncline.errors import InputError
from syncline.report.metrics import group_metrics, pass_metrics, sample_records
from syncline.rewards.names import field_name, is_own_metric
from syncline.rewards.outcome import Collector
from syncline.samples import EpisodeRecord

DOCS = Path(__file__).parents[2] / "docs"


def test_what_a_function_logs_is_kept_apart_from_the_runs_own(scoring):
    def trl(completions, log_metric, log_extra):
        for name in (
            "eval/reward",
            "accuracy",
            "step",
            "pass@1",
            "rewards/verl/mean",
            "longest",
            "judge/wait",
        ):
            log_metric(name, 123)
        for name in ("reward", "messages", "note"):
            log_extra(name, ["trl"])
        return [1]

    def verl(solution_str):
        return {"score": 1, "mean": 4, "failed": 5, "acc": 6, "tool_mask": "verl", "note": "verl"}

    score = scoring(trl, verl)
    score(["a"])
    apart = ["eval/reward", "accuracy", "step", "pass@1", "rewards/verl/mean"]
    assert score.metrics == {
        **dict.fromkeys([*(f"logged/trl/{name}" for name in apart), "longest", "judge/wait"], 123),
        **{"logged/verl/mean": 4, "logged/verl/failed": 5, "rewards/verl/acc": 6},
        **{"rewards/trl/failed": 0, "rewards/verl/failed": 0},
    }
    record = sample_records(1, score.groups[0], 0, 0.0)[0]
    assert (record["reward"], record["trl/reward"], record["trl/messages"]) == (2, "trl", "trl")
    assert (record["note"], record["verl/note"], record["verl/tool_mask"]) == ("trl", "verl", "verl")

    [completion] = score.completions
    completion = replace(
        completion, extras={}, episode=EpisodeRecord([], fault="x"), entropies=[1.0], sampled=[0]
    )
    score.groups[0].completions = [completion]
    assert all(map(is_own_metric, group_metrics(score.groups) | pass_metrics([[1]])))
    assert all(field_name("f", name, ()) != name for name in sample_records(1, score.groups[0], 0, 0)[0])


def test_every_metric_in_the_manual_is_the_runs_own():
    names = set()
    for page in DOCS.glob("*.md"):
        for head, rows in re.findall(
            r"^\|((?: Algorithm \|)? Metric) \| Meaning \|\n((?:\|.*\n)+)", page.read_text(), re.M
        ):
            for row in rows.splitlines():
                names |= set(re.findall(r"`([^`/][^`]*)`", row.split("|")[head.count("|") + 1]))
    assert {"grad_norm", "margin", "tools/call_frequency"} < names
    assert not [name for name in names if not is_own_metric(name)]


def _nested(depth, width=1):
    return functools.reduce(lambda inner, _: [inner] * width, range(depth), 0)


def _cyclic():
    (value := []).append(value)
    return value


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda c: c.log_extra("x", ["a" * 2**20]), "'x'.*more than 1,048,576 characters"),
        (lambda c: c.log_extra("x", [b"a" * 2**20]), "1,048,576"),
        (lambda c: c.log_extra("x", [np.broadcast_to(0.0, (10**6, 10**6))]), "1,048,576"),
        (lambda c: c.log_extra("x", [np.empty((10**12, 0))]), "1,048,576"),
        (lambda c: c.log_extra("x", [_nested(60, width=2)]), "1,048,576"),
        (lambda c: c.log_extra("x", [[Path("a" * 2**19)] * 10**5]), "1,048,576"),
        (lambda c: c.read_verl([{"score": 1, "a": "a" * 2**19, "b": "b" * 2**19}], "f"), "'b'.*1,048,576"),
        (lambda c: c.log_extra("x", [_nested(101)]), "limit of 100"),
        (lambda c: c.read_verl([{"score": 1, "x": _cyclic()}], "f"), "holds itself"),
        (lambda c: c.log_extra("x", itertools.count()), "more than 1 values to log_extra"),
        (lambda c: c.read_trl(itertools.count()), "more than 1 scores"),
        (lambda c: c.read_trl({"x": _nested(60, width=2)}), "a large dict, not a list"),
        (lambda c: c.log_metric("n" * 257, 1), "the limit is 256"),
        (lambda c: [c.log_metric("n", 1) for _ in itertools.count()], "10,000 values"),
        (lambda c: [c.log_metric(n, 1) for n in itertools.count()], "10,000 names"),
        (lambda c: [c.log_extra(n, []) for n in itertools.count()], "10,000 names"),
    ],
)
def test_what_is_too_large_is_refused_with_the_limit(act, message):
    with pytest.raises(InputError, match=message):
        act(Collector(1, set()))


def test_the_limit_is_for_each_completion_and_what_is_below_it_can_be_written():
    collector, values = Collector(4, set()), ["a" * 10**6, "b" * 10**6, _nested(100), [10**5000, "\udc80"]]
    collector.log_extra("x", values)
    written = json.dumps(collector.outcome.extras, ensure_ascii=False).encode()
    assert json.loads(written) == {"x": [*values[:3], [hex(10**5000), "?"]]}


def test_a_function_gets_its_key_and_nothing_that_it_hands_back_holds_one(scoring, monkeypatch, caplog):
    named, written, bound = "plum-4471-orchard-9902", "quince-8812-meadow", "damson-3307-valley"
    monkeypatch.setenv("SCORING_TEST_LOGIN", named)

    def judge(solution_str, who, api_key, password):
        said = f"{who['as'][0]} {api_key} {password}"
        if solution_str == "raise":
            raise ValueError(said)
        if solution_str == "exit":
            raise SystemExit(said)
        if solution_str == "text":
            return "x" * 70 + said  # which the message cuts within the key
        return {"score": len(who["as"][0]), "said": [said], api_key: 1}

    entry = {
        "name": functools.partial(judge, password=bound),
        "args": {"who": {"as": ["${SCORING_TEST_LOGIN}"]}, "api_key": written},
    }
    score = scoring(entry)
    assert score(["a", "exit"]) == [[len(named), 0]]
    texts = [repr(score.groups), repr(score.metrics), caplog.text]
    for text in ("raise", "text"):
        with pytest.raises(InputError) as caught:
            score([text])
        texts.append(str(caught.value))
    for text in texts:
        assert "(hidden" in text and not re.search("plum|quince|damson", text)
    monkeypatch.delenv("SCORING_TEST_LOGIN")
    with pytest.raises(InputError, match=r"rewards\[0\].args.who.as.0.*SCORING_TEST_LOGIN is not set"):
        scoring(entry)
