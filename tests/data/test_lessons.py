import re

import pytest
import transformers

from syncline.data.lessons import Demonstrations, Preferences, Rankings
from syncline.data.rows import load_rows
from syncline.errors import InputError
from tests import tiny
from tests.recipes.lessons import turn

TURN = "<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n"
TALK = (
    turn("user", "a") + turn("assistant", "<t>hm</t>b") + turn("user", "c") + turn("assistant", "<t>so</t>d")
)


@pytest.fixture
def read(tiny_model):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_model())

    def read(rows, reader=Demonstrations, template=tiny.CHAT_TEMPLATE, max_length=999, vocab_size=999):
        tokenizer.chat_template = template
        return reader(load_rows(rows, {}, "dataset"), tokenizer, max_length, frozenset([2]), vocab_size)

    return read


def scored_text(lessons, row=0):
    return [lessons.tokenizer.decode(example.scored_ids) for example in lessons[row].examples]


def test_tool_turns_are_context_and_no_token_is_lost(read):
    talk = turn("user", "q") + turn("assistant", "call") + turn("tool", "42") + turn("assistant", "It is 42.")
    lessons = read([{"messages": talk}])
    (example,) = lessons[0].examples
    whole = lessons.tokenizer.apply_chat_template(talk)["input_ids"]
    assert example.prompt_ids + example.completion_ids == whole[:-1]  # less the newline after the last end
    assert scored_text(lessons) == ["call<|im_end|>It is 42.<|im_end|>"]


def test_each_answer_is_trained_once_if_the_template_strips_earlier_reasoning(read):
    template = tiny.CHAT_TEMPLATE.replace(
        "m.content", "m.content if loop.last else m.content.split('</t>')[-1]"
    )
    lessons = read([{"messages": TALK}], template=template)
    assert scored_text(lessons) == ["<t>hm</t>b<|im_end|>", "<t>so</t>d<|im_end|>"]
    assert (
        lessons[0].examples[1].prompt_ids
        == lessons.tokenizer.apply_chat_template(TALK[:3], add_generation_prompt=True)["input_ids"]
    )


def test_a_template_that_rewrites_the_last_question_scores_only_answers(read):
    template = tiny.CHAT_TEMPLATE.replace(
        "{{ m.content }}", "{{ 'Now: ' if loop.last and m.role == 'user' }}{{ m.content }}"
    )
    assert scored_text(read([{"messages": TALK}], template=template)) == [
        "<t>hm</t>b<|im_end|><t>so</t>d<|im_end|>"
    ]


@pytest.mark.parametrize(
    ("marked", "after"), [("{{ m.content }}<|im_end|>", ""), ("{{ m.content }}", "<|im_end|>")]
)
def test_marks_give_the_same_example_with_its_end_token(marked, after, read):
    answer = "<|im_start|>assistant\n{% generation %}" + marked + "{% endgeneration %}" + after + "{{ '\n' }}"
    template = tiny.CHAT_TEMPLATE.replace(
        TURN, "{% if m.role == 'assistant' %}" + answer + "{% else %}" + TURN + "{% endif %}"
    )
    assert read([{"messages": TALK}], template=template)[0] == read([{"messages": TALK}])[0]


def test_the_end_token_is_a_label_though_it_is_the_padding(read):
    lessons = read([{"text": "ab"}, {"text": "abcd<|im_end|>"}])
    assert [scored_text(lessons, row) for row in (0, 1)] == [["b<|im_end|>"], ["bcd<|im_end|>"]]


def test_a_long_chat_is_cut_and_one_with_no_answer_left_is_skipped(read):
    lessons = read([{"messages": TALK}, {"messages": turn("user", "x" * 30) + TALK[1:]}], max_length=23)
    assert scored_text(lessons) == ["<t>"]
    assert lessons[1] is None


def test_a_pair_that_is_cut_before_it_differs_is_skipped(read):
    rows = [{"prompt": "p", "chosen": start + "a", "rejected": start + "b"} for start in ("x", "xxxx")]
    lessons = read(rows, Preferences, max_length=4)
    assert scored_text(lessons) == ["xa<|im_end|>", "xb<|im_end|>"]
    assert lessons[1] is None


def test_every_way_to_write_a_pair_reads_alike(read):
    asked, good, bad = turn("user", "q"), turn("assistant", "yes"), turn("assistant", "no")
    rows = [
        {"prompt": asked, "chosen": good, "rejected": bad},
        {"prompt": asked, "chosen": "yes", "rejected": "no"},
        {"prompt": "q", "chosen": good, "rejected": bad},
        {"chosen": asked + good, "rejected": asked + bad},
        {"prompt": "q", "chosen": asked + good, "rejected": asked + bad},
    ]
    lessons = read(rows, Preferences)
    assert scored_text(lessons) == ["yes<|im_end|>\n", "no<|im_end|>\n"]
    assert all(lessons[row] == lessons[0] for row in range(len(rows)))


@pytest.mark.parametrize(
    ("row", "options", "message"),
    [
        ({"prompt": "a", "answer": "b"}, {}, "data.columns.completion=answer"),
        ({"messages": turn("user", "a")}, {}, "no answer by the assistant"),
        ({"text": " "}, {}, '"text" is empty'),
        ({"messages": TALK}, {"template": None}, "no chat template"),
        ({"messages": TALK}, {"template": "{{ raise_exception('no') }}"}, "template failed"),
        ({"text": "zz"}, {"vocab_size": 9}, "embeddings for 9 tokens"),
        ({"chosen": "a"}, {"reader": Preferences}, 'no "rejected" column'),
        ({"chosen": "a", "rejected": TALK}, {"reader": Preferences}, "Make them alike"),
        ({"chosen": "a", "rejected": "b", "margin": "big"}, {"reader": Rankings}, "Make it a number"),
    ],
)
def test_a_bad_row_is_named(row, options, message, read):
    with pytest.raises(InputError, match=rf"dataset, .*{re.escape(message)}"):
        read([row], **options)
