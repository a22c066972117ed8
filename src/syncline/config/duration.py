"""Lengths of time as users write them: `5m`, `5 min`, `1h30m`, or as Slurm has them, `3:50:00` and `1-12:00:00`."""

import re
from typing import Annotated, NewType

from pydantic import AfterValidator

Time = NewType("Time", str)

_UNITS_S = {"d": 86_400, "h": 3_600, "m": 60, "s": 1}
_UNIT_NAMES = ("d|days?", "h|hrs?|hours?", "m|mins?|minutes?", "s|secs?|seconds?")
_WITH_UNITS = re.compile(
    "".join(rf"(?:([0-9]{{1,9}}(?:\.[0-9]+)?) ?(?:{names}) ?)?" for names in _UNIT_NAMES)
)
# Not `3:50`, which is minutes and seconds to Slurm, and hours and minutes to most people.
_CLOCK = re.compile(r"(?:([0-9]{1,9})-)?([0-9]{1,9}):([0-5][0-9]):([0-5][0-9])")


def seconds(text: str) -> float:
    found = _WITH_UNITS.fullmatch(text) or _CLOCK.fullmatch(text)
    parts = zip(found.groups("0") if found else (), _UNITS_S.values(), strict=False)
    if not (total := sum(float(count) * unit_s for count, unit_s in parts)):
        raise ValueError("is not a time above zero")
    return total


def _checked(text: str) -> str:
    seconds(text)
    return text


Duration = Annotated[Time, AfterValidator(_checked)]
