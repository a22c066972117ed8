"""The best checkpoint, completions side by side and groups of seeds, from run folders written by hand."""

import json
from statistics import fmean

import pytest

from syncline.report.metrics import pass_metrics
from syncline.report.page import write_report
from syncline.report.progress import Progress
from tests.report.pages import Page, write_run
from tests.report.test_page import MARKUP, command

# By step, which of ten rows are right. From 0 to 2, seven are gained; from 2 to 4, two are lost and one is gained.
RIGHT = {0: {9}, 2: {0, 1, 2, 3, 4, 5, 6, 9}, 4: {0, 1, 2, 3, 4, 7, 9}}


def evaluated_run(folder, right=RIGHT, on_disk=(4,), saved=10, text="said", source="test", **config):
    metrics = [{"step": step, "eval/pass@1": len(rows) / 10} for step, rows in right.items()]
    metrics = [line | {f"eval/sources/{source}/pass@1": line["eval/pass@1"]} for line in metrics]
    write_run(folder, sorted([*metrics, {"step": 1, "reward": 0}], key=lambda line: line["step"]), **config)
    lines = [
        {"step": step, "source": source, "row": row, "episode": row, "prompt": f"{text} {row}?"}
        | {"completion": f"{text} {row} at {step}", "completion_tokens": 3, "verdict": float(row in rows)}
        | {"reward": 2.0 * (row in rows), "scores": {text: float(row in rows), "judge": None}}
        for step, rows in right.items()
        for row in range(saved)
    ]
    (folder / "eval_samples.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    for step in on_disk:
        (folder / f"checkpoints/step-{step:06}").mkdir(parents=True)
        (folder / f"checkpoints/step-{step:06}/manifest.json").touch()
    return folder


def report(*folders):
    gist = write_report(folders, folders[0] / "report.html")
    return gist.splitlines(), Page(folders[0] / "report.html")


def test_pass_at_k_worked_by_hand():
    """Two of five are right: 3 of the 10 pairs have neither, and every four have one. With one: k of 5."""
    found = pass_metrics([[1, 0, 0, 1, 0], [0, 0, 0, 0, 1], [0] * 5])
    by_hand = {1: (2 / 5, 1 / 5, 0), 2: (7 / 10, 2 / 5, 0), 4: (1, 4 / 5, 0), 5: (1, 1, 0)}
    assert found == pytest.approx({f"pass@{k}": fmean(rows) for k, rows in by_hand.items()} | {"unscored": 0})


def test_the_best_is_named_with_its_lead_the_noise_and_its_place(tmp_path):
    lines, page = report(evaluated_run(tmp_path))
    assert lines == [
        "The best checkpoint is step 2: eval/pass@1 is 0.8, the highest of the 2 evaluated.",
        f"  It is not on disk. The best that is, with 0.7, is step 4 in {tmp_path}/checkpoints/step-000004",
        "  against step 0 (the start, 0.1): +0.7, beyond the noise of ±0.53",  # 2 * sqrt(7) / 10
        "  against step 4 (the last, 0.7): +0.1, within the noise of ±0.35",  # 2 * sqrt(3) / 10
        "  checkpoint.keep_best=eval/pass@1 would keep the best.",
    ]
    assert "Step 2: eval/pass@1 is 0.8" in page.text
    assert "Step 4 the last 0.7 +0.1 within the noise of ±0.35" in page.text


def test_keep_best_gives_the_metric_and_its_direction(tmp_path):
    keep_best = {"metric": "eval/sources/test/pass@1", "mode": "min"}
    lines, _ = report(evaluated_run(tmp_path, checkpoint={"keep_best": keep_best}))
    assert "step 4: eval/sources/test/pass@1 is 0.7, the lowest" in lines[0]
    assert lines[1] == f"  It is in {tmp_path}/checkpoints/step-000004"
    assert lines[3] == "  against step 2 (the next best, 0.8): -0.1, within the noise of ±0.35"
    assert lines[4] == "  It is no better than the model that the run started from."


def test_noise_is_not_guessed_from_some_of_the_rows(tmp_path):
    lines, _ = report(evaluated_run(tmp_path, saved=6))
    assert "  against step 0 (the start, 0.1): +0.7" in lines and "Noise can't be told" in lines[-1]


def test_an_offline_run_goes_by_its_loss_and_says_that_it_samples_nothing(tmp_path):
    metrics = [{"step": n, "eval/loss": loss, "eval/split_rows": 0} for n, loss in enumerate((3, 1, 1, 2))]
    lines, page = report(write_run(tmp_path, metrics))
    assert lines[0] == "The best checkpoint is step 2: eval/loss is 1, the lowest of the 3 evaluated."
    assert "  against step 1 (the next best, 1): +0, a tie" in lines
    assert "samples nothing" in page.text and "Before and after" not in page.text


def test_rows_that_changed_are_side_by_side(tmp_path):
    _, page = report(evaluated_run(tmp_path, right=RIGHT | {4: {1, 5, 6, 7}}))
    assert "Of its saved rows: 4 better, 1 worse, 5 the same" in page.text
    shown = [int(text.removeprefix("test, row ")) for text in page.texts if text.startswith("test, row ")]
    assert shown == [1, 5, 6, 9, 0, 2, 3, 4]
    assert (
        "said 9? Before step 0 · 100% right · reward 2 · 3 tokens said 9 at 0 said 1 judge none "
        "Best step 2 · 100% right · reward 2 · 3 tokens said 9 at 2 said 1 judge none "
        "After step 4 · 0% right · reward 0 · 3 tokens said 9 at 4 said 0 judge none"
    ) in page.text


def test_names_and_completions_stay_text(tmp_path):
    def with_text(text, folder):
        runs = [
            evaluated_run(folder / name, text=text, source=text.replace("/", ""), seed=seed, note=note)
            for name, seed, note in (("a", 0, text), ("b", 1, text), ("c", 0, ""))
        ]
        return report(*runs)

    plain_lines, plain = with_text("words", tmp_path / "plain")
    lines, page = with_text(MARKUP + "\x1b[2J\n!", tmp_path / "<b>")
    assert [(tag, set(names)) for tag, names in page.elements] == [(t, set(n)) for t, n in plain.elements]
    assert len(lines) == len(plain_lines) and "\x1b" not in "".join(lines) + page.text


@pytest.mark.parametrize(
    "damage", ['{"step": 4, "ro', "no json\n" * 1001, '{"step": 4, "scores": 3, "row": []}\n']
)
def test_a_damaged_file_costs_no_report(tmp_path, damage):
    with (evaluated_run(tmp_path) / "eval_samples.jsonl").open("a") as file:
        file.write(damage)
    assert report(tmp_path)[0][0].startswith("The best checkpoint is step 2")


def test_sets_and_sources_are_shown_apart(tmp_path, capsys):
    step = {"step": 1, "reward": 0.5, "sources/math/reward": 0.25, "sources/code/reward": 1}
    held_out = {"eval/reward": 0.5, "eval/sources/aime/pass@1": 0.125, "eval/sources/lcb/reward": 0.75}
    _, page = report(write_run(tmp_path, [step, {"step": 1} | held_out]))
    assert {"math: Reward", "code: Reward", "aime: Accuracy", "lcb: Reward", "aime: accuracy"} <= {
        *page.texts
    }
    assert page.curves("eval/sources/aime/pass@1") == [{1: 0.125}]
    with Progress() as progress:
        progress.step(step, 1)
        progress.evaluation("held-out", held_out)
    assert capsys.readouterr().out.splitlines() == [
        "step 1/1  reward 0.500 (math 0.250, code 1.000)",
        "held-out: reward 0.500",
        "  aime: accuracy (pass@1) 12.5%",
        "  lcb: reward 0.750",
    ]


def test_runs_that_differ_only_in_seed_are_one_group(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    losses = {"a": (1, 0, [4, 1]), "b": (1, 1, [4, 2, 0]), "c": (2, 0, [4, 5]), "d": (1, 2, [4, 6])}
    losses["e"] = losses["c"]  # the same seed again is no second seed
    for name, (size, seed, own) in losses.items():
        metrics = [{"step": step, "eval/loss": loss} for step, loss in enumerate(own)]
        write_run(tmp_path / name, metrics, seed=seed, batch_size=size, output_dir=name, device="cpu")
    assert command(monkeypatch, *losses) == 0
    out, page = capsys.readouterr().out, Page("report.html")
    assert out.startswith("Settings that differ: batch_size, seed.\n")
    # 1, 2 and 6 lie 2, 1 and 3 from their mean: sqrt(14 / 2).
    assert "a, b, d (seeds 0, 1, 2)\n  batch_size=1\n  eval/loss  3 ± 2.65 at step 1\n" in out
    assert "c (seed 0)\n  batch_size=2\n  eval/loss  5 at step 1\n\ne (seed 0)" in out
    assert "b: The best checkpoint is step 2" in out
    assert "a, b, d 0, 1, 2 batch_size=1 3 ± 2.65 step 1" in page.text
    assert page.curves("eval/loss over seeds") == [{0: 4, 1: 3}, {0: 4, 1: 5}, {0: 4, 1: 5}]
    # The axis runs from 0 to 6 over 160 pixels.
    band = page.heights("eval/loss over seeds", "polygon")[0]
    assert band[2] - band[1] == pytest.approx(2 * 7**0.5 * 160 / 6, abs=0.1)
