"""data.system_prompt and data.chat_template_kwargs give the tokens of rows that hold them."""

import pytest

from syncline.config.load import load_config
from syncline.data.forms.defaults import NO_DEFAULTS, Defaults
from syncline.data.forms.messages import turn
from syncline.data.offline_examples import Demonstrations, LabelledAnswers, Preferences, Rankings
from syncline.data.prompts import AgentPrompts, Prompts, agent_template_arguments
from syncline.data.rows import load_rows
from syncline.data.transcripts import Transcriber
from syncline.errors import InputError
from syncline.samples import Completion

TEMPLATE = (
    "{{ tone }}{{ enable_thinking }}{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
RUN = Defaults("Be brief.", {"tone": "dry", "enable_thinking": False})
ASKED, GOOD, BAD = turn("user", "Hi"), turn("assistant", "Yes"), turn("assistant", "No")
OWN = turn("system", "Mine.")


@pytest.fixture
def read(ascii_tokenizer):
    ascii_tokenizer.chat_template = TEMPLATE

    def read(kind, row, defaults=RUN, chat=None):
        limits = (99, 9) if issubclass(kind, Prompts) else (99, frozenset([2]))
        return kind(load_rows([row], {}, "dataset", chat=chat), ascii_tokenizer, *limits, 128, None, defaults)

    return read


def text(token_ids):
    return bytes(token_ids).decode()


@pytest.mark.parametrize(
    ("row", "start"),
    [
        ({"prompt": "Hi"}, "dryFalse<system>Be brief."),
        (
            {"prompt": [ASKED], "system": "", "chat_template_kwargs": {"tone": None}},
            "dryFalse<system>Be brief.",
        ),
        ({"prompt": "Hi", "messages": [OWN, ASKED, GOOD]}, "dryFalse<system>Be brief."),
        ({"prompt": "Hi", "system_prompt": "Mine.", "enable_thinking": True}, "dryTrue<system>Mine."),
        ({"messages": [OWN, ASKED], "chat_template_kwargs": '{"tone": ""}'}, "False<system>Mine."),
        ({"prompt": [turn("developer", "Mine."), ASKED]}, "dryFalse<developer>Mine."),
    ],
)
def test_a_prompt_gets_what_it_lacks_and_a_reward_model_reads_that(row, start, read, ascii_tokenizer):
    data = read(Prompts, row)
    assert text(data[0].token_ids) == text(data.with_tools([])[0].token_ids) == f"{start}<user>Hi<assistant>"
    token_ids, *_ = Transcriber("judge", ascii_tokenizer, 99, False).tokens(data[0], Completion(text="Yes"))
    assert text(token_ids) == f"{start}<user>Hi<assistant>Yes"


@pytest.mark.parametrize(
    ("kind", "row"),
    [
        (Demonstrations, {"messages": [ASKED, GOOD, ASKED, BAD]}),
        (Demonstrations, {"prompt": "Hi", "completion": "Yes"}),
        (Demonstrations, {"instruction": "Hi", "output": "Yes", "history": [["a", "b"]]}),
        (Preferences, {"prompt": "Hi", "chosen": "Yes", "rejected": "No"}),
        (Preferences, {"prompt": "Hi", "chosen": [ASKED, GOOD], "rejected": [ASKED, BAD]}),
        (Rankings, {"chosen": [ASKED, GOOD], "rejected": [ASKED, BAD]}),
        (LabelledAnswers, {"messages": [ASKED, GOOD, ASKED, BAD], "label": False}),
    ],
)
def test_an_offline_row_is_as_if_it_held_them(kind, row, read):
    held = row | {"system": RUN.system_prompt, "chat_template_kwargs": RUN.arguments}
    example = read(kind, row)[0]
    assert example == read(kind, held, NO_DEFAULTS)[0]
    assert all(
        text(each.prompt_ids).startswith("dryFalse<system>Be brief.<user>") for each in example.sequences
    )


def test_a_system_message_in_a_pair_s_sides_is_the_row_s_own(read):
    row = {"prompt": "Hi", "chosen": [OWN, ASKED, GOOD], "rejected": [OWN, ASKED, BAD]}
    assert text(read(Preferences, row)[0].sequences[0].prompt_ids).startswith("dryFalse<system>Mine.<user>")


def test_text_that_stays_text(read):
    plain = Defaults("Be brief.", keeps_text=True)
    assert text(read(Prompts, {"prompt": "Hi"}, plain, False)[0].token_ids) == "\x01Be brief.\n\nHi"
    assert text(read(Prompts, {"prompt": "Hi", "system": "A"}, plain, False)[0].token_ids) == "\x01A\n\nHi"
    (sequence,) = read(Demonstrations, {"prompt": "Hi", "completion": "!"}, plain, False)[0].sequences
    assert (text(sequence.prompt_ids), sequence.completion_ids[0]) == ("\x01Be brief.\n\nHi", ord("!"))
    templated = "<|system|>Be brief.<|user|>Hi"
    assert read(Prompts, {"prompt": templated}, Defaults("Be brief."))[0].content == templated


def test_an_agent_s_prompt_stays_the_row_s(read):
    prompt = read(AgentPrompts, {"prompt": "Hi", "enable_thinking": True})[0]
    assert prompt.content == "Hi"
    assert agent_template_arguments(prompt.columns) == {"tone": "dry", "enable_thinking": True}


@pytest.mark.parametrize(
    ("kind", "row", "defaults", "words"),
    [
        (Demonstrations, {"text": "Hi"}, Defaults("A"), "data.system_prompt has no effect on this row"),
        (Preferences, {"chosen": "ab", "rejected": "ac"}, RUN, "text with no prompt"),
        (Prompts, {"prompt": "<|user|>Hi"}, Defaults("A"), "has been through a chat template"),
        (Prompts, {"prompt": "Hi"}, Defaults(None, {"tone": 1}, True), "data.chat=false keeps its text"),
        (Demonstrations, {"input_ids": [1, 2]}, RUN, "it is token ids"),
        (Prompts, {"prompt": "Hi"}, Defaults(None, {"tine": 1}), "data.chat_template_kwargs sets 'tine'"),
    ],
)
def test_a_row_that_cannot_show_them_is_refused(kind, row, defaults, words, read):
    with pytest.raises(InputError, match=f"dataset, index 0: .*{words}"):
        read(kind, row, defaults)


@pytest.mark.parametrize("given", ["chat_template: a", "bos_token: a", "tools: []", "enable_thinking: no"])
def test_keys_that_are_not_the_template_s_are_refused(given):
    with pytest.raises(InputError, match=f'data.chat_template_kwargs.*"{given.partition(":")[0]}"'):
        load_config({"model": "any"}, [f"data.chat_template_kwargs={{{given}}}"])
