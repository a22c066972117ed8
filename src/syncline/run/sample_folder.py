"""The folder of `syncline sample`: three files that grow a batch at a time, and a record of how far they are whole."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import xxhash
from pydantic import BaseModel, ValidationError

from syncline.errors import InputError
from syncline.report.folder import SAMPLES, RunFolder
from syncline.runtime.identity import model_changes
from syncline.runtime.saved_state import Identity, Pins

ROWS, BEST, STATE = "rows.jsonl", "best.jsonl", ".syncline-sample"
NAMES = (SAMPLES, ROWS, BEST)
_CHUNK_BYTES = 2**20


class Job(BaseModel):
    """All that decides what the files hold."""

    identity: Identity
    settings: dict[str, Any]  # by the name that the user knows
    pins: Pins


class Tally(BaseModel):
    rows: int = 0  # that are done, from the first on
    skipped: int = 0
    rated: int = 0
    rate_sum: float = 0.0
    mixed: int = 0  # rows that were neither always right nor always wrong
    best: int = 0  # rows that are in best.jsonl
    failed: int = 0  # completions
    graders: dict[str, str | None] = {}  # by the source's key


class SampleState(BaseModel):
    job: Job
    tally: Tally = Tally()
    files: dict[str, tuple[int, str]] = {}  # the size and the digest of each
    is_writing: bool = False  # so what lies beyond those sizes is a torn batch, and not the user's
    # If bad input stopped the job, the digest of the rows that are done. The others, and the code, may be mended.
    rows_before_fault: str | None = None


def read_state(path: Path) -> SampleState | None:
    """None if no job has begun there. Refuses a folder in which one would replace a file."""
    if not (found := [path / name for name in NAMES if os.path.lexists(path / name)]):
        return None
    if not os.path.lexists(path / STATE):
        raise InputError(
            f"{found[0]} is not a file that `syncline sample` wrote. Move it, or choose another OUT."
        )
    try:
        return SampleState.model_validate_json((path / STATE).read_bytes())
    except (OSError, ValidationError):
        raise InputError(f"{path / STATE} is damaged, so the job can't go on. Choose another OUT.") from None


def differences(was: Job, now: Job, may_be_mended: bool) -> list[str]:
    """In words."""
    old, new = was.identity, now.identity
    found = [f"model: {change}" for change in model_changes(old.models["model"], new.models["model"])]
    for before, after in zip(old.reward_models.values(), new.reward_models.values(), strict=False):
        found += [f"a reward model: {change}" for change in model_changes(before, after)]
    if old.load_from != new.load_from:
        found.append("the weights of checkpoint.load_from have changed")
    found += [
        f"{key} was {value!r} and is now {now.settings.get(key)!r}"
        for key, value in was.settings.items()
        if now.settings.get(key) != value
    ]
    if not may_be_mended:
        found += ["the rows of data.train have changed"] * (old.rows != new.rows)
        found += [
            f"the code or the arguments of {key} have changed"
            for key in old.code
            if old.code[key] != new.code[key]
        ]
    return found


class SampleFiles:
    """Takes the files up where `state` says that they are whole."""

    def __init__(self, folder: RunFolder, state: SampleState) -> None:
        self._folder, self.state = folder, state
        self._sizes = {name: state.files.get(name, (0, ""))[0] for name in NAMES}
        self._digests = {name: self._checked(name) for name in NAMES}
        self.add({}, state.tally)

    def add(self, lines: Mapping[str, Iterable[bytes]], tally: Tally) -> None:
        """A batch's lines, by file. A kill at any moment leaves the job with all of them or none."""
        self.note(is_writing=True)
        for name in NAMES:
            with self._folder.writing(name), (self._folder.path / name).open("ab") as file:
                file.truncate(self._sizes[name])
                for line in lines.get(name, ()):
                    self._sizes[name] += file.write(line)
                    self._digests[name].update(line)
                file.flush()
                os.fsync(file.fileno())
        files = {name: (self._sizes[name], self._digests[name].hexdigest()) for name in NAMES}
        self.note(is_writing=False, files=files, tally=tally)

    def note(self, **changes: Any) -> None:
        self.state = self.state.model_copy(update=changes)
        self._folder.write(STATE, [self.state.model_dump_json().encode()])

    def _checked(self, name: str) -> xxhash.xxh3_128:
        path, digest, size = self._folder.path / name, xxhash.xxh3_128(), self._sizes[name]
        if not size and not os.path.lexists(path):
            return digest
        if path.is_file() and not path.is_symlink():
            with path.open("rb") as file:
                while chunk := file.read(min(_CHUNK_BYTES, size - file.tell())):
                    digest.update(chunk)
                is_same = not size or digest.hexdigest() == self.state.files[name][1]
                if is_same and (self.state.is_writing or not file.read(1)):
                    return digest
        raise InputError(
            f"{path} has been changed or removed since it was written, so the job can't go on. "
            "Put it back, or choose another OUT."
        )
