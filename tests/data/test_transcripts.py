from types import SimpleNamespace

import pytest
import torch
import transformers

from syncline.config.inputs import ModelConfig
from syncline.data.tokens.chat import Chat
from syncline.data.tokens.encoder import Encoder
from syncline.data.transcripts import Transcriber
from syncline.errors import InputError
from syncline.models.classifier import Classifier
from syncline.runtime.reward_model import RewardModelClient
from syncline.samples import Completion, EpisodeRecord, Group, Prompt
from tests import templates

QUESTION = [{"role": "user", "content": "3+4?"}]


def read(tokenizer, content, *, continues=False, max_length=9999, closes=True, **completion):
    prompt = Prompt(0, "row", content, {}, [], 1, continues)
    return Transcriber("judge", tokenizer, max_length, closes).tokens(prompt, Completion(**completion))[0]


def said(text):
    return [*QUESTION, {"role": "assistant", "content": text}]


@pytest.mark.parametrize("name", ["deepseek_r1_distill", "qwen3", "qwen2_5", "glm5", "gemma4_v10", "gptoss"])
@pytest.mark.parametrize("turn", ["<think>\nZq1\n</think>\n\nZq2", "<think>\nZq1 Zq2"])
def test_reasoning_is_read_once_whatever_the_template_cuts(name, turn):
    tokenizer = templates.tokenizer(name)
    token_ids = read(tokenizer, QUESTION, text=turn.removeprefix("<think>\n"), last_turn=turn)
    text = tokenizer.decode(token_ids)
    assert text.count("Zq1") == text.count("Zq2") == 1
    assert token_ids == Chat(Encoder(tokenizer), frozenset(), {}).finished(said(turn))  # as in training


def test_an_empty_answer_is_scored_though_the_template_refuses_one():
    tokenizer = templates.tokenizer("mistral_large_4")
    assert read(tokenizer, QUESTION, text="") == tokenizer.apply_chat_template(said(" "))["input_ids"]


def test_a_continued_message_is_one_turn():
    tokenizer = templates.tokenizer("llama3")
    expected = tokenizer.apply_chat_template(said("It is 7."))["input_ids"]
    assert read(tokenizer, said("It is"), continues=True, text=" 7.") == expected
    episode = EpisodeRecord(QUESTION, said("It is 7.")[1:])
    assert read(tokenizer, said("It is"), continues=True, episode=episode) == expected


@pytest.mark.parametrize("closes", [True, False])
@pytest.mark.parametrize("text", [" 7", " 7</s>"])
@pytest.mark.parametrize("prompt", ["3+4 is", "<s> 3+4 is"])
def test_plain_text_has_one_start_token_and_one_end_token(prompt, text, closes):
    tokenizer = templates.tokenizer("mistral", "pieces")
    token_ids = read(tokenizer, prompt, closes=closes, text=text)
    assert tokenizer.decode(token_ids) == f"<s> 3+4 is{text}" + "</s>" * closes
    assert (token_ids.count(tokenizer.bos_token_id), token_ids.count(tokenizer.eos_token_id)) == (1, closes)


def test_a_cut_keeps_the_start_token_that_a_template_wrote():
    tokenizer = templates.tokenizer("llama3")
    whole = tokenizer.apply_chat_template(said("7"))["input_ids"]
    assert read(tokenizer, QUESTION, max_length=6, text="7") == [tokenizer.bos_token_id, *whole[-5:]]


def test_with_no_template_an_episodes_reasoning_and_calls_are_read():
    tokenizer = templates.new_tokenizer("qwen3")
    tokenizer.chat_template = None
    call = {"function": {"name": "f", "arguments": {}}}
    turn = {"role": "assistant", "content": "So", "reasoning_content": "Hm", "tool_calls": [call]}
    token_ids = read(tokenizer, QUESTION, episode=EpisodeRecord(QUESTION, [turn]))
    assert tokenizer.decode(token_ids) == '3+4?\n<think>\nHm\n</think>\n\nSo\n{"name": "f", "arguments": {}}'


@pytest.mark.parametrize("name", ["smollm2", "gemma3", "llama3_1", "mistral"])
def test_calls_that_its_template_drops_or_refuses_are_read_as_text(name):
    tokenizer = templates.tokenizer(name)
    calls = [{"function": {"name": each, "arguments": {}}} for each in "fg"]
    results = [{"role": "tool", "content": each} for each in "34"]
    episode = EpisodeRecord(
        QUESTION, [{"role": "assistant", "content": "", "tool_calls": calls}, *results, said("7")[1]]
    )
    as_text = said('{"name": "f", "arguments": {}}\n{"name": "g", "arguments": {}}')
    as_text += [{"role": "user", "content": "3\n4"}, said("7")[1]]
    assert read(tokenizer, QUESTION, episode=episode) == tokenizer.apply_chat_template(as_text)["input_ids"]


@pytest.mark.parametrize("asked", [QUESTION, "An agent's row may be text."])
def test_a_template_of_one_turn_is_refused_for_episodes(asked):
    tokenizer = templates.new_tokenizer(
        "qwen3", template="{{ messages[0].content }} {{ messages[-1].content }}"
    )
    transcriber, prompt = Transcriber("judge", tokenizer, 99, False), Prompt(0, "row", asked, {}, [], 1)
    transcriber.check(prompt, has_replies=False)
    with pytest.raises(InputError, match='"judge" on row: its chat template leaves out'):
        transcriber.check(prompt, has_replies=True)


def test_an_answer_that_its_template_refuses_fails_alone():
    template = "{{ messages }}{{ raise_exception('no') if 'bad' in messages[-1].content }}"
    transcriber = Transcriber("judge", templates.new_tokenizer("qwen3", template=template), 999, False)
    classifier = SimpleNamespace(pad_token_id=0)
    topology = SimpleNamespace(whole_replicas=1, roles={}, classifiers={"judge": classifier})
    model = RewardModelClient(
        None, SimpleNamespace(topology=topology, transcribers={"judge": transcriber}), "judge"
    )
    model.scores = lambda groups: [5.0 for group in groups for _ in group]
    prompt = Prompt(0, "row", QUESTION, {}, [], 1)
    outcomes = model(
        [Group(0, prompt, [Completion(text=t) for t in texts]) for texts in (["bad"], ["bad", "7"])]
    )
    assert [str(outcome.scores) for outcome in outcomes] == ["[nan]", "[nan, 5.0]"]
    assert "can't read an answer" in outcomes[1].fault_at(0)


@pytest.mark.parametrize(
    ("family", "pad"), [("bert", 3), ("data2vec-text", 1), ("xlm-roberta-xl", 3), ("ibert", 1), ("mpnet", 1)]
)
def test_a_classifier_takes_its_max_length_and_no_more(family, pad):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.AutoConfig.for_model(
        family, vocab_size=9, max_position_embeddings=16, pad_token_id=pad, **sizes
    )
    length = Classifier("here", ModelConfig(path="here"), None, config, 0, None).max_length(
        SimpleNamespace(model_max_length=512)
    )
    model = transformers.AutoModelForSequenceClassification.from_config(config)
    model(torch.full((1, length), 7))
    with pytest.raises((IndexError, RuntimeError)):
        model(torch.full((1, length + 1), 7))
