"""Draws the example's pictures and writes its rows, from a fixed seed.

python examples/pictures/make_data.py

A picture has a shape in each corner, and a row asks for the colour of one of them.
"""

import json
import random
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw

COLOURS = ["red", "green", "blue", "yellow", "purple", "orange"]
CORNERS = {"top left": (64, 64), "top right": (192, 64), "bottom left": (64, 192), "bottom right": (192, 192)}
PICTURES = {"train": 64, "test": 25}  # each makes four rows


def draw(rng: random.Random, colours: list[str]) -> Image.Image:
    image = Image.new("RGB", (256, 256), "white")
    pen = ImageDraw.Draw(image)
    for (x, y), colour in zip(CORNERS.values(), colours, strict=True):
        circle = x + rng.randint(-10, 10), y + rng.randint(-10, 10), rng.randint(34, 50)
        pen.regular_polygon(circle, rng.choice([3, 4, 60]), fill=colour)
    return image


def make_rows(folder: Path, name: str, count: int) -> list[dict[str, Any]]:
    """Saves the pictures in `folder`. The rows have their paths from there."""
    rng, rows = random.Random(name), []
    (folder / name).mkdir(exist_ok=True)
    for index in range(count):
        colours, path = rng.sample(COLOURS, 4), f"{name}/{index:03}.png"
        draw(rng, colours).save(folder / path)
        for colour, corner in zip(colours, CORNERS, strict=True):
            question = f"What colour is the shape at the {corner}? Answer with one word."
            rows.append({"image": path, "prompt": [{"role": "user", "content": question}], "answer": colour})
    return rows


def main() -> None:
    folder = Path(__file__).with_name("data")
    folder.mkdir(exist_ok=True)
    for name, count in PICTURES.items():
        rows = make_rows(folder, name, count)
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    main()
