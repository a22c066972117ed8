"""The sampled groups that a checkpoint holds and that have yet to be trained on, as a file in its folder.

They are scored after the resume, by the rewards as they are then.
"""

import json
from collections.abc import Collection, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from syncline.config.secrets import scrub_keys
from syncline.data.tokenised import Tokenised
from syncline.errors import InputError
from syncline.processes.values import scrubbed
from syncline.samples import Completion, EpisodeRecord, Group, Prompt

NAME = "lookahead.jsonl"


def dump_lookahead(groups: Sequence[Group]) -> dict[str, bytes]:
    records = (
        {
            "draw": group.draw,
            "row": group.prompt.row,
            "prompt_ids": group.prompt.token_ids,  # an environment may have added to the row's
            "completions": [_unscored(completion) for completion in group.completions],
        }
        for group in groups
    )
    lines = (json.dumps(record, default=np.ndarray.tolist) + "\n" for record in records)
    return {NAME: "".join(lines).encode()} if groups else {}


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
            completions = [_completion(**fields) for fields in record["completions"]]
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


def _unscored(completion: Completion) -> dict[str, Any]:
    fields = asdict(replace(completion, reward=None, scores={}, extras={}, failed=False))
    if episode := fields["episode"]:
        episode["environment"] = scrubbed(episode["environment"], scrub_keys)
        for sequence in (fields, *fields["earlier"]):
            del sequence["episode"]["template_arguments"]  # training has the tokens
    return fields


def _completion(
    episode: dict[str, Any] | None = None, earlier: Sequence[dict[str, Any]] = (), **fields: Any
) -> Completion:
    record = EpisodeRecord(**episode) if episode else None
    if record and episode and "turns" not in episode:  # version 1 has no count
        record.turns = sum(message["role"] == "assistant" for message in record.messages)
    return Completion(**fields, episode=record, earlier=[_completion(**each) for each in earlier])
