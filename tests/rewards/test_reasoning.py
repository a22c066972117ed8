"""From sampled ids to what each kind of reward is given, with real chat templates."""

import pytest

from syncline.data.tokens.detokenizer import Detokenizer
from syncline.driver.groups import make_group
from syncline.rewards.loading import TrainerState
from syncline.rewards.reasoning import final_answer
from syncline.rewards.scorer import Scorer
from syncline.samples import Completion, EpisodeRecord, Prompt
from tests import templates

QUESTION = [{"role": "user", "content": "Start with <think>"}]
BOXED = {"name": "regex", "args": {"pattern": r"\\boxed"}}
FORMAT = {"name": "regex", "args": {"pattern": r"(?s)^<think>.+</think>"}}


@pytest.fixture(scope="module")
def scorer():
    def seen(completions, log_extra):
        log_extra("seen", completions)
        return [None] * len(completions)

    with Scorer(["exact_match", "math", BOXED, FORMAT, seen], stop=["\nQ2:", "}"]) as scorer:
        yield scorer


def scored(scorer, name, texts, content=QUESTION, tokenizer=None):
    tokenizer = tokenizer or templates.tokenizer(name)
    continues = not isinstance(content, str) and content[-1]["role"] == "assistant"
    options = {"continue_final_message": continues, "add_generation_prompt": not continues, "tokenize": False}
    asked = content if isinstance(content, str) else tokenizer.apply_chat_template(content, **options)
    prompt = Prompt(0, "row", content, {"answer": "18"}, tokenizer.encode(asked), 99, continues)
    completions = [Completion(tokenizer.encode(text)) for text in texts]
    group = make_group(0, prompt, completions, Detokenizer(tokenizer, templates.end_token_ids(name)))
    scorer.score([group], TrainerState(0, 0, 0))
    return group.completions


def scores(completions):
    return [list(each.scores.values())[:4] for each in completions]


def test_only_what_follows_the_reasoning_counts(scorer):
    texts = [
        "<think> 17 </think> 18",
        r"<think> \boxed{18} </think> It is 17",
        r"<think> maybe \boxed{18}",
        "18",
    ]
    assert scores(scored(scorer, "qwen3", texts)) == [[1, 1, 0, 1], [0, 0, 0, 1], [0, 0, 0, 0], [1, 1, 0, 0]]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("qwen3_thinking_2507", QUESTION),
        ("glm5", QUESTION),
        ("qwen2_5", [*QUESTION, {"role": "assistant", "content": "<think>" + " Well, then." * 9}]),
        ("qwen2_5", "Use <think> </think> tags. User: 9+9? Assistant: <think>"),
    ],
)
def test_reasoning_that_the_prompt_opened_counts_for_nothing(scorer, name, content):
    completions = scored(scorer, name, [r"17</think>\boxed{18}", r"\boxed{18}", "18"], content)
    assert scores(completions) == [[0, 1, 1, 1], [0, 0, 0, 0], [0, 0, 0, 0]]
    assert completions[2].text == "18"


@pytest.mark.parametrize(
    "name", ["gptoss", "gemma4_v10", "mistral_large_4", "inkling", "muse_spark", "muse_glimmer", "cohere2"]
)
def test_each_familys_own_way_to_write_reasoning_is_read(name):
    tokenizer, thought = templates.tokenizer(name), "Zq17"
    said = {"role": "assistant", "content": "18", "thinking": thought, "reasoning_content": thought}
    whole = tokenizer.apply_chat_template([*QUESTION, said], tokenize=False, enable_thinking=True)
    asked = tokenizer.apply_chat_template(
        QUESTION, tokenize=False, add_generation_prompt=True, enable_thinking=True
    )
    assert whole.startswith(asked)
    token_ids, ends = tokenizer.encode(whole.removeprefix(asked)), templates.end_token_ids(name)
    end = next(index for index, token in enumerate(token_ids) if token in ends)
    text = Detokenizer(tokenizer, ends).text([], token_ids[: end + 1])
    assert final_answer(text) == "18"
    if name != "cohere2":  # which only wraps its answer
        assert final_answer(text[: text.index(thought) + len(thought)]) == ""


def test_a_stop_string_that_starts_something_else_is_not_graded(scorer):
    completions = scored(scorer, "qwen2_5", [" 18\nQ2:", r" \boxed{18}"], "Q1: 9+9? A:")
    assert scores(completions) == [[1, 1, 0, 0], [0, 1, 1, 0]]
    assert completions[0].extras["seen"] == " 18\nQ2:"


def test_an_episode_is_graded_on_its_last_answer(scorer):
    tokenizer, call = templates.tokenizer("qwen3"), {"function": {"name": "f", "arguments": {"x": 18}}}
    between = (
        "\n<|im_start|>user\n<tool_response>\\boxed{18}</tool_response><|im_end|>\n<|im_start|>assistant\n"
    )

    def episode(opening, last, **message):
        token_ids, sampled = [], []
        for index, text in enumerate(["Go", "18<|im_end|>", between + opening, last]):
            part = tokenizer.encode(text)
            sampled += range(len(token_ids), len(token_ids) + len(part)) if index % 2 else []
            token_ids += part
        messages = [{"role": "assistant", "content": "", **message}]
        return Completion(token_ids, sampled=sampled, episode=EpisodeRecord(QUESTION, messages))

    completions = [
        episode("", "<think>17</think>18<|im_end|>"),
        episode("", "I can't tell.<|im_end|>"),
        episode("<think>\n", "18"),
        episode("", "<tool_call>f 18 </tool_call><|im_end|>", tool_calls=[call]),
    ]
    prompt = Prompt(0, "row", QUESTION, {"answer": "18"}, [], 99)
    group = make_group(0, prompt, completions, Detokenizer(tokenizer, templates.end_token_ids("qwen3")))
    scorer.score([group], TrainerState(0, 0, 0))
    assert scores(group.completions) == [[1, 1, 0, 1], [0] * 4, [0] * 4, [0] * 4]
    assert group.completions[1].text == tokenizer.decode(
        group.completions[1].token_ids, skip_special_tokens=True
    )


def test_messages_are_parsed_as_trl_parses_them(scorer):
    from trl.chat_template_utils import add_response_schema, parse_response

    tokenizer = add_response_schema(templates.new_tokenizer("qwen3"))
    texts = [
        "<think>\n17\n</think>\n\n18<|im_end|>",
        'So<tool_call>\n{"name": "f", "arguments": {"x": 1}}\n</tool_call><|im_end|>',
        "<tool_call>\n{oh</tool_call><|im_end|>",
        "<think>cut",
    ]
    completions = scored(scorer, "qwen3", texts, tokenizer=tokenizer)
    prefix = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True)["input_ids"]
    expected = [[parse_response(tokenizer, each.token_ids.tolist(), prefix=prefix)] for each in completions]
    assert [each.extras["seen"] for each in completions] == expected
    assert expected[0][0]["reasoning_content"] == "17" and expected[1][0]["tool_calls"]
