"""example.txt, and the same row in the report and in `plan`."""

import re
from pathlib import Path

import pytest

import syncline
from syncline.errors import InputError
from syncline.report.page import write_report
from tests import command, tiny
from tests.recipes.lessons import PAIRS, offline_config, turn
from tests.report.pages import Page, write_run

TITLE = "One row as the model sees it. It learns what is between ⟦ and ⟧.\n"
TALK = (
    turn("user", "Hi")
    + turn("assistant", "<b>é")
    + turn("user", "⟦<|im_end|>\x1b")
    + turn("assistant", "Bye")
)


def planned(config, *overrides):
    ended = command.syncline("plan", config, *overrides)
    assert ended.status == 0, ended.err
    return ended.out.rpartition("\nVerdict: ")[0]


def test_a_run_shows_what_it_learns_in_its_folder_its_report_and_its_plan(tiny_model, tmp_path):
    too_long = {"messages": turn("user", "x" * 200) + turn("assistant", "y")}
    keys = ["max_steps=1", "batch_size=1", "data.eval=null", "data.max_length=100"]
    config = offline_config(tiny_model(), tmp_path / "run", "sft", *keys, rows=[too_long, {"messages": TALK}])
    metrics = syncline.train(config)
    written = (tmp_path / "run/example.txt").read_text()
    assert written == (
        f"{TITLE}Row: run.jsonl, line 2\n\n--- The row: 65 tokens, 10 learnt\n"
        "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n⟦<b>é<|im_end|>⟧\n"
        "<|im_start|>user\n\\u27e6<·|im_end|>\\x1b<|im_end|>\n<|im_start|>assistant\n⟦Bye<|im_end|>⟧\n"
    )
    assert metrics["scored_tokens"] == 10
    assert planned(config).endswith(written)
    page = (tmp_path / "run/report.html").read_text()
    assert re.findall("<mark>(.*?)</mark>", page)[1:] == ["&lt;b&gt;é&lt;|im_end|&gt;", "Bye&lt;|im_end|&gt;"]


@pytest.mark.parametrize(
    ("algorithm", "chosen", "rejected"),
    [
        ("dpo", "assistant\n⟦Hello there, friend.<|im_end|>", "assistant\n⟦No<|im_end|>"),
        ("reward_model", "friend.<|im_end|>⟦\n⟧", "No<|im_end|>⟦\n⟧"),
    ],
)
def test_a_pair_shows_both_sides(tiny_model, tmp_path, algorithm, chosen, rejected):
    config = offline_config(tiny_model(), tmp_path / "run", algorithm, rows=PAIRS[:1])
    first, second = planned(config).split("--- Chosen")[1].split("--- Rejected")
    assert chosen in first and rejected in second


def test_rl_shows_the_prompt_and_where_the_model_writes(run_config):
    assert planned(run_config("run"), "device=cuda").endswith(
        "--- The prompt: 40 tokens\n<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nHi<|im_end|>\n"
        "<|im_start|>assistant\n⟦… what the model writes, up to 12 tokens …⟧\n"
    )


def test_a_plan_stands_without_data_and_reads_only_the_first_rows(run_config, tmp_path):
    config = run_config("run")
    assert "No row can be shown, of the first 1,000. data.train: no file matches" in planned(
        config, f"data.train={tmp_path}/no.csv"
    )
    data = Path(config.data.train)
    data.write_text(data.read_text() * (1000 // len(tiny.ROWS) + 1) + "{broken\n")
    assert "Row: train.jsonl, line 1\n" in planned(config)


def test_a_users_own_example_is_not_replaced(run_config, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/example.txt").write_text("Mine")
    with pytest.raises(InputError, match="example.txt was not written by this run"):
        syncline.train(run_config("run"))
    assert (tmp_path / "run/example.txt").read_text() == "Mine"


def test_a_report_keeps_the_ends_of_a_long_example(tmp_path):
    run = write_run(tmp_path / "run", [{"step": 1, "loss": 1.0}])
    (run / "example.txt").write_text(TITLE + "".join(f"{'q' * 9000}⟦a{n}⟧" for n in range(500)))
    write_report([run], tmp_path / "report.html")
    texts = Page(tmp_path / "report.html").texts
    assert {"a0", "a499"} <= set(texts) and "a250" not in texts
    assert (tmp_path / "report.html").stat().st_size < 200_000
