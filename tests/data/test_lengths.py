"""Special tokens stand once, and no row is cut: a long one is split, or skipped, and counted."""

import json
import random

import pytest
import transformers
from tokenizers import AddedToken, Tokenizer, processors

from syncline.data.mixture import Mixture
from syncline.data.offline_examples import Demonstrations, Preferences, Rankings
from syncline.data.prompts import Prompts
from syncline.data.stream import PromptStream
from syncline.data.tokens.encoder import Encoder, Rendered
from syncline.errors import InputError
from tests import templates
from tests.data.talks import answer, ids_of, learnt, read, say, seen, user

END = "<|im_end|>"


def changed(name, change):
    tokenizer = templates.new_tokenizer(name, "pieces")
    backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
    change(backend)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=tokenizer.chat_template, **tokenizer.special_tokens_map
    )


def adding_eos(backend):
    tokens = [(text, backend.token_to_id(text)) for text in ("<s>", "</s>")]
    backend.post_processor = processors.TemplateProcessing(single="<s> $A </s>", special_tokens=tokens)


def storing_lengths(backend):
    backend.enable_truncation(2)
    backend.enable_padding(length=40)


def with_a_single_word_eos(backend):
    backend.add_special_tokens([AddedToken("</s>", single_word=True, special=True)])


@pytest.mark.parametrize("change", [id, adding_eos, storing_lengths, with_a_single_word_eos])
def test_a_text_has_one_bos_and_one_eos(change):
    tokenizer = changed("mistral", change)

    def tokens(reader, row):
        found = read("mistral", row, kind="pieces", tokenizer=tokenizer, **reader)[0]
        token_ids = found.token_ids if reader.get("reader") is Prompts else ids_of(found.sequences[0])
        return " ".join(tokenizer.convert_ids_to_tokens(token_ids)).replace("\u2581", "")

    for text in ["it is", "<s>it is", "<s><s>it is</s>", "it is</s>\n", "\n<s>it is</s></s> "]:
        assert tokens({}, {"text": text}) == "<s> it is </s>"
    for prompt, end in [("it", ""), ("<s>it", "</s>\n")]:
        assert tokens({"reader": Prompts}, {"prompt": prompt}) == "<s> it"
        assert tokens({}, {"prompt": prompt, "completion": " is" + end}) == "<s> it is </s>"
        pair = {"prompt": prompt, "chosen": " is" + end, "rejected": " of"}
        assert tokens({"reader": Preferences}, pair) == "<s> it is </s>"
        assert tokens({"reader": Rankings}, pair).split()[:3] == ["<s>", "it", "is"]
    talk = read("mistral", {"messages": [user("it"), answer("is")] * 2}, kind="pieces", tokenizer=tokenizer)
    assert learnt(talk) == ["is</s> is</s>"] and seen(talk)[0].count("<s>") == 1


def test_a_templated_text_keeps_its_own_end_token():
    assert learnt(read("phi3", {"text": "<|user|>a<|end|>\n"})) == ["a<|end|>"]


def test_markers_that_strip_spaces_are_not_learnt_with_them():
    def stripping(backend):
        markers = ("<|user|>", "<|assistant|>", "<|end|>")
        backend.add_special_tokens(
            [AddedToken(text, lstrip=True, rstrip=True, special=True) for text in markers]
        )

    tokenizer, talk = changed("phi3", stripping), [user("a "), answer(" it "), user("b"), answer("\nis")]
    assert json.loads(tokenizer.backend_tokenizer.to_str())["added_tokens"][1]["rstrip"]
    data = read("phi3", {"messages": talk}, kind="pieces", tokenizer=tokenizer)
    assert ids_of(data[0].sequences[0]) == tokenizer.apply_chat_template(talk, return_dict=False)[:-1]
    assert learnt(data) == ["it<|end|>is<|end|>"]


@pytest.mark.parametrize("kind", templates.KINDS)
def test_a_long_text_is_all_learnt_in_windows(kind):
    text = "".join(random.Random(0).choices("0123456789", k=1000))
    data = read("mistral", {"text": text}, {"text": "a"}, kind=kind, max_length=256)
    tokenizer, windows = data.tokenizer, data[0].sequences
    whole = [*tokenizer.encode(text), tokenizer.eos_token_id]
    assert [token for window in windows for token in window.scored_ids] == whole[1:]
    assert [len(ids_of(window)) for window in windows[:-1]] == [256] * 3
    bos = [tokenizer.bos_token_id] * (kind == "pieces")
    assert windows[1].prompt_ids == [*bos, whole[255]]
    assert (data[0].is_split, data[1].is_split) == (True, False)


@pytest.mark.parametrize("kind", templates.KINDS)
@pytest.mark.parametrize("words", [["the ", "user", "\n\n", "  ", "é", "</s>"], ["the", "assistant", "</s>"]])
def test_a_long_text_is_tokenised_in_chunks_to_the_same_ids(kind, words, monkeypatch):
    monkeypatch.setattr("syncline.data.tokens.encoder._CHUNK", 300)
    tokenizer, text = templates.tokenizer("mistral", kind), "".join(random.Random(0).choices(words, k=1500))
    whole = tokenizer.encode(text, add_special_tokens=False)
    assert Encoder(tokenizer).tokens(Rendered(text)) == whole
    start = Encoder(tokenizer).tokens(Rendered(text), limit=10)
    assert 10 < len(start) < 400 and start == whole[: len(start)]


@pytest.mark.parametrize("name", ["qwen2_5", "qwen2_5_training", "gemma"])
def test_a_long_conversation_is_split_at_turns(name):
    talk = [say("system", "S"), *(each for n in range(12) for each in (user(f"q{n}"), answer(f"a{n}")))]
    data = read(name, {"messages": talk}, max_length=80)
    end = "<end_of_turn>" if name == "gemma" else END
    assert "".join(learnt(data)) == "".join(f"a{n}{end}" for n in range(12))
    assert data[0].is_split and all(len(ids_of(each)) <= 80 for each in data[0].sequences)
    for text in seen(data):
        numbers = [n for n in range(12) if f"q{n}{end}" in text]
        part = [talk[0], *talk[1 + 2 * numbers[0] : 3 + 2 * numbers[-1]]]
        assert [text] == seen(read(name, {"messages": part})) and len(numbers) > 1


def test_a_conversation_ends_before_an_answer_that_fits_nowhere():
    short, long = [user("a"), answer("b")], [user("c"), answer("x" * 99)]
    rows = [
        {"messages": [*short, *long, *short]},
        {"messages": long + short},
        {"prompt": "a", "completion": "x" * 99},
    ]
    data = read("llama3", *rows, max_length=60)
    assert learnt(data) == ["b<|eot_id|>"] and data[0].is_split
    assert data[1] is None and data[2] is None


@pytest.mark.parametrize("prompt", ["p", [user("p")]])
def test_a_pair_that_does_not_fit_is_skipped(prompt):
    rows = [{"prompt": prompt, "chosen": "a", "rejected": text} for text in ("b", "b" * 99)]
    data = read("cohere", *rows, reader=Preferences, max_length=60)
    assert learnt(data) == [f"{said}<|END_OF_TURN_TOKEN|>" for said in "ab"] and data[1] is None


@pytest.mark.parametrize("reader", [Prompts, Demonstrations, Preferences])
def test_only_the_start_of_a_text_that_is_far_too_long_is_tokenised(reader, monkeypatch):
    rows = [
        {"prompt": text, "completion": "a", "chosen": "a", "rejected": "b"} for text in ("q", "word " * 9999)
    ]
    data, lengths, encode = read("qwen2_5", *rows, reader=reader, max_length=9), [], Encoder.encode
    monkeypatch.setattr("syncline.data.tokens.encoder._CHUNK", 500)
    monkeypatch.setattr(Encoder, "encode", lambda *args: lengths.append(len(args[1].text)) or encode(*args))
    assert data[1] is None and sum(lengths) < 5000


def test_each_reason_to_skip_or_split_is_said_once_and_counted_across_a_resume(caplog):
    rows = [
        {"text": "a", "label": False},
        {"text": "x" * 30},
        {"prompt": "x" * 30, "completion": "a"},
        {"text": "a"},
    ]
    data = read("llama3", *rows, max_length=9)
    first, second = (PromptStream(Mixture([data]), shuffle=False, seed=0, epochs=2) for _ in range(2))
    first.take(3)
    assert ['"label": false' in text for text in caplog.messages] == [True, False, False]
    assert ["max_length" in text for text in caplog.messages] == [False, True, True]
    second.restore(first.state())
    second.take(9)
    assert (second.skipped, second.split) == (4, 2)
    second.restore({"position": 1, "skipped": 1})  # as the first release wrote it
    assert second.split == 0


def test_rows_of_which_most_or_all_are_skipped(caplog):
    with pytest.raises(InputError, match='every row of dataset says not to learn it, with "label": false'):
        read("llama3", {"text": "a", "label": False})
    data = read("llama3", {"text": "x" * 30}, *[{"prompt": "x" * 30, "completion": "a"}] * 12, max_length=9)
    with pytest.raises(
        InputError, match="most rows of dataset would be skipped: 12 of 13 .*data.max_length=9"
    ):
        data.check_most_fit()
    PromptStream(Mixture([data]), shuffle=False, seed=0, epochs=1).take(2)
    assert "most rows are skipped, 10 of the 11 drawn so far" in caplog.text
