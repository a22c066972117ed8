"""Pictures in rows: the forms that they come in, where they go, and what is refused."""

import base64
import copy
import io
import json
import shutil
import struct
import zlib
from pathlib import Path

import datasets
import numpy as np
import pandas
import pyarrow.parquet
import pytest
from PIL import Image, ImageOps

from syncline import pictures
from syncline.data.offline_examples import Demonstrations, LabelledAnswers, Preferences, Rankings
from syncline.data.prompts import Prompts
from syncline.data.rows import load_rows
from syncline.errors import InputError
from syncline.pictures import Picture
from tests import vision
from tests.data.test_picture_tokens import A, B, chat_of, says, stock_ids

URL = "data:image/png;base64," + base64.b64encode(A.data).decode()
PLACE, TEXT = {"type": "image"}, {"type": "text", "text": "What?"}
ASKED, BOTH = [says("user", A, "What?")], [says("user", A, B, "What?")]


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


@pytest.fixture
def read(vision_model, tmp_path, monkeypatch):
    """read(rows or a file, kind), in a folder with a.png and b.png."""
    monkeypatch.chdir(tmp_path)
    for name, picture in {"a.png": A, "b.png": B, "bare": A, "\u00e9.png": A}.items():
        Path(name).write_bytes(picture.data)

    def make(source, kind=Prompts, columns=None, model=None, max_length=999, **options):
        chat, rows = (
            chat_of(model or vision_model()),
            load_rows(source, columns or {}, "data.train", **options),
        )
        own = 4 if kind is Prompts else chat.end_token_ids
        return kind(rows, chat.tokenizer, max_length, own, len(chat.tokenizer), chat.encoder.processor)

    return make


def shown(sequence):
    return [each.picture for each in sequence.pictures]


def test_every_form_of_a_row_is_one_prompt(read, vision_model):
    values = [
        "a.png",
        " a.png ",
        "e\u0301.png",
        "bare",
        ".\\A.PNG",
        Path("a.png"),
        Path("a.png").absolute().as_uri(),
        A.data,
        A,
        URL,
    ]
    values += [URL.partition(",")[2], {"bytes": A.data, "path": "gone.png"}, {"bytes": None, "path": "a.png"}]
    parts = [PLACE | {key: "a.png"} for key in ("image", "path", "url")] + [
        {"type": "image_url", "image_url": {"url": URL, "detail": "low"}},
        {"type": "input_image", "image_url": URL},
        {"type": "image", "source": {"type": "base64", "data": URL.partition(",")[2]}},
    ]
    rows = [
        *({"prompt": "What?", "image": value} for value in values),
        *({"prompt": user(part, TEXT)} for part in parts),
        *({"prompt": "What?", "images": value} for value in (["a.png", None], '["a.png"]', "['a.png']")),
        {"prompt": "What?", "Image": A.data, "image_url": "https://example.com/a.png"},
        {"prompt": user(PLACE | {"text": None, "index": 0}, TEXT | {"index": None}), "images": ["a.png"]},
        {"prompt": user(TEXT), "image": "a.png"},
        {"prompt": ASKED, "image": "a.png"},
        {"prompt": "<image>What?", "images": [{"bytes": A.data}]},
        {"conversations": [{"from": "human", "value": "<image>What?"}], "image": "a.png"},
        {"instruction": "<image>What?", "input": "", "images": ["a.png"]},
    ]
    expected = stock_ids(vision_model(), ASKED, add_generation_prompt=True)
    for prompt in map(read(rows).__getitem__, range(len(rows))):
        assert (prompt.content, prompt.token_ids, shown(prompt)) == (ASKED, expected, [A]), rows[prompt.row]


def test_pictures_take_their_places_in_order(read):
    system, both = says("system", "Look."), {"images": ["a.png", "b.png"]}
    cases = [
        ({"prompt": "What?", "system": "Look."} | both, [system, *BOTH]),
        ({"prompt": "Is <image> like <image>?"} | both, [says("user", "Is ", A, " like ", B, "?")]),
        ({"prompt": user(PLACE | {"index": 1}, PLACE | {"index": 0})} | both, [says("user", B, A)]),
        ({"prompt": user(PLACE | {"path": "a.png"}, PLACE, TEXT), "image": "b.png"}, BOTH),
        ({"prompt": [says("user", "An <image> tag")], "images": []}, [says("user", "An <image> tag")]),
        *(({"prompt": "What?", "image": none}, "What?") for none in (None, "", np.nan, {}, "[]")),
    ]
    prompts = read([row for row, _ in cases])
    assert [prompts[index].content for index in range(len(cases))] == [content for _, content in cases]
    prompt = read([{"prompt": "What?", "image": "python:3.12"} | both])[0]
    assert (prompt.content, prompt.columns) == (BOTH, {"image": "python:3.12", "images": [A, B]})


def test_files_of_any_format_give_the_same_rows_wherever_they_lie(read):
    shutil.copytree(".", "../" + (moved := Path.cwd().name + "-moved") + "/pictures")
    rows = [{"prompt": "What?", "photos": ["a.png", "b.png"]}, {"prompt": "None?", "photos": []}]
    embedded = [rows[0] | {"photos": [{"bytes": each.data, "path": None} for each in (A, B)]}, rows[1]]
    features = datasets.Features(prompt=datasets.Value("string"), photos=datasets.List(datasets.Image()))
    dataset = datasets.Dataset.from_list(embedded, features)
    dataset.to_parquet("rows.parquet")
    dataset.save_to_disk("saved")
    far = pandas.DataFrame([rows[0] | {"photos": ["pictures/a.png", "pictures\\b.png"]}, rows[1]])
    far.to_json(f"../{moved}/rows.jsonl", orient="records", lines=True)
    far[:1].to_csv(f"../{moved}/rows.csv", index=False)
    digests = set()
    for source in (
        rows,
        dataset,
        dataset.to_iterable_dataset(),
        "rows.parquet",
        "saved",
        *Path("..", moved).glob("rows.*"),
    ):
        prompts = read(source, columns={"images": "photos"})
        assert prompts[0].content == BOTH and shown(prompts[0])[1].data == B.data
        digests.add(int(prompts.rows.digests[0]))
    assert len(digests) == 1 and isinstance(dataset[0]["photos"][0], Image.Image)
    before = read(rows, columns={"images": "photos"})
    Path("b.png").write_bytes(vision.picture(6, B.size).data)
    assert (read(rows, columns={"images": "photos"}).rows.digests == before.rows.digests).tolist() == [
        False,
        True,
    ]
    with pytest.raises(InputError, match=r"index 0: the picture .*b.png has changed since the run started"):
        before[0]


def test_a_picture_under_another_name_is_only_for_rewards(read):
    dataset = datasets.Dataset.from_list([{"prompt": "What?", "image": A.image()}])
    prompt = read(dataset, columns={"mask": "image"})[0]
    assert prompt.content == "What?" and prompt.columns["mask"].tobytes() == A.image().tobytes()


def test_an_image_folders_metadata_names_its_pictures(read):
    rows = [{"file_name": "a.png"}, {"file_names": ["a.png", "b.png"]}, {"file_name": "a.py"}]
    Path("metadata.jsonl").write_text("\n".join(json.dumps(row | {"prompt": "What?"}) for row in rows))
    prompts = read("metadata.jsonl")
    assert [prompts[index].content for index in range(3)] == [ASKED, BOTH, "What?"]


def test_a_run_of_the_first_release_keeps_its_columns_for_rewards(read, tiny_model):
    rows = [{"prompt": "What?", "image": "logo.png", "audio": "a.wav"}]
    prompt = read(rows, model=tiny_model(), keeps_every_row=True)[0]
    assert (prompt.content, prompt.columns) == ("What?", {"image": "logo.png", "audio": "a.wav"})
    with pytest.raises(InputError, match="logo.png is no file.* data.columns.row_image=image"):
        read(rows)


def test_no_url_in_an_image_column_is_fetched(hub):
    """The hub would answer this one with a picture."""
    url = f"{hub.url}/owner/model/resolve/{hub.commit_model({'a.png': A.data})}/a.png"
    dataset = datasets.Dataset.from_list([{"prompt": "What?", "photo": url}])
    dataset = dataset.cast_column("photo", datasets.Image())
    pyarrow.parquet.write_table(dataset.data.table, "rows.parquet")
    hub.commit({"train.parquet": Path("rows.parquet").read_bytes()})
    sources = dataset, dataset.to_iterable_dataset(), dataset.with_transform(dict), "owner/set"
    for source, first in (*((each, 4) for each in sources), ("owner/set", None)):
        assert load_rows(source, {}, "data.train", first=first)[0]["photo"] == {"path": url}
        with pytest.raises(InputError, match="none is fetched"):
            load_rows(source, {"image": "photo"}, "data.train", first=first)
    assert "decode_example" not in vars(dataset.features["photo"])


@pytest.mark.parametrize("feature", [datasets.Audio(), datasets.Video(), datasets.Pdf()])
def test_other_files_in_a_dataset_are_neither_decoded_nor_fetched(hub, feature):
    files = [{"bytes": None, "path": f"{hub.url}/a.bin"}, {"bytes": b"sound", "path": None}]
    table = pyarrow.table({"prompt": ["a", "b"], "clip": pyarrow.array(files, feature.pa_type)})
    features = datasets.Features(prompt=datasets.Value("string"), clip=feature)
    dataset = datasets.Dataset(table, datasets.DatasetInfo(features=features))
    for source in (dataset, dataset.to_iterable_dataset()):
        clips = [row["clip"] for row in load_rows(source, {}, "data.train")]
        assert clips == [{"path": files[0]["path"]}, {"bytes": b"sound"}]
        with pytest.raises(InputError, match="video and audio are not supported"):
            load_rows(source, {"audio": "clip"}, "data.train")
    assert load_rows(dataset.select([0]).with_transform(dict), {}, "data.train")[0]["clip"] == clips[0]


def test_a_glance_reads_the_pictures_that_a_hub_dataset_has_as_files(hub):
    files = hub.commits[hub.commit({})]
    files |= {"README.md": b"---\nlicense: mit\n---\n", "a.png": A.data}
    files["metadata.jsonl"] = b'{"file_name": "a.png", "prompt": "What?"}'
    for first in (4, None):
        assert load_rows("owner/set", {}, "data.train", first=first).loaded(0)["image"].image() == A.image()


def test_a_large_photo_fits_a_row(read):
    data = vision.file_of(A.image(), "JPEG") + np.random.default_rng(0).bytes(12 * 2**20)
    pandas.DataFrame({"prompt": ["What?"], "Image": [data]}).to_parquet("rows.parquet", compression=None)
    assert shown(read("rows.parquet")[0])[0].data == data
    assert load_rows("rows.parquet", {}, "data.train", as_written=True)[0]["Image"] == data


def png_header(width, height):
    chunk = b"IHDR" + struct.pack(">II", width, height) + A.data[24:29]
    return A.data[:12] + chunk + struct.pack(">I", zlib.crc32(chunk)) + A.data[33:]


def test_a_bad_row_is_named_at_the_start_with_nothing_decoded(read, tiny_model, monkeypatch):
    monkeypatch.setattr(Picture, "of", None)
    Path("page.png").write_text("<html>")
    Path("vast.png").write_bytes(png_header(9000, 9000))
    Image.new("F", (8, 8), 0.5).save("float.tif")
    faults = [
        ({"image": "float.tif"}, "float.tif has signed, 32-bit or float pixels"),
        ({"image": "file://[/gone.png"}, "gone.png is no file"),
        ({"image": "gone.png"}, r"the picture /.*gone.png is no file"),
        ({"image": "gone"}, "is 'gone', which is no picture, as it is in other rows"),
        ({"image": "page.png"}, "page.png is not a JPEG"),
        ({"images": ["a.png", "vast.png"]}, "vast.png has over 80,000,000 pixels"),
        ({"images": ["https://example.com/a.png"]}, 'picture 1 of "images" is the URL .* Download'),
        (
            {"prompt": user({"type": "image_url", "image_url": {"url": "http://example.com"}})},
            "none is fetched",
        ),
        ({"image": "data:image/png;base64,A"}, '"image" is not valid base64'),
        ({"image": "a.png", "images": ["b.png"]}, '"images", "image", which differ'),
        ({"prompt": user(PLACE, TEXT)}, r"has 0 picture\(s\) .* have 1 place"),
        ({"prompt": "<image>", "images": ["a.png", "b.png"]}, r"has 2 picture\(s\) .* have 1 place"),
        (
            {"prompt": user(PLACE | {"path": "b.png"}), "image": "a.png"},
            r"has 1 picture\(s\) .* have 0 place",
        ),
        ({"prompt": "<|im_start|>User: What?", "image": "a.png"}, "has been through a chat template"),
        ({"prompt": "An <image> tag"}, "the text spells the placeholder <image>"),
        ({"videos": ["a.mp4"]}, "video and audio are not supported"),
    ]
    for change, fault in faults:
        rows = [{"prompt": "What?", "image": "a.png"}, {"prompt": "What?"} | change]
        Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
        with pytest.raises(InputError, match=f"rows.jsonl, line 2: .*{fault}"):
            read("rows.jsonl")
    rows = [{"prompt": [says("user", "Hi")]}, {"prompt": "What?", "image": "a.png"}]
    with pytest.raises(InputError, match="index 1: picture 1 can't be shown to .* no vision tower"):
        read(rows, model=tiny_model())
    with pytest.raises(InputError, match="index 1: .* leave out data.chat=false"):
        read(rows, chat=False)
    with pytest.raises(
        InputError, match="index 0: the row has a picture, which only a conversation can show"
    ):
        read([{"text": "A cat.", "image": "a.png"}], Demonstrations)
    with pytest.raises(InputError, match="index 1: the text spells the placeholder"):
        read([{"text": "A cat."}, {"text": "An <image>."}], Demonstrations)


def test_a_picture_that_is_cut_short_is_named_when_it_is_drawn(read):
    prompts = read([{"prompt": "What?", "image": A.data[:200]}])
    with pytest.raises(InputError, match='index 0: "image" can.t be read'):
        prompts[0]


def test_a_row_is_skipped_and_its_picture_never_cut(read, vision_model):
    rows = [{"prompt": "What?", "completion": "So.", "images": ["a.png"] * count} for count in (1, 2)]
    room = len(stock_ids(vision_model(), [*ASKED, says("assistant", "So.")]))
    for kind in (Prompts, Demonstrations):
        data = read(rows, kind, max_length=room)
        assert data[0] is not None and data[1] is None


@pytest.mark.parametrize("kind", [Preferences, LabelledAnswers, Rankings])
def test_each_side_of_a_pair_has_its_pictures(read, vision_model, kind):
    good, bad, other = [says("assistant", "Good.")], [says("assistant", "Bad.")], [says("user", B, "What?")]
    bare = [says("user", "What?")]
    cases = [
        ({"prompt": "What?", "chosen": "Good.", "rejected": "Bad.", "image": "a.png"}, ASKED),
        ({"chosen": bare + good, "rejected": bare + bad, "images": ["a.png"]}, ASKED),
        ({"prompt": ASKED, "chosen": bare + good, "rejected": bare + bad}, ASKED),
        ({"chosen": ASKED + good, "rejected": other + bad}, other),
    ]
    examples = read([row for row, _ in cases], kind)
    for index, (_, second) in enumerate(cases):
        for side, whole in zip(examples[index].sequences, (ASKED + good, second + bad), strict=True):
            token_ids = side.prompt_ids + side.completion_ids * (kind is not Rankings)
            assert token_ids == stock_ids(vision_model(), whole)
            assert shown(side) == [whole[0]["content"][0]["image"]]
            assert side.pictures[0].token_id not in side.scored_ids


def pixels(image, kind="PNG", **options):
    picture = Picture.of(vision.file_of(image, kind, **options))
    found = picture.image()
    assert (found.mode, found.size) == ("RGB", picture.size)
    return np.asarray(found).astype(int)


def test_pixels_are_those_that_a_person_sees():
    red, blue, white = [255, 0, 0], [0, 0, 255], [255, 255, 255]
    pair = Image.frombytes("RGB", (2, 1), bytes(red + blue))
    palette = Image.frombytes("P", (2, 1), bytes([1, 0]))
    palette.putpalette(blue + red)
    for kind, options in {"PNG": {}, "WEBP": {"lossless": True}, "BMP": {}, "TIFF": {}, "GIF": {}}.items():
        assert pixels(pair, kind, **options).tolist() == [[red, blue]]
    assert pixels(palette).tolist() == [[red, blue]]
    assert (
        pixels(palette, transparency=0).tolist()
        == pixels(palette, "GIF", transparency=0).tolist()
        == [[red, white]]
    )
    clear = Image.frombytes("RGBA", (3, 1), bytes([*red, 255, *blue, 0, 0, 0, 0, 51]))
    assert (
        pixels(clear).tolist() == pixels(clear, "WEBP", lossless=True).tolist() == [[red, white, [204] * 3]]
    )
    assert pixels(Image.frombytes("LA", (2, 1), bytes([7, 255, 7, 0]))).tolist() == [[[7] * 3, white]]
    assert pixels(Image.frombytes("L", (1, 1), bytes([7]))).tolist() == [[[7] * 3]]
    assert pixels(Image.frombytes("1", (2, 1), bytes([128]))).tolist() == [[white, [0] * 3]]
    deep = Image.fromarray(np.array([[0x0100, 0x80FF, 0xFFFF]], np.uint16))
    for kind in ("PNG", "TIFF"):
        assert pixels(deep, kind)[0, :, 0].tolist() == [1, 128, 255]
    assert pixels(deep, transparency=0x80FF)[0, :, 0].tolist() == [1, 255, 255]
    cyan = pixels(Image.new("CMYK", (8, 8), (255, 0, 0, 0)), "JPEG")
    assert np.abs(cyan - [0, 255, 255]).max() <= 2


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_a_rotation_tag_is_applied_once(kind):
    stored, tags = Image.new("L", (32, 16)), Image.Exif()
    stored.paste(255, (0, 0, 16, 16))
    tags[0x0112] = 6  # to be turned clockwise, which takes its white left half to the top
    found = pixels(stored, kind, exif=tags)
    assert found.shape == (32, 16, 3) and found[:14].min() > 245 and found[18:].max() < 10
    opened = Image.open(io.BytesIO(vision.file_of(stored, kind, exif=tags)))
    assert (np.asarray(Picture.of(opened).image()) == found).all()


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_every_rotation_is_applied_whatever_the_other_tags_are(kind):
    for turn in range(10):
        tags = b"Exif\0\0II*\0" + struct.pack("<IHHHII", 8, 2, 0x0112, 3, 1, turn)
        sound, odd = (tags + struct.pack("<HHI4sI", tag, 2, 3, b"72", 0) for tag in (0x0131, 0x011A))
        expected = ImageOps.exif_transpose(
            Image.open(io.BytesIO(vision.file_of(A.image(), kind, exif=sound)))
        )
        found = Picture.of(vision.file_of(A.image(), kind, exif=odd)).image()
        assert np.array_equal(found, expected) and not found.getexif()
    assert pixels(A.image(), kind, exif=b"Exif\0\0not tags").shape[1::-1] == A.size


def test_a_phones_photo_is_a_jpeg_with_an_upright_thumbnail():
    stored, tags = Image.new("RGB", (256, 128)), Image.Exif()
    tags[0x0112] = 6
    photo = Picture.of(vision.file_of(stored, "MPO", save_all=True, append_images=[stored], exif=tags))
    assert (pictures.file_kind(photo.data), photo.size, photo.thumbnail(16).size) == (
        "jpeg",
        (128, 256),
        (8, 16),
    )


def test_a_lazy_image_is_a_pil_image():
    image = copy.deepcopy(pictures.as_images([{"image": A}]))[0]["image"]
    assert isinstance(image, Image.Image) and image.size == A.size and Picture.of(image) == A
    assert (np.asarray(image) == np.asarray(A.image())).all()
    image.putpixel((0, 0), (1, 2, 3))
    assert copy.deepcopy(image).getpixel((0, 0)) == Picture.of(image).image().getpixel((0, 0)) == (1, 2, 3)
