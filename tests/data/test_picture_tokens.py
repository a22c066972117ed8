"""Messages with pictures as token ids, against the models' own processors."""

import json
import shutil
from functools import cache

import pytest

from syncline.config.inputs import ModelConfig
from syncline.data.table import RowError
from syncline.data.tokens.answers import answers_of
from syncline.data.tokens.chat import Chat
from syncline.data.tokens.encoder import Encoder
from syncline.messages import image_parts, parts_of, with_image_parts
from syncline.models.end_tokens import closing_token_ids
from syncline.models.finding import find_model
from syncline.models.processor import Processor
from tests import templates, vision

A, B, C = (vision.picture(seed) for seed in (1, 5, 7))


def says(role, *parts):
    if len(parts) == 1 and isinstance(parts[0], str):
        return {"role": role, "content": parts[0]}
    kinds = ("text" if isinstance(part, str) else "image" for part in parts)
    return {"role": role, "content": [{"type": k, k: part} for k, part in zip(kinds, parts, strict=True)]}


@cache
def chat_of(folder, max_length=10**6, template=None):
    spec = find_model(ModelConfig(path=str(folder), chat_template=template))
    tokenizer = spec.load_tokenizer()
    return Chat(Encoder(tokenizer, Processor(spec)), spec.end_token_ids(tokenizer), {}, max_length)


def stock_ids(folder, messages, **options):
    own = vision.processor(folder)
    messages = with_image_parts(messages, lambda part: part | {"image": part["image"].image()})
    if "is string" not in own.tokenizer.chat_template:  # it takes only parts
        messages = [each | {"content": parts_of(each["content"])} for each in messages]
    options |= {"chat_template": own.tokenizer.chat_template, "tokenize": True, "return_dict": False}
    return list(map(int, own.apply_chat_template(messages, **options)[0]))


@pytest.mark.parametrize("family", ["idefics3", "qwen3_vl", "qwen3_5", "gemma3", "gemma4", "llava"])
def test_ids_are_the_stock_processors(vision_model, family):
    folder = vision_model(family)
    chat = chat_of(folder)
    asked = [
        says("user", A, "What is it?"),
        says("assistant", "Noise."),
        says("user", "And ", B, C, " these?"),
    ]
    for messages in (asked, asked[:1], [says("user", B)], [says("user", "No picture.")]):
        token_ids = chat.prompt(messages)
        assert token_ids == stock_ids(folder, messages, add_generation_prompt=True)
        assert [each.picture for each in chat.pictures(messages, token_ids)] == [
            part["image"] for part in image_parts(messages)
        ]
    whole = [says("system", "Be brief."), *asked, says("assistant", "More noise.")]
    assert chat.finished(whole) == stock_ids(folder, whole)


@pytest.mark.parametrize("family", ["idefics3", "gemma3"])
def test_a_placeholder_that_is_only_spelt(vision_model, family):
    chat = chat_of(vision_model(family))
    encoder = chat.encoder
    text = f"Is {encoder.processor.token} or {chat.tokenizer.decode([encoder.picture_id])} a tag?"
    messages = [says("user", A, text)]
    token_ids = chat.prompt(messages)
    (shown,) = chat.pictures(messages, token_ids)
    assert token_ids.count(encoder.picture_id) == shown.tokens and text in chat.tokenizer.decode(token_ids)
    assert encoder.picture_id not in chat.prompt([says("user", text)])
    with pytest.raises(RowError, match="the text spells the placeholder <image"):
        chat.pictures(text, chat.prompt(text))


@pytest.mark.parametrize(
    ("family", "messages", "fault"),
    [
        (
            "gemma3",
            [says("system", "See.", A), says("user", "Hi")],
            'a picture in a message of the role "system"',
        ),
        (
            "qwen3_5",
            [says("system", A), says("user", B, "Hi")],
            'a picture in a message of the role "system"',
        ),
        (
            "idefics3",
            [says("user", "Hi"), says("assistant", A), says("user", "Hm")],
            "assistant's has a picture",
        ),
    ],
)
def test_a_picture_that_would_be_lost_is_refused(vision_model, family, messages, fault):
    with pytest.raises(RowError, match=fault):
        chat_of(vision_model(family)).prompt(messages)


def test_a_template_or_a_model_for_text_refuses_pictures(vision_model, tiny_model):
    messages = [says("user", A, "Hi")]
    with pytest.raises(RowError, match='leaves out a picture in a message of the role "user"'):
        chat_of(vision_model(), template=templates.source("qwen2_5")).prompt(messages)
    with pytest.raises(RowError, match=r"picture 1 can't be shown to .*, as it has no vision tower"):
        chat_of(tiny_model(), template=templates.source("smolvlm")).prompt(messages)


def test_a_template_that_needs_parts_shows_where_a_turn_ends():
    tokenizer = templates.tokenizer("llava_next")
    assert closing_token_ids(tokenizer) == {tokenizer.convert_tokens_to_ids("</s>")}


def test_a_split_conversation_gives_each_sequence_its_own_pictures(vision_model):
    folder = vision_model("qwen3_vl")
    turns = [[says("user", each, "What?"), says("assistant", "Noise.")] for each in (A, B, C)]
    room = max(len(stock_ids(folder, each)) for each in turns)
    sequences, is_split = answers_of(
        chat_of(folder, room), [*turns[0], *turns[1], *turns[2]], is_compared=False
    )
    assert is_split and [[each.picture for each in s.pictures] for s in sequences] == [[A], [B], [C]]
    for sequence, messages in zip(sequences, turns, strict=True):
        assert sequence.prompt_ids == stock_ids(folder, messages[:1], add_generation_prompt=True)


def test_the_processors_template_comes_before_the_tokenizers(vision_model, tmp_path):
    folder = shutil.copytree(vision_model(), tmp_path / "model")
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": templates.source("idefics3")}))
    assert chat_of(folder).tokenizer.chat_template == templates.source("idefics3")
