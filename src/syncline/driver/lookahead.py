"""The sampled groups that a checkpoint holds and that have yet to be trained on, as a file in its folder.

They are scored after the resume, by the rewards as they are then.
"""

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from syncline.config.secrets import scrub_keys
from syncline.data.tokenised import Tokenised
from syncline.errors import InputError
from syncline.processes.values import scrubbed
from syncline.replay import Replay, dump_kept, dump_piece, read_kept, read_piece
from syncline.samples import Completion, EpisodeRecord, Group, Prompt

NAME = "lookahead.jsonl"


def dump_lookahead(groups: Sequence[Group]) -> dict[str, bytes]:
    lines = (json.dumps(_record(group), default=np.ndarray.tolist).encode() + b"\n" for group in groups)
    return {NAME: b"".join(lines)} if groups else {}


def _record(group: Group) -> dict[str, Any]:
    pieces = {  # of experts, which its sequences share, and name by their places here
        id(piece): piece
        for completion in group.completions
        for each in completion.sequences
        for piece in (each.replay.experts if each.replay else ())
    }
    places = {key: place for place, key in enumerate(pieces)}
    record = {
        "draw": group.draw,
        "row": group.prompt.row,
        "prompt_ids": group.prompt.token_ids,  # an environment may have added to the row's
        "completions": [_unscored(completion, places) for completion in group.completions],
    }
    return record | ({"experts": [*map(dump_piece, pieces.values())]} if pieces else {})


def read_lookahead(
    folder: Path, prompts: Tokenised[Prompt], mended_rows: Collection[int]
) -> dict[int, Group]:
    """By draw. Rows in flight that the file lacks are sampled again, as are those that now ask something else."""
    if not (folder / NAME).exists():
        return {}
    groups = {}
    for number, line in enumerate((folder / NAME).read_bytes().splitlines(), 1):
        try:
            record = json.loads(line)
            pieces = [read_piece(*each) for each in record.get("experts", ())]
            completions = [_completion(pieces, **fields) for fields in record["completions"]]
            if (prompt := prompts[record["row"]]) is None:
                continue
            is_same = prompt.token_ids == record["prompt_ids"] and not completions[0].episode
            if is_same or record["row"] not in mended_rows:
                prompt = replace(prompt, token_ids=record["prompt_ids"])
                groups[record["draw"]] = Group(record["draw"], prompt, completions)
        except (ValueError, LookupError, TypeError, OverflowError) as error:
            raise InputError(
                f"{folder / NAME}, line {number}: not a group of samples ({error!r})."
            ) from error
    return groups


def _unscored(completion: Completion, places: Mapping[int, int]) -> dict[str, Any]:
    fields = asdict(
        replace(completion, reward=None, scores={}, extras={}, failed=False, earlier=(), replay=None)
    )
    fields["earlier"] = [_unscored(each, places) for each in completion.earlier]
    if episode := fields["episode"]:
        episode["environment"] = scrubbed(episode["environment"], scrub_keys)
        del episode["template_arguments"]  # training has the tokens
    if replay := completion.replay:
        experts = [places[id(piece)] for piece in replay.experts]
        fields["replay"] = {"kept": dump_kept(replay.kept), "experts": experts}
    return fields


def _completion(
    pieces: Sequence[np.ndarray],
    episode: dict[str, Any] | None = None,
    earlier: Sequence[dict[str, Any]] = (),
    replay: dict[str, Any] | None = None,
    **fields: Any,
) -> Completion:
    record = EpisodeRecord(**episode) if episode else None
    if record and episode and "turns" not in episode:  # version 1 has no count
        record.turns = sum(message["role"] == "assistant" for message in record.messages)
    if replay:
        fields["replay"] = Replay(
            read_kept(replay["kept"]), tuple(pieces[place] for place in replay["experts"])
        )
    return Completion(**fields, episode=record, earlier=[_completion(pieces, **each) for each in earlier])
