"""Reward functions get a row's pictures as PIL images, in their own processes."""

import io

from PIL import Image

from syncline.pictures import Picture


def row_of(picture):
    asked = [
        {"role": "user", "content": [{"type": "image", "image": picture}, {"type": "text", "text": "?"}]}
    ]
    return {"texts": ["a", "b"], "prompt": asked, "images": [picture], "answer": "a"}


def test_a_function_gets_pil_images(scoring):
    def redness(prompts, images, **_):
        shown = [each[0]["content"][0]["image"] for each in prompts]
        assert all(isinstance(each, Image.Image) for each in shown)
        return [one.getpixel((0, 0))[0] + other[0].width for one, other in zip(shown, images, strict=True)]

    Image.new("RGB", (3, 2), (40, 0, 0)).save(file := io.BytesIO(), "PNG")
    assert scoring(redness, "exact_match")(row_of(Picture.of(file.getvalue()))) == [[44, 43]]


def test_none_is_decoded_for_a_function_that_reads_no_pixels(scoring):
    undecodable = Picture(b"no file", "digest", (3, 2))
    assert scoring(lambda images, **_: [each[0].height for each in images])(row_of(undecodable)) == [[2, 2]]
