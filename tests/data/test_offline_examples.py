import re
from importlib.metadata import distribution

import pytest
import transformers

from syncline.data.offline_examples import Demonstrations, Preferences, Rankings
from syncline.data.rows import load_rows
from syncline.errors import InputError
from tests import tiny
from tests.data.talks import learnt
from tests.recipes.lessons import turn

TURN = "<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n"
TALK = (
    turn("user", "a") + turn("assistant", "<t>hm</t>b") + turn("user", "c") + turn("assistant", "<t>so</t>d")
)
ASKED = turn("system", "Be brief.") + turn("user", "Why?")


@pytest.fixture
def read(tiny_model):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_model(), bos_token="<|endoftext|>")

    def read(
        rows,
        reader=Demonstrations,
        template=tiny.CHAT_TEMPLATE,
        max_length=999,
        vocab_size=999,
        end="<|im_end|>",
    ):
        tokenizer.chat_template = template
        tokenizer.add_tokens([end], special_tokens=True)
        ends = frozenset([2, tokenizer.convert_tokens_to_ids(end)])
        return reader(load_rows(rows, {}, "dataset"), tokenizer, max_length, ends, vocab_size)

    return read


def test_tool_turns_are_context_and_no_token_is_lost(read):
    talk = turn("user", "q") + turn("assistant", "call") + turn("tool", "42") + turn("assistant", "It is 42.")
    data = read([{"messages": talk}])
    (example,) = data[0].sequences
    whole = data.tokenizer.apply_chat_template(talk)["input_ids"]
    assert example.prompt_ids + example.completion_ids == whole[:-1]  # less the newline after the last end
    assert learnt(data) == ["call<|im_end|>It is 42.<|im_end|>"]


def test_each_answer_is_trained_once_if_the_template_strips_earlier_reasoning(read):
    template = tiny.CHAT_TEMPLATE.replace(
        "m.content", "m.content if loop.last else m.content.split('</t>')[-1]"
    )
    data = read([{"messages": TALK}], template=template)
    assert learnt(data) == ["<t>hm</t>b<|im_end|>", "<t>so</t>d<|im_end|>"]
    assert (
        data[0].sequences[1].prompt_ids
        == data.tokenizer.apply_chat_template(TALK[:3], add_generation_prompt=True)["input_ids"]
    )


def test_a_template_that_rewrites_the_last_question_scores_only_answers(read):
    template = tiny.CHAT_TEMPLATE.replace(
        "{{ m.content }}", "{{ 'Now: ' if loop.last and m.role == 'user' }}{{ m.content }}"
    )
    assert learnt(read([{"messages": TALK}], template=template)) == [
        "<t>hm</t>b<|im_end|>",
        "<t>so</t>d<|im_end|>",
    ]


@pytest.mark.parametrize(
    ("name", "end", "answers"),
    [
        ("qwen2_5", "<|im_end|>", ["b{0}d{0}"]),
        ("llama3", "<|eot_id|>", ["b{0}d{0}"]),
        ("llama3_1", "<|eot_id|>", ["b{0}d{0}"]),
        ("gemma3", "<end_of_turn>", ["b{0}d{0}"]),
        ("phi3", "<|end|>", ["b{0}d{0}"]),
        ("mistral", "<|im_end|>", [" b{0} d{0}"]),
        ("mistral_v2", "<|im_end|>", ["b{0}d{0}"]),
        ("qwen3", "<|im_end|>", ["<think>\n\n</think>\n\nb{0}", "<think>\n\n</think>\n\nd{0}"]),
    ],
)
def test_published_templates_score_each_answer_once(name, end, answers, read):
    template = distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja").read_text()
    talk = [*turn("system", "s"), TALK[0], *turn("assistant", "b"), TALK[2], *turn("assistant", "d")]
    data = read([{"messages": talk}], template=template, end=end)
    assert learnt(data) == [answer.format(end) for answer in answers]


@pytest.mark.parametrize(
    ("reader", "row"),
    [
        (Demonstrations, {"messages": ASKED + turn("assistant", "yes")}),
        (Demonstrations, {"prompt": ASKED, "completion": "yes"}),
        (Preferences, {"prompt": ASKED, "chosen": "yes", "rejected": "no"}),
    ],
)
def test_a_system_message_that_the_template_drops_before_an_answer_is_kept(reader, row, read):
    template = (  # it behaves as Mistral v0.3's does
        "{% for m in messages[1:] %}{% if m.role == 'user' %}[INST] "
        "{{ messages[0].content + ' ' if loop.last }}{{ m.content }}[/INST]"
        "{% else %} {{ m.content }}<|im_end|>{% endif %}{% endfor %}"
    )
    data = read([row], reader, template)
    assert data.tokenizer.decode(data[0].sequences[0].prompt_ids) == "[INST] Be brief. Why?[/INST]"
    assert learnt(data)[0] == " yes<|im_end|>"


def test_a_header_that_the_template_always_adds_is_not_scored(read):
    template = tiny.CHAT_TEMPLATE.replace("if add_generation_prompt", "if true")
    assert learnt(read([{"messages": TALK}], template=template)) == [
        "<t>hm</t>b<|im_end|><t>so</t>d<|im_end|>"
    ]


def test_an_answer_that_the_template_does_not_close_gets_the_end_token(read):
    data = read([{"messages": TALK}], template=tiny.CHAT_TEMPLATE.replace("<|im_end|>", ""))
    assert learnt(data) == ["<t>hm</t>b\n<|im_end|>", "<t>so</t>d\n<|im_end|>"]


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
    data = read([{"text": "ab"}, {"text": "abcd<|im_end|>"}])
    assert [learnt(data, row) for row in (0, 1)] == [["b<|im_end|>"], ["bcd<|im_end|>"]]


@pytest.mark.parametrize(
    ("marked", "expected"),
    [
        ("{{ m.content[:-1] }}{% generation %}{{ m.content[-1] }}{% endgeneration %}", "b{0}d{0}"),
        (
            "{% if loop.last %}{% generation %}{{ m.content }}{% endgeneration %}{% else %}{{ m.content }}{% endif %}",
            "<t>so</t>d{0}",
        ),
        (
            "{% if 'hm' in m.content %}{% generation %}{{ m.content }}{% endgeneration %}"
            "{% else %}{{ m.content }}{% endif %}",
            "<t>hm</t>b{0}",
        ),
    ],
    ids=["a part", "the last", "the first"],
)
def test_what_a_marking_template_leaves_unmarked_is_not_learnt(marked, expected, read):
    answer = "{% if m.role == 'assistant' %}" + marked + "{% else %}{{ m.content }}{% endif %}"
    data = read([{"messages": TALK}], template=tiny.CHAT_TEMPLATE.replace("{{ m.content }}", answer))
    assert learnt(data) == [expected.format("<|im_end|>")]


def test_every_way_to_write_a_pair_reads_alike(read):
    asked, good, bad = turn("user", "q"), turn("assistant", "yes"), turn("assistant", "no")
    rows = [
        {"prompt": asked, "chosen": good, "rejected": bad},
        {"prompt": asked, "chosen": "yes", "rejected": "no"},
        {"prompt": "q", "chosen": good, "rejected": bad},
        {"chosen": asked + good, "rejected": asked + bad},
        {"prompt": "q", "chosen": asked + good, "rejected": asked + bad},
    ]
    data = read(rows, Preferences)
    assert learnt(data) == ["yes<|im_end|>\n", "no<|im_end|>\n"]
    assert all(data[row] == data[0] for row in range(len(rows)))


def test_a_prompt_that_the_pair_does_not_repeat_is_kept(read):
    good, bad = turn("assistant", "yes"), turn("assistant", "no")
    rows = [{"prompt": ASKED[:n], "chosen": ASKED[n:] + good, "rejected": ASKED[n:] + bad} for n in (1, 2)]
    data = read(rows, Rankings)
    assert data[0] == data[1]


def test_margins_are_read_from_csv(read, tmp_path):
    (tmp_path / "pairs.csv").write_text("chosen,rejected,margin\na,b,0.5\nc,d,\n")
    data = read(tmp_path / "pairs.csv", Rankings)
    assert [data[row].margin for row in (0, 1)] == [0.5, 0]


@pytest.mark.parametrize(
    ("row", "options", "message"),
    [
        ({"prompt": "a", "answer": "b"}, {}, "data.columns.completion=answer"),
        ({"messages": turn("user", "a")}, {}, "no answer by the assistant"),
        ({"text": " "}, {}, '"text" is empty'),
        ({"messages": TALK}, {"template": None}, "no chat template"),
        ({"messages": TALK}, {"template": "{{ raise_exception('no') }}"}, "template failed"),
        ({"text": "zz"}, {"vocab_size": 9}, "embeddings for 9 tokens"),
        (
            {"chosen": TALK, "rejected": TALK[:2]},
            {"reader": Rankings, "template": "{{ text }}"},
            "leaves out",
        ),
        ({"chosen": "a"}, {"reader": Preferences}, 'no "rejected" column'),
        ({"chosen": "a", "rejected": TALK}, {"reader": Preferences}, "Make them alike"),
        ({"chosen": "a", "rejected": "b", "margin": "big"}, {"reader": Rankings}, "Make it a number"),
    ],
)
def test_a_bad_row_is_named(row, options, message, read):
    with pytest.raises(InputError, match=rf"dataset, .*{re.escape(message)}"):
        read([row], **options)
