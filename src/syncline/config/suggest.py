"""What a person meant by a key that the schema doesn't have."""

from collections.abc import Iterable
from difflib import get_close_matches
from itertools import islice
from typing import Any

from syncline.config.foreign.rows import Row
from syncline.config.foreign.table import TABLE, TRL, VERL
from syncline.config.keys import Key, all_keys, dotted
from syncline.config.schema import Config

_MOST_HINTS = 3  # for the keys inside one unknown section


def closest(word: str, candidates: Iterable[str], cutoff: float = 0.7) -> str | None:
    matches = get_close_matches(word.lower().replace("-", "_"), list(candidates), n=1, cutoff=cutoff)
    return matches[0] if matches else None


def suggest(key: Key, value: Any, siblings: Iterable[str]) -> str | None:
    """What to do about an unknown key, given the names that its section does have."""
    written = str(key[-1]).strip(" -\xa0").lower().replace("-", "_")
    whole, name = dotted((*key[:-1], written)), written.rpartition(".")[2]
    known = {dotted(other): str(other[-1]) for other in all_keys(Config)}
    if dotted(key) in known:
        return "Only overrides use dots: here, nest each name inside the one before it."

    def beside(cutoff: float) -> str | None:
        sibling = closest(name, siblings, cutoff)
        return sibling and _offer(dotted((*key[:-1], sibling)))

    def anywhere(cutoff: float) -> str | None:
        match = closest(name, known.values(), cutoff)
        return match and _offer(" or ".join(whole for whole, last in known.items() if last == match))

    return (
        _within(whole, value)
        or _advice(TRL.by_name.get(whole) or VERL.by_name.get(whole))
        or beside(1.0)
        or anywhere(1.0)
        or _advice(_by_ending(whole))
        or beside(0.7)
        or anywhere(0.8)
        or _advice(TRL.row(name) or VERL.row(whole))
    )


def _offer(ours: str) -> str:
    return f"Did you mean {ours}?"


def _advice(row: Row | None) -> str | None:
    if row is None:
        return None
    return f"{_offer(row.ours)} {row.note}".rstrip() if row.ours else f"Remove it. {row.note}"


def _within(section: str, value: Any) -> str | None:
    """For a section of theirs, such as actor_rollout_ref, the advice is about the keys in it."""
    if not isinstance(value, dict) or section in TRL.by_name:
        return None
    keys = [key for key, _ in islice(VERL.leaves(value, f"{section}."), 100)]
    rows = [(key, TRL.by_name.get(key) or VERL.by_name.get(key) or _by_ending(key, 2)) for key in keys]
    hints = [f"For {key}: {_advice(row)}" for key, row in rows if row]
    more = ["`syncline migrate` translates a whole file."] * (len(hints) > _MOST_HINTS)
    return " ".join(hints[:_MOST_HINTS] + more)


def _by_ending(key: str, fewest: int = 1) -> Row | None:
    """The row whose name ends most like the key, as `rollout.n` does. None if several of ours would do."""
    parts = key.split(".")[-4:]
    names = [(f".{name}", row) for framework in TABLE for name, row in framework.by_name.items()]
    for start in range(len(parts) - fewest + 1):
        ending = "." + ".".join(parts[start:])
        exact = [row for name, row in names if name == ending]
        rows = exact or [row for name, row in names if name.endswith(ending)]
        # The critic, the reward model and evaluation repeat the policy's names.
        rows = [
            row for row in rows if row.ours and not row.ours.startswith(("roles.critic", "eval."))
        ] or rows
        if rows:
            return rows[0] if len({row.ours for row in rows}) == 1 else None
    return None
