"""Pictures from tools, environments and clients, against the models' own processors. The sampler reads a script."""

import base64
import json
import socket
import threading
from contextlib import ExitStack
from dataclasses import replace

import openai
import pytest

from syncline.config.load import load_config
from syncline.data.prompts import Prompts
from syncline.data.rows import load_rows
from syncline.data.tokens.detokenizer import Detokenizer
from syncline.driver.lookahead import NAME, dump_lookahead, read_lookahead
from syncline.episodes.endpoint.server import MOST_BODY_BYTES
from syncline.episodes.toolbox import Toolbox
from syncline.errors import InputError
from syncline.messages import image_parts
from syncline.pictures import Picture
from tests import templates, vision
from tests.data.test_picture_tokens import chat_of, says, stock_ids
from tests.episodes import picture_kit as kit
from tests.episodes.agents.kit import user
from tests.episodes.agents.test_endpoint import Stage
from tests.episodes.test_episodes import END, Theatre, call

# It writes a tool's content as it would a text.
TEXT_RESULTS = templates.source("qwen3_vl").replace(
    "{{- '\\n<tool_response>\\n' }}", "{{- '\\n<tool_response>\\n' + message.content[:0] }}"
)
GEMMA_CALL = "<|tool_call>call:{}<tool_call|><|tool_response>"
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")


class Gallery(Theatre):
    def __init__(self, chat, toolbox, row, room):
        self.tokenizer, self.toolbox, self.unanswered = chat.tokenizer, toolbox, {}
        self.reader, rows = Detokenizer(chat.tokenizer, chat.end_token_ids), load_rows([row], {}, "dataset")
        prompts = Prompts(rows, chat.tokenizer, 8000, room, None, chat.encoder.processor)
        self.prompt = toolbox.offer(prompts, chat.end_token_ids)[0]


@pytest.fixture
def theatre(vision_model):
    with ExitStack() as stack:

        def make(tools=None, factory=None, folder=None, template=None, room=3000, **row):
            toolbox = stack.enter_context(Toolbox(load_config({"model": "m"}), tools, factory))
            chat = chat_of(folder or vision_model("qwen3_vl"), template=template)
            return Gallery(chat, toolbox, {"prompt": [user("Go.")], **row}, room)

        yield make


def pixels(pictures):
    return [each.picture.image().tobytes() for each in pictures]


def drawn(*seeds):
    return [kit.drawn(seed).tobytes() for seed in seeds]


@pytest.mark.parametrize(("family", "name"), [("qwen3_vl",) * 2, ("gemma4",) * 2, ("gemma4", "gemma4_v10")])
def test_tools_pictures_have_the_processors_tokens_and_are_not_learnt(theatre, vision_model, family, name):
    lines = [f"{call('look', seed=1)}\n{call('give', what='parts')}{END}", "Done." + END]
    if family == "gemma4":
        lines = [*map(GEMMA_CALL.format, ["look{seed:1}", 'give{what:<|"|>parts<|"|>}']), "Done.<turn|>"]
    source = templates.source(name)
    it = theatre([kit.look, kit.give], folder=vision_model(family), template=source, image=kit.drawn(0))
    group = it.play(*lines)
    (episode,), record = group.completions, group.completions[0].episode
    token_ids, tools = episode.token_ids.tolist(), record.template_arguments["tools"]
    text = it.tokenizer.apply_chat_template(record.prompt + record.messages, tools=tools, tokenize=False)
    images = [[kit.drawn(seed) for seed in range(4)]]
    stock = vision.processor(vision_model(family))(text=[text], images=images, add_special_tokens=False)
    assert token_ids == [*stock["input_ids"][0]][-1 - len(token_ids) : -1]
    # It drops a result's.
    assert any(each["role"] == "user" for each in record.messages) == (name == "gemma4")
    assert [pixels(it.requests[turn].pictures) for turn in (0, -1)] == [drawn(0), drawn(0, 1, 2, 3)]
    assert pixels(group.prompt.pictures) == drawn(0) and episode.pictures == it.requests[-1].pictures
    assert it.tokenizer.decode(episode.of_sampled(episode.token_ids)) == "".join(lines)
    assert "Two:" in episode.text and it.tokenizer.decode([episode.pictures[0].token_id]) not in episode.text


def test_a_picture_that_overruns_the_room_is_left_out_whole(theatre):
    line = call("look", seed=1) + END
    it = theatre([kit.look])
    tokens = it.play(line, "Done." + END).completions[0].token_ids.tolist()
    room = tokens.index(it.requests[-1].pictures[0].token_id) + 2
    it.prompt = replace(it.prompt, max_new_tokens=room)
    (episode,) = (group := it.play(line)).completions
    assert it.tokenizer.decode(episode.token_ids) == line
    assert (episode.finish_reason, episode.shown(group.prompt)) == ("length", ())


def test_what_is_no_good_as_a_picture_is_an_error_that_the_model_reads(theatre, caplog):
    results = {
        "text": "None found.",
        "data": "[{'type': 'image', 'url': 'a.png'}]",
        "torn": "give returned a picture that can't be read",
        "path": "a picture of the type str. Give a PIL image",
        "huge": "has over 80,000,000 pixels",
        "many": "more than 64 pictures",
        "thin": "give returned a picture that can't be shown.",
    }
    it = theatre([kit.give])
    found = it.results(*(call("give", what=what) for what in [*results, "thin"]))
    assert all(expected in text for expected, text in zip(results.values(), found, strict=False)), found
    assert found[0] == results["text"] and not it.requests[-1].pictures
    assert caplog.text.count("is refused by the model's processor") == 1


def test_a_model_for_text_refuses_a_tools_picture_at_the_start_if_its_hint_tells(theatre, tiny_model, caplog):
    blind = {"folder": tiny_model(), "template": templates.source("qwen2_5")}
    with pytest.raises(InputError, match=r'the tool "look" returns a picture, but .* has no vision tower'):
        theatre([kit.look], **blind)
    assert "can't be shown" in theatre([kit.give], **blind).results(call("give", what="parts"))[0]
    assert "has no vision tower" in caplog.text


def test_pictures_that_the_template_would_drop_from_a_result_follow_it_as_the_users(theatre):
    it = theatre([kit.look, kit.give], template=TEXT_RESULTS)
    (episode,) = it.play(call("look", seed=1) + call("give", what="parts") + END, "Done." + END).completions
    _, first, second, shown, _ = episode.episode.messages
    assert "next message" in first["content"] and second["content"].startswith("Two:")
    assert shown["role"] == "user" and len(image_parts([shown])) == 3
    assert pixels(episode.pictures) == drawn(1, 2, 3)


@pytest.mark.parametrize("alike", [True, False])
def test_an_environments_pictures_in_a_group_and_in_a_checkpoint(theatre, vision_model, tmp_path, alike):
    folder = vision_model("idefics3")
    it = theatre(factory=kit.Gallery, folder=folder, image=kit.drawn(7), alike=alike)
    group = it.play(" A<end_of_utterance>", " B<end_of_utterance>", size=2)
    for each in group.completions:
        whole, (_, reply, _) = each.after(group.prompt) + each.token_ids.tolist(), each.episode.messages
        messages = [*each.episode.prompt, says("assistant", "A"), reply, says("assistant", "B")]
        assert whole == stock_ids(folder, messages)[:-1]
        assert pixels(each.pictures)[::2] == drawn(7, 0) and each.episode.environment["width"] == 24
    one, other = group.completions
    assert one.after(group.prompt) == other.after(group.prompt)
    assert (one.prompt_ids is None, len(group.prompt.pictures)) == ((True, 2) if alike else (False, 1))
    assert (one.pictures == other.pictures) == alike

    (tmp_path / NAME).write_bytes(stored := dump_lookahead([group, replace(group, draw=1)])[NAME])
    assert [len(json.loads(line).get("picture_files", ())) for line in stored.splitlines()] == [3 - alike, 0]
    found = read_lookahead(tmp_path, [it.prompt], ())[1]
    assert found.prompt == group.prompt
    assert [(c.pictures, c.episode) for c in found.completions] == [
        (c.pictures, c.episode) for c in (one, other)
    ]
    changed = replace(it.prompt, content=[says("user", vision.picture(1), "Go.")])
    assert read_lookahead(tmp_path, [changed], ()) == {}


def url(seed):
    return "data:image/png;base64," + base64.b64encode(kit.png(kit.drawn(seed))).decode()


def image_url(given):
    return {"type": "image_url", "image_url": {"url": given, "detail": "auto"}}


def text(said):
    return {"type": "text", "text": said}


@pytest.fixture
def stage(vision_model):
    with ExitStack() as stack:

        def make(folder=None, template=None):
            chat = chat_of(folder or vision_model("qwen3_vl"), template=template)
            return Stage(stack, chat.tokenizer, chat.end_token_ids, 1000, chat.encoder.processor)

        yield make


LOOK = {"name": "look", "parameters": {"type": "object", "properties": {"seed": {"type": "integer"}}}}


@pytest.mark.parametrize("template", [None, TEXT_RESULTS], ids=["shown", "moved"])
@pytest.mark.parametrize("api", ["chat", "responses"])
def test_a_clients_pictures_make_one_sequence_and_are_decoded_once(
    stage, vision_model, monkeypatch, api, template
):
    it, threads, decode = stage(template=template), [], Picture.of
    monkeypatch.setattr(
        Picture, "of", lambda data: threads.append(threading.current_thread().name) or decode(data)
    )
    it.script.lines(call("look", seed=2) + END, "Noise." + END, "Yes." + END)
    if api == "chat":
        messages, tools = [user([image_url(url(1)), text("What?")])], [{"type": "function", "function": LOOK}]
        messages.append(said := it.chat(messages, tools=tools).choices[0].message)
        content = [text("Here:"), image_url(url(2))]
        messages.append({"role": "tool", "tool_call_id": said.tool_calls[0].id, "content": content})
        messages += [it.chat(messages, tools=tools).choices[0].message, user([image_url(url(1))])]
        it.chat(messages, tools=tools)
    else:
        first, second = ({"type": "input_image", "image_url": url(seed), "detail": "auto"} for seed in (1, 2))
        items, options = [user([first, {"type": "input_text", "text": "What?"}])], {"model": "any"}
        options["tools"] = [{"type": "function", **LOOK}]
        items += it.client.responses.create(input=items, **options).output
        output = [{"type": "input_text", "text": "Here:"}, second]
        items.append({"type": "function_call_output", "call_id": items[-1].call_id, "output": output})
        items += [*it.client.responses.create(input=items, **options).output, user([first])]
        it.client.responses.create(input=items, **options)
    episode, record = it.episode(), it.episode().episode
    assert not episode.earlier and pixels(episode.pictures) == drawn(1, 2, 1)
    assert [each.pictures for each in it.script.requests] == [episode.pictures[:count] for count in (1, 2, 3)]
    assert [each["role"] for each in record.messages].count("user") == 1 + bool(template)
    messages = record.prompt + record.messages
    assert it.whole() == stock_ids(vision_model("qwen3_vl"), messages, **record.template_arguments)[:-1]
    assert len(threads) == 2 and "syncline_endpoint" not in threads


def test_the_same_words_about_another_picture_are_another_conversation(stage):
    it = stage()
    reply = it.chat([user([image_url(url(1))])]).choices[0].message
    it.chat([user([image_url(url(2))])])
    it.chat([user([image_url(url(3))]), reply, user("More.")])
    it.chat([user([image_url(url(1))]), reply, user("More.")])
    assert [pixels(each.pictures) for each in it.episode().sequences] == [drawn(2), drawn(3), drawn(1)]
    first, second, third, fourth = it.script.requests
    assert first.prompt_ids == second.prompt_ids and third.prompt_ids == fourth.prompt_ids
    assert fourth.session == first.session


def test_no_other_url_is_fetched_or_opened_and_a_bad_picture_is_refused(stage, tmp_path):
    it = stage()
    (path := tmp_path / "a.png").write_bytes(kit.png(kit.drawn(1)))
    huge = kit.png(kit.Image.new("1", (9000, 9000)))
    with socket.create_server(("127.0.0.1", 0)) as server:
        http = f"http://127.0.0.1:{server.getsockname()[1]}/a.png"
        faults = [
            *((image_url(each), "fetches nothing") for each in (http, path.as_uri(), str(path))),
            *(({"type": "image", key: str(path)}, "fetches nothing") for key in ("image", "path", "url")),
            ({"type": "image"}, "fetches nothing"),
            (image_url("data:image/png;base64,é"), "not valid base64"),
            (image_url("data:image/png;base64,AAAA"), "is not a JPEG"),
            (image_url(url(1)[:222]), "can't be read"),
            (image_url("data:image/png;base64," + base64.b64encode(huge).decode()), "80,000,000 pixels"),
        ]
        for part, fault in faults:
            with pytest.raises(openai.BadRequestError, match=f"picture 2 .*{fault}"):
                it.chat([user([image_url(url(1)), part])])
        with pytest.raises(openai.BadRequestError):
            it.chat([user("Hi") | {"images": [str(path)]}])
        with pytest.raises(openai.BadRequestError, match="stores no files"):
            it.chat([user([{"type": "input_image", "file_id": "file-1"}])])
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
    assert "over 256 pictures" in it.post({"messages": [user([image_url(url(1))] * 257)]}).text
    with pytest.raises(openai.BadRequestError, match="placeholder of a picture"):
        it.client.completions.create(model="any", prompt="<|image_pad|>")
    assert not it.script.requests


def test_only_pictures_may_take_a_body_past_its_limit(stage):
    it, padding = stage(), "A" * MOST_BODY_BYTES
    padded = base64.b64encode(kit.png(kit.drawn(1)) + bytes(MOST_BODY_BYTES)).decode()
    assert it.post({"messages": [user([image_url(f"data:image/png;base64,{padded}")])]}).status_code == 200
    assert it.post({"messages": [user([image_url(url(1)), text(padding)])]}).status_code == 413
