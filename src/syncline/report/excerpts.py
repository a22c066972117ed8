"""The few samples that a report shows, cut down to a size that doesn't grow with the run."""

import json
import logging
from collections.abc import Iterable
from functools import partial
from itertools import groupby, islice
from pathlib import Path
from typing import Any

from syncline.config.secrets import scrub
from syncline.errors import InputError
from syncline.report.folder import THUMBNAILS, Record
from syncline.report.history import is_figure, records_at, spread_samples
from syncline.report.thumbnails import SAMPLES_PER_STEP, Thumbnails

logger = logging.getLogger(__name__)

_SAMPLE_STEPS, _MOST_CHARACTERS, _MOST_EXTRAS, _MOST_PICTURES = 6, 1200, 6, 8
_MOST_TURNS, _MOST_PROMPT_TURNS, _MOST_SEQUENCES, _MOST_SCORES = 8, 2, 3, 12
_SHOWN_APART = {"step", "row", "group", "prompt", "completion", "finish_reason", "reward", "advantage"}
_SHOWN_APART |= {"episode", "episode_error", "pictures", "source", "scores"}
_OF_EVALUATION = {"completion_tokens", "verdict", "thumbnails"}
_TOO_LONG = {
    "prompt_ids",
    "completion_ids",
    "logprobs",
    "versions",
    "tool_mask",
    "messages",
    "prompt_messages",
}

Turn = tuple[str, str, list[str]]  # the speaker, what was said, and its pictures' digests
Counted = list[tuple[dict[str, Any], int]]


def sample_excerpts(run_dir: Path) -> dict[int, tuple[list[Counted], Thumbnails]]:
    """By step, then by group."""
    try:
        samples = spread_samples(run_dir, _SAMPLE_STEPS, SAMPLES_PER_STEP, excerpt)
    except InputError as error:
        logger.warning("The report shows no samples. %s", error)
        return {}
    return {
        step: (
            [_counted(group) for _, group in groupby(records, lambda sample: sample["group"])],
            thumbnails_at(run_dir, step),
        )
        for step, records in samples.items()
    }


def thumbnails_at(run_dir: Path, step: int) -> Thumbnails:
    try:
        return Thumbnails(next(records_at(run_dir / THUMBNAILS, step), {}))
    except InputError as error:
        logger.warning("The report shows no pictures of step %d. %s", step, error)
        return Thumbnails({})


def _counted(group: Iterable[dict[str, Any]]) -> Counted:
    """Each different sample, and how often it came."""
    samples = list(group)
    return [(sample, samples.count(sample)) for i, sample in enumerate(samples) if sample not in samples[:i]]


def excerpt(lines: Iterable[Record]) -> dict[str, Any]:
    """Of an episode's sequences, the first few and the last: each one's number, its prompt and what followed."""
    sequences, tokens, thumbnails = list[tuple[int, list[Turn], list[Turn]]](), 0, dict[str, Any]()
    for number, record in enumerate(lines, 1):
        opening = _ends(_listed(record.get("prompt_messages"), dict), _MOST_PROMPT_TURNS, _MOST_CHARACTERS)
        sequences[_MOST_SEQUENCES - 1 :] = [(number, opening, _turns(record))]
        # The model's own, as in the metrics: branches repeat the rest.
        own = _listed(record.get("tool_mask"), int).count(1)
        tokens += own or len(_listed(record.get("completion_ids"), int))
        if is_held_out := "completion_ids" not in record and type(record.get("completion_tokens")) is int:
            tokens += record["completion_tokens"]
            thumbnails |= _named(record.get("thumbnails"), _MOST_PICTURES)
    apart = _SHOWN_APART | _TOO_LONG | (_OF_EVALUATION if is_held_out else set())
    extras = [(name, value) for name, value in record.items() if name not in apart]
    scores = _named(record.get("scores"), _MOST_SCORES).items()
    return {
        "row": clipped(str(record.get("row")), 100),
        "source": clipped(str(record.get("source") or ""), 100),
        "group": clipped(str(record.get("group")), 100),
        "prompt": ("", clipped(str(record.get("prompt", ""))), _digests(record.get("pictures"), "digest")),
        "sequences": sequences,
        "error": clipped(str(record.get("episode_error") or "")),
        "reward": record["reward"] if is_figure(record.get("reward")) else None,
        "advantage": record["advantage"] if is_figure(record.get("advantage")) else None,
        "scores": {clipped(name, 100): score if is_figure(score) else None for name, score in scores},
        "tokens": tokens,
        "thumbnails": thumbnails,
        "is_cut_off": record.get("finish_reason") == "length",
        "extras": {clipped(name, 100): clipped(as_text(value), 100) for name, value in extras[:_MOST_EXTRAS]},
    }


def _turns(record: Record) -> list[Turn]:
    """Who said what. A completion of one turn needs no speaker."""
    messages = _listed(record.get("messages"), dict)
    if not (messages and record.keys() & {"tool_mask", "prompt_messages"}):
        return [("", clipped(str(record.get("completion", ""))), [])]
    return _ends(messages, _MOST_TURNS, _MOST_CHARACTERS // 3)


def _ends(messages: list[dict[str, Any]], most: int, characters: int) -> list[Turn]:
    turn = partial(_turn, characters=characters)
    if (left_out := len(messages) - most) <= 0:
        return list(map(turn, messages))
    first, last = messages[: most // 2], messages[-most // 2 :]
    return [*map(turn, first), ("", f"[… {left_out} more …]", []), *map(turn, last)]


def _turn(message: dict[str, Any], characters: int) -> Turn:
    calls = [as_text(call.get("function", call)) for call in _listed(message.get("tool_calls"), dict)]
    reasoning = f"(reasoning: {message['reasoning_content']})" if message.get("reasoning_content") else ""
    content = message.get("content") or ""
    said = [str(part.get("text", "")) for part in _listed(content, dict)] or [str(content)]
    text = "\n".join(filter(None, [reasoning, *said, *calls]))
    return clipped(str(message.get("role")), 100), clipped(text, characters), _digests(content, "image")


def _digests(parts: Any, key: str) -> list[str]:
    """Past the most that a turn shows, one that no picture has stands for the rest."""
    found = [str(part[key])[:100] for part in _listed(parts, dict) if key in part]
    return found[:_MOST_PICTURES] + [""] * (len(found) > _MOST_PICTURES)


def _listed(value: Any, kind: type) -> list[Any]:
    return [item for item in value if isinstance(item, kind)] if isinstance(value, list) else []


def _named(value: Any, most: int) -> dict[str, Any]:
    return dict(islice(value.items(), most)) if isinstance(value, dict) else {}


def clipped(text: str, most: int = _MOST_CHARACTERS) -> str:
    """Keeps both ends, since an answer usually comes last."""
    if len(text) <= most + 40:
        return text
    # Scrubbed with a margin, since the cut may fall inside a credential.
    start, end = scrub(text[: 2 * _MOST_CHARACTERS]), scrub(text[-2 * _MOST_CHARACTERS :])
    return f"{start[: most // 2]} [… {len(text) - most:,} characters …] {end[-most // 2 :]}"


def as_text(value: Any) -> str:
    return clipped(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str))
