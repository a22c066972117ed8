"""`syncline score`."""

import json
import shutil

import pytest

from tests import tiny
from tests.command import syncline

REWARDS = """
def halve(count):
    return 1 / count

def fragile(solution_str):
    return halve(len(solution_str))

def get_length(scale):
    def length(completion_ids):
        return [scale * len(ids) for ids in completion_ids]
    return length
"""


@pytest.fixture
def config(quick_config, tmp_path):
    (tmp_path / "mine.py").write_text(REWARDS)
    rows = [{"prompt": f"{n} + 1?", "answer": n + 1} for n in range(5)]
    (tmp_path / "sums.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    length = f"{{name: '{tmp_path}/mine.py:get_length', args: {{scale: 2}}, weight: 0.5}}"
    rewards = f"rewards=[exact_match, {length}]"
    return lambda *more: quick_config("run", f"data.train={tmp_path}/sums.jsonl", rewards, *more)


def samples(ended):
    return json.loads(ended.out.splitlines()[-1])["samples"]


def test_given_completions_need_no_weights_and_an_exception_shows_its_traceback(config, tmp_path):
    bare = shutil.copytree(
        config().model.path, tmp_path / "bare", ignore=shutil.ignore_patterns("*.safetensors")
    )
    fragile = f"rewards=[exact_match, {{name: '{tmp_path}/mine.py:fragile', weight: 3}}]"
    options = ["--column=answer", "--completion=2\x1b[2J", "--completion=", "--rows=2", "--json"]
    ended = syncline("score", config(f"model={bare}", fragile), *options)
    assert ended.status == 1 and "\x1b" not in ended.out and not (tmp_path / "run").exists()
    assert [(each["row"], each["completion"], each["reward"]) for each in samples(ended)] == [
        (row, text, pytest.approx(reward))
        for row in (0, 1)
        for text, reward in [(str(row + 1), 4), ("2\x1b[2J", 0.6), ("", 0)]
    ]
    text = ended.out.rpartition('{"samples"')[0]
    assert "    exact_match  1\n    fragile      1 * 3\n    = reward     4\n" in text
    assert text.count("0 * 3 (failed)") == 2 and text.count("ZeroDivisionError") == 1
    assert "line 6, in fragile" in text and "line 3, in halve" in text and "worker.py" not in text


def test_sampled_completions_get_what_syncline_sample_gives_them(config, tmp_path):
    ended = syncline("score", config(), "--json")
    assert ended.status == syncline("sample", config(), str(tmp_path / "run"), "--n=2").status == 0
    fields = ("row", "completion", "reward", "scores")
    expected = tiny.read_log(config(), "samples")[:6]
    assert [[s[f] for f in fields] for s in samples(ended)] == [[s[f] for f in fields] for s in expected]
    assert all(each["scores"]["length"] == 2 * len(each["completion_ids"]) for each in expected)
    changed = syncline("sample", config("rewards.1.args.scale=3"), str(tmp_path / "run"), "--n=2")
    assert changed.status == 2 and "the arguments of rewards have changed" in changed.err


def test_each_source_has_its_own_rewards_and_columns(config, tmp_path):
    (tmp_path / "chats.jsonl").write_text(
        json.dumps({"prompt": "Hi", "best": [{"role": "assistant", "content": "Hello"}]})
    )
    own = "rewards: [{name: regex, args: {pattern: ^Hello}}]"
    sources = f"data.train=[{tmp_path}/sums.jsonl, {{path: {tmp_path}/chats.jsonl, {own}}}]"
    ended = syncline("score", config(sources), "--rows=1", "--column=answer", "--column=best", "--json")
    assert ended.status == 0
    assert [(each["source"], each["completion"], each["scores"]) for each in samples(ended)] == [
        ("sums", "1", {"exact_match": 1, "length": 4}),
        ("chats", "Hello", {"regex": 1}),
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--column=solution"], 'no such column; found "answer"'),
        (["--completion=a", "--n=2"], "--n has no effect"),
        (["--eval"], "data.eval is not set"),
        (["optimizer.learning_rate=1"], "no effect on scoring"),
    ],
)
def test_refusals(config, options, message):
    ended = syncline("score", config(), *options)
    assert ended.status == 2 and message in ended.err
