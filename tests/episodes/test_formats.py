"""A real template stands in for the model: what it writes of a call must be read back as that call."""

import json
from functools import cache
from typing import Any, Literal

import pytest
from transformers.utils import get_json_schema

from syncline.data.tokens.detokenizer import Detokenizer
from syncline.data.tokens.markers import find_markers
from syncline.episodes.call_format import ToolCallFormat
from syncline.episodes.formats import FORMATS
from syncline.episodes.function import Tool
from syncline.episodes.parsing import read_turn, reasoning_tags
from syncline.errors import InputError
from syncline.models.end_tokens import closing_token_ids
from syncline.samples import common_prefix
from tests import templates
from tests.episodes import kit

QUESTION = [{"role": "user", "content": "Go."}]
USUAL = [
    *("qwen2_5", "qwen3", "qwen3_coder", "qwen3_coder_v2", "qwen3_5_think", "olmo3_instruct", "llama3_1"),
    *("mistral_medium_3_5", "glm4moe", "glm5", "deepseekv4_1_flash", "gptoss", "gemma4_v5", "lfm2_2_5_v3"),
    "nemotron_3_nano",
]
# These write a past turn otherwise than they prompt for it, or than they did a turn before.
REWRITING = ("lfm2_2_5_v4", "qwen3_5_nothink", "laguna", *(f"gemma4_v{n}" for n in range(6, 11)))
# By the start of a name, with the first that fits.
REFUSALS = {
    ("lfm2_v2", "lfm2_2_5_v3", "lfm2_2_5_v4", "llama3_2", "qwen2_5_v2", "qwen2_5_base"): None,
    ("lfm2_2_5_vl_v2", "lfm2_2_5_v2", "lfm2_2_5.", "muse", "inkling"): "can't be read back",
    ("lfm2.", "lfm2_training", "lfm2_v3"): "leaves out tool calls",
    ("llama3.", "llama3_training", "llama3_1_v2", "mistral.", "mistral_v", "mistral_training"): "ignores",
    ("cohere", "deepseek_r1", "deepseekv3", "gemma.", "gemma_", "gemma3", "idefics", "llava"): "ignores",
    ("olmo3_think", "phi", "qwen2.", "qwen2_base", "qwen2_training", "qwen2_5_vl", "smol"): "ignores",
    "": None,
}
TEXTS = [
    *["123", "007", "true", "null", "None", "1.50", "[1]", '{"a": 1}', '"quoted"', "", " ", "\n"],
    "    if a:\n\treturn 'b' , \"c\"\n\n",
    "C:\\new\\u0041\\ \\d é 😀 \u2028 &amp; a=1, b:2)]}",
    "a</tool_call>b",
    "</tool_call>\n<tool_call>",
    "x\n</parameter>\ny</arg_value></function></function_calls>]<|tool_call_end|><tool_call|>",
    "x\n</parameter>\n</function>\n</tool_call>\n</arg_value></tool_call>",
    "<think>no</think> [THINK] [TOOL_CALLS]add[ARGS]{}",
    "<tool_call>\n<function=add>\n<parameter=a>\n1\n</parameter>\n</function>\n</tool_call>",
    "<tool_call>add<arg_key>a</arg_key><arg_value>1</arg_value></tool_call>",
]
OTHERS = {
    "number": -(10**30) - 1,
    "share": 1e-07,
    "flag": False,
    "items": ["1", 2, None, True, {"a b": ["it's", '"\n']}],
    "table": {"empty": {}, "n": "2"},
    "maybe": None,
    "either": "007",
    "choice": "1",
    "anything": [1.0],
}


def write(
    text: str,
    number: int = 0,
    share: float = 0.0,
    flag: bool = True,
    items: list | None = None,
    table: dict | None = None,
    maybe: str | None = "",
    either: int | str = 0,
    choice: Literal["1", 2] = 2,
    anything: Any = None,
):
    """Writes.

    Args:
        text: A.
        number: B.
        share: C.
        flag: D.
        items: E.
        table: F.
        maybe: G.
        either: H. (choices: ["007", 7])
        choice: I.
        anything: J.
    """


SCHEMAS = [get_json_schema(tool) for tool in (write, kit.add, kit.roll)]
PARAMETERS = {each["function"]["name"]: each["function"]["parameters"]["properties"] for each in SCHEMAS}


class Model:
    def __init__(self, name, kind="bytes", template=None):
        self.tokenizer = templates.new_tokenizer(name, kind, template)
        ends = templates.tokenizer(name, kind).convert_ids_to_tokens(
            list(templates.end_token_ids(name, kind))
        )
        self.ends = frozenset(self.tokenizer.convert_tokens_to_ids(ends)) | closing_token_ids(self.tokenizer)
        self.call_format = ToolCallFormat(self.tokenizer, self.ends, SCHEMAS)
        self.chat = self.call_format.chat({})
        self.asked = self.render(QUESTION)

    def render(self, messages):
        options = {"tools": SCHEMAS, "add_generation_prompt": True, "return_dict": False}
        return self.tokenizer.apply_chat_template(messages, **options)

    def exchange(self, calls, results, ids=None):
        """An assistant's message with these calls, and their results."""
        ids = ids or [f"call0000{index}" for index in range(len(calls))]
        listed = [
            {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
            for id, (name, arguments) in zip(ids, calls, strict=True)
        ]
        return [{"role": "assistant", "content": "", "reasoning_content": "Hm.", "tool_calls": listed}] + [
            {"role": "tool", "name": name, "tool_call_id": id, "content": result}
            for id, (name, _), result in zip(ids, calls, results, strict=True)
        ]

    def split(self, before, whole):
        """What comes before the model's turn, and the turn."""
        start = common_prefix(before, whole)
        end = next(at for at in range(start, len(whole)) if whole[at] in self.ends)
        return whole[:start], whole[start : end + 1]

    def says(self, *calls):
        return self.split(self.asked, self.render(QUESTION + self.exchange(calls, ["ok"] * len(calls))))

    def read(self, text):
        return self.call_format.read(self.asked, self.tokenizer.encode(text, add_special_tokens=False))


model = cache(Model)


def refusal(name):
    return next(message for start, message in REFUSALS.items() if f"{name}.".startswith(start))


def every(names):
    usual = [(name, "bytes") for name in USUAL] + [
        ("qwen3_coder", "pieces"),
        ("mistral_medium_3_5", "pieces"),
    ]
    return [
        pytest.param(name, kind, marks=() if (name, kind) in usual else pytest.mark.exhaustive)
        for name in names
        for kind in templates.KINDS
        if kind == "bytes" or name in USUAL
    ]


WORKING = every(name for name in templates.names() if not refusal(name))


def made(turn):
    """As JSON, in which 1, 1.0 and true differ."""
    return [json.dumps([call.name, call.arguments, call.fault], sort_keys=True) for call in turn.calls]


def meant(*calls):
    return [json.dumps([*call, None], sort_keys=True) for call in calls]


@pytest.mark.parametrize(("name", "kind"), WORKING)
def test_a_forced_opening_is_how_the_template_begins_a_call(name, kind):
    it = model(name, kind)
    decode = Detokenizer(it.tokenizer).text
    written = decode(*it.says(("add", {"a": 1})))
    any_call, this_call = (it.call_format.call_opening(it.chat, names) for names in (PARAMETERS, ["add"]))
    assert "add" not in decode(it.asked, any_call) and any_call == this_call[: len(any_call)]
    before, found, after = decode(it.asked, this_call).rpartition("add")
    rest = written.partition("add")[2]
    assert found and rest.startswith(after) and "Hm." not in before
    assert made(it.read(before + found + rest)) == meant(("add", {"a": 1}))


@pytest.mark.parametrize(("name", "kind"), WORKING)
def test_awkward_arguments_are_read_as_the_template_was_given_them(name, kind):
    it = model(name, kind)
    for arguments in [*({"text": text} for text in TEXTS), {"text": TEXTS[-5], **OTHERS}]:
        turn = it.call_format.read(*it.says(("write", arguments)))
        assert made(turn) == meant(("write", arguments))
        assert turn.content == "" and turn.reasoning in (None, "Hm.")


def check_joined_ids(it, rounds, is_rewritten=False):
    messages, joined = [*QUESTION], it.asked
    for calls in rounds:
        results = [f' {name} said "{index}"\n' if index < 2 else "" for index, (name, _) in enumerate(calls)]
        ids = [f"call{len(messages)}000{index}" for index in range(len(calls))]
        messages += it.exchange(calls, results, ids)
        whole = it.render(messages)
        before, turn_ids = it.split(joined, whole)
        assert before == joined or is_rewritten
        turn = it.call_format.read(before, turn_ids)
        assert made(turn) == meant(*calls)
        replies = [call.result(result) for call, result in zip(turn.calls, results, strict=True)]
        joined = before + turn_ids + it.call_format.between_turns(it.chat, replies, is_closed=True)
        assert joined == whole


@pytest.mark.parametrize(("name", "kind"), WORKING)
def test_joined_ids_equal_the_whole_conversations(name, kind):
    several = [("add", {"a": 1}), ("roll", {}), ("write", {"text": "b"})]
    one_only = name.startswith(("llama", "gptoss"))
    rounds = [several[:1] if one_only else several, several[1:2]]
    # The tiny tokenizer splits the newlines that end Llama's prompt once a call follows them.
    is_rewritten = name.startswith((*REWRITING, "llama"))
    check_joined_ids(model(name, kind), rounds[: 1 if is_rewritten else 2], is_rewritten)


@pytest.mark.parametrize("name", USUAL)
def test_markers_that_a_result_spells_stay_text(name):
    it = model(name, "bytes")
    markers = find_markers(it.tokenizer)
    [call] = it.call_format.read(*it.says(("roll", {}))).calls
    plain, spelt = (
        it.call_format.between_turns(it.chat, [call.result(text)], is_closed=True)
        for text in ("7", "".join(marker.content for marker in markers.values()))
    )
    assert [token for token in spelt if token in markers] == [token for token in plain if token in markers]


@pytest.mark.parametrize("kind", templates.KINDS)
def test_mistrals_call_ids_are_the_models_own_or_else_made_up(kind):
    it = Model("mistral", kind, kit.MISTRAL_TEMPLATE)
    check_joined_ids(it, [[("add", {"a": 1}), ("write", {"text": "]"})], [("roll", {})]])
    turn = it.read('[TOOL_CALLS] [{"name": "roll", "arguments": {}}, {"name": "roll", "id": "short"}]</s>')
    replies = [call.result("7") for call in turn.calls]
    assert len({reply["tool_call_id"] for reply in replies}) == 2
    between = it.call_format.between_turns(it.chat, replies, is_closed=True)
    assert it.render([*QUESTION, turn.message, *replies])[-len(between) :] == between


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name in ("lfm2", "lfm2_2_5", "deepseekv3") else pytest.mark.exhaustive)
        for name in filter(refusal, templates.names())
    ],
)
def test_any_other_template_is_refused_at_the_start(name):
    with pytest.raises(InputError, match=f"the chat template.*{refusal(name)}.*model.chat_template"):
        Model(name)


def test_a_template_that_takes_arguments_as_json_text():
    template = templates.source("qwen2_5").replace("tool_call.arguments | tojson", "'' + tool_call.arguments")
    assert template != templates.source("qwen2_5")
    assert made(Model("qwen2_5", template=template).read(ADD)) == meant(("add", {"a": 1}))


def test_replies_that_the_template_cannot_join_are_refused_at_the_start():
    with pytest.raises(InputError, match="end token"):
        ToolCallFormat(
            templates.tokenizer("gptoss"), templates.end_token_ids("gptoss"), SCHEMAS, has_replies=True
        )


@pytest.mark.parametrize("name", USUAL)
def test_a_call_that_is_cut_anywhere_is_whole_or_is_not_made(name):
    it, call = model(name, "bytes"), ("write", {"text": "ab", "number": 123})
    before, turn_ids = it.says(call)
    for end in range(1, len(turn_ids)):
        turn = it.call_format.read(before, turn_ids[:end])
        assert all(each.fault for each in turn.calls) or made(turn) == meant(call)


@pytest.mark.parametrize("name", ["qwen3_coder", "glm5", "deepseekv4_1_flash", "gemma4_v5", "olmo3_instruct"])
def test_a_call_that_lacks_one_of_its_tags_or_brackets_keeps_its_values_or_is_not_made(name):
    it, arguments = model(name, "bytes"), {"text": "TEXT", "maybe": "MAYBE"}
    before, turn_ids = it.says(("write", arguments))
    for at, token in enumerate(turn_ids[:-1]):
        if not it.tokenizer.decode(token).isalnum():
            for call in it.call_format.read(before, turn_ids[:at] + turn_ids[at + 1 :]).calls:
                assert call.fault or list(call.arguments.values()) in (["TEXT", "MAYBE"], ["MAYBE", "TEXT"])


ADD = '<tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>'
XML_ADD = "<tool_call>\n<function=add>\n<parameter=a>\n1\n</parameter>\n</function>\n</tool_call>"
HARMONY_ADD = '<|channel|>commentary to=functions.add <|constrain|>json<|message|>{"a":1}'


@pytest.mark.parametrize(
    ("name", "text", "calls", "content"),
    [
        ("qwen3", f"<think>{ADD}</think>\n\nNo.", 0, "No."),
        ("qwen3", f"<think>{ADD}", 0, ""),
        ("qwen3", f"So <think>{ADD}</think>", 0, f"So <think>{ADD}</think>"),
        ("qwen3", f"{ADD}</think>No.", 0, "No."),
        ("qwen3", f"Before.\n{ADD}\nBetween.{ADD} After.", 2, "Before.\nBetween.\nAfter."),
        ("qwen3", " Just  text , </think>\n", 0, " Just  text , </think>\n"),
        ("qwen3", "<reasoning>Hm.</reasoning>No.", 0, "<reasoning>Hm.</reasoning>No."),
        ("qwen3_5_think", XML_ADD, 0, ""),
        ("qwen3_5_think", f"{XML_ADD}\n</think>\n\nSo.\n\n{XML_ADD}", 1, "So."),
        ("mistral_medium_3_5", '[THINK][TOOL_CALLS]add[ARGS]{"a": 1}[/THINK]No.', 0, "No."),
        ("mistral_medium_3_5", '[TOOL_CALLS]add[CALL_ID]a1b2c3d4e[ARGS]{"a": 1}', 1, ""),
        ("gemma4_v5", "<|channel>thought\n<|tool_call>call:add{a:1}<tool_call|><channel|>No.", 0, "No."),
        ("gptoss", f"<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant{HARMONY_ADD}", 1, ""),
        ("gptoss", "<|channel|>final<|message|>Set to=2.", 0, "Set to=2."),
        ("llama3_1", '{"name": "Ada", "age": 3}', 0, '{"name": "Ada", "age": 3}'),
        ("llama3_1", '<|python_tag|>{"type": "function", "name": "add", "parameters": {"a": 1}}', 1, ""),
        (
            "llama3_1",
            '{"parameters": {"a": 1}, "name": "add"}; {"name": "add", "parameters": {"a": 1}}',
            2,
            "",
        ),
        ("qwen2_5", '<tool_call>{"name": "add", "arguments": "{\\"a\\": 1}"}</tool_call>', 1, ""),
        ("qwen2_5", '<tool_call>{"name": "add", "parameters": {"a": 1}}</tool_call>', 1, ""),
    ],
)
def test_calls_are_told_from_reasoning_and_text(name, text, calls, content):
    turn = model(name, "bytes").read(text)
    assert (made(turn), turn.content) == (meant(("add", {"a": 1})) * calls, content)


@pytest.mark.parametrize(
    ("form", "text", "fault"),
    [
        ("Hermes", ADD.replace('"a": 1', '"a": 1, "a": 2'), "'a' twice"),
        ("Hermes", ADD.replace("1", "1e999"), "not valid JSON"),
        ("Hermes", ADD.replace("1", "9" * 5000), "not valid JSON"),
        ("Hermes", ADD.replace("1", "[" * 40 + "]" * 40), "levels deep"),
        ("Hermes", ADD.replace("1", "[" * 100_000), "not valid JSON"),
        ("Hermes", ADD.replace("arguments", "args"), "and no more"),
        ("Hermes", ADD.replace("}}", '}, "b": 2}'), "and no more"),
        ("Hermes", ADD.replace("add", ""), "the tool's name"),
        ("Hermes", ADD.replace("}}", "}}}"), "not valid JSON"),
        ("Hermes", ADD.replace("1", f'"{ADD} and {ADD}"'), "not valid JSON"),
        ("Qwen3-Coder", XML_ADD.replace("</function>", "<parameter=a>2</parameter></function>"), "'a' twice"),
        ("Qwen3-Coder", XML_ADD.replace("</parameter>", "<parameter=b>\n2\n</parameter>"), "tag is missing"),
        ("Qwen3-Coder", XML_ADD.replace("</parameter>", "") + XML_ADD, "tag is missing"),
        ("Qwen3-Coder", ADD, "can't be read"),
        ("OLMo 3", "<function_calls>add(1, 2)</function_calls>", "a name for each"),
        ("OLMo 3", "<function_calls>add(a=1 + 1)</function_calls>", "literal"),
        ("OLMo 3", "<function_calls>add(a=roll())</function_calls>", "literal"),
        ("OLMo 3", "<function_calls>add(a=1, a=2)</function_calls>", "once"),
        ("OLMo 3", "<function_calls>add(a=NaN)</function_calls>", "literal"),
    ],
    ids=lambda value: value[:20],
)
def test_a_malformed_call_is_one_error_and_stays_in_the_text(form, text, fault):
    turn = read_turn(text, FORMATS[form], PARAMETERS, reasoning_tags(""))
    [call] = turn.calls
    assert fault in call.fault and turn.message == {"role": "assistant", "content": text}


def test_python_strings_are_read_as_python_reads_them():
    for literal in [r"'\x41\101\N{BULLET}\U0001F600\''", '"""a\n"b" """', "'''it's'''", r'"a\'\\d"']:
        text = f"<function_calls>write(text = {literal}, items=(1, 'a'))</function_calls>"
        [call] = read_turn(text, FORMATS["OLMo 3"], PARAMETERS, reasoning_tags("")).calls
        assert call.arguments == {"text": eval(literal), "items": [1, "a"]}


def test_a_docstrings_choices_hold():
    it = model("qwen3_coder", "bytes")
    faults = [
        it.call_format.fault(it.call_format.read(*it.says(("write", {"text": "", "either": value}))).calls[0])
        for value in ("007", 7, 8)
    ]
    assert faults == [None, None, "Argument either of write: Input should be one of ['007', 7]."]


@pytest.mark.parametrize(
    ("hint", "given", "received"),
    [
        (int, 2.0, 2),
        (int, "007", 7),
        (int, 10**30 + 1, 10**30 + 1),
        (list[float], [2**53 + 1, 0.5], [2**53 + 1, 0.5]),
        (tuple[int, str], [1, "a"], (1, "a")),
        (bool, "false", False),
        (int | bool, True, True),
        (kit.Unit, "ft", kit.Unit.FOOT),
        *((int, wrong, InputError) for wrong in (2.5, True, None, 9007199254740993.0, "1 + 1")),
        *((float, wrong, InputError) for wrong in ("NaN", "inf", False)),
        (dict[str, list[int]], {"a": [True]}, InputError),
        (dict[int, int], {"1": 1, "01": 2}, InputError),
        (str, 1.10, InputError),
        (bool, 2, InputError),
        (Literal[1, 2], True, InputError),
        (Literal["a"], "A", InputError),
    ],
)
def test_a_tool_gets_the_value_that_was_meant_or_is_not_run(hint, given, received):
    def tool(a):
        return a

    tool.__annotations__ = {"a": hint}
    if received is InputError:
        with pytest.raises(InputError, match="Argument a of tool: "):
            Tool(tool).call({"a": given})
    else:
        assert repr(Tool(tool).call({"a": given})) == repr(received)


@pytest.mark.parametrize(
    ("name", "text", "theirs"),
    [
        ("qwen3_coder", XML_ADD.replace("\n1\n", "\n    pass\n"), "pass"),
        ("qwen3_coder", XML_ADD.replace("\n1\n", "\nx</parameter>y\n"), "x"),
        ("qwen3", ADD.replace('"a": 1', '"a": "x", "a": "y"'), "y"),
    ],
)
def test_what_users_would_lose_by_parse_response(name, text, theirs):
    from trl.chat_template_utils import add_response_schema

    tokenizer = add_response_schema(templates.new_tokenizer(name))
    [call] = tokenizer.parse_response(text, prefix="", tools=SCHEMAS)["tool_calls"]
    assert call["function"]["arguments"] == {"a": theirs}
    [ours] = (
        ToolCallFormat(tokenizer, templates.end_token_ids(name), SCHEMAS)
        .read([0], tokenizer.encode(text, add_special_tokens=False))
        .calls
    )
    assert ours.arguments != {"a": theirs}


def test_a_response_template_reads_a_format_that_is_not_in_the_table():
    tokenizer = templates.new_tokenizer("inkling")
    function = {"name": "{content.name}", "arguments": "{content.args}"}
    calls = {"open": "<|content_invoke_tool_json|>", "close": "<|end_message|>", "content": "json"}
    tokenizer.response_template = {
        "start_anchor": "<|message_model|>",
        "fields": {"tool_calls": calls | {"repeats": True, "transform": {"function": function}}},
    }
    call_format = ToolCallFormat(tokenizer, templates.end_token_ids("inkling"), SCHEMAS)
    text = 'add<|content_invoke_tool_json|>{"name":"add","args":{"a":1}}<|end_message|>'
    sound, broken = (
        call_format.read(tokenizer.encode("<|message_model|>"), tokenizer.encode(each))
        for each in (text, text.replace("1", "NaN"))
    )
    assert made(sound) == meant(("add", {"a": 1})) and broken.calls[0].fault
