"""Runs on rows that are already tokenised make the updates that TRL and transformers make."""

import random
from pathlib import Path

import pytest
import torch
import transformers

import syncline
from syncline.errors import InputError
from tests import stock, tiny
from tests.matrix import case
from tests.recipes.lessons import ROWS, offline_config
from tests.recipes.test_offline_against_trl import assert_as_trl, run_trl

pytestmark = pytest.mark.usefixtures("no_report")


def ids(rng, count):
    return [rng.randrange(3, tiny.VOCAB_SIZE) for _ in range(count)]


def masked(rng, count):
    masks = {name: [0, *(int(rng.random() < 0.8) for _ in range(count - 2)), 1] for name in "ab"}
    return {"input_ids": ids(rng, count), "completion_mask": masks["a"], "assistant_masks": masks["b"]}


def pair(rng, count):
    return {"chosen_ids": ids(rng, count), "rejected_ids": ids(rng, 14 - count), "margin": count / 10}


@pytest.mark.parametrize(
    ("algorithm", "make", "options"),
    [("sft", masked, {"completion_only_loss": True}), ("reward_model", pair, {})],
)
def test_the_rows_that_trl_takes_as_they_are(algorithm, make, options, tiny_model, tmp_path):
    rows = [make(random.Random(count), count) for count in range(4, 10)]
    config = offline_config(
        tiny_model(num_hidden_layers=1), tmp_path / "a", algorithm, "max_steps=2", rows=rows
    )
    syncline.train(config)
    assert_as_trl(config, *run_trl(config, rows, **options))


@pytest.mark.parametrize("algorithm", [case("dpo", always=True), case("kto", always=False)])
def test_the_ids_that_trl_makes_of_texts(algorithm, tiny_model, tmp_path):
    model = tiny_model(num_hidden_layers=1)
    template = transformers.AutoTokenizer.from_pretrained(model).apply_chat_template

    def tokenised(row):
        asked = template(row["prompt"], add_generation_prompt=True)["input_ids"]
        sides = row.keys() & {"chosen", "rejected", "completion"}
        found = {
            f"{side}_ids": template(row["prompt"] + row[side])["input_ids"][len(asked) :] for side in sides
        }
        return {"prompt_ids": asked, **found, "label": row.get("label")}

    rows = list(map(tokenised, ROWS[algorithm]))
    config = offline_config(model, tmp_path / "a", algorithm, "max_steps=2", rows=rows)
    syncline.train(config)
    assert_as_trl(config, *run_trl(config, ROWS[algorithm]))


def test_a_padded_batch_and_a_packed_row_have_the_loss_of_transformers(tiny_model, tmp_path):
    rng, folder = random.Random(0), tiny_model(num_hidden_layers=1)
    rows = [{"input_ids": (x := ids(rng, count)), "labels": [-100, -100, *x[2:]]} for count in (4, 9, 6)]
    padded = transformers.DataCollatorForSeq2Seq(transformers.AutoTokenizer.from_pretrained(folder))(rows)
    with torch.no_grad():
        expected = stock.load(folder)(**padded).loss.item()
    packed = {name: [each for row in rows[1:] for each in row[name]] for name in rows[0]}
    given = [{name: each[0].tolist() for name, each in padded.items()}, packed | {"seq_lengths": [9, 6]}]
    config = offline_config(folder, tmp_path / "a", "sft", "max_steps=1", "batch_size=2", rows=given)
    assert syncline.train(config)["loss"] == pytest.approx(expected, rel=1e-5)
    assert "4 tokens, 2 learnt" in Path(config.output_dir, "example.txt").read_text()


def test_rl_samples_from_the_ids_that_it_is_given(quick_config):
    rows = [{"prompt_ids": ids(random.Random(n), 3 + n), "answer": "a"} for n in range(3)]
    syncline.train(config := quick_config("a", "max_steps=1"), dataset=rows)
    lines = tiny.read_log(config, "samples")
    assert len(lines) == 12 and all(line["prompt_ids"] == rows[line["row"]]["prompt_ids"] for line in lines)
    with pytest.raises(InputError, match='needs the column "answer"'):
        syncline.train(quick_config("b", "rewards=[exact_match]"), dataset=[{"prompt_ids": [5]}])
    with syncline.Runtime({"model": config.model.path, "device": "cpu"}) as runtime:
        groups = runtime.sample([[5, 6], {"input_ids": [7]}], max_tokens=1)
        assert [group[0].prompt_ids for group in groups] == [[5, 6], [7]]
