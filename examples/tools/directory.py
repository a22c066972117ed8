"""A tool that knows what the model can't, and a reward for using it."""

import random
from typing import Any

NAMES = """Alice Bob Carol David Emma Frank Grace Henry Irene Jack Karen Leo Maria Noah Olivia Peter Rosa Sam Tina
Victor Wendy Adam Bella Chris Diana Eric Fiona George Hannah Ivan Julia Kevin Laura Mark Nina Oscar Paula Ryan Sara
Tim Vera Walter Amy Ben Clara Daniel Eva Felix"""
ROOMS = {name: str(random.Random(name).randrange(10, 100)) for name in NAMES.split()}


def find_room(name: str) -> str:
    """Finds a person's room.

    Args:
        name: The person's first name.
    """
    if name not in ROOMS:
        raise LookupError(f"nobody is called {name}")
    return ROOMS[name]


def looked_up(completions: list[list[dict[str, Any]]], answer: list[str], **_: Any) -> list[float]:
    """1 for asking about the right person."""
    return [
        float(any(message["role"] == "tool" and message["content"] == room for message in messages))
        for messages, room in zip(completions, answer, strict=True)
    ]
