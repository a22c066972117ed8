"""Rows that are already tokenised. The tokenizer's ids are ASCII's."""

import json

import datasets
import numpy as np
import pyarrow
import pytest
import torch
import transformers
import trl
from pyarrow import parquet

from syncline.data.forms.defaults import Defaults
from syncline.data.offline_examples import Demonstrations, LabelledAnswers, Preferences, Rankings
from syncline.data.prompts import AgentPrompts, Prompts
from syncline.data.rows import load_rows
from syncline.errors import InputError

IDS = [5, 6, 7, 8, 9]
SENTENCE = "The quick brown fox jumps over the dog."


@pytest.fixture
def read(ascii_tokenizer):
    def read(rows, kind=Demonstrations, max_length=99, columns=None, **options):
        loaded = load_rows(rows, columns or {}, "dataset", **options)
        return kind(loaded, ascii_tokenizer, max_length, frozenset([2]), 128)

    return read


def targets(example):
    """Each learnt token after all that it follows."""
    return [
        each.prompt_ids + each.completion_ids[: at + 1]
        for each in example.sequences
        for at in each.scored or range(len(each.completion_ids))
    ]


def ends(*lengths):
    return [IDS[:length] for length in lengths]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({}, ends(2, 3, 4, 5)),
        ({"labels": [-100, *IDS[1:]], "text": "a"}, ends(2, 3, 4, 5)),
        ({"labels": [5, -100, 7, -100, 9]}, ends(3, 5)),
        (
            {"completion_mask": [0, 0, 1, 1, 1], "assistant_masks": [True, True, True, False, True]},
            ends(3, 5),
        ),
        ({"labels": [-100, 6, 7, 8, 9], "loss_mask": [0.0, 0.0, 1.0, 0.0, 0.0]}, ends(3)),
        ({"labels": IDS, "attention_mask": [1, 1, 1, 0, 0]}, ends(2, 3)),
        ({"attention_mask": [0, 0, 1, 1, 0], "position_ids": [1, 1, 0, 1, 1]}, [[7, 8]]),
        ({"seq_lengths": [2, 1, 2]}, [[5, 6], [8, 9]]),
        ({"position_ids": [0, 1, 0, 1, 2], "labels": [-100, -100, 7, -100, 9]}, [[7, 8, 9]]),
        ({"input_ids": None, "prompt_ids": [5, 6], "completion_ids": [7, 8, 9]}, ends(3, 4, 5)),
        ({"input_ids": None, "prompt": [5, 6], "completion": [7, 8, 9], "tool_mask": [1, 0, 1]}, ends(3, 5)),
    ],
)
def test_what_sft_learns(row, expected, read):
    assert targets(read([{"input_ids": IDS, **row}])[0]) == expected


def test_the_rows_that_trl_packs_and_transformers_flattens_are_their_sequences(read):
    rows = [{"input_ids": IDS, "labels": [-100, -100, 7, 8, 9]}, {"input_ids": [3, 4], "labels": [3, 4]}]
    packed = trl.pack_dataset(datasets.Dataset.from_list(rows), 8)
    flat = {k: v[0] for k, v in transformers.DataCollatorWithFlattening()(rows).items()}
    assert len(packed) == 1
    assert targets(read(packed)[0]) == targets(read([flat])[0]) == [*ends(3, 4, 5), [3, 4]]


def test_every_way_to_store_them_gives_the_same(read, tmp_path):
    rows = [{"input_ids": IDS, "labels": [-100, -100, 7, 8, 9]}, {"text": "ab"}]
    full = [dict.fromkeys(["input_ids", "labels", "text"]) | row for row in rows]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (tmp_path / "a.csv").write_text(
        f'My rows\r\nInput_IDs,labels,text\r\n"{IDS}","{rows[0]["labels"]}",\r\n,,ab\r\n'
    )
    parquet.write_table(pyarrow.Table.from_pylist(full), tmp_path / "a.parquet")
    arrays = [[{k: make(v) for k, v in rows[0].items()}, rows[1]] for make in (np.array, torch.tensor, tuple)]
    for source in [*tmp_path.iterdir(), *arrays]:
        data = read(source)
        assert targets(data[0]) == ends(3, 4, 5) and data[1].sequences[0].completion_ids[:2] == [97, 98]


def test_no_row_is_cut_and_one_with_nothing_to_learn_is_skipped(read):
    masks = [[1, 1, 1, 1, 1], [0, 0, 1, 0, 0], [0, 0, 1, 1, 0], [1, 0, 0, 0, 0]]
    data = read([{"input_ids": IDS, "completion_mask": mask} for mask in masks], max_length=3)
    assert targets(data[0]) == [[5, 6], [5, 6, 7], [7, 8], [7, 8, 9]] and data[0].is_split
    assert targets(data[1]) == ends(3) and not data[1].is_split
    assert data[2] is None and "data.max_length=3" in data.why_skipped(2)
    assert data[3] is None and "says not to learn it" in data.why_skipped(3)
    assert read([{"input_ids": IDS}, {"input_ids": IDS, "weight": 0}])[1] is None


@pytest.mark.parametrize(
    "row",
    [
        {"prompt_ids": [5, 6], "chosen_ids": [7, 8], "rejected_ids": [9]},
        {"prompt_input_ids": [5, 6], "chosen_input_ids": [7, 8], "rejected_input_ids": [9]},
        {"chosen_ids": [5, 6, 7, 8], "rejected_ids": [5, 6, 9]},
        {
            "input_ids_chosen": [5, 6, 7, 8],
            "input_ids_rejected": [5, 6, 9, 0],
            "attention_mask_rejected": [1, 1, 1, 0],
        },
        {
            "prompt_input_ids": [5, 6],
            "chosen_input_ids": [5, 6, 7, 8],
            "chosen_labels": [-100, -100, 7, 8],
            "rejected_input_ids": [0, 5, 6, 9],
            "rejected_labels": [-100, -100, -100, 9],
            "rejected_attention_mask": [0, 1, 1, 1],
        },
    ],
)
def test_every_spelling_of_a_pair(row, read):
    for kind in (Preferences, LabelledAnswers):
        assert [[each[:2] for each in side] for side in read([row], kind)[0].sides] == [
            [([5, 6], [7, 8])],
            [([5, 6], [9])],
        ]
    ranked = read([row | {"margin": 2}], Rankings)[0]
    assert ([each.prompt_ids for each in ranked.sequences], ranked.margin) == ([[5, 6, 7, 8], [5, 6, 9]], 2)


def test_kto_takes_an_answer_with_its_label(read):
    rows = [{"prompt_ids": [5], "completion_ids": [6, 7], "label": label} for label in (True, False)]
    data = read(rows, LabelledAnswers)
    assert (
        data[0].sides == data[1].sides[::-1] and targets(data[1]) == ends(2, 3) and data[1].chosen_count == 0
    )


def test_ids_that_another_tokenizer_left_beside_a_text_are_refused(read):
    own, foreign = list(SENTENCE.encode()), [byte + 1 for byte in SENTENCE.encode()]
    row = {"text": SENTENCE, "input_ids": own, "labels": [-100] * 10 + own[10:]}
    assert read([row])[0].sequences[0].completion_ids == own[10:]
    rows = [{"text": SENTENCE, "input_ids": foreign, "labels": [-100, *foreign[1:]]}]
    with pytest.raises(InputError, match="not the text beside it.*data.columns.row_input_ids=input_ids"):
        read(rows)
    renamed = {"row_input_ids": "input_ids", "row_labels": "labels"}
    for as_text in (read(rows, columns=renamed), read(rows, keeps_every_row=True)):
        assert as_text[0].sequences[0].completion_ids[: len(own)] == own


@pytest.mark.parametrize(
    ("kind", "text", "ids"),
    [
        (Demonstrations, {"prompt": "ab", "completion": "c"}, {"input_ids": [97, 98]}),
        (Demonstrations, {"text": "abc"}, {"input_ids": [97, 98], "labels": [97, 98]}),
        (LabelledAnswers, {"prompt": "ab", "completion": "c", "label": True}, {"input_ids": [97, 98, 99]}),
        (Rankings, {"chosen": "ab", "rejected": "ac"}, {"chosen_ids": [5, 6], "rejected_ids": [5, 7]}),
    ],
)
def test_text_is_learnt_over_ids_that_mask_nothing(kind, text, ids, read, caplog):
    assert read([text | ids], kind)[0].sequences == read([text], kind)[0].sequences
    assert caplog.text.count("is not read. For the ids, set data.columns.row_") == 1


@pytest.mark.parametrize(
    ("kind", "row", "words"),
    [
        (Demonstrations, {"input_ids": [5, 128]}, "the id 128, but the model has embeddings for 128"),
        (Demonstrations, {"input_ids": [5, -100]}, "no token's id"),
        (Demonstrations, {"input_ids": [IDS]}, "one list of whole numbers"),
        (Demonstrations, {"input_ids": [5, 6.5]}, "one list of whole numbers"),
        (Demonstrations, {"input_ids": []}, "one list of whole numbers"),
        (Demonstrations, {"input_ids": IDS, "labels": IDS[1:]}, "4 values for 5 tokens"),
        (Demonstrations, {"input_ids": IDS, "labels": [*IDS[1:], -100]}, "don't shift them"),
        (Demonstrations, {"input_ids": IDS, "shift_labels": IDS}, '"shift_labels"'),
        (Demonstrations, {"input_ids": IDS, "completion_mask": [0, 0, 0.5, 1, 1]}, "only 0 and 1"),
        (Demonstrations, {"input_ids": IDS, "attention_mask": [1, 0, 1, 1, 1]}, "one stretch of 1s"),
        (Demonstrations, {"input_ids": IDS, "seq_lengths": [2, 2]}, "the row has 5 tokens"),
        (Demonstrations, {"input_ids": IDS, "position_ids": [0, 1, 3, 4, 5]}, "3 at index 2"),
        (Demonstrations, {"text": "a", "assistant_masks": "[0, 1]"}, '"assistant_masks", but no "input_ids"'),
        (Demonstrations, {"prompt": "a", "completion_ids": IDS}, 'Add "prompt_ids"'),
        (Preferences, {"prompt": "a", "chosen_ids": IDS, "rejected_ids": IDS}, 'Add "prompt_ids"'),
        (Preferences, {"chosen_ids": IDS, "rejected": "a"}, 'only "chosen" is token ids'),
        (Rankings, {"prompt": "a", "chosen_ids": IDS, "rejected_ids": [5, 2**70]}, "has embeddings for"),
        (LabelledAnswers, {"input_ids": IDS, "label": True}, "where it starts"),
    ],
)
def test_a_bad_row_is_refused_before_any_is_drawn(kind, row, words, read):
    good = {"text": "ab", "chosen": "ab", "rejected": "ac"}
    with pytest.raises(InputError, match=f"dataset, index 1: .*{words}"):
        read([good, row], kind)


def test_prompts_as_ids(ascii_tokenizer):
    def prompts(*rows, kind=Prompts, **options):
        return kind(load_rows(rows, {}, "dataset"), ascii_tokenizer, 4, 9, 128, **options)

    data = prompts(
        {"prompt": [72, 105]},
        {"prompt_ids": [72, 105]},
        {"input_ids": [0, 72, 105], "attention_mask": [0, 1, 1]},
        {"prompt_input_ids": IDS},
        {"prompt": "a", "prompt_ids": IDS},
    )
    for index in (0, 1, 2, 0):
        assert (data[index].token_ids, data[index].max_new_tokens) == ([72, 105], 2)
        assert data[index].content == ascii_tokenizer.decode([72, 105])
    assert data[3] is None and data[4].token_ids == [1, 97]
    for words, make in {
        "an episode needs text or messages": lambda: data.with_tools([]),
        "index 0: the prompt is token ids": lambda: prompts({"prompt": [5]}, kind=AgentPrompts),
        "more than a prompt": lambda: prompts({"input_ids": IDS, "labels": IDS}),
        "index 1: the row has the id 500": lambda: prompts({"prompt": [5]}, {"prompt": [500]}),
        "data.system_prompt has no effect": lambda: prompts({"prompt": [5]}, defaults=Defaults("Hi")),
    }.items():
        with pytest.raises(InputError, match=words):
            make()
