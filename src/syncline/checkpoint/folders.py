"""Checkpoints' folders: their names, and replacing or deleting one with no harm to the user's files in it."""

import os
import re
import shutil
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

from syncline.checkpoint import flex
from syncline.checkpoint.manifest import MANIFEST, read_manifest
from syncline.errors import InputError
from syncline.files import fsync

SAVING, DELETING, REPLACED, DAMAGED = ".saving-", ".deleting-", ".replaced-", "damaged-"
LEFTOVER = re.compile(rf"({re.escape(SAVING)}\d{{6,}}-|{re.escape(DELETING)})[0-9a-f]{{8}}")


def finish_replacing(path: str | os.PathLike[str]) -> Path:
    """Puts back the checkpoint at `path`, if a save was killed between its two renames. Gives the real path."""
    real = Path(os.path.realpath(os.path.expanduser(path)))
    if not real.exists() and (older := real.with_name(REPLACED + real.name)).exists():
        older.rename(real)
    return real


def step_folder(folder: Path, step: int) -> Path:
    return folder / f"step-{step:06}"


def latest_run_state(folder: Path) -> dict[str, Any]:
    """Of the newest checkpoint whose manifest is sound, without a look at its tensors. Empty if there is none."""
    for step in reversed(steps_in(folder)):
        with suppress(InputError):
            return read_manifest(step_folder(folder, step)).run_state or {}
    return {}


def steps_in(folder: Path) -> list[int]:
    names = (re.fullmatch(r"step-(\d{6}|[1-9]\d{6,})", path.name) for path in folder.glob("step-*"))
    return sorted(int(name[1]) for name in names if name)


def is_checkpoint(path: Path) -> bool:
    """Whole or damaged."""
    return (path / MANIFEST).exists() or any(path.glob(flex.PART_PATTERN))


def retire(older: Path, newer: Path) -> None:
    """What the user had put in the checkpoint goes to the one that takes its place."""
    for name in _files_in(older)[1]:
        if not os.path.lexists(newer / name):
            (newer / name).parent.mkdir(parents=True, exist_ok=True)
            (older / name).rename(newer / name)
    delete(older)


def delete(path: Path) -> None:
    if path.is_symlink():
        return
    own, foreign = _files_in(path)
    if foreign:  # they stay where they are
        for name in own:
            (path / name).unlink()
        return
    doomed = path.rename(path.parent / f"{DELETING}{uuid.uuid4().hex[:8]}")
    fsync(path.parent)
    shutil.rmtree(doomed, ignore_errors=True)  # what stays is cleared by the next run


def _files_in(path: Path) -> tuple[list[str], list[str]]:
    """Those that the manifest lists, itself last, and the others. With no sound manifest, all are others."""
    found = {
        each.relative_to(path).as_posix()
        for each in path.rglob("*")
        if each.is_symlink() or not each.is_dir()
    }
    try:
        own = [name for name in (*read_manifest(path).files, MANIFEST) if name in found]
    except InputError:
        own = []
    return own, sorted(found.difference(own))
