"""The sampled groups that a checkpoint holds and that have yet to be trained on, as a file in its folder.

They are scored after the resume, by the rewards as they are then. Pictures are named by their digests. A row's own
are read from the row again, and any other is in the first line that has it.
"""

import base64
import json
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from syncline.config.secrets import scrub_keys
from syncline.data.mixture import Mixture
from syncline.errors import InputError
from syncline.messages import image_parts, with_image_parts
from syncline.pictures import Picture
from syncline.placeholders import Pictures, Shown
from syncline.processes.values import scrubbed
from syncline.replay import Replay, dump_kept, dump_piece, read_kept, read_piece
from syncline.samples import Completion, EpisodeRecord, Group, Prompt

NAME = "lookahead.jsonl"


def dump_lookahead(groups: Sequence[Group]) -> dict[str, bytes]:
    stored: set[Picture] = set()
    lines = (json.dumps(_record(each, stored), default=np.ndarray.tolist).encode() + b"\n" for each in groups)
    return {NAME: b"".join(lines)} if groups else {}


def _record(group: Group, stored: set[Picture]) -> dict[str, Any]:
    """Adds to the pictures that are `stored`."""
    own, files = _of_row(group.prompt), []

    def name(picture: Picture) -> str:
        if picture not in stored and picture not in own:
            stored.add(picture)
            files.append(base64.b64encode(picture.data).decode())
        return picture.digest

    pieces = {  # of experts, which its sequences share, and name by their places here
        id(piece): piece
        for completion in group.completions
        for each in completion.sequences
        for piece in (each.replay.experts if each.replay else ())
    }
    places = {key: place for place, key in enumerate(pieces)}
    record = {
        "draw": group.draw,
        "row": group.prompt.index,
        "prompt_ids": group.prompt.token_ids,  # an environment may have added to the row's
        "completions": [_unscored(completion, places, name) for completion in group.completions],
    }
    optional = {
        "experts": [*map(dump_piece, pieces.values())],
        "row_pictures": [each.digest for each in own],
        "prompt_pictures": _named(group.prompt.pictures, name),
        "picture_files": files,
    }
    return record | {key: value for key, value in optional.items() if value}


def read_lookahead(folder: Path, prompts: Mixture[Prompt], mended_rows: Collection[int]) -> dict[int, Group]:
    """By draw. Rows in flight that the file lacks are sampled again, as are those that now ask something else."""
    if not (folder / NAME).exists():
        return {}
    groups, stored = {}, dict[str, Picture]()
    for number, line in enumerate((folder / NAME).read_bytes().splitlines(), 1):
        try:
            record = json.loads(line)
            pieces = [read_piece(*each) for each in record.get("experts", ())]
            files = (Picture.of(base64.b64decode(each)) for each in record.get("picture_files", ()))
            stored |= {each.digest: each for each in files}
            if (prompt := prompts[record["row"]]) is None:
                continue
            own = _of_row(prompt)
            if [each.digest for each in own] != record.get("row_pictures", []):
                continue
            find = (stored | {each.digest: each for each in own}).__getitem__
            completions = [_completion(pieces, find, **fields) for fields in record["completions"]]
            is_same = prompt.token_ids == record["prompt_ids"] and not completions[0].episode
            if is_same or record["row"] not in mended_rows:
                pictures = _found(record.get("prompt_pictures", ()), find)
                prompt = replace(prompt, token_ids=record["prompt_ids"], pictures=pictures)
                groups[record["draw"]] = Group(record["draw"], prompt, completions)
        except (ValueError, LookupError, TypeError, OverflowError) as error:
            raise InputError(
                f"{folder / NAME}, line {number}: not a group of samples ({error!r})."
            ) from error
    return groups


def _unscored(
    completion: Completion, places: Mapping[int, int], name: Callable[[Picture], str]
) -> dict[str, Any]:
    bare = replace(completion, reward=None, scores={}, extras={}, failed=False, earlier=(), replay=None)
    bare.episode, bare.pictures = bare.episode and _with_pictures(bare.episode, name), None
    fields = asdict(bare)
    fields["earlier"] = [_unscored(each, places, name) for each in completion.earlier]
    fields["pictures"] = completion.pictures and _named(completion.pictures, name)
    if episode := fields["episode"]:
        episode["environment"] = scrubbed(episode["environment"], scrub_keys)
        del episode["template_arguments"]  # training has the tokens
    if replay := completion.replay:
        experts = [places[id(piece)] for piece in replay.experts]
        fields["replay"] = {"kept": dump_kept(replay.kept), "experts": experts}
    return fields


def _completion(
    pieces: Sequence[np.ndarray],
    find: Callable[[str], Picture],
    episode: dict[str, Any] | None = None,
    earlier: Sequence[dict[str, Any]] = (),
    replay: dict[str, Any] | None = None,
    pictures: Sequence[Any] | None = None,
    **fields: Any,
) -> Completion:
    record = _with_pictures(EpisodeRecord(**episode), find) if episode else None
    if record and episode and "turns" not in episode:  # version 1 has no count
        record.turns = sum(message["role"] == "assistant" for message in record.messages)
    if replay:
        fields["replay"] = Replay(
            read_kept(replay["kept"]), tuple(pieces[place] for place in replay["experts"])
        )
    fields["pictures"] = None if pictures is None else _found(pictures, find)
    return Completion(
        **fields, episode=record, earlier=[_completion(pieces, find, **each) for each in earlier]
    )


def _of_row(prompt: Prompt) -> list[Picture]:
    return [part["image"] for part in image_parts(prompt.content)]


def _with_pictures(episode: EpisodeRecord, change: Callable[[Any], Any]) -> EpisodeRecord:
    prompt, messages = (
        with_image_parts(each, lambda part: part | {"image": change(part["image"])})
        for each in (episode.prompt, episode.messages)
    )
    return replace(episode, prompt=prompt, messages=messages)


def _named(pictures: Pictures, name: Callable[[Picture], str]) -> list[Any]:
    return [[name(each.picture), each.token_id, each.tokens, each.grid] for each in pictures]


def _found(named: Sequence[Any], find: Callable[[str], Picture]) -> Pictures:
    return tuple(
        Shown(find(digest), token, count, grid and (grid[0], grid[1])) for digest, token, count, grid in named
    )
