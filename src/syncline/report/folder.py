"""A run's folder: its lock, its config and its logs."""

import json
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import filelock

from syncline.errors import InputError, RunError
from syncline.files import replace_file

CONFIG, METRICS, SAMPLES, REPORT = "config.yaml", "metrics.jsonl", "samples.jsonl", "report.html"
EXAMPLE, TIMELINE, THUMBNAILS, LOCK = "example.txt", "timeline.json", "thumbnails.jsonl", ".lock"
EVAL_SAMPLES = "eval_samples.jsonl"
LOGS = METRICS, SAMPLES, THUMBNAILS, EVAL_SAMPLES
Record = Mapping[str, Any]


class RunFolder(AbstractContextManager["RunFolder"]):
    """Holds the lock until it is closed. The system drops the lock with the process, so none goes stale."""

    def __init__(self, path: Path, key: str = "output_dir") -> None:
        """`key` is what the user knows the folder as."""
        self.path, self._key = path, key
        try:
            path.mkdir(parents=True, exist_ok=True)
            self._lock = (path / LOCK).open("a")
        except OSError as error:
            raise InputError(f"{key}: can't write to {path} ({error.strerror}). Choose another.") from error
        try:
            # Not a FileLock, which doesn't tell when its file is removed, and falls back to locks that go stale.
            is_ours = filelock.lock_descriptor(self._lock.fileno(), blocking=False)
        except OSError as error:
            self._lock.close()
            raise InputError(
                f"{key}: the disk of {path} has no file locks (flock: {error.strerror}), so two runs could "
                "write there at once. Choose a folder on another disk, or mount it with flock."
            ) from error
        if not is_ours:
            self._lock.close()
            raise InputError(f"{key}: another run is using {path}. Stop it, or choose another.")

    def __exit__(self, *exception: object) -> None:
        self._lock.close()

    @property
    def is_held(self) -> bool:
        """False once the folder has been deleted or moved, after which its path may be another run's."""
        try:
            return os.path.samestat(os.fstat(self._lock.fileno()), (self.path / LOCK).stat())
        except FileNotFoundError:
            return False

    def require_held(self) -> None:
        if not self.is_held:
            raise RunError(
                f"{self._key}: {self.path} was deleted or moved while this run was using it. The run has stopped, "
                "and writes nothing more there."
            )

    def write(self, name: str, lines: Iterable[bytes]) -> None:
        with self.writing(name):
            replace_file(self.path / name, lines)

    def append(self, name: str, records: Iterable[Record]) -> None:
        with self.writing(name), (self.path / name).open("a", encoding="utf-8") as file:
            file.writelines(map(as_line, records))

    def flush(self) -> None:
        """Puts the logs on the disk. Call it before a save, as a checkpoint must never be ahead of them."""
        for name in self._logs():
            with self.writing(name), (self.path / name).open("ab") as file:
                os.fsync(file.fileno())

    def rewind(self, keep: Callable[[Record], bool]) -> None:
        """Drops from the logs what `keep` doesn't want, and any line that a kill tore.

        An evaluation's completions stay if its line of metrics does.
        """
        evaluated: set[int] = set()

        def is_kept(name: str, record: Record | None) -> bool:
            if record is None or name == EVAL_SAMPLES:
                return record is not None and record["step"] in evaluated
            if (kept := keep(record)) and name == METRICS and any(key.startswith("eval/") for key in record):
                evaluated.add(record["step"])
            return kept

        for name in self._logs():
            with self.writing(name), (self.path / name).open("a+b") as file:
                file.seek(0)
                self.write(name, (line for line in file if is_kept(name, parse_line(line))))

    def _logs(self) -> list[str]:
        """Only a run with pictures has thumbnails, and only one that samples held-out rows has those."""
        return [name for name in LOGS if name in (METRICS, SAMPLES) or (self.path / name).exists()]

    @contextmanager
    def writing(self, name: str) -> Iterator[None]:
        try:
            self.require_held()
            yield
        except OSError as error:
            raise RunError(f"Can't write to {self.path / name}: {error.strerror}.") from error


def start_of(path: Path, size: int) -> bytes:
    """A file's first bytes, which tell whether a run wrote it. Empty for a link, or for what can't be read."""
    try:
        if path.is_symlink() or not path.is_file():
            return b""
        with path.open("rb") as file:
            return file.read(size)
    except OSError:
        return b""


def as_line(record: Record) -> str:
    return json.dumps({name: _finite(value) for name, value in record.items()}) + "\n"


def parse_line(line: bytes) -> Record | None:
    try:
        record = json.loads(line)
    except ValueError:
        return None
    is_whole = line.endswith(b"\n") and isinstance(record, dict) and isinstance(record.get("step"), int)
    return record if is_whole else None


def _finite(value: Any) -> Any:
    """None for NaN and infinity, which JSON lacks."""
    return None if isinstance(value, float) and not math.isfinite(value) else value
