"""The first row of each source that a run can use, decoded from the very ids that the model is given."""

import json
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import groupby
from typing import Any

from syncline.config.schema import Config
from syncline.data.mixture import Mixture
from syncline.data.prompts import AgentPrompts
from syncline.data.tokenised import Tokenised
from syncline.data.tokens.detokenizer import Detokenizer
from syncline.data.tokens.markers import any_of
from syncline.messages import image_parts
from syncline.pictures import Picture
from syncline.report.example import Piece
from syncline.samples import OfflineExample, Prompt

_MOST_SEQUENCES = 3  # of a row, or of each side of a pair
_REPEATED = re.compile(r"(<[^<>]+>)\1{3,}")


def example_pieces(data: Mixture[Any], config: Config) -> list[Piece]:
    pieces = [piece for part in data.parts for piece in (("\n", False), *_of_source(part, config))]
    runs = groupby(pieces[1:], lambda piece: piece[1])
    return [("".join(text for text, _ in run), is_learnt) for is_learnt, run in runs]


def example_pictures(data: Mixture[Any]) -> list[Picture]:
    """Those of the same rows."""
    return [picture for part in data.parts for picture in _pictures(part)]


def _of_source(data: Tokenised[Any], config: Config) -> list[Piece]:
    index, item = _first(data)
    if isinstance(data, AgentPrompts):
        said = json.dumps(item.content, ensure_ascii=False, indent=2, default=str)
        pieces: Iterable[Piece] = [
            (f"\n--- The agent's prompt. The model is shown what the agent sends\n{said}\n", False)
        ]
    elif isinstance(item, Prompt):
        pieces = _prompt(item, data.tokenizer, config)
    else:
        pieces = _offline(item, data.tokenizer, config.algorithm.name)
    source = f" ({data.rows.source.name})" * data.rows.source.is_listed
    return [(f"Row: {data.rows.place(index)}{source}\n", False), *pieces]


def _pictures(data: Tokenised[Any]) -> list[Picture]:
    if not data.rows.has_pictures:
        return []
    if isinstance(item := _first(data)[1], Prompt):
        return [part["image"] for part in image_parts(item.content)]
    return [each.picture for sequence in item.sequences for each in sequence.pictures]


def _first(data: Tokenised[Any]) -> tuple[int, Any]:
    return next((index, item) for index in range(len(data)) if (item := data[index]) is not None)


def _prompt(prompt: Prompt, tokenizer: Any, config: Config) -> Iterator[Piece]:
    note = ", and what the environment's reset adds" if config.episodes.environment_factory else ""
    yield f"\n--- The prompt: {len(prompt.token_ids):,} tokens{note}\n", False
    yield from _decoded(prompt.token_ids, (), tokenizer)
    yield f"\u2026 what the model writes, up to {prompt.max_new_tokens:,} tokens \u2026", True
    yield "\n", False


def _offline(example: OfflineExample, tokenizer: Any, algorithm: str) -> Iterator[Piece]:
    titles = ("Desirable", "Undesirable") if algorithm == "kto" else ("Chosen", "Rejected")
    sides = (
        {"The row": example.sequences}
        if algorithm in ("sft", "distill")
        else dict(zip(titles, example.sides, strict=True))
    )
    for side, sequences in sides.items():
        for number, sequence in enumerate(sequences[:_MOST_SEQUENCES], 1):
            title = side if len(sequences) == 1 else f"{side}, sequence {number} of {len(sequences):,}"
            start, token_ids = len(sequence.prompt_ids), sequence.prompt_ids + sequence.completion_ids
            scored = range(len(sequence.completion_ids)) if sequence.scored is None else sequence.scored
            learnt, note = {start + offset for offset in scored}, f"{len(scored):,} learnt"
            if algorithm == "reward_model":
                token_ids, learnt, note = sequence.prompt_ids, {start - 1}, "scored at the last"
            yield f"\n--- {title}: {len(token_ids):,} tokens, {note}\n", False
            yield from _decoded(token_ids, learnt, tokenizer)
            yield "\n", False


def _decoded(token_ids: Sequence[int], learnt: Collection[int], tokenizer: Any) -> Iterator[Piece]:
    """Ordinary tokens that spell an added one get a dot, as the two would look alike."""
    detokenizer, added = Detokenizer(tokenizer), tokenizer.get_added_vocab()
    added_ids = set(added.values())
    spelling = re.compile(f"(?={any_of([text for text in added if len(text.strip()) > 1])}).")
    runs = groupby(range(len(token_ids)), lambda at: (at in learnt, token_ids[at] in added_ids))
    for (is_learnt, is_added), run in runs:
        positions = list(run)
        start, stop = positions[0], positions[-1] + 1
        text = detokenizer.text(token_ids[max(0, start - 8) : start], token_ids[start:stop])
        if is_added:  # a picture's placeholder, hundreds of times
            text = _REPEATED.sub(lambda run: f"{run[1]}\u00d7{len(run[0]) // len(run[1]):,}", text)
        yield text if is_added else spelling.sub("\\g<0>\u00b7", text), is_learnt
