"""Each form's row against the standard form, written by hand."""

import json
import re

import numpy as np
import pytest

from syncline.data.forms.arguments import template_arguments
from syncline.data.forms.offline import demonstration_of, pair_of
from syncline.data.forms.standard import continues, prompt_of
from syncline.data.offline_examples import Demonstrations
from syncline.data.prompts import Prompts
from syncline.data.rows import load_rows
from syncline.data.table import RowError
from syncline.data.tokenised import suggest_chat
from syncline.errors import InputError
from tests.data.forms import call, turn

SYSTEM, ASKED = turn("system", "Be brief."), turn("user", "Why?")
GOOD, BAD = turn("assistant", "So."), turn("assistant", "No.")
CALLS = turn("assistant", "", tool_calls=[call("f", {"x": 1})])
TWO_CALLS = [call("f", {"x": 1}), call("g", {"y": "</tool_call>"})]
SCHEMA = {"name": "f", "description": "d", "parameters": {"type": "object"}}
TOOLS = [{"type": "function", "function": SCHEMA}]


def read(row, chat=None, **columns):
    return load_rows([row], columns, "dataset", chat=chat)[0]


def answer(*written):
    return demonstration_of(read({"messages": [ASKED, *written, ASKED, GOOD]}))[1][1:-2]


def prompt(row, chat=None, **columns):
    row = read(row, chat, **columns)
    return prompt_of(row, row)


def refused(words):
    return pytest.raises((RowError, InputError), match=re.escape(words))


def logged(*choices, **request):
    return {"request": {"messages": [ASKED], **request}, "response": {"choices": list(choices)}}


@pytest.mark.parametrize(
    "written",
    [
        turn("assistant", "", tool_calls=[call("f", '{"x": 1}')]),
        turn("assistant", None, tool_calls=json.dumps([call("f", '{"x": 1}')])),
        {"role": "assistant", "tool_calls": [{"name": "f", "arguments": {"x": 1}}]},
        turn("assistant", None, function_call={"name": "f", "arguments": '{"x": 1}'}),
    ],
)
def test_arguments_as_json_text_are_the_object(written):
    assert answer(written) == [CALLS]


def test_a_call_keeps_its_id_and_the_order_of_keys_that_templates_print():
    function = {"arguments": '{"b": null, "a": 1}', "name": "f"}
    (read_back,) = answer(turn("assistant", "", tool_calls=[{"id": "7", "function": function}]))[0][
        "tool_calls"
    ]
    assert read_back["id"] == "7"
    assert json.dumps(read_back["function"]) == '{"arguments": {"b": null, "a": 1}, "name": "f"}'
    assert answer(turn("assistant", "", tool_calls=[call("f", "")]))[0]["tool_calls"] == [call("f", {})]


@pytest.mark.parametrize("empty", [[], None, "", "[]"])
def test_an_empty_list_of_calls_is_no_call(empty):
    assert answer(GOOD | {"tool_calls": empty, "function_call": None, "refusal": None}) == [GOOD]


@pytest.mark.parametrize(
    ("value", "content", "calls"),
    [
        ('{"name": "f", "arguments": {"x": 1}}', "", TWO_CALLS[:1]),
        (json.dumps([each["function"] for each in TWO_CALLS]), "", TWO_CALLS),
        (
            '<think>\n{hm}\n</think>\n\n{"name": "f", "arguments": {"x": 1}}',
            "<think>\n{hm}\n</think>\n\n",
            TWO_CALLS[:1],
        ),
        (
            "Wait."
            + "".join(f"\n<tool_call>\n{json.dumps(each['function'])}\n</tool_call>" for each in TWO_CALLS),
            "Wait.",
            TWO_CALLS,
        ),
    ],
)
def test_sharegpt_s_function_call_turn(value, content, calls):
    written = [{"from": "function_call", "value": value}, {"from": "observation", "value": {"é": [1]}}]
    assert answer(*written) == [turn("assistant", content, tool_calls=calls), turn("tool", '{"é": [1]}')]


@pytest.mark.parametrize(
    "written",
    [
        turn("assistant", [{"type": "text", "value": "S"}, {"type": "text", "text": None, "value": "o."}]),
        turn("assistant", [{"type": "output_text", "text": "So.", "annotations": []}]),
        turn("assistant", [{"type": "refusal", "refusal": "So."}]),
        turn("assistant", None, refusal="So."),
        turn("assistant", np.array([{"type": "text", "text": "So."}])),
        *({"from": role, "value": "So."} for role in ("gpt", "bot", "Model")),
    ],
)
def test_text_parts_and_other_names(written):
    assert answer(written) == [GOOD]


def test_other_roles_and_keys_reach_the_template_without_a_warning(caplog):
    written = [turn("narrator", "Later.", mood="calm"), turn("tool", [{"type": "city", "id": 1}], name="f")]
    assert answer(*written) == [written[0], turn("tool", '[{"type": "city", "id": 1}]', name="f")]
    assert not caplog.records


@pytest.mark.parametrize(
    "written",
    [
        [GOOD | {"reasoning": "Hm.", "reasoning_content": "Hm."}],
        [GOOD | {"thinking": "Hm."}],
        [turn("assistant", [{"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}, "So."])],
        [{"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}]}, GOOD],
    ],
)
def test_reasoning_under_any_name(written):
    assert answer(*written) == [GOOD | {"reasoning_content": "Hm."}]


@pytest.mark.parametrize("key", ["weight", "train", "training", "loss", "loss_mask", "loss_weight"])
def test_weight_0_is_kept_under_any_name(key):
    assert answer(BAD | {key: 0}, ASKED | {key: False}, GOOD | {key: 1.0}) == [
        BAD | {"weight": 0},
        ASKED,
        GOOD,
    ]
    assert demonstration_of(read({"messages": [ASKED, BAD | {key: False}]})) is None
    assert demonstration_of(read({"prompt": [ASKED, GOOD, ASKED], "completion": [BAD | {key: 0}]})) is None


@pytest.mark.parametrize(
    ("written", "words"),
    [
        (GOOD | {"weight": 0.5}, 'has "weight": 0.5'),
        (ASKED | {"train": True}, "only the assistant's turns are learnt"),
        (GOOD | {"train_detail": [{"begin_offset": 0}]}, 'has "train_detail"'),
        (turn("assistant", [{"type": "text", "text": "a", "train": False}]), 'has "train" on a part'),
        (
            turn("assistant", "", tool_calls=[call("f", '{"x": ')]),
            'has a tool call whose "arguments" is not valid',
        ),
        (turn("assistant", "", tool_calls=[call("f", "[1]")]), "Make them an object"),
        (turn("assistant", "", tool_calls=[{"name": "f", "args": {"x": 1}}]), 'found "name", "args"'),
        (turn("assistant", "", tool_calls=[{"type": "custom", "custom": {"name": "f"}}]), 'Give it a "name"'),
        (CALLS | {"role": "user"}, "has tool calls, but its role is 'user'"),
        ({"from": "function_call", "value": "f(x=1)"}, "not valid JSON"),
        ({"from": "function_call", "value": "[]"}, "not valid JSON"),
        ({"from": "function_call", "value": ""}, "has no call"),
        (GOOD | {"reasoning": "a", "thinking": "b"}, '"reasoning", "thinking", which differ'),
        (turn("assistant", None, tool_calls=[]), 'has no "content"'),
        ({"type": "web_search_call", "id": "1"}, "type 'web_search_call'"),
        (
            turn("user", [{"type": "image_url", "image_url": {"url": "a.png"}}, {"type": "video"}]),
            "type 'video'",
        ),
        (turn("tool", [{"type": "audio", "data": "AAAA"}]), "type 'audio'"),
        (turn("assistant", [{"type": "image"}]), "has a picture, which no model writes"),
        (turn("user", [{"type": "image", "max_pixels": 9}]), 'an image part with "max_pixels"'),
        (turn("user", [{"type": "input_audio"}]), "video, audio and files are not supported"),
        (turn("assistant", None, audio={"id": "1"}), 'has "audio"'),
        (turn("asistant", "a"), 'Did you mean "assistant"'),
        (ASKED | {"images": ["a.png"]}, 'has "images"'),
    ],
)
def test_what_a_message_cannot_mean_is_refused_by_name(written, words):
    with refused(words) as caught:
        answer(written)
    assert 'message 2 of "messages"' in str(caught.value)


@pytest.mark.parametrize(
    "mark", [{"label": False}, {"label": "False"}, {"label": np.False_}, {"kto_tag": False}, {"weight": 0}]
)
@pytest.mark.parametrize("row", [{"prompt": "a", "completion": "b"}, {"messages": [ASKED, GOOD]}])
def test_label_false_is_not_learnt(row, mark):
    assert demonstration_of(read(row | mark)) is None
    assert demonstration_of(read(row | dict.fromkeys(mark, True))) == demonstration_of(read(row))


def test_a_class_beside_a_text_is_no_verdict():
    assert demonstration_of(read({"text": "Dull.", "label": 0})) == (None, "Dull.")
    assert (
        demonstration_of(read({"text": "Dull.", "label": 0}, prompt="text", completion="label"))[1]
        == "Dull.0"
    )
    row = {"prompt": "a", "completion": "b", "label": 0}
    with refused("data.columns.row_label=label"):
        demonstration_of(read(row))
    assert demonstration_of(read(row, row_label="label")) == ("a", "ab")


def test_steps_are_learnt_if_all_are_right():
    row = {"prompt": "Sum: ", "completions": ["1", "2"]}
    assert demonstration_of(read(row | {"labels": [True, True]})) == ("Sum: ", "Sum: 1\n2")
    assert demonstration_of(read(row | {"labels": [True, False]})) is None


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ({"prompt": "Add.", "input": "1, 2", "completion": "3"}, "data.columns.row_input=input"),
        ({"prompt": [ASKED], "instruction": "Be fair.", "completion": "3"}, 'has "instruction", which'),
        ({"text": "a", "system": "Be brief."}, 'has "system", which its "text" doesn'),
        ({"messages": [ASKED, GOOD], "weight": "0.5"}, '"weight" is 0.5'),
        ({"prompt": "a", "completions": ["b"], "labels": [0.7]}, "one true or false for each"),
        ({"prompt": [ASKED], "completion": [ASKED | {"content": "b"}]}, '"completion" has no answer'),
        ({"prompt": [ASKED, BAD], "completion": "b", "continue_final_message": True}, "only for RL prompts"),
        ({"messages": [SYSTEM, ASKED, GOOD], "system": "Be long."}, "has another system message"),
        ({"prompt": "<|user|>a", "completion": "b", "system": "Be long."}, "has been through a template"),
        (logged({"message": GOOD}, {"message": BAD}), 'has 2 "choices"'),
        (logged({"delta": GOOD, "finish_reason": None}), 'a streamed "delta"'),
        (
            {"custom_id": "1", "response": {"body": {"choices": [{"message": GOOD}]}}},
            "a response with no request",
        ),
        ({"request": {"model": "m", "input": "a", "previous_response_id": "1"}}, '"previous_response_id"'),
    ],
)
def test_what_a_row_cannot_mean_is_refused_by_name(row, words):
    with refused(words):
        demonstration_of(read(row))


def test_a_column_that_the_prompt_or_the_text_holds_already_is_no_fault():
    row = {"instruction": "Add.", "input": "1,  2", "prompt": "Task: Add.\n1, 2\n", "completion": "3"}
    assert demonstration_of(read(row))[1] == "Task: Add.\n1, 2\n3"
    assert demonstration_of(read({"text": "[Be brief.] a", "system": "Be brief."}))[1] == "[Be brief.] a"
    with refused('has "input", which'):
        pair_of(read({"prompt": "Add.", "input": "1, 2", "chosen": "3", "rejected": "4"}))


@pytest.mark.parametrize("weight", [0, 0.5])
def test_a_pair_s_weight_is_refused(weight):
    with refused("every pair counts alike"):
        pair_of(read({"prompt": "a", "chosen": "b", "rejected": "c", "weight": weight}))


def test_0_among_three_classes_is_a_class(ascii_tokenizer):
    rows = [{"prompt": "a", "completion": "b", "label": label} for label in (0, 1, 2, False)]
    data = Demonstrations(load_rows(rows, {}, "dataset"), ascii_tokenizer, 9, frozenset([2]), 128)
    assert [data[index] is None for index in range(4)] == [False, False, False, True]


@pytest.mark.parametrize(
    "media",
    [
        {"video": np.zeros((2, 2))},
        {"audio": {"path": "a.wav"}},
        {"videos": '["a.mp4"]'},
    ],
)
def test_video_and_audio_are_refused_by_name(media):
    (column,) = media
    with refused(f'index 0: the row has "{column}", but video'):
        read({"prompt": "a", **media})
    assert prompt({"prompt": "a", **media}, **{f"row_{column}": column}) == "a"


@pytest.mark.parametrize("column", ["system", "system_prompt"])
def test_a_system_column_reaches_the_model_once(column):
    system, whole = {column: "Be brief."}, [SYSTEM, ASKED, GOOD]
    for asked in ("Why?", [ASKED], [SYSTEM, ASKED]):
        assert prompt({"prompt": asked, **system}) == whole[:2]
        assert demonstration_of(read({"prompt": asked, "completion": "So.", **system})) == (whole[:2], whole)
    for messages in (whole, whole[1:]):
        assert demonstration_of(read({"messages": messages, **system})) == (None, whole)
    assert prompt({"prompt": "Why?", **system}, chat=False) == "Be brief.\n\nWhy?"
    assert prompt({"prompt": "Why?", column: ""}) == [ASKED]  # as the rows that fill it in
    by_hand = "<|system|>Be brief.<|user|>Why?"
    assert prompt({"prompt": by_hand, **system}) == by_hand


def test_alpaca_s_input_reaches_the_model():
    row = {"instruction": "Add.", "input": "1, 2", "output": "3"}
    asked, said = turn("user", "Add.\n1, 2"), turn("assistant", "3")
    assert demonstration_of(read(row)) == ([asked], [asked, said])
    assert demonstration_of(read(row, True, prompt="instruction", completion="output")) == (
        [asked],
        [asked, said],
    )
    assert prompt(row, prompt="instruction") == prompt(row, prompt="input") == "Add.\n1, 2"
    assert prompt(row, chat=False) == "Add.\n1, 2"
    mapped = {"prompt": "instruction", "completion": "output"}
    for as_text in (read(row, False), read(row, **mapped)):
        assert demonstration_of(as_text) == ("Add.\n1, 2", "Add.\n1, 2\n3")
    assert demonstration_of(read({"instruction": "1+2=", "output": "3"}, **mapped)) == ("1+2=", "1+2=3")
    assert prompt(row | {"input": float("nan")}) == prompt(row, stdin="input") == [turn("user", "Add.")]
    dolly = {"instruction": "Add.", "context": "1, 2", "response": 3}
    assert demonstration_of(read(dolly)) == ([asked], [asked, said])
    assert demonstration_of(read(row | {"text": "All of it."})) == (None, "All of it.")
    with refused("Set data.columns.prompt=question"):
        prompt({"instruction": "Add.", "question": "1, 2"})


@pytest.mark.parametrize("history", [[["Why?", "No."]], '[["Why?", "No."]]', [ASKED, BAD]])
def test_a_history_comes_after_the_system_prompt_and_is_learnt(history):
    more, whole = {"history": history, "system": "Be brief."}, [SYSTEM, ASKED, BAD, ASKED, GOOD]
    assert prompt({"instruction": "Why?", **more}) == whole[:-1]
    assert demonstration_of(read({"instruction": "Why?", "output": "So.", **more})) == (None, whole)
    assert demonstration_of(read({"prompt": "Why?", "completion": "So.", **more})) == (None, whole)


@pytest.mark.parametrize(
    "own",
    [
        {"label": False, "weight": 0.5, "input": "3 4", "output": "7", "history": [["e4", "e5"]]},
        {
            "system": {"os": "linux"},
            "input": [3, 4],
            "image": "python:3.12",
            "images": [],
            "functions": ["f"],
        },
        {"choices": [{"label": "A", "text": "a"}], "request": {"model": "T"}, "response": "{", "body": "b"},
        {"instruction": "Be fair.", "input": "b", "completion": {"x": 1}, "messages": [{"to": "Ann"}]},
        {"chosen": [turn("user", [{"type": "image"}])], "input_ids": [1], "labels": [-100]},
    ],
)
def test_an_rl_row_s_own_columns_are_left_to_its_rewards(own, ascii_tokenizer):
    drawn = Prompts(load_rows([{"prompt": [ASKED], **own}], {}, "dataset"), ascii_tokenizer, 99, 4)[0]
    assert (drawn.content, drawn.columns) == ([ASKED], own)


def test_rewards_still_get_the_columns_that_the_model_is_shown(ascii_tokenizer):
    row = {
        "instruction": "Add.",
        "input": "1, 2",
        "output": 3,
        "system": "Be brief.",
        "history": {"tries": 2},
    }
    drawn = Prompts(load_rows([row], {}, "dataset"), ascii_tokenizer, 99, 4)[0]
    assert bytes(drawn.token_ids) == b"<system>Be brief.<user>Add.\n1, 2<assistant>"
    assert row.items() <= drawn.columns.items()


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": [SYSTEM, ASKED], "chosen": GOOD, "rejected": BAD},
        {
            "conversations": [{"from": "human", "value": "Why?"}],
            "chosen": {"from": "gpt", "value": "So."},
            "rejected": {"from": "gpt", "value": "No."},
            "system": "Be brief.",
        },
        {"instruction": "Why?", "input": "", "chosen": "So.", "rejected": "No.", "system": "Be brief."},
        {"input": {"messages": [SYSTEM, ASKED]}, "preferred_output": [GOOD], "non_preferred_output": [BAD]},
        {"chosen": [ASKED, GOOD], "rejected": [ASKED, BAD], "system": "Be brief."},
        {"prompt": [SYSTEM, ASKED], "chosen": [ASKED, GOOD], "rejected": [ASKED, BAD]},
        {"prompt": "Why? ", "chosen": [SYSTEM, ASKED, GOOD], "rejected": [SYSTEM, ASKED, BAD]},
        {"prompt": "", "chosen": [SYSTEM, ASKED, GOOD], "rejected": [SYSTEM, ASKED, BAD]},
    ],
)
@pytest.mark.parametrize("chat", [None, True])
def test_chosen_as_one_message_and_other_forms_of_a_pair(row, chat):
    assert pair_of(read(row, chat)) == ([SYSTEM, ASKED], [SYSTEM, ASKED, GOOD], [SYSTEM, ASKED, BAD])


def test_a_pair_is_not_learnt_without_its_question():
    row = {"system": "Be brief.", "question": "Why?", "chosen": "So.", "rejected": "No."}
    with refused("Set data.columns.prompt=question"):
        pair_of(read(row))
    assert pair_of(read(row, prompt="question"))[1] == [SYSTEM, ASKED, GOOD]
    assert pair_of(read({"question": "Why?", "chosen": "Why? So.", "rejected": "Why? No."}))[0] is None


def test_a_pair_may_have_weight_0_only_in_its_prompt():
    before = [ASKED, BAD | {"weight": 0}, ASKED]
    assert pair_of(read({"chosen": [*before, GOOD], "rejected": [*before, BAD]}))[0] == before
    with refused("a pair's answers are compared whole"):
        pair_of(read({"prompt": [ASKED], "chosen": [GOOD], "rejected": before[1:2]}))


def test_sft_on_chosen_conversations_asks_the_question_once():
    row = {"prompt": "Why?", "chosen": [ASKED, GOOD]}
    assert demonstration_of(read(row, completion="chosen")) == ([ASKED], [ASKED, GOOD])


def test_data_chat_applies_the_template_beside_a_chosen_column_of_messages(ascii_tokenizer):
    rows = load_rows([{"prompt": "Why?", "chosen": [ASKED, GOOD]}], {}, "dataset", chat=True)
    assert bytes(Prompts(rows, ascii_tokenizer, 99, 4)[0].token_ids) == b"<user>Why?<assistant>"


@pytest.mark.parametrize(
    "row",
    [
        logged({"message": GOOD}, tools=TOOLS),
        {key: json.dumps(value) for key, value in logged({"message": GOOD}, functions=[SCHEMA]).items()},
        {"messages": [ASKED], "tools": TOOLS, "choices": [{"message": GOOD}]},
        {"messages": [ASKED], "tools": TOOLS, "response": GOOD},
        {"input": "Why?", "tools": [{"type": "function", **SCHEMA}], "output": [GOOD]},
    ],
)
def test_a_log_gives_its_request_to_rl_and_its_response_to_sft(row):
    assert prompt(row) == [ASKED]
    assert demonstration_of(read(row)) == ([ASKED], [ASKED, GOOD])
    assert template_arguments(read(row)) == {"tools": TOOLS}


def test_other_logs():
    assert prompt({"custom_id": "1", "body": {"model": "m", "messages": [ASKED]}}) == [ASKED]
    assert prompt({"messages": [ASKED], "answer": "So."}) == [ASKED]
    assert demonstration_of(read({"body": {"messages": [ASKED, GOOD]}})) == (None, [ASKED, GOOD])
    assert demonstration_of(read({"messages": [ASKED, GOOD], "response": GOOD})) == (None, [ASKED, GOOD])
    legacy = {"choices": [{"text": " b", "finish_reason": "stop"}]}
    assert demonstration_of(read({"request": {"model": "m", "prompt": "a"}, "response": legacy})) == (
        "a",
        "a b",
    )
    row = read(logged(tools=TOOLS, extra_body={"chat_template_kwargs": {"a": 1}}), prompt="request.messages")
    assert template_arguments(row) == {"tools": TOOLS, "a": 1}


@pytest.mark.parametrize(
    "response",
    [
        {"choices": [{"message": GOOD, "finish_reason": "length"}]},
        {"status": "incomplete", "output": [GOOD]},
        {"status_code": 429, "body": {"error": {"message": "Slow down."}}},
    ],
)
def test_a_response_that_failed_or_was_cut_off_is_not_learnt(response):
    assert demonstration_of(read({"request": {"messages": [ASKED]}, "response": response})) is None


def test_tools_and_enable_thinking_as_template_arguments():
    as_text = SCHEMA | {"parameters": json.dumps(SCHEMA["parameters"])}
    for tools in (TOOLS, [SCHEMA], [as_text], [json.dumps(TOOLS[0])], np.array(TOOLS)):
        assert json.dumps(template_arguments({"tools": tools})["tools"]) == json.dumps(TOOLS)
    assert template_arguments({"enable_thinking": "False"}) == {"tools": None, "enable_thinking": False}
    assert template_arguments({"enable_thinking": float("nan"), "tools": "[]"}) == {"tools": None}
    with refused("type 'web_search'"):
        template_arguments({"tools": [{"type": "web_search"}]})
    with refused("\"enable_thinking\" is 'auto'"):
        template_arguments({"enable_thinking": "auto"})


@pytest.mark.parametrize(
    "saying",
    [
        lambda flag: {"continue_final_message": flag},
        lambda flag: {"continue_final_message": str(flag)},
        lambda flag: {"chat_template_kwargs": {"continue_final_message": flag}},
    ],
)
def test_continue_final_message(saying):
    started = {"prompt": [ASKED, GOOD]}
    assert continues(read(started)) and continues(read(started | saying(True)))
    assert not continues(read(started | saying(False))) and not continues(read({"prompt": [ASKED]}))
    assert template_arguments(read(started | saying(True))) == {"tools": None}
    for asked in ("Why?", [ASKED]):
        with refused("does not end with an assistant message"):
            prompt({"prompt": asked, **saying(True)})
    with refused("ends with a tool call"):
        prompt({"prompt": [ASKED, CALLS]})


@pytest.mark.parametrize("order", [1, -1])
def test_the_warning_about_plain_text_does_not_depend_on_the_order_of_rows(order, ascii_tokenizer, caplog):
    def suggests(*rows, is_online=True):
        return suggest_chat(load_rows(rows[::order], {}, "dataset"), ascii_tokenizer, is_online=is_online)

    ascii_tokenizer.add_tokens(["<user>"])
    assert not suggests({"prompt": "<user>Why?"}, {"prompt": [ASKED]})
    assert not suggests({"prompt": "Why?", "completion": [GOOD]}, {"text": "a"}, is_online=False)
    assert not caplog.records
    assert suggests({"prompt": "Why?"}, {"prompt": [ASKED]})
    (warning,) = caplog.messages
    assert warning.startswith(f"dataset, index {int(order < 0)}: the prompt is plain text")
