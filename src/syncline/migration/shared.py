"""Rules that are the same for TRL and verl, but for the keys' names."""

import re
from collections import Counter
from typing import Any

from syncline.migration.translation import Translation


def steps_per_batch(t: Translation) -> int:
    counts = t.value("algorithm.num_minibatches"), t.value("algorithm.num_iterations")
    parts, passes = (count if isinstance(count, int) and count > 0 else 1 for count in counts)
    return parts * passes


def total_length(t: Translation, prompt: str) -> None:
    completion = t.value("rollout.max_completion_length")
    if (length := t.count(prompt)) and t.spelling(prompt) and isinstance(completion, int):
        t.put("data.max_length", length + completion, prompt, assumed="plus rollout.max_completion_length")
        t.notes.append(t.framework.by_name[prompt].note.replace(", so add the two", ""))


def least_rate(t: Translation, optimizer: str, share: str) -> None:
    rate = t.value(f"{optimizer}.learning_rate")
    if (ratio := t.number(share)) and isinstance(rate, int | float):
        t.put(f"{optimizer}.min_learning_rate", float(f"{rate * ratio:.12g}"), share)


def loggers(t: Translation, name: str) -> None:
    names = [str(each) for each in t.items(name)]
    if ours := [each for each in names if each in ("tensorboard", "wandb")]:
        t.put("log.to", ours, name)
    others = [each for each in names if each not in (*ours, "none", "console", "file")]
    if others and ours:
        t.notes.append(f"log.to takes only tensorboard and wandb, so it lacks {', '.join(others)}.")
    elif others:
        t.leave(name, "Metrics go to metrics.jsonl, and with log.to also to tensorboard or wandb.")
    t.agree(name)


def sources(entries: list[dict[str, Any]]) -> Any:
    """As `data.train` or `data.eval` takes them, in short where that will do."""
    if len(entries) == 1:
        return entries[0]["path"]
    stems = [re.split(r"[:@.*?]", entry["path"].rstrip("/").rpartition("/")[2])[0] for entry in entries]
    if len(set(stems)) < len(stems):  # as in gsm8k/test.parquet and math/test.parquet
        seen = Counter[str]()
        for entry in entries:
            tail = "/".join(entry["path"].removesuffix(".parquet").split("/")[-2:])
            seen[name := "-".join(re.findall(r"\w+", tail))[-90:] or "data"] += 1
            entry["name"] = name if seen[name] == 1 else f"{name}.{seen[name]}"
    return [entry if len(entry) > 1 else entry["path"] for entry in entries]
