"""A format that only the tokenizer's own parser reads, and that has no escapes."""

import pytest

from syncline.episodes.call_format import ToolCallFormat
from tests import templates
from tests.episodes.test_formats import SCHEMAS, made, meant

TEMPLATE = (
    "{{ tools | tojson if tools }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for c in m.tool_calls or [] %}<use {{ c.function.name }}>{% for k, v in c.function.arguments.items() %}"
    "<arg {{ k }}>{{ v if v is string else v | tojson }}</arg>{% endfor %}</use>{% endfor %}<|im_end|>{% endfor %}"
    "{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
)
CALLS = {
    "open_pattern": r"<use (?P<name>\w+)>",
    "close": "</use>",
    "repeats": True,
    "content": "xml-inline",
    "content_args": {"tag_pattern": r"<arg (?P<key>\w+)>(?P<value>.*?)</arg>"},
    "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
}


@pytest.fixture(scope="module")
def read():
    tokenizer = templates.new_tokenizer("qwen3", template=TEMPLATE)
    tokenizer.response_template = {
        "start_anchor": "<|im_start|>assistant\n",
        "fields": {"tool_calls": CALLS, "content": {"close": "<|im_end|>", "content": "text"}},
    }
    call_format = ToolCallFormat(tokenizer, frozenset([tokenizer.eos_token_id]), SCHEMAS)
    asked = tokenizer.encode("<|im_start|>assistant\n")
    return lambda text: call_format.read(asked, tokenizer.encode(text + "<|im_end|>"))


@pytest.mark.parametrize("value", ["a", "<b>a</b>", "a <use add> b", '{"a": 1, "a": 2}'])
def test_sound_calls_are_made(read, value):
    turn = read("So." + 2 * f"<use write><arg text>{value}</arg></use>")
    assert made(turn) == meant(("write", {"text": value})) * 2


@pytest.mark.parametrize("value", ["a</arg>b", "a</use>b", "a</arg></use>b", "a</arg><arg text>b"])
def test_a_value_that_would_be_cut_or_lost_is_an_error(read, value):
    [call] = read(f"<use write><arg text>{value}</arg></use>").calls
    assert "too many" in call.fault
