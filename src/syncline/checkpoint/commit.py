"""Turning the ranks' files into a whole checkpoint, in a folder that no reader knows of yet."""

import os
import threading
import time
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from syncline.checkpoint import flex
from syncline.checkpoint.form import ASSEMBLIES, CARRIED, assemblies_in, in_file_form
from syncline.checkpoint.hf_writing import write_file, write_stored
from syncline.checkpoint.manifest import Manifest
from syncline.checkpoint.model_files import write_model_files
from syncline.checkpoint.source import Source, policy_weights
from syncline.checkpoint.stored import Stored, of_role
from syncline.checkpoint.writer import SaveJob, take_receipt
from syncline.errors import RunError

POLL_S = 0.02


def collect_parts(
    jobs: Sequence[SaveJob], awaited: threading.Event, abandoned: threading.Event, timeout_s: float
) -> Manifest:
    """Wait for each rank that has something to write.

    While training goes on, a slow disk may take its time. Once the save is `awaited`, `timeout_s`
    without a byte written ends the wait. Once it is `abandoned`, only what has already come counts.
    """
    waiting = {job.rank: job for job in jobs if job.specs}
    parts = {}
    progress, since = -1, time.monotonic()
    while True:
        last_look = abandoned.is_set()
        for job in list(waiting.values()):
            if part := take_receipt(job):
                parts[waiting.pop(job.rank).rank] = part
        if not waiting:
            return flex.join_parts(parts[rank] for rank in sorted(parts))
        if (written := _bytes_written(waiting.values())) != progress or not awaited.is_set():
            progress, since = written, time.monotonic()
        if last_look or time.monotonic() - since > timeout_s:
            files = ", ".join(flex.part_name(rank) for rank in waiting)
            raise RunError(
                f"The run ended before {files} was written."
                if last_look
                else f"Waited {timeout_s:g} s for {files}. Its rank has died, or doesn't share this folder."
            )
        abandoned.wait(POLL_S)


def _bytes_written(jobs: Collection[SaveJob]) -> int:
    total = 0
    for job in jobs:
        with suppress(FileNotFoundError):
            total += os.stat(job.folder / flex.part_name(job.rank)).st_size
    return total


def complete_folder(
    folder: Path,
    shards: Manifest,
    formats: Collection[str],
    model_files: Mapping[str, bytes],
    carried: Mapping[str, Stored],
) -> Manifest:
    """Add all but the manifest to a folder of shards, and return the manifest of what it then holds."""
    source = Source(folder, "flex", flex.read_tensors(folder, shards))
    weights, assemblies = policy_weights(source), assemblies_in(model_files)
    files = {name: data for name, data in model_files.items() if name != ASSEMBLIES or "flex" in formats}
    write_model_files(folder, files, [each.dtype for each in weights.values()])
    added = list(files)
    if "hf" in formats:
        # From the shards on disk: gathering from the ranks would stop their training.
        added += write_stored(folder, in_file_form(weights, assemblies), of_role(carried, "policy"))
    if "flex" in formats:
        if carried:
            write_file(folder / CARRIED, carried)
            added.append(CARRIED)
        return Manifest(files={**shards.files, **flex.describe_files(folder, added)}, tensors=shards.tensors)
    for name in shards.files:
        (folder / name).unlink()
    return Manifest(files=flex.describe_files(folder, added), tensors={})
