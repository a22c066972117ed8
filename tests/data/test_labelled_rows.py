"""KTO's rows, in the forms that people save them in."""

import pytest
import transformers

from syncline.data.mixture import Mixture
from syncline.data.offline_examples import LabelledAnswers, warn_if_unbalanced
from syncline.data.rows import load_rows
from syncline.errors import InputError
from tests import tiny
from tests.recipes.lessons import turn

ASKED, SAID = turn("user", "Hi"), turn("assistant", "Yo")
ROW = {"prompt": ASKED, "completion": SAID}


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    tiny.save_tokenizer(folder := tmp_path_factory.mktemp("tokenizer"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)

    def examples(source, **columns):
        rows = load_rows(source, columns, "data.train")
        return LabelledAnswers(rows, tokenizer, 200, frozenset(tiny.END_TOKENS), tiny.VOCAB_SIZE)

    return examples


def learnt(examples, index=0):
    """The desirable side's text, and the undesirable side's."""
    sides = examples[index].sides
    return ["".join(examples.tokenizer.decode(each.scored_ids) for each in side) for side in sides]


@pytest.mark.parametrize(
    "row",
    [
        {**ROW, "label": False},
        {**ROW, "label": 0.0, "chosen": None, "rejected": None},
        {**ROW, "Label": " FALSE"},
        {**ROW, "label": "bad"},
        {"prompt": "Hi", "completion": SAID, "label": "no"},
        {"messages": ASKED + SAID, "label": False},
        {"messages": ASKED, "completion": "Yo", "label": False},
        {"instruction": "Hi", "input": "", "output": "Yo", "kto_tag": False},
        {
            "conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Yo"}],
            "kto_tag": False,
        },
    ],
)
def test_every_form_gives_the_same_example(read, row):
    examples = read([row])
    assert examples[0] == read([{**ROW, "label": False}])[0]
    assert learnt(examples) == ["", "Yo<|im_end|>\n"]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": ASKED + turn("assistant", "Old") + ASKED + SAID, "label": True},
        {"instruction": "Hi", "output": "Yo", "history": [["Hi", "Old"]], "kto_tag": True},
    ],
)
def test_a_label_is_of_the_last_answer_alone(read, row):
    examples = read([row])
    assert learnt(examples) == ["Yo<|im_end|>\n", ""]
    assert "Old" in examples.tokenizer.decode(examples[0].sequences[0].prompt_ids)


def test_a_csv_file_may_mix_labels_and_pairs_under_other_names(read, tmp_path):
    (tmp_path / "rows.csv").write_text("q,completion,liked,chosen,rejected\nA,b,TRUE,,\nA,c,0,,\nA,,,d,e\n")
    examples = read(tmp_path / "rows.csv", prompt="q", label="liked")
    assert [[text[:1] for text in learnt(examples, at)] for at in range(3)] == [
        ["b", ""],
        ["", "c"],
        ["d", "e"],
    ]


def test_a_row_of_no_weight_is_skipped(read):
    examples = read([{**ROW, "label": True}, {**ROW, "label": True, "weight": 0}])
    assert examples[1] is None and '"weight": 0' in examples.why_skipped(1)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({**ROW, "liked": True}, "data.columns.label=NAME"),
        ({**ROW, "label": ""}, '"label" is empty'),
        ({**ROW, "label": float("nan")}, '"label" is empty'),
        ({**ROW, "label": 4}, '"label" is 4. Make it true or 1'),
        ({**ROW, "label": -1}, '"label" is -1'),
        ({**ROW, "label": True, "kto_tag": False}, "disagree"),
        ({**ROW, "label": True, "weight": 0.5}, "only its label weighs"),
        ({"prompt": "Hi", "response": "Yo", "label": True}, "data.columns.completion=NAME"),
        ({"text": "Hi", "label": True}, "data.columns.prompt=NAME"),
        ({"messages": ASKED + SAID + ASKED, "label": True}, "no answer by the assistant"),
        ({"prompt": ASKED, "chosen": SAID}, 'no "rejected" column'),
    ],
)
def test_a_row_that_cannot_be_read_is_refused_with_its_place(read, row, message):
    with pytest.raises(InputError, match=f"index 1: .*{message}"):
        read([{**ROW, "label": True}, row])


@pytest.mark.parametrize(
    ("good", "bad", "weights", "advice"),
    [
        (4, 1, (1, 1), "algorithm.undesirable_weight=4."),
        (1, 4, (1, 2), "algorithm.desirable_weight=8."),
        (3, 0, (1, 1), "3 desirable and 0 undesirable"),
        (4, 1, (1, 4), None),
    ],
)
def test_lopsided_labels_get_a_warning_with_the_weight_that_balances_them(
    read, caplog, good, bad, weights, advice
):
    skipped = [{**ROW, "label": False, "weight": 0}] * 3
    rows = [{**ROW, "label": at < good} for at in range(good + bad)] + skipped
    warn_if_unbalanced(Mixture([read(rows)]), *weights)
    assert advice in caplog.text if advice else not caplog.text
