"""Rows that are already tokenised, in the columns that TRL and transformers use."""

from collections.abc import Iterator
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from syncline.data.forms.cells import is_missing, maybe_json
from syncline.data.forms.columns import TEXT_COLUMNS
from syncline.data.table import Row, RowError, excerpt, quoted

IGNORED = -100  # the label of a token that isn't learnt
MASK_COLUMNS = ("completion_mask", "assistant_masks", "loss_mask")
_PACKING_COLUMNS = ("seq_lengths", "position_ids")
_UNREAD_COLUMNS = ("shift_labels", "pixel_values", "input_features")
_SPELLINGS = {"input": ("input_ids",)} | {
    part: (f"{part}_ids", f"{part}_input_ids", f"input_ids_{part}")
    for part in ("prompt", "completion", "chosen", "rejected")
}
_COLUMNS = frozenset(("labels", *MASK_COLUMNS, *(name for names in _SPELLINGS.values() for name in names)))
PROMPT_COLUMNS = frozenset(("prompt", "input_ids", *_SPELLINGS["prompt"]))
_FEWEST_PIECES = 16  # of a text that can be told from another


class Ids(NamedTuple):
    """One sequence, with no padding."""

    token_ids: list[int]
    learnt: list[int] | None = None  # positions; None: the row doesn't say

    def after(self, prompt: "Ids") -> "Ids":
        start = len(prompt.token_ids)
        own = range(len(self.token_ids)) if self.learnt is None else self.learnt
        return Ids(prompt.token_ids + self.token_ids, [start + position for position in own])


def column_of(row: Row, part: str) -> str | None:
    """Where the row has the ids of its "input", "prompt", "completion", "chosen" or "rejected"."""
    if part != "input" and _are_ids(row.get(part)):
        return part
    for name in _SPELLINGS[part]:
        if name in row and not is_missing(row[name]):
            return name
    return None


def may_have_ids(row: Row) -> bool:
    """Or a mask that lacks them. It is quick, as every row is checked at the start."""
    if not _COLUMNS.isdisjoint(row):
        return True
    return _are_ids(row.get("completion")) or _are_ids(row.get("chosen"))


def _are_ids(value: Any) -> bool:
    return type(value) is list and bool(value) and type(value[0]) is int


def check_source(row: Row, decoded: str) -> None:
    """Ids that were left in a row by another model's tokenizer would be learnt as noise."""
    texts = [row[name] for name in TEXT_COLUMNS if has_text(row, name)]
    written, read = _pieces(" ".join(_texts_in(texts))), _pieces(decoded)
    if (
        min(len(written), len(read)) >= _FEWEST_PIECES
        and len(written & read) < min(len(written), len(read)) / 4
    ):
        column = column_of(row, "input") or column_of(row, "chosen") or column_of(row, "completion")
        fix = " ".join(f"data.columns.row_{name}={name}" for name in (column, *_masking(row)))
        raise RowError(
            f'"{column}" is not the text beside it: to this model\'s tokenizer it says {excerpt(decoded)}. Remove '
            f"the one that is wrong, or to learn the text, set {fix}."
        )


def which_is_learnt(row: Row, *, reads_ids: bool) -> str | None:
    """For a row that has both text and ids: which counts, and how to have the other."""
    texts = _learnable_texts(row)
    if not texts or not (column := column_of(row, "input") or column_of(row, "chosen")):
        return None
    names = (column, *_masking(row)) if reads_ids else texts
    fix = " ".join(f"data.columns.row_{name}={name}" for name in names)
    if reads_ids:
        return (
            f'"{column}" is learnt by its labels or mask, and not {quoted(texts)}. For the text, set {fix}.'
        )
    return f'{quoted(texts)} is learnt, and "{column}" is not read. For the ids, set {fix}.'


def _learnable_texts(row: Row) -> list[str]:
    """The columns that would be learnt if the row had no ids."""
    columns = ("completion",) * has_text(row, "prompt") + ("messages", "text", "chosen", "rejected")
    return [name for name in columns if has_text(row, name)]


def _masking(row: Row) -> list[str]:
    """The columns that keep some token from being learnt."""
    masked = dict.fromkeys(MASK_COLUMNS, 0) | {"labels": IGNORED}
    found = {name: maybe_json(row[name]) for name in masked if name in row}
    return [name for name, mask in found.items() if isinstance(mask, list | tuple) and masked[name] in mask]


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict):
        for each in value if isinstance(value, list) else map(value.get, ("content", "text")):
            yield from _texts_in(each)


def _pieces(text: str) -> set[str]:
    letters = "".join(text.casefold().split())
    return {letters[at : at + 4] for at in range(len(letters) - 3)}


def has_text(row: Row, part: str) -> bool:
    return not is_missing(row.get(part)) and not _are_ids(row[part])


def prompt_ids_of(row: Row) -> list[int] | None:
    """For RL. None if the row has its prompt as text or messages, beside which ids are only for rewards."""
    if has_text(row, "prompt"):
        return None
    if column_of(row, "prompt"):
        return _part(row, "prompt").token_ids
    if not column_of(row, "input"):
        return None
    first, *others = _inputs(row)
    if others or first.learnt is not None:
        raise RowError(
            'the row\'s "input_ids" come with labels, a mask or packing, so they hold more than a prompt. '
            'Give the prompt alone as "prompt_ids".'
        )
    return first.token_ids


def demonstration_ids(row: Row) -> list[Ids] | None:
    """For SFT and KTO: each sequence that is packed in the row. None if it is to be read as text."""
    if column_of(row, "input"):
        # Bare ids don't say where the answer starts, and may be cut short, or only the prompt's.
        return _inputs(row) if not _learnable_texts(row) or _masking(row) else None
    if column_of(row, "completion") and not any(has_text(row, each) for each in ("completion", "messages")):
        return [_answer(row, "completion", needs_prompt=True)]
    if masks := _masking(row):
        if not column_of(row, "completion"):
            raise RowError(f'the row has "{masks[0]}", but no "input_ids". Add those, or remove it.')
        raise RowError(f'"{masks[0]}" masks ids, but the row also has text, which would be learnt. Keep one.')
    return None


def pair_ids(row: Row, *, is_scored_whole: bool) -> list[Ids] | None:
    """The whole chosen and rejected sequences. None if the row is to be read as text."""
    sides = "chosen", "rejected"
    found = [side for side in sides if column_of(row, side)]
    if not found or all(has_text(row, side) for side in sides):
        return None
    if len(found) == 1:
        raise RowError(f'only "{found[0]}" is token ids. Give "chosen_ids" and "rejected_ids", or neither.')
    needs_prompt = not is_scored_whole and has_text(row, "prompt")
    pair = [_answer(row, side, needs_prompt=needs_prompt) for side in sides]
    if (pair[0].learnt is None) != (pair[1].learnt is None):
        raise RowError(
            'the row has only one of "chosen_labels" and "rejected_labels". Give both, or neither.'
        )
    return pair


def _answer(row: Row, part: str, *, needs_prompt: bool) -> Ids:
    """After its prompt. With labels, as in TRL's CPO and ORPO, it has the prompt in it already."""
    answer = _part(row, part)
    if not is_missing(row.get(f"{part}_labels")):
        return answer
    if column_of(row, "prompt"):
        return answer.after(_part(row, "prompt"))
    if needs_prompt:
        raise RowError(
            f'the row has "{column_of(row, part)}", but its prompt is not token ids. Add "prompt_ids".'
        )
    return answer


def _part(row: Row, part: str) -> Ids:
    token_ids = _ids(row, str(column_of(row, part)))
    padding = [f"{part}_attention_mask", f"attention_mask_{part}"]
    padding += ["prompt_mask"] * (part == "prompt")
    masks = ("completion_mask", "tool_mask") if part == "completion" else ()
    learnt = _learnt(row, token_ids, f"{part}_labels", masks)
    return _cut(token_ids, learnt, _unpadded(row, padding, len(token_ids)))


def _inputs(row: Row) -> list[Ids]:
    token_ids = _ids(row, "input_ids")
    learnt = _learnt(row, token_ids, "labels", MASK_COLUMNS)
    kept = _unpadded(row, ["attention_mask"], len(token_ids))
    found = {tuple(_starts(row, name, kept, len(token_ids))) for name in _PACKING_COLUMNS if _has(row, name)}
    if len(found) > 1:
        raise RowError('"seq_lengths" and "position_ids" disagree. Remove one.')
    starts = found.pop() if found else (kept.start,)
    return [_cut(token_ids, learnt, range(*each)) for each in pairwise((*starts, kept.stop))]


def _starts(row: Row, column: str, kept: range, count: int) -> Iterator[int]:
    """Of the sequences that are packed in the row."""
    if column == "seq_lengths":
        lengths = _numbers(row, column)
        if min(lengths) < 1 or sum(lengths) != len(kept):
            raise RowError(
                f'"seq_lengths" is {excerpt(lengths)}, but the row has {len(kept):,} tokens. Give the length of '
                "each sequence in it."
            )
        yield from accumulate(lengths[:-1], initial=kept.start)
        return
    positions = _numbers(row, column, count)
    for at in kept:
        if positions[at] == 0:
            yield at
        elif at == kept.start or positions[at] != positions[at - 1] + 1:
            raise RowError(
                f'"position_ids" has {positions[at]} at index {at}. Count from 0 in each sequence, or remove it.'
            )


def _cut(token_ids: list[int], learnt: list[bool] | None, kept: range) -> Ids:
    own = None if learnt is None else [at - kept.start for at in kept if learnt[at]]
    return Ids(token_ids[kept.start : kept.stop], own)


def _learnt(row: Row, token_ids: list[int], labels: str, masks: tuple[str, ...]) -> list[bool] | None:
    """Whether each token has its label, and a 1 in every mask."""
    found = [_mask(row, column, len(token_ids)) for column in masks if _has(row, column)]
    if _has(row, labels):
        given = _numbers(row, labels, len(token_ids))
        for at, (label, token) in enumerate(zip(given, token_ids, strict=True)):
            if label != token and label != IGNORED:
                raise RowError(
                    f'"{labels}" has {label} at index {at}, where the token is {token}. Make each label its own '
                    f"token or {IGNORED}, and don't shift them."
                )
        found.append([label != IGNORED for label in given])
    return list(map(all, zip(*found, strict=True))) if found else None


def _unpadded(row: Row, columns: list[str], count: int) -> range:
    if (column := next((name for name in columns if _has(row, name)), None)) is None:
        return range(count)
    mask = _mask(row, column, count)
    start = mask.index(True) if True in mask else 0
    if not any(mask) or not all(mask[start : (stop := start + sum(mask))]):
        raise RowError(
            f'"{column}" must have one stretch of 1s, with any 0s for padding at its ends. Mend it.'
        )
    return range(start, stop)


def _ids(row: Row, column: str) -> list[int]:
    if unread := [name for name in _UNREAD_COLUMNS if _has(row, name)]:
        raise RowError(f"the row has {quoted(unread)}, which can't be read. Give it as text or messages.")
    if (least := min(token_ids := _numbers(row, column))) < 0:
        raise RowError(f'"{column}" has {least}, which is no token\'s id. Mend the row.')
    return token_ids


def _mask(row: Row, column: str, count: int) -> list[bool]:
    if not {0, 1}.issuperset(mask := _numbers(row, column, count, (int, bool, float))):
        raise RowError(
            f'"{column}" has {next(each for each in mask if each not in (0, 1))}. Use only 0 and 1.'
        )
    return list(map(bool, mask))


def _numbers(row: Row, column: str, count: int | None = None, kinds: tuple[type, ...] = (int,)) -> list[Any]:
    found = maybe_json(row[column])
    if not (isinstance(found, list | tuple) and found and set(map(type, found)).issubset(kinds)):
        raise RowError(f'"{column}" is {excerpt(found)}. Make it one list of whole numbers.')
    if count is not None and len(found) != count:
        raise RowError(f'"{column}" has {len(found):,} values for {count:,} tokens. Give one for each.')
    return list(found)


def _has(row: Row, column: str) -> bool:
    return not is_missing(row.get(column))
