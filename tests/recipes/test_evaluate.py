"""An evaluation's own settings, and the completions that it saves."""

import json
from pathlib import Path
from statistics import fmean

import pytest

import syncline
from syncline.config.load import load_config
from syncline.errors import InputError
from syncline.recipes import commands
from syncline.recipes.plan import make_plan
from syncline.report.eval_samples import eval_records
from syncline.samples import Completion, Group, Prompt
from tests import tiny
from tests.report.pages import Page

KEY = "k3y-0f-th3-judg3-9d81c2aa"


@pytest.fixture
def configure(quick_config, tmp_path):
    rows = [{"prompt": prompt, "answer": "?"} for prompt in (f"Say {KEY}", "Hello", "Bye")]
    (held_out := tmp_path / "test.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return lambda *overrides: quick_config("run", f"data.eval={held_out}", *overrides)


def test_completions_are_saved_rolled_back_and_shown(configure, monkeypatch, capsys):
    monkeypatch.setenv("JUDGE_API_KEY", KEY)
    own = "eval={every: 2, temperature: 1, num_generations: 2, max_completion_length: 9}"
    overrides = own, f"rewards=[{Path(__file__).with_name('right_reward.py')}:right]"
    syncline.train(config := configure(*overrides, "max_steps=1"))
    assert {line["step"] for line in tiny.read_log(config, "eval_samples")} == {0, 1}
    syncline.train(configure(*overrides, "max_steps=2"))  # the evaluation that closed the shorter run goes

    lines, folder = tiny.read_log(config, "eval_samples"), Path(config.output_dir)
    assert [(each["step"], each["source"], each["row"]) for each in lines] == [
        (step, "test", row) for step in (0, 2) for row in (0, 0, 1, 1, 2, 2)
    ]
    for metrics in (each for each in tiny.read_log(config, "metrics") if "eval/reward" in each):
        saved = [each for each in lines if each["step"] == metrics["step"]]
        assert fmean(each["verdict"] for each in saved) == pytest.approx(metrics["eval/pass@1"])
        assert fmean(each["scores"]["right"] for each in saved) == pytest.approx(metrics["eval/reward"])
    assert max(each["completion_tokens"] for each in lines) == 9
    assert max(len(each["completion_ids"]) for each in tiny.read_log(config, "samples")) == 5
    assert "Before step 0" in (page := Page(folder / "report.html")).text and "After step 2" in page.text
    assert KEY not in (folder / "eval_samples.jsonl").read_text() + page.text
    out = capsys.readouterr().out
    assert "The best checkpoint is step 2" in out and out.count(f"It is in {folder / 'final'}") == 2


def test_its_cuts_are_the_rollouts_unless_it_has_its_own(configure, tmp_path):
    def completions(name, *overrides):
        commands.evaluate(configure(*overrides), 0, tmp_path / name)
        return [json.loads(line)["completion"] for line in (tmp_path / name).read_text().splitlines()]

    greedy = completions("greedy")
    assert completions("inherited", "eval.temperature=2", "rollout.top_k=1") == greedy
    assert completions("top-p", "eval.temperature=2", "eval.top_p=1e-6") == greedy
    assert completions("uncut", "eval.temperature=2", "rollout.top_k=1", "eval.top_k=0") != greedy
    with pytest.raises(InputError, match="greedy exists"):
        completions("greedy")


def test_a_file_of_the_users_is_not_replaced(configure):
    (folder := Path(configure().output_dir)).mkdir()
    (folder / "eval_samples.jsonl").write_text('{"step": 1, "mine": true}\n')
    with pytest.raises(InputError, match=r"eval_samples\.jsonl"):
        syncline.train(configure())


def test_its_settings_need_rows(quick_config):
    with pytest.raises(InputError, match=r"eval\.max_completion_length has no effect without data\.eval"):
        syncline.train(quick_config("run", "eval.max_completion_length=9"))


def test_the_limit_is_for_each_set_in_whole_rows():
    groups = [
        Group(row, Prompt(row, "", "Hi", {}, [1], 1, source=source), [Completion() for _ in range(4)])
        for source in "ab"
        for row in range(3)
    ]
    rows = [(line["source"], line["row"]) for line in eval_records(0, groups, 5)]
    assert rows == [(source, row) for source in "ab" for row in (0, 1) for _ in range(4)]
    assert len(list(eval_records(0, groups, "all"))) == 24


def test_a_plan_leaves_room_in_the_cache_for_its_length(configure):
    short = ["rollout.kv_cache_mb=0.06"]
    assert make_plan(configure(*short), None, None).fits
    assert make_plan(configure(*short, "eval.max_completion_length=4000"), None, None).verdict.kv_missing


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("eval.top_k=5", "eval.top_k has no effect at eval.temperature=0"),
        ("eval.top_p=0.5", "eval.top_p has no effect at eval.temperature=0"),
        ("eval.max_completion_length=9 data.max_length=8", "data.max_length=8 bounds"),
        ("eval.max_completion_length=9 algorithm.name=sft", "eval.max_completion_length has no effect"),
        ("log.samples_per_eval=9 algorithm.name=dpo", "log.samples_per_eval has no effect"),
        ("eval.temperature=1 eval.top_k=0 rollout.top_k=9 rollout.engine=vllm", "the whole vocabulary"),
    ],
)
def test_a_setting_that_would_not_hold_is_refused(overrides, message):
    with pytest.raises(InputError, match=message):
        load_config({"model": "m", "data": {"eval": "test.jsonl"}}, overrides.split())
