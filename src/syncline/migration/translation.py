"""A translation under way: their keys, ours so far, and what became of each of theirs."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from syncline.config.algorithm import ALGORITHMS
from syncline.config.document import MAX_CONFIG_BYTES, OverLimit
from syncline.config.foreign.rows import OMIT, Row
from syncline.config.foreign.table import Framework
from syncline.config.limits import MOST_WHOLE
from syncline.migration.hydra import Unknown

_SWITCHES = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_UNSET = "It is unset, or off."


@dataclass
class Setting:
    """A value of ours."""

    value: Any
    given: list[str]  # the file's keys that it comes from
    assumed: list[str]  # and what else, in words


class Omission(NamedTuple):
    why: str
    matters: bool  # the run may differ for it


class Translation:
    """Rules name a key of theirs by any of its spellings in the table, and get the table's default if it is absent."""

    def __init__(
        self, framework: Framework, given: dict[str, Any], algorithm: str, variant: str = ""
    ) -> None:
        if sum(map(len, given)) > MAX_CONFIG_BYTES:
            raise OverLimit("The file's keys, as dotted names, are over 1 MiB, the limit. Make it smaller.")
        self.framework, self.given, self.algorithm = framework, given, algorithm
        self.variant = variant  # a trainer of theirs whose defaults differ from the algorithm's
        self.settings: dict[str, Setting] = {}
        self.notes: list[str] = []
        self.to_do: list[str] = []
        self._agreeing: list[str] = []
        self._left = {
            key: Omission(value.why, True) for key, value in given.items() if isinstance(value, Unknown)
        }

    def spelling(self, name: str) -> str | None:
        """The key by which the file gives a value for it."""
        names = self.framework.by_name[name].names
        return next((key for key in names if self.given.get(key) is not None and key not in self._left), None)

    def get(self, name: str) -> Any:
        key = self.spelling(name)
        if key:
            return self.given[key]
        return self.framework.by_name[name].default_for(self.variant, self.algorithm)

    def null(self, name: str) -> str | None:
        """The key by which the file sets it to null, which may not mean what silence does."""
        nulls = (key for key in self.framework.by_name[name].names if self.given.get(key, 0) is None)
        return None if self.spelling(name) else next(nulls, None)

    def _checked(self, name: str, convert: Any, wanted: str) -> Any:
        while (value := self.get(name)) is not None and (converted := convert(value)) is None:
            self.leave(name, f"It isn't {wanted}.")
        return None if value is None else converted

    def number(self, name: str) -> Any:
        return self._checked(name, as_number, "a number")

    def count(self, name: str) -> Any:
        """A whole number from 1. Both frameworks write 0 or -1 for none."""
        if (value := self.number(name)) is not None and value % 1:
            self.leave(name, "It isn't a whole number.")
        elif value is not None and value < 1:
            self.leave(name, _UNSET, matters=False)
        else:
            return value and int(value)
        return self.count(name)

    def flag(self, name: str) -> Any:
        return self._checked(name, lambda value: _SWITCHES.get(str(value).lower()), "true or false")

    def text(self, name: str) -> Any:
        return self._checked(
            name, lambda value: None if isinstance(value, list | dict) else str(value), "text"
        )

    def items(self, name: str) -> list[Any]:
        value = self.get(name)
        return value if isinstance(value, list) else [] if value is None else [value]

    def value(self, ours: str) -> Any:
        return self.settings[ours].value if ours in self.settings else None

    def put(self, ours: str, value: Any, *names: str, assumed: str = "") -> None:
        """Sets a key of ours, from these of theirs. A second call changes the value, and adds to them."""
        section, _, last = ours.partition(".")
        if section == "algorithm" and last not in ALGORITHMS[self.algorithm].read:
            return
        setting = self.settings.setdefault(ours, Setting(value, [], []))
        setting.value = value
        for name in names:
            if key := self.spelling(name) or (value is None and self.null(name)):
                setting.given.append(key)
            elif (default := self.get(name)) is not None:
                setting.assumed.append(f"{self.framework.name}'s default {_short(name)}={default}")
        setting.assumed += [assumed] * bool(assumed)

    def agree(self, *names: str) -> None:
        """These ask for what happens here with no key."""
        self._agreeing += filter(None, map(self.spelling, names))

    def leave(self, name: str, why: str, *, matters: bool = True) -> None:
        if key := self.spelling(name):
            self.leave_key(key, why, matters=matters)

    def leave_key(self, key: str, why: str, *, matters: bool = True) -> None:
        self._left.setdefault(key, Omission(why, matters))

    def withdraw(self, ours: str, why: str, *, matters: bool) -> None:
        """Takes back a setting that our schema refuses."""
        setting = self.settings.pop(ours)
        for key in setting.given:
            self.leave_key(key, why, matters=matters)
        if matters and not setting.given:
            self.notes.append(f"{self.framework.name}'s default isn't carried over: {why}")

    def copy_rows(self) -> None:
        for row in self.framework.rows:
            if row.kind != "copied" or (row.only and self.algorithm not in row.only):
                continue
            name = row.names[0]
            if self.null(name) and None in row.values:
                self.put(row.ours, row.values[None], name)
            if self.null(name) or (value := self.get(name)) is None:
                continue
            if not isinstance(value, list | dict):
                value = row.values.get(_SWITCHES.get(value, value), value)
            if value is OMIT or value == {}:
                self.agree(name)
            else:
                self.put(row.ours, value, name)

    def omissions(self) -> dict[str, Omission]:
        """Each key of the file that no setting comes from, and the parts of others that were left."""
        carried = {key for setting in self.settings.values() for key in setting.given}
        same = Omission("It asks for what happens here anyway.", False)
        whole = {
            key: self._left.get(key) or (same if key in self._agreeing else self._omission(key))
            for key in self.given
            if key not in carried or (key in self._left and self._left[key].matters)
        }
        return whole | {key: why for key, why in self._left.items() if key not in self.given}

    def _omission(self, key: str) -> Omission:
        value, row = self.given[key], self.framework.row(key)
        if value is None or value in ("", [], {}):
            return Omission(_UNSET, False)
        if row is None and self.given.get(f"{key.rpartition('.')[0]}.enable") is False:
            return Omission("Its section isn't enabled.", False)
        if row is None:
            return Omission("It isn't a key that migrate knows. A recipe's own code may read it.", True)
        if row.kind == "lacking":
            is_off = _SWITCHES.get(str(value), value) in row.off
            return (
                Omission("At this value it changes nothing.", False) if is_off else Omission(_why(row), True)
            )
        if row.kind == "moot":
            return Omission(_why(row), False)
        if (other := self.spelling(key)) not in (None, key):
            if self.given[other] != value:
                return Omission(f"{other} says otherwise, and is taken.", True)
            return Omission("It repeats another key.", False)
        return Omission(f"It has no effect on {self.algorithm} with the file's other keys.", False)


def as_number(value: Any) -> int | float | None:
    try:
        number = float(value) if isinstance(value, str) else value
    except ValueError:
        return None
    is_sound = type(number) in (int, float) and abs(number) <= MOST_WHOLE and math.isfinite(number)
    return number if is_sound else None


def _short(name: str) -> str:
    return name.removeprefix("actor_rollout_ref.")


def _why(row: Row) -> str:
    return f"{row.note} See {row.ours}." if row.ours and row.ours not in row.note else row.note
