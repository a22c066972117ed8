"""One conversation, in any form, gives the same ids and the same learnt tokens."""

import re
from itertools import count

import pytest
from hypothesis import given
from hypothesis import strategies as st

from syncline.data.offline_examples import Demonstrations
from syncline.data.prompts import Prompts
from syncline.data.rows import load_rows
from tests import templates
from tests.data import forms
from tests.data.forms import call, turn
from tests.properties import seeded

# What each template can show, beside questions and answers.
ABILITIES = {
    "qwen2_5": {"tools", "parallel", "said"},
    "qwen3": {"tools", "parallel", "said", "reasoning"},
    "llama3_1": {"tools"},
    "gemma3": set(),
}
MORE_ABILITIES = {
    **dict.fromkeys(["qwen3_training", "qwen3_5_think", "glm4moe", "nemotron_3_nano"], ABILITIES["qwen3"]),
    "qwen3_coder": ABILITIES["qwen2_5"],
    **{
        name: set()
        for name in (
            "phi3",
            "smollm2",
            "cohere2",
            "deepseekv3",
            "olmo3_instruct",
            "gptoss",
            "mistral_medium_3_5",
            "gemma4",
        )
    },
}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": "Looks.",
            "parameters": {"type": "object", "properties": {}},
        },
    }
    for name in ("find", "add")
]
TAILS = st.sampled_from(["", ".", " is it", "\nto the end", " é€", ' "a" {b}'])
WORD = re.compile(r"w\d+w")  # every text has one of its own


@st.composite
def conversations(draw, abilities):
    numbers, messages = count(), []
    only_last, is_plain = draw(st.booleans()), draw(st.integers(0, 3)) == 0
    has_tools = "tools" in abilities and not is_plain and draw(st.booleans())

    def text():
        return f"w{next(numbers)}w{draw(TAILS)}"

    def answer(content, **more):
        if "reasoning" in abilities and not is_plain and draw(st.booleans()):
            more["reasoning_content"] = text()
        is_context = not is_plain and (only_last or draw(st.integers(0, 3)) == 0)
        messages.append(turn("assistant", content, **more, **({"weight": 0} if is_context else {})))

    if draw(st.booleans()):
        messages.append(turn("system", text()))
    for _ in range(draw(st.integers(1, 3))):
        messages.append(turn("user", text()))
        if has_tools and draw(st.booleans()):
            names = ["find", "add"][: draw(st.integers(1, 1 + ("parallel" in abilities)))]
            calls = [call(name, {"z": text(), "a": [1, 2.5]}, id=f"call{name:_>5}") for name in names]
            answer(text() if "said" in abilities and draw(st.booleans()) else "", tool_calls=calls)
            messages += [turn("tool", text(), tool_call_id=each["id"]) for each in calls]
        answer(text())
    messages[-1].pop("weight", None)
    return messages, TOOLS if has_tools else None


def rows_in_each_form(messages, tools):
    written = {form.__name__: form(messages, tools) for form in forms.FORMS}
    written = {name: row for name, row in written.items() if row is not None}
    return list(written), load_rows(written.values(), {}, "dataset")


def stock_ids(tokenizer, messages, tools, **options):
    return tokenizer.apply_chat_template(messages, tools=tools, **options)["input_ids"]


@pytest.mark.parametrize("kind", templates.KINDS)
@pytest.mark.parametrize(
    "name", [*ABILITIES, *(pytest.param(name, marks=pytest.mark.exhaustive) for name in MORE_ABILITIES)]
)
@seeded(8)
@given(data=st.data())
def test_one_conversation_in_any_form(name, kind, data):
    messages, tools = data.draw(conversations((ABILITIES | MORE_ABILITIES)[name]))
    tokenizer, ends = templates.tokenizer(name, kind), templates.end_token_ids(name, kind)
    names, rows = rows_in_each_form(messages, tools)
    demonstrations = Demonstrations(rows, tokenizer, 9999, ends, len(tokenizer))
    examples = demonstrations[0].sequences
    for index, form in enumerate(names):
        assert demonstrations[index].sequences == examples, form

    # The ids are stock transformers' for the conversation up to some answer, and the last are for all of it.
    answers = [at for at, each in enumerate(messages) if each["role"] == "assistant"]
    stock = [stock_ids(tokenizer, messages[: at + 1], tools) for at in answers]
    sequences = [example.prompt_ids + example.completion_ids for example in examples]
    for ids, wholes in zip(sequences, [stock] * (len(sequences) - 1) + [stock[-1:]], strict=True):
        ids = ids[:-1] if ids[-1] in ends else ids  # GLM's turns end with the next one's header
        assert any(ids == whole[: len(ids)] for whole in wholes)

    # What is learnt is the words of the answers that have weight, once each, with one end token to an answer.
    wanted = [messages[at] for at in answers if "weight" not in messages[at]]
    learnt = [token for example in examples for token in example.scored_ids]
    assert sorted(WORD.findall(tokenizer.decode(learnt))) == sorted(WORD.findall(str(wanted)))
    assert sum(token in ends for token in learnt) == len(wanted) and learnt[-1] in ends


@pytest.mark.parametrize("kind", templates.KINDS)
@seeded(8)
@given(conversation=conversations(ABILITIES["qwen2_5"]))
def test_the_learnt_tokens_are_those_that_transformers_marks(kind, conversation):
    """TRL's copy of the template has generation blocks. They take in the line break after the end token."""
    messages, tools = conversation
    messages = [{key: value for key, value in each.items() if key != "weight"} for each in messages]
    tokenizer, ends = templates.tokenizer("qwen2_5", kind), templates.end_token_ids("qwen2_5", kind)
    marked = tokenizer.apply_chat_template(
        messages,
        tools=tools,
        chat_template=templates.source("qwen2_5_training"),
        return_assistant_tokens_mask=True,
    )
    ids, marks = marked["input_ids"], marked["assistant_masks"]
    expected = [token for at, token in enumerate(ids) if marks[at] and ids[at - 1] not in ends]
    names, rows = rows_in_each_form(messages, tools)
    demonstrations = Demonstrations(rows, tokenizer, 9999, ends, len(tokenizer))
    for index, form in enumerate(names):
        (example,) = demonstrations[index].sequences
        assert (example.prompt_ids + example.completion_ids, example.scored_ids) == (ids[:-1], expected), form


@pytest.mark.parametrize("kind", templates.KINDS)
@seeded(12)
@given(data=st.data())
def test_one_prompt_in_any_form(kind, data):
    name = data.draw(st.sampled_from(list(ABILITIES)))
    messages, tools = data.draw(conversations(ABILITIES[name]))
    tokenizer = templates.tokenizer(name, kind)
    whole = [each | {"weight": 0} if each["role"] == "assistant" else each for each in messages[:-1]]
    written = [
        form(messages[:-1], tools) for form in (forms.trl, forms.as_text, forms.openai, forms.sharegpt)
    ]
    written += [
        form([*whole, messages[-1]], tools) for form in (forms.chat_log, forms.batch, forms.responses)
    ]
    written += filter(None, [forms.alpaca(messages, tools)])
    prompts = Prompts(load_rows(written, {}, "dataset"), tokenizer, 9999, 4)
    expected = stock_ids(tokenizer, messages[:-1], tools, add_generation_prompt=True)
    assert [prompts[index].token_ids for index in range(len(written))] == [expected] * len(written)
