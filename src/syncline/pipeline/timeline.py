"""A step's timed tasks, as Chrome trace JSON that Perfetto opens."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from syncline.pipeline.graph import Task


@dataclass(frozen=True)
class Event:
    """One task as it really ran, without the wait for its input. Times are `time.time()`."""

    task: Task
    start_s: float
    end_s: float


def write_timeline(path: str | Path, events_by_rank: Sequence[Sequence[Event]]) -> None:
    """One track for each rank, with time counted from the first event."""
    origin_s = min((event.start_s for events in events_by_rank for event in events), default=0.0)
    records: list[dict[str, Any]] = []
    for rank, events in enumerate(events_by_rank):
        track = {"pid": 1, "tid": rank + 1}  # Perfetto takes thread 0 for the kernel's idle task
        records.append({"ph": "M", "name": "thread_name", "args": {"name": f"rank {rank}"}, **track})
        records += [_record(event, origin_s) | track for event in events]
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"traceEvents": records, "displayTimeUnit": "ms"}), encoding="utf-8")


def _record(event: Event, origin_s: float) -> dict[str, Any]:
    kind, stage, micro_batch = event.task
    start_us, end_us = (round((time_s - origin_s) * 1e6) for time_s in (event.start_s, event.end_s))
    record = {"ph": "X", "name": kind, "cat": kind, "ts": start_us, "dur": end_us - start_us}
    if event.task.once_a_step:
        return record
    return record | {"name": f"{kind} {micro_batch}", "args": {"stage": stage, "micro_batch": micro_batch}}
