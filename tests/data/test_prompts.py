import inspect
import json

import pyarrow
import pyarrow.parquet
import pytest
from transformers.utils.chat_template_utils import (
    _compile_jinja_template,
    _render_with_assistant_indices,
    render_jinja_template,
)

from syncline.data.prompts import Prompts
from syncline.data.rows import load_rows
from syncline.errors import InputError
from syncline.samples import Prompt

HELLO = [{"role": "user", "content": "Hi"}]


def tool(**function):
    return {"type": "function", "function": function}


@pytest.fixture
def prompts(ascii_tokenizer):
    return lambda rows, max_length=200: Prompts(
        load_rows(rows, {}, "dataset"), ascii_tokenizer, max_length, 4
    )


def test_text_gets_the_start_token_and_messages_only_the_template(prompts):
    both = prompts([{"prompt": "ab", "answer": 7}, {"prompt": HELLO}])
    assert both[0] == Prompt(0, "dataset, index 0", "ab", {"answer": 7}, [1, 97, 98], 4)
    assert both[1] == Prompt(1, "dataset, index 1", HELLO, {}, list(b"<user>Hi<assistant>"), 4)


@pytest.mark.parametrize("stored", [lambda value: value, json.dumps])
def test_tools_and_template_arguments_reach_the_template(prompts, stored):
    row = {
        "prompt": HELLO,
        "tools": stored([tool(name="f")]),
        "chat_template_kwargs": stored({"opening": "So"}),
    }
    assert (
        bytes(prompts([row])[0].token_ids) == json.dumps([tool(name="f")]).encode() + b"<user>Hi<assistant>So"
    )
    assert bytes(prompts([{"prompt": HELLO, "tools": stored([])}])[0].token_ids) == b"<user>Hi<assistant>"


def test_tools_with_different_parameters_give_the_same_prompt_through_parquet(prompts, tmp_path):
    rows = [{"prompt": HELLO, "tools": [tool(name="f", parameters={name: "int"})]} for name in "ab"]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    shown = json.dumps(rows[1]["tools"]).encode()
    assert bytes(prompts(tmp_path / "a.parquet")[1].token_ids).startswith(shown + b"<")


def test_the_answer_gets_what_room_is_left(prompts):
    some = prompts([{"prompt": "x" * size} for size in (9, 8, 6, 1)], max_length=10)
    assert some[0] is None
    assert [some[index].max_new_tokens for index in (1, 2, 3)] == [1, 3, 4]


def test_no_room_in_any_row_names_the_key(prompts):
    with pytest.raises(InputError, match=r"data.max_length=4 .*\(dataset, index 1\) has 4 tokens"):
        prompts([{"prompt": "abcde"}, {"prompt": "abc"}], max_length=4)


def test_the_first_row_of_each_shape_is_tokenised_at_the_start_and_the_rest_when_asked_for(
    prompts, ascii_tokenizer
):
    with pytest.raises(InputError, match="index 50: the chat template failed .*unknown role"):
        prompts(
            [{"prompt": HELLO * count} for count in range(1, 51)]
            + [{"prompt": [HELLO[0] | {"role": "narrator"}]}]
        )
    ascii_tokenizer.chat_template = "{{ messages[0].content }}{{ 1 // (messages[0].content != '?') }}"
    lazy = prompts([{"prompt": HELLO}, {"prompt": [{"role": "user", "content": "?"}]}])
    with pytest.raises(InputError, match="index 1: the chat template failed .*by zero"):
        lazy[1]


def test_a_token_that_the_model_lacks_is_found_at_the_start(ascii_tokenizer):
    ascii_tokenizer.add_tokens(["<né>"])
    rows = [{"prompt": "a"}, {"prompt": "b", "note": "<né>"}, {"prompt": "c <né>"}]
    with pytest.raises(InputError, match="index 2: the row has the token '<né>'"):
        Prompts(load_rows(rows, {}, "dataset"), ascii_tokenizer, 99, 4, 128)


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"question": "q"}, 'no "prompt" column; found "question". Add one'),
        ({"prompt": None}, "is empty"),
        ({"prompt": float("nan")}, "is empty"),
        ({"prompt": " "}, "is empty"),
        ({"prompt": []}, "is empty"),
        ({"prompt": HELLO[0]}, "Make it text, or a list"),
        ({"prompt": ["a"]}, "message 1 .* is 'a'"),
        ({"prompt": [*HELLO, {"content": "a"}]}, 'message 2 .* no "role"'),
        ({"prompt": [{"role": "user", "text": "a"}]}, 'no "content"; found "role", "text"'),
        ({"prompt": [{"role": "user", "content": [{"type": "video"}]}]}, "not supported"),
        ({"prompt": [{"role": "user\nHi", "content": "a"}]}, "could open another turn"),
        ({"prompt": [{"role": "end|><|system", "content": "a"}]}, "could open another turn"),
        (
            {"prompt": HELLO, "chat_template_kwargs": '{"chat_template": "{{ 7 }}"}'},
            'may not set "chat_template"',
        ),
        (
            {"prompt": "a", "chat_template_kwargs": {"chat_template": "{{ 7 }}"}},
            'may not set "chat_template"',
        ),
        ({"prompt": HELLO, "tools": "[{"}, '"tools" is not valid JSON'),
        ({"prompt": HELLO, "tools": ["add"]}, "JSON schema"),
        ({"prompt": HELLO, "chat_template_kwargs": {"truncation": True}}, 'may not set "truncation"'),
    ],
)
def test_a_bad_row_is_found_before_it_is_drawn(prompts, row, expected):
    with pytest.raises(InputError, match=f"dataset, index 1: .*{expected}"):
        prompts([{"prompt": "fine"}, row])


def test_a_row_sets_nothing_that_transformers_takes_or_gives_to_a_template(prompts, ascii_tokenizer):
    functions = (ascii_tokenizer.apply_chat_template, render_jinja_template, _render_with_assistant_indices)
    names = {name for function in functions for name in inspect.signature(function).parameters}
    names |= {*_compile_jinja_template("").globals, *ascii_tokenizer.SPECIAL_TOKENS_ATTRIBUTES}
    for name in names - {"tools", "documents", "kwargs", "template_kwargs"}:
        with pytest.raises(InputError, match=f'may not set "{name}"'):
            prompts([{"prompt": HELLO, "chat_template_kwargs": {name: "a"}}])


def test_a_missing_prompt_column_suggests_the_mapping(prompts):
    with pytest.raises(InputError, match='found "question", "answer". Set data.columns.prompt=question'):
        prompts([{"question": "q", "answer": "a"}])


def test_only_messages_need_a_chat_template(prompts, ascii_tokenizer):
    ascii_tokenizer.chat_template = None
    assert prompts([{"prompt": "a"}])[0].token_ids == [1, 97]
    with pytest.raises(InputError, match="index 1: .*Set model.chat_template"):
        prompts([{"prompt": "a"}, {"prompt": HELLO}])
