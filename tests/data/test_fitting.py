"""Every part of a row reaches the model in the form that its template reads, or the row is refused."""

import re

import pytest

from syncline.data.offline_examples import Demonstrations
from syncline.data.prompts import Prompts
from syncline.data.tokens.fitting import template_of
from syncline.errors import InputError
from tests import templates
from tests.data.talks import TOOLS, answer, call, learnt, read, say, seen, user

PLAIN = [user("a"), answer("b")]
CALLED = [user("a"), answer("", tool_calls=[call("b")]), say("tool", "c"), answer("d")]
PARALLEL = [user("a"), answer("", tool_calls=[call("b"), call("c")])]
# Like Mistral v0.3's, which TRL doesn't have.
SHORT_IDS = (
    "{% macro checked(id) %}{{ id if id is string and id | length == 9 else raise_exception('ids') }}{% endmacro %}"
    "{% for m in messages %}{% if m.role == 'user' %}[INST]{{ m.content }}[/INST]"
    "{% elif m.role == 'tool' %}[TOOL_RESULTS]{{ m.content }}={{ checked(m.tool_call_id) }}[/TOOL_RESULTS]"
    "{% else %}{{ m.content }}{% for c in m.tool_calls %}"
    "[TOOL_CALLS]{{ c.function.arguments.values() | join }}={{ checked(c.id) }};{% endfor %}</s>{% endif %}{% endfor %}"
)


@pytest.mark.parametrize("ids", [(None, None), ("call_" + "a" * 24, "call_" + "b" * 24), ("a" * 9, "b" * 9)])
def test_calls_get_ids_of_9_characters_that_their_results_repeat(ids):
    tokenizer = templates.new_tokenizer("mistral", template=SHORT_IDS)
    calls = [call(value, **({"id": given} if given else {})) for value, given in zip("xy", ids, strict=True)]
    results = [
        say("tool", value, **({"tool_call_id": given} if given else {}))
        for value, given in zip("XY", ids, strict=True)
    ]
    talk = [user("a"), answer("", tool_calls=calls), *results[:: -1 if ids[0] else 1], answer("d")]
    (text,) = seen(read("mistral", {"messages": talk}, tokenizer=tokenizer))
    found = dict(re.findall(r"(\w)=([A-Za-z0-9]{9})\b", text))
    assert found["x"] == found["X"] != found["y"] == found["Y"]
    assert (found["x"] == ids[0]) == (ids[0] == "a" * 9)
    fit = template_of(tokenizer, {}).with_its_fields
    assert fit(fit(talk)) == fit(talk)


def test_arguments_become_text_for_a_template_that_wants_that():
    talk = [user("a"), answer("", tool_calls=[call("é")])]
    assert 'look\n```json\n{"x": "é"}\n```' in learnt(read("deepseekv3", {"messages": talk}))[0]


@pytest.mark.parametrize(
    ("name", "talk", "expected"),
    [
        ("qwen2_5", [say("developer", "D"), *PLAIN], [say("system", "D"), *PLAIN]),
        ("smollm2", [say("developer", "D"), *PLAIN], None),
        ("gptoss", [say("system", "S"), say("developer", "D"), *PLAIN], [say("system", "S\n\nD"), *PLAIN]),
        (
            "deepseek_r1_distill",
            [say("system", "S"), say("system", "T"), *PLAIN],
            [say("system", "S\n\nT"), *PLAIN],
        ),
        ("gemma", [say("system", "S"), *PLAIN], [user("S\n\na"), PLAIN[1]]),
        ("gemma3", [*PLAIN, say("system", "S"), *PLAIN], [*PLAIN, user("S\n\na"), PLAIN[1]]),
    ],
)
def test_system_and_developer_messages_reach_the_model(name, talk, expected):
    data = read(name, {"messages": talk})
    assert seen(data) == [data.tokenizer.apply_chat_template(expected or talk, tokenize=False).rstrip()]


@pytest.mark.parametrize(
    ("name", "row", "message"),
    [
        ("smollm2", {"messages": CALLED}, "leaves out a tool call, 'look'"),
        ("smollm2", {"messages": PLAIN, "tools": TOOLS}, '"tools", which the chat template leaves out'),
        ("phi3", {"messages": [user("a"), say("tool", "c"), answer("d")]}, "role \"tool\", 'c'"),
        ("qwen2_5", {"messages": [say("narrator", "c"), *PLAIN]}, "role \"narrator\", 'c'"),
        (
            "llama3_1",
            {"messages": [user("a"), answer("So", tool_calls=[call("b")])]},
            "beside a tool call, 'So'",
        ),
        ("llama3_1", {"messages": PARALLEL}, "only supports single tool-calls"),
        ("gptoss", {"messages": PARALLEL}, "leaves out a parallel tool call"),
        (
            "qwen3",
            {"messages": PLAIN, "chat_template_kwargs": {"enable_thinkng": False}},
            "'enable_thinkng', which",
        ),
        ("qwen2_5", {"messages": PLAIN, "chat_template_kwargs": {"enable_thinking": True}}, "never reads"),
        ("qwen3", {"messages": PLAIN, "chat_template_kwargs": {"system": "S"}}, "'system', which"),
        ("deepseek_r1_distill", {"messages": CALLED}, "leaves out a tool call"),
        (
            "olmo3_think",
            {"messages": PLAIN, "chat_template_kwargs": {"enable_thinking": False}},
            "never reads",
        ),
    ],
)
@pytest.mark.parametrize("reader", [Demonstrations, Prompts])
def test_what_a_template_would_drop_is_refused_before_the_run(name, row, message, reader):
    rows = [{"messages": PLAIN * count} for count in range(1, 4)] + [row]
    if reader is Prompts:
        rows = [{**each, "messages": None, "prompt": [*each["messages"], user("z")]} for each in rows]
    with pytest.raises(InputError, match=f"index 3: .*{message}"):
        read(name, *rows, reader=reader)


@pytest.mark.parametrize(
    ("name", "said", "arguments"),
    [
        ("qwen2_5", "b", {"enable_thinking": False, "custom_instructions": "", "xml_tools": []}),
        ("qwen2_5", "<think>a</think>b", {"enable_thinking": True}),
        ("qwen3_thinking_2507", "b", {"enable_thinking": True}),
        ("deepseek_r1_distill_v2", "b", {"enable_thinking": True}),
    ],
)
def test_a_key_that_the_template_never_reads_may_ask_for_what_happens_anyway(name, said, arguments):
    row = {"messages": [user("a"), answer(said)]}
    data = read(name, row, row | {"chat_template_kwargs": arguments})
    assert data[0] == data[1]


def test_a_line_break_beside_a_call_is_no_text_to_lose():
    data = read(
        "llama3_1",
        *({"messages": [user("a"), answer(text, tool_calls=[call("b")])]} for text in ("", "\n\n")),
    )
    assert data[0] == data[1]


def tool_with(**parameter):
    parameters = {"type": "object", "properties": {"x": parameter}}
    return {"tools": [{"name": "f", "description": "F.", "parameters": parameters}]}


@pytest.mark.parametrize(
    ("usual", "odd"),
    [
        (tool_with(type="string", description="X."), tool_with(type="string")),
        ({"chat_template_kwargs": {"effort": "low"}}, {"chat_template_kwargs": {"effort": "most"}}),
        ({}, {"messages": [user("a"), answer("")]}),
    ],
)
def test_a_schema_a_value_or_an_empty_turn_that_the_template_fails_on_is_found_before_the_run(usual, odd):
    template = (
        "{% for t in tools or [] %}{% for p in t.function.parameters.properties.values() %}{{ p.description + '.' }}"
        "{% endfor %}{% endfor %}{{ raise_exception('no') if effort == 'most' }}"
        "{% for m in messages %}{{ m.content or raise_exception('no') }}<|im_end|>{% endfor %}"
    )
    rows = [{"messages": PLAIN} | each for each in (usual, usual, odd)]
    with pytest.raises(InputError, match="index 2: the chat template failed"):
        read("smollm2", *rows, tokenizer=templates.new_tokenizer("smollm2", template=template))


def test_text_beside_a_call_is_learnt_where_the_template_takes_it_for_reasoning():
    talk = [user("a"), answer("So", tool_calls=[call("b")]), *CALLED[2:], *PLAIN]
    assert learnt(read("gptoss", {"messages": talk}))[0].startswith("<|channel|>analysis<|message|>So<|end|>")


def test_plain_text_beside_tools_must_show_them_itself():
    assert read("qwen2_5", {"prompt": "Call look.", "tools": TOOLS}, reader=Prompts)[0] is not None
    with pytest.raises(InputError, match="would never see them. Set data.chat=true"):
        read("qwen2_5", {"prompt": "Hi", "tools": TOOLS}, reader=Prompts)
