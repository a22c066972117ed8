"""What `syncline score` prints."""

from collections.abc import Iterator
from typing import Any

from syncline.processes.values import without_middle
from syncline.recipes.score import Scored
from syncline.report.metrics import prompt_text
from syncline.report.scrubbing import one_line
from syncline.samples import Completion

_SHOWN_CHARACTERS = 400


def as_text(scored: Scored) -> str:
    lines, reasons = [], _reasons(scored)
    for group in scored.groups:
        lines += [one_line(group.prompt.place), f"  prompt      {_shown(prompt_text(group.prompt))}"]
        for completion in group.completions:
            cut_off = " (cut off)" * (completion.finish_reason == "length")
            lines.append(f"  completion  {_shown(completion.text)}{cut_off}")
            cells = [(one_line(name), text) for name, text in _cells(completion, scored, reasons)]
            width = max(len(name) for name, _ in cells)
            lines += [f"    {name:<{width}}  {text}" for name, text in cells]
    firsts = {(each.reward, each.reason): each for each in reversed(scored.faults)}
    for fault in reversed(firsts.values()):
        reason = fault.reason.replace("\n", "\n  ")
        lines.append(f'\nReward "{one_line(fault.reward)}" on {one_line(fault.place)}: it {reason}')
    return "\n".join(lines)


def as_json(scored: Scored) -> dict[str, Any]:
    reasons = _reasons(scored)
    samples = [
        {
            "source": group.prompt.source,
            "row": group.prompt.row,
            "completion": each.text,
            "reward": each.reward,
        }
        | each.extras
        | {"scores": each.scores, "failures": reasons.get(each, {})}
        for group in scored.groups
        for each in group.completions
    ]
    return {"samples": samples}


def _reasons(scored: Scored) -> dict[Completion, dict[str, str]]:
    found: dict[Completion, dict[str, str]] = {}
    for fault in scored.faults:
        found.setdefault(fault.completion, {})[fault.reward] = fault.reason
    return found


def _cells(
    completion: Completion, scored: Scored, reasons: dict[Completion, dict[str, str]]
) -> Iterator[tuple[str, str]]:
    fault = completion.episode and completion.episode.fault
    for name, score in completion.scores.items():
        weight = f" * {scored.weights[name]:g}" if score is not None and scored.weights[name] != 1 else ""
        has_failed = fault or name in reasons.get(completion, ())
        yield name, _number(score) + weight + (" (failed)" if has_failed else "")
    yield "= reward", _number(completion.reward)
    yield from ((name, _shown(value)) for name, value in completion.extras.items() if value is not None)
    if fault:
        yield "episode_error", _shown(fault)


def _number(score: float | None) -> str:
    return "None" if score is None else f"{score:g}"


def _shown(value: Any) -> str:
    """As a literal, so that a model's text stays on its line. Its end is kept, where the answer is."""
    if isinstance(value, str):
        return repr(without_middle(value, _SHOWN_CHARACTERS))
    return without_middle(repr(value), _SHOWN_CHARACTERS)
