"""What a person meant by a key that the schema doesn't have."""

from collections.abc import Iterable
from difflib import get_close_matches
from itertools import islice
from typing import Any

from syncline.config.foreign.rows import Row
from syncline.config.foreign.table import OTHERS, TABLE, TRL, VERL, is_ours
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
    known = {dotted(other): other for other in all_keys(Config)}
    if dotted(key) in known:
        return "Only overrides use dots: here, nest each name inside the one before it."

    def beside(cutoff: float) -> str | None:
        sibling = closest(name, siblings, cutoff)
        return sibling and _offer(dotted((*key[:-1], sibling)))

    def anywhere(cutoff: float) -> str | None:
        """Not among the entries of another section's lists, nor in a role, which repeats the policy's keys."""
        names = {
            whole: str(other[-1])
            for whole, other in known.items()
            if 0 not in other or other[0] in (key[0], "rewards")
        }
        match = closest(name, names.values(), cutoff)
        matches = [whole for whole, last in names.items() if last == match]
        matches = [whole for whole in matches if not whole.startswith("roles.")] or matches
        return _offer(" or ".join(dict.fromkeys(_near(key, each) for each in matches))) if matches else None

    joined = whole.replace(".", "_")  # as eval.steps is TRL's eval_steps
    return (
        _within(whole, value)
        or _advice(TRL.by_name.get(whole) or VERL.by_name.get(whole))
        or beside(1.0)
        or (_advice(TRL.by_name.get(joined) or OTHERS.by_name.get(joined)) if len(key) > 1 else None)
        or anywhere(1.0)
        or _advice(_by_ending(whole), key)
        or beside(0.7)
        or anywhere(0.8)
        or _advice(TRL.row(name) or VERL.row(whole))
    )


def _near(key: Key, ours: str) -> str:
    """Evaluation and the roles have keys of their own for the policy's. The policy's would change its training."""
    own = ""
    if key[:1] == ("eval",) and ours.startswith(("rollout.", "algorithm.")):
        own = f"eval.{ours.partition('.')[2]}"
    elif key[:1] == ("roles",):
        own = dotted((*key[: 3 if key[1:2] == ("extra",) else 2], ours))
    return own if own and is_ours(own) else ours


def _offer(ours: str) -> str:
    return f"Did you mean {ours}?"


def _advice(row: Row | None, key: Key = ()) -> str | None:
    if row is None:
        return None
    if row.ours and (own := _near(key, row.ours)) != row.ours:
        return _offer(own)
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
