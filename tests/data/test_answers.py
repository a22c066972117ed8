"""Conversations through real chat templates. The references are `apply_chat_template` and text written by hand."""

import re
from functools import partial

import pytest

from syncline.data.offline_examples import Demonstrations, Preferences, Rankings
from syncline.data.prompts import Prompts
from syncline.data.rows import load_rows
from syncline.data.tokens.turns import Turns
from syncline.samples import TokenSequence, common_prefix
from tests import templates
from tests.data.talks import TOOLS, answer, call, ids_of, learnt, read, say, seen, user

END, DEEPSEEK_END = "<|im_end|>", "<\uff5cend\u2581of\u2581sentence\uff5c>"
# For each template, what it keeps of a row.
FAMILIES = {
    "qwen2_5": "tools",
    "qwen3": "tools reasoning",
    "qwen3_5_think": "tools reasoning",
    "llama3_1": "tools",
    "gemma3": "",
    "gemma4_v5": "tools reasoning",
    "mistral_medium_3_5": "tools reasoning",
    "deepseekv3": "",
    "glm4moe": "tools reasoning",
    "gptoss": "tools reasoning",
    "olmo3_instruct": "tools",
    "phi3": "",
    "lfm2_2_5": "tools reasoning",
    "smollm2": "",
}


def talk_for(kept):
    def thought(number):
        return {"reasoning_content": f"Learn{number}"} if "reasoning" in kept else {}

    calls = [
        answer("", tool_calls=[call("Learn1", id="abcdefghi")], **thought(2)),
        say("tool", "Given2", tool_call_id="abcdefghi", name="look"),
    ]
    first = [
        say("system", "Given0"),
        user("Given1"),
        *calls * ("tools" in kept),
        answer("Learn3", **thought(4)),
    ]
    return [*first, user("Given3 é"), answer("Learn5 is it", **thought(6))]


@pytest.mark.parametrize("kind", templates.KINDS)
@pytest.mark.parametrize("name", FAMILIES)
def test_ids_equal_the_template_s_and_only_answers_are_learnt(name, kind):
    talk, tools = talk_for(FAMILIES[name]), TOOLS if "tools" in FAMILIES[name] else None
    tokenizer, ends = templates.tokenizer(name, kind), templates.end_token_ids(name, kind)

    def stock(messages, **options):
        return tokenizer.apply_chat_template(messages, tools=tools, return_dict=False, **options)

    data = read(name, {"messages": talk, "tools": tools}, kind=kind)
    last = data[0].sequences[-1]
    # GLM's writes no last end token.
    ours, whole = ids_of(last)[: -1 if name == "glm4moe" else None], stock(talk)
    assert ours == whole[: len(ours)]
    assert tokenizer.decode(whole[len(ours) :]) in ("", "\n", "\n<|endoftext|>")
    text = "".join(learnt(data))
    assert sorted(re.findall(r"Learn\d|Given\d", text)) == sorted(re.findall(r"Learn\d", str(talk)))
    assert sum(token in ends for each in data[0].sequences for token in each.scored_ids) == str(talk).count(
        "'assistant'"
    )

    prompts = read(name, {"prompt": talk[:-1], "tools": tools}, reader=Prompts, kind=kind)
    assert prompts[0].token_ids == stock(talk[:-1], add_generation_prompt=True)
    pair = {"chosen": talk, "rejected": [*talk[:-1], answer("No")], "tools": tools}
    scored = read(name, pair, reader=Rankings, kind=kind)[0].sequences[0].prompt_ids
    assert scored == (whole[:-1] if whole[-1] == tokenizer.eos_token_id else whole)


@pytest.mark.parametrize(
    "name", ["qwen2_5", "qwen3", "qwen3_training", "glm4moe", "gptoss", "olmo3_instruct"]
)
def test_a_long_conversation_reads_as_if_each_answer_were_rendered_after_all_its_history(name, monkeypatch):
    talk = [say("system", "s")]
    for steps in (0, 0, 11, 1, 0, 0, 0, 0, 0, 0):  # a tool loop that is longer than the window, too
        talk.append(user(f"q{len(talk)}"))
        for step in range(steps):
            thought = {"reasoning_content": "first"} if step == 0 else {}
            talk += [answer("", tool_calls=[call(f"v{step}")], **thought), say("tool", f"t{step}")]
        talk.append(answer(f"a{len(talk)}", weight=int(len(talk) != 4)))
    ours = read(name, {"messages": talk})
    example = ours[0]
    monkeypatch.setattr("syncline.data.tokens.answers._WINDOW", 99)
    assert example == ours[0]


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "qwen3_training"])
def test_no_answer_is_rendered_after_all_its_history_but_the_last(name, monkeypatch):
    data, sizes, written = read(name, {"messages": [user("q"), answer("a")] * 30}), [], Turns.written
    monkeypatch.setattr(Turns, "written", lambda *args: sizes.append(len(args[1])) or written(*args))
    assert "".join(learnt(data)).count(f"a{END}") == 30
    assert sizes[-1] == 59 and max(sizes[:-1]) < 20


@pytest.mark.parametrize("name", ["qwen3", "gptoss"])
def test_a_long_tool_loop_that_is_rewritten_is_rendered_whole_only_at_its_end(name, monkeypatch):
    loop = [answer("", tool_calls=[call("v")], reasoning_content="r"), say("tool", "t")] * 30
    data = read(name, {"messages": [user("q"), *loop, answer("a"), user("q"), answer("b")]})
    sizes, written = [], Turns.written
    monkeypatch.setattr(Turns, "written", lambda *args: sizes.append(len(args[1])) or written(*args))
    assert len(data[0].sequences) == 2
    assert sum(size > 20 for size in sizes) <= 4


@pytest.mark.parametrize("name", ["qwen2_5", "qwen2_5_training"])
def test_a_turn_of_weight_0_is_only_context(name):
    talk = [user("a"), answer("b", weight=0), user("c"), answer("d"), user("e"), answer("f", weight=0)]
    data = read(name, {"messages": talk})
    assert learnt(data) == [f"d{END}"]
    assert f"assistant\nb{END}" in seen(data)[0]


@pytest.mark.parametrize(
    ("name", "given", "expected"),
    [
        ("deepseek_r1_distill_v2", "\uff5c>", f"<think> b </think> c{DEEPSEEK_END}"),
        ("deepseek_r1_distill", "\uff5c><think>\n", f" b </think> c{DEEPSEEK_END}"),
        # It writes a </think> of its own.
        ("deepseekv3_v5", "\uff5c>", f"<think> b </think> c{DEEPSEEK_END}"),
        ("qwen3_8", "assistant\n<think>\n", f" b </think> c{END}"),  # it would add an empty pair of tags
        ("olmo3_think", "assistant\n<think>", " b </think> c<|endoftext|>"),
        ("qwen2_5", "assistant\n", f"<think> b </think> c{END}"),
    ],
)
def test_reasoning_that_the_template_cuts_is_learnt(name, given, expected):
    said = answer("<think> b </think> c")
    data = read(name, {"messages": [user("a"), said]}, {"messages": [user("a"), said] * 2})
    assert learnt(data) == [expected]
    assert seen(data)[0].endswith(given + expected)
    assert "".join(learnt(data, 1)).count(" b </think> c") == 2


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("qwen2_5", f"<think>\nb\n</think>\n\nc{END}"),
        ("deepseek_r1_distill", f"b\n</think>\n\nc{DEEPSEEK_END}"),
        ("gemma4", "<|channel>thought\nb\n<channel|>c<turn|>"),  # it writes reasoning only before a call
        (
            "gptoss",
            "<|channel|>analysis<|message|>b<|end|><|start|>assistant<|channel|>final<|message|>c<|return|>",
        ),
    ],
)
def test_reasoning_content_is_learnt_whatever_the_template_reads(name, expected):
    data = read(name, {"messages": [user("a"), answer("c", reasoning_content="b")] * 2})
    assert "".join(learnt(data)) == expected * 2


def test_tags_that_only_the_template_knows_are_reasoning_too():
    cut = (
        "{% for m in messages %}{{ m.role }}:{{ m.content.split('</seed:think>')[-1] }}<|im_end|>{% endfor %}"
    )
    tokenizer = templates.new_tokenizer("own", template=cut + "{{ 'assistant:' if add_generation_prompt }}")
    said = "<seed:think>b</seed:think>c"
    data = Demonstrations(
        load_rows([{"messages": [user("a"), answer(said)]}], {}, "dataset"),
        tokenizer,
        99,
        frozenset([tokenizer.eos_token_id]),
        len(tokenizer),
    )
    assert learnt(data) == [said + END]
    said = "<reasoning>b</reasoning>c"
    assert learnt(read("qwen3", {"messages": [user("a"), answer(said)]})) == [
        f"<think>\n\n</think>\n\n{said}{END}"
    ]


def test_reasoning_that_never_ends_is_opened_once():
    assert learnt(read("qwen3", {"messages": [user("a"), answer("<think>b")]})) == [f"<think>b{END}"]


@pytest.mark.parametrize("name", ["gemma4_v5", "mistral_medium_3_5", "qwen3"])
def test_two_answers_in_a_row_are_each_learnt_once(name):
    data = read(name, {"messages": [user("a"), answer("A1"), answer("A2")]})
    assert re.findall(r"A\d", "".join(learnt(data))) == ["A1", "A2"]


def test_a_reward_model_reads_reasoning_that_its_template_cuts():
    row = {"prompt": [user("a")], "chosen": "<think>b</think>c", "rejected": "<think>x</think>c"}
    data = read("deepseek_r1_distill_v2", row, reader=Rankings)
    assert data.tokenizer.decode(data[0].sequences[1].prompt_ids).endswith("\uff5c><think>x</think>c")


def test_glm_s_answers_end_with_the_marker_that_opens_the_next_turn():
    talk = [user("a"), answer("", tool_calls=[call("b")]), say("tool", "c"), answer("d")]
    data = read("glm4moe", {"messages": talk[:2]}, {"messages": talk})
    assert learnt(data)[0].endswith("</tool_call><|observation|>")
    assert learnt(data, 1) == [learnt(data)[0] + "\n<think></think>\nd<|user|>"]


LOOP = [answer("b"), say("tool", "c"), answer("d"), user("e"), answer("f")]


@pytest.mark.parametrize("kind", templates.KINDS)
def test_only_the_assistant_s_turns_of_a_completion_or_a_pair_are_scored(kind):
    prompt = [user("x"), answer("y"), user("a")]
    data = read("qwen2_5", {"prompt": prompt, "completion": LOOP}, kind=kind)
    assert learnt(data) == [f"b{END}d{END}f{END}"]
    pair = read(
        "qwen2_5", {"prompt": prompt, "chosen": LOOP, "rejected": LOOP[-1:]}, reader=Preferences, kind=kind
    )
    assert learnt(pair) == [f"b{END}\nd{END}\nf{END}\n", f"f{END}\n"]
    assert seen(pair)[0] == seen(data)[0] + "\n"


@pytest.mark.parametrize("kind", templates.KINDS)
@pytest.mark.parametrize("name", ["qwen3", "qwen3_training", "llama3_1", "glm4moe", "phi3", "gptoss"])
def test_a_pair_is_scored_as_in_trl_on_all_that_follows_its_prompt(name, kind):
    prompt, sides = [user("x"), answer("y"), user("a")], [[answer("b")], [answer("\nc")]]
    row = {"prompt": prompt, "chosen": sides[0], "rejected": sides[1]}
    stock = partial(templates.tokenizer(name, kind).apply_chat_template, return_dict=False)
    wholes = [stock(prompt + side) for side in sides]
    start = min(common_prefix(stock(prompt, add_generation_prompt=True), whole) for whole in wholes)
    examples = read(name, row, reader=Preferences, kind=kind)[0].sequences
    assert examples == [TokenSequence(whole[:start], whole[start:]) for whole in wholes]


def test_a_side_whose_history_is_rewritten_keeps_all_its_reasoning():
    chosen = [answer("b", reasoning_content="r"), user("c"), answer("d", reasoning_content="s")]
    pair = read(
        "qwen3", {"prompt": [user("a")], "chosen": chosen, "rejected": chosen[2:]}, reader=Preferences
    )
    assert learnt(pair) == [f"<think>\n{r}\n</think>\n\n{text}{END}\n" for r, text in ("rb", "sd", "sd")]
    assert pair[0].chosen_count == 2


@pytest.mark.parametrize("kind", templates.KINDS)
@pytest.mark.parametrize(
    "name", ["qwen2_5", "qwen3", "llama3_1", "gemma3", "mistral", "gptoss", "deepseekv3"]
)
def test_a_prompt_that_ends_with_the_assistant_goes_on_from_its_text(name, kind):
    prompt = [user("a"), answer("It is ")]
    rows = [{"prompt": prompt}, {"prompt": prompt, "chat_template_kwargs": {"continue_final_message": True}}]
    prompts = read(name, *rows, reader=Prompts, kind=kind)
    stock = prompts.tokenizer.apply_chat_template(prompt, continue_final_message=True, return_dict=False)
    assert [(each.token_ids, each.continues) for each in (prompts[0], prompts[1])] == [(stock, True)] * 2


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "deepseek_r1_distill"])
@pytest.mark.parametrize("start", ["<think>\nSo", "<think>\nSo\n</think>\n\nIt"])
def test_a_prompt_may_end_in_or_after_reasoning(name, start):
    prompts = read(name, {"prompt": [user("a"), answer(start)]}, reader=Prompts)
    text = prompts.tokenizer.decode(prompts[0].token_ids)
    assert text.endswith(start) and text.count("<think>") == 1
