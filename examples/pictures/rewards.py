import re
from typing import Any


def names_side(completions: list[Any], answer: list[str], **_: Any) -> list[float]:
    """Any wording will do, so the score can only rise by looking at the picture."""
    named = [set(re.findall("left|right", each[0]["content"].lower())) for each in completions]
    return [float(sides == {side}) for sides, side in zip(named, answer, strict=True)]
