import math
import sys

import pytest

from syncline.cli.main import main
from syncline.report import charts
from syncline.report.history import spread_samples
from syncline.report.page import write_report
from tests.report.pages import Page, write_run

MARKUP = '</div></script><img src=x onerror="f()"><a href="//x">{{ 7 * 7 }}&amp;<!--'


def report(*folders, ending=None):
    write_report(folders, folders[0] / "report.html", ending)
    return Page(folders[0] / "report.html")


def command(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["syncline", "report", *map(str, arguments)])
    monkeypatch.setenv("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    with pytest.raises(SystemExit) as ending:
        main()
    return ending.value.code


def test_curves_phases_and_samples_worked_by_hand(tmp_path):
    steps = [
        {
            "step": n,
            "reward": r,
            "kl": n / 8,
            "own/metric": -n,
            "step_time": 4,
            "time/sample": 3,
            "time/own": 1,
        }
        for n, r in ((1, 0), (2, 0.25), (3, None), (4, 1))
    ]
    sample = {"step": 4, "group": 0, "prompt": "Which?", "completion": "That", "reward": 0.625, "note": "odd"}
    page = report(write_run(tmp_path, [{"step": 0, "eval/reward": 0.5}, *steps], [sample] * 3))
    assert page.curves("reward") == [{1: 0, 2: 0.25, 4: 1}]
    assert page.heights("reward", "polyline") == [[charts.BOTTOM, 128, charts.TOP]]
    assert page.curves("kl") == [{1: 0.125, 2: 0.25, 3: 0.375, 4: 0.5}]
    assert page.curves("eval/reward") == [{0: 0.5}]
    assert page.curves("own/metric") == [{1: -1, 2: -2, 3: -3, 4: -4}]
    assert "sample 12 s 75% own 4 s 25%" in page.text
    assert "Which?" in page.texts and "3 0.625 0 That note: odd" in page.text


def test_under_dynamic_sampling_the_reward_is_the_one_before_the_filter(tmp_path):
    filtered = [{"step": n, "reward": 0.5, "unfiltered/reward": n / 4} for n in (1, 2)]
    page = report(
        write_run(tmp_path / "a", filtered),
        write_run(tmp_path / "b", [{"step": 1, "reward": 1}, {"step": 2, "reward": 0}]),
    )
    assert page.curves("unfiltered/reward") == [{1: 0.25, 2: 0.5}, {1: 1, 2: 0}]


def test_runs_are_overlaid_with_the_settings_that_differ(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first = write_run(tmp_path / "a/run", [{"step": 1, "loss": 2, "reward": 1}], seed=1, batch_size=5)
    second = write_run(
        tmp_path / "b/run", [{"step": 1, "loss": 3}, {"step": 2, "loss": 1}], seed=2, batch_size=5
    )
    assert command(monkeypatch, first, second) == 0
    page = Page("report.html")
    assert page.curves("loss") == [{1: 2}, {1: 3, 2: 1}]
    assert page.curves("reward") == [{1: 1}]
    assert "Settings that differ a/run b/run seed 1 2 Over seeds" in page.text


def test_text_from_outside_stays_text_and_nothing_is_fetched(tmp_path):
    def page_with(text, folder):
        metrics = [{"step": n, text: n, f"time/{text}": 1, "step_time": 1} for n in (1, 2)]
        sample = dict.fromkeys(["row", "prompt", "completion", "reward", "advantage", text], text)
        return report(write_run(folder, metrics, [{"step": 1, **sample}], seed=text[:-1]), ending=text)

    plain = page_with("words", tmp_path / "plain")
    page = page_with(MARKUP + "\x1b[2J\u202e\ud800", tmp_path / "<b>")
    assert [(tag, set(names)) for tag, names in page.elements] == [(t, set(n)) for t, n in plain.elements]
    assert MARKUP + r"\x1b[2J\u202e\ud800" in page.texts
    assert all("src" not in names and names.get("href", "#")[0] == "#" for _, names in page.elements)


def test_an_episode_is_shown_turn_by_turn(tmp_path):
    call = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
    messages = [
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "<2>"},
    ]
    sample = {
        "step": 1,
        "messages": messages * 50 + [{"role": "assistant", "content": "Two"}],
        "tool_mask": [1],
    }
    page = report(write_run(tmp_path, [], [sample]))
    assert 'assistant: {"name": "add", "arguments": {"a": 1}} tool: <2> [… 93 more …]' in page.text
    assert "assistant: Two" in page.text


def test_credentials_in_a_config_are_hidden(tmp_path):
    rewards = [
        {"name": "judge", "args": {"api_key": "s3cret", "url": "https://me:s3cret@x", "max_tokens": 77}}
    ]
    page = report(write_run(tmp_path, [], rewards=rewards))
    assert "s3cret" not in page.text and "rewards.0.args.max_tokens 77" in page.text


def test_a_long_run_s_page_is_small_and_shows_a_one_step_spike(tmp_path):
    metrics = [{"step": n, "loss": 100 if n == 7777 else math.sin(n) ** 2} for n in range(1, 20_001)]
    samples = [{"step": n, "completion": f"start {'x' * 5000} end {n}"} for n in range(1, 501)]
    page = report(write_run(tmp_path, metrics, samples))
    assert (tmp_path / "report.html").stat().st_size < 40_000
    assert min(page.heights("loss", "polygon")[0]) == charts.TOP
    assert "start x" in page.text and "x end 500" in page.text


def test_samples_are_spread_over_the_steps_that_have_any(tmp_path):
    lines = [{"step": step, "n": n, "text": "x" * step} for step in (3, 4, 5, 9, 10, 11) for n in range(3)]
    with (write_run(tmp_path, [], lines) / "samples.jsonl").open("a") as file:
        file.write('{"step": 12, "n"')
    found = spread_samples(tmp_path, steps=3, per_step=2, shown=next)
    assert {step: [r["n"] for r in own] for step, own in found.items()} == {3: [0, 1], 9: [0, 1], 11: [0, 1]}


@pytest.mark.parametrize(
    "values",
    [(0, 0), (-3, -3), (1, 1 + 1e-15), (5e-324, 0), (-1.7e308, 1.7e308), (2e-5, 1e-5), (1, math.inf)],
)
def test_any_values_are_drawn_within_the_plot(tmp_path, values):
    page = report(write_run(tmp_path, [{"step": n, "loss": v} for n, v in enumerate(values, 1)]))
    assert all(charts.TOP <= y <= charts.BOTTOM for y in page.heights("loss", "polyline")[0])


def test_a_torn_log_alone_makes_a_report(tmp_path, monkeypatch):
    (tmp_path / "metrics.jsonl").write_text('{"step": 1, "loss": 2}\n{"step": 2, "lo')
    assert command(monkeypatch, tmp_path, "--output", tmp_path / "new/page.html") == 0
    assert Page(tmp_path / "new/page.html").curves("loss") == [{1: 2}]


def test_a_wrong_folder_or_output_is_refused(tmp_path, monkeypatch, capsys):
    run = write_run(tmp_path / "run", [])
    assert command(monkeypatch, tmp_path) == 2
    assert f"no metrics.jsonl. Did you mean {run}?" in capsys.readouterr().err
    assert command(monkeypatch, run, "--output", run / "metrics.jsonl") == 2
    assert "--output" in capsys.readouterr().err and (run / "metrics.jsonl").read_text() == ""


def test_only_a_report_is_replaced(tmp_path, monkeypatch, capsys):
    run = write_run(tmp_path / "run", [])
    assert command(monkeypatch, run) == command(monkeypatch, run) == 0
    for path, arguments in (
        (run / "report.html", ()),
        (tmp_path / "a.html", ("--output", tmp_path / "a.html")),
    ):
        path.write_text(own := "<!doctype html>\n<title>My notes · syncline</title>")
        assert command(monkeypatch, run, *arguments) == 2
        assert f"{path} is not a report" in capsys.readouterr().err and path.read_text() == own


def test_a_key_in_a_first_release_folder_stays_off_the_page(tmp_path):
    key = "Zq7<old>41Xw-0123456789"
    sample = {"step": 1, "note": f"{'x' * 40}{key}{'x' * 200}", "completion": key}
    args = {"headers": {"x-api-key": key}, "url": "https://x/?key=Zq7other"}
    run = write_run(tmp_path, [], [sample], rewards=[{"name": "judge", "args": args}])
    assert "Zq7" not in report(run, ending=f"Bad key {key}").text


ANCHORS = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12))


@pytest.mark.parametrize(
    ("name", "content", "status", "message"),
    [
        ("config.yaml", ANCHORS, 2, "20,000 values"),
        ("config.yaml", 2**31, 2, "over 1 MiB"),
        ("metrics.jsonl", 2**31, 2, "over 1 GiB"),
        ("metrics.jsonl", 2**29, 2, "over 16 MiB"),
        ("metrics.jsonl", "\n" * 2000, 2, "over 1,000 lines"),
        ("samples.jsonl", 2**31, 0, "over 16 MiB"),
        (
            "metrics.jsonl",
            "[" * 10**5 + f'\n{{"step": {10**400}}}\n{{"step": 1, "loss": {10**400}}}\n',
            0,
            "",
        ),
        ("metrics.jsonl", '{"step": 1, "reward": 1e308, "step_time": 1e308, "time/a": 1e308}\n' * 30, 0, ""),
        ("samples.jsonl", '{"step": 1, "completion_ids": 5, "tool_mask": 1, "messages": [1, {}]}\n', 0, ""),
    ],
    ids=lambda value: str(value)[:14],
)
def test_an_absurd_file_gets_a_message(tmp_path, monkeypatch, capsys, name, content, status, message):
    with (write_run(tmp_path, []) / name).open("w") as file:
        file.write(content) if isinstance(content, str) else file.truncate(content)  # a hole takes no disk
    assert command(monkeypatch, tmp_path) == status
    assert message in capsys.readouterr().err
