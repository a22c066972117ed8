import re
from typing import Any


def names_colour(completions: list[Any], answer: list[str], **_: Any) -> list[float]:
    """Any wording will do, so the score can only rise by looking at the picture."""
    named = [
        set(re.findall("red|green|blue|yellow|purple|orange", each[0]["content"].lower()))
        for each in completions
    ]
    return [float(colours == {colour}) for colours, colour in zip(named, answer, strict=True)]
