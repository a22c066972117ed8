"""Draws the example's pictures and writes its rows, from a fixed seed.

python examples/pictures/make_data.py

A picture has two shapes, and a row asks on which side one of them is. The model starts out no better than a coin.
"""

import json
import random
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw

COLOURS = ["red", "green", "blue", "yellow", "purple", "orange"]
SIDES = ["left", "right"]
PICTURES = {"train": 96, "test": 32}  # each makes two rows


def draw(rng: random.Random, colours: list[str]) -> Image.Image:
    image = Image.new("RGB", (256, 256), "white")
    pen = ImageDraw.Draw(image)
    for x, colour in zip((64, 192), colours, strict=True):
        circle = x + rng.randint(-10, 10), rng.randint(60, 196), rng.randint(34, 50)
        pen.regular_polygon(circle, rng.choice([3, 4, 60]), fill=colour)
    return image


def make_rows(folder: Path, name: str, count: int) -> list[dict[str, Any]]:
    """Saves the pictures in `folder`. The rows have their paths from there."""
    rng, rows = random.Random(name), []
    (folder / name).mkdir(exist_ok=True)
    for index in range(count):
        colours, path = rng.sample(COLOURS, 2), f"{name}/{index:03}.png"
        draw(rng, colours).save(folder / path)
        for colour, side in zip(colours, SIDES, strict=True):
            question = f"Is the {colour} shape on the left or on the right? Answer with one word."
            rows.append({"image": path, "prompt": [{"role": "user", "content": question}], "answer": side})
    return rows


def main() -> None:
    folder = Path(__file__).with_name("data")
    folder.mkdir(exist_ok=True)
    for name, count in PICTURES.items():
        rows = make_rows(folder, name, count)
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    main()
