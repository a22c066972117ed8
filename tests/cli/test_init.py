import json
import os
from pathlib import Path

import pytest

from syncline.cli.init import init
from syncline.config.load import load_config
from syncline.errors import InputError
from tests.command import syncline
from tests.tiny import read_log


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def rows(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def test_the_project_trains_without_a_warning(tiny_model, capsys):
    init(Path("my project/one"))
    assert "cd 'my project/one'\n  syncline train config.yaml" in capsys.readouterr().out
    config = load_config(
        "my project/one/config.yaml", [f"model={tiny_model()}", "max_steps=1", "output_dir=run"]
    )
    status, _, err = syncline("train", config)
    assert status == 0 and "data.chat" not in err
    for sample in read_log(config, "samples"):
        words = len(sample["completion"].split())
        assert sample["reward"] == pytest.approx(0.2 / words if words else 0)


def test_answers_are_in_their_prompts_and_held_out_ones_are_new():
    init(Path())
    train, test = rows("train.jsonl"), rows("test.jsonl")
    for row in train + test:
        asked = row["prompt"].split("What is the ")[1].partition("?")[0]
        assert f"{asked}: {row['answer']}" in row["prompt"]
    assert {row["answer"] for row in train}.isdisjoint(row["answer"] for row in test)


@pytest.mark.parametrize("make", [Path.touch, Path.mkdir, lambda path: path.symlink_to("nowhere")])
def test_nothing_is_written_if_a_name_is_taken(make):
    make(Path("test.jsonl"))
    with pytest.raises(InputError, match="already has test.jsonl"):
        init(Path())
    assert os.listdir() == ["test.jsonl"]


def test_a_file_in_the_folder_s_place_is_kept():
    Path("notes").write_text("mine")
    with pytest.raises(InputError, match="Can't write a project in notes"):
        init(Path("notes"))
    assert Path("notes").read_text() == "mine"
