"""From the column names in a file to those that syncline and reward functions ask for."""

from collections.abc import Collection, Mapping
from typing import Any

from syncline.data.table import RowError, quoted

TEXT_COLUMNS = ("prompt", "messages", "completion", "chosen", "rejected", "text")
_ID_COLUMNS = ("input_ids", "prompt_ids", "chosen_ids", "chosen_input_ids")
_USUAL_COLUMNS = (
    *TEXT_COLUMNS,
    *_ID_COLUMNS,
    "conversations",
    "answer",
    "question",
    "problem",
    "instruction",
)


class Renamer:
    """Applies data.columns, and forgives case and stray spaces."""

    def __init__(self, columns: Mapping[str, str]) -> None:
        self.columns = dict(columns)
        self.expected = {*_USUAL_COLUMNS, *map(_folded, columns.values())}
        self.prompt_column = _folded(columns.get("prompt", ""))
        self.written: dict[str, None] = {}  # every name met, in order
        self.unmatched = dict(columns)  # entries of data.columns that no row has had yet
        self._nested = {new: old.split(".") for new, old in columns.items() if "." in old}
        self._plans: dict[tuple[str, ...], dict[str, str] | None] = {}

    def __call__(self, record: dict[str, Any]) -> dict[str, Any]:
        names = tuple(record)
        if names not in self._plans:
            self._plans[names] = self._plan(names)
        plan = self._plans[names]
        row = dict(record) if plan is None else {new: record[old] for new, old in plan.items()}
        for new, parts in self._nested.items():
            value: Any = record
            for part in parts:
                value = value.get(part) if isinstance(value, dict) else None
            if value is not None:
                row[new] = value
                self.unmatched.pop(new, None)
        return row

    def sources(self, columns: Collection[str]) -> set[str]:
        """The lower-case names in the data that may end up as these."""
        renamed = {_folded(old).partition(".")[0] for new, old in self.columns.items() if new in columns}
        return {*columns} - {*map(_folded, self.columns.values())} | renamed

    def _plan(self, names: tuple[str, ...]) -> dict[str, str] | None:
        """The written name behind each new one, for rows with these names. None if nothing changes."""
        if not all(isinstance(name, str) for name in names):
            raise RowError(f"column names must be text; found {quoted(names)}.")
        self.written.update(dict.fromkeys(names))
        renamed = {new: old for new, wanted in self.columns.items() if (old := _find(wanted, names))}
        for new in renamed:
            self.unmatched.pop(new, None)
        rest = tuple(name for name in names if name not in renamed.values())
        plan, present = {}, set(rest)
        for name in rest:
            folded = _folded(name)
            if folded in TEXT_COLUMNS and _find(folded, rest) == name:
                plan[folded] = name
            else:
                # A reward function may ask for "Answer" or for "answer", so it gets both.
                plan[name if name.strip() in present else name.strip()] = name
                if folded not in present:
                    plan.setdefault(folded, name)
        if "conversations" in plan:  # ShareGPT's name
            plan.setdefault("messages", plan["conversations"])
        plan |= renamed
        return None if plan == dict(zip(names, names, strict=True)) else plan


def _folded(name: str) -> str:
    return name.strip().lower()


def _find(wanted: str, names: tuple[str, ...]) -> str | None:
    if wanted in names:
        return wanted
    matches = [name for name in names if _folded(name) == _folded(wanted)]
    if len(matches) > 1:
        raise RowError(f'the columns {quoted(matches)} could each be "{wanted}". Rename or remove one.')
    return matches[0] if matches else None
