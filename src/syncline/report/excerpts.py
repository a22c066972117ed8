"""The few samples that a report shows, cut down to a size that doesn't grow with the run."""

import json
from collections.abc import Iterable
from itertools import groupby
from pathlib import Path
from typing import Any

from syncline.report.folder import Record
from syncline.report.history import spread_samples

_SAMPLE_STEPS, _SAMPLES_PER_STEP, _MOST_CHARACTERS, _MOST_EXTRAS = 6, 16, 1200, 6
_MOST_TURNS = 8
_SHOWN_APART = {"step", "row", "group", "prompt", "completion", "finish_reason", "reward", "advantage"}
_TOO_LONG = {"prompt_ids", "completion_ids", "logprobs", "versions", "tool_mask", "messages"}

Counted = list[tuple[dict[str, Any], int]]


def sample_excerpts(run_dir: Path) -> dict[int, list[Counted]]:
    """By step, then by group."""
    return {
        step: [_counted(group) for _, group in groupby(records, lambda record: record.get("group"))]
        for step, records in spread_samples(run_dir, _SAMPLE_STEPS, _SAMPLES_PER_STEP).items()
    }


def _counted(group: Iterable[Record]) -> Counted:
    """Each different sample, and how often it came."""
    samples = list(map(_sample, group))
    return [(sample, samples.count(sample)) for i, sample in enumerate(samples) if sample not in samples[:i]]


def _sample(record: Record) -> dict[str, Any]:
    extras = [(name, value) for name, value in record.items() if name not in _SHOWN_APART | _TOO_LONG]
    return {
        "row": record.get("row"),
        "prompt": clipped(str(record.get("prompt", ""))),
        "turns": _turns(record),
        "reward": record.get("reward"),
        "advantage": record.get("advantage"),
        "tokens": len(record.get("completion_ids", ())),
        "is_cut_off": record.get("finish_reason") == "length",
        "extras": {name: clipped(as_text(value), 100) for name, value in extras[:_MOST_EXTRAS]},
    }


def _turns(record: Record) -> list[tuple[str, str]]:
    """Who said what. A completion of one turn needs no speaker."""
    messages = record.get("messages")
    if "tool_mask" not in record or not messages:
        return [("", clipped(str(record.get("completion", ""))))]
    turns = []
    for message in messages:
        calls = [as_text(call.get("function", call)) for call in message.get("tool_calls", ())]
        text = "\n".join(filter(None, [str(message.get("content") or ""), *calls]))
        turns.append((str(message.get("role")), clipped(text, _MOST_CHARACTERS // 3)))
    if (left_out := len(turns) - _MOST_TURNS) > 0:
        turns[_MOST_TURNS // 2 : -_MOST_TURNS // 2] = [("", f"[… {left_out} more …]")]
    return turns


def clipped(text: str, most: int = _MOST_CHARACTERS) -> str:
    """Keeps both ends, since an answer usually comes last."""
    if len(text) <= most + 40:
        return text
    return f"{text[: most // 2]} [… {len(text) - most:,} characters …] {text[-most // 2 :]}"


def as_text(value: Any) -> str:
    return clipped(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str))
