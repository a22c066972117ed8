"""Tools, an environment and an agent with pictures. This file is imported by the processes that run them."""

import io
import random

from PIL import Image

from tests.episodes.agents.kit import post, user


def drawn(seed, size=(24, 16)):
    return Image.frombytes("RGB", size, random.Random(seed).randbytes(3 * size[0] * size[1]))


def png(image):
    image.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def look(seed: int) -> Image.Image:
    """Looks.

    Args:
        seed: At what.
    """
    return drawn(seed)


def give(what: str):
    """Gives.

    Args:
        what: What.
    """
    values = {
        "parts": lambda: [
            {"type": "text", "text": "Two:"},
            {"type": "image", "image": png(drawn(2))},
            drawn(3),
        ],
        "text": lambda: [{"type": "text", "text": "None "}, {"type": "text", "text": "found."}],
        "data": lambda: [{"type": "image", "url": "a.png"}],
        "torn": lambda: {"type": "image", "image": png(drawn(2))[:200]},
        "path": lambda: [{"type": "image", "image": __file__}],
        "huge": lambda: Image.new("1", (9000, 9000)),
        "thin": lambda: Image.new("RGB", (900, 1)),
        "many": lambda: [drawn(1)] * 65,
    }
    return values[what]()


class Gallery:
    """Of one size, so that only the pictures tell episodes apart."""

    def reset(self, image=None, alike=True, **_):
        self.width, self.turns, self.said = image and image.width, 0, ""
        return [" And ", drawn(random.random() if alike else random.SystemRandom().random())]

    def get_reply(self, text):
        self.turns, self.said = self.turns + 1, text
        return drawn(len(text) % 2) if self.turns == 1 else None

    def get_reward(self):
        return sum(self.said.encode()) % 5


def viewer(base_url, api_key, prompt, image):
    """Sends its row's prompt as it is. Then it goes on with that picture once more, and begins again without."""
    assert image.size == (24, 16)
    reply = post(base_url, api_key, prompt, return_token_ids=True)["choices"][0]
    post(base_url, api_key, [*prompt, reply["message"], user(prompt[0]["content"][:1])])
    post(base_url, api_key, [user("Nothing.")])
    return sum(reply["token_ids"]) / 100
