"""Writing files and folders so that a reader, or a run that was killed, finds them whole or not at all."""

import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def replacing(path: Path, draft: Path | None = None) -> Iterator[Path]:
    """Gives a path at which to make a file or a folder, and renames it to `path` if the block ends well.

    The draft lies beside `path`, unless `draft` names another place on the same disk.
    """
    draft = draft or path.parent / f".{path.name}.draft-{uuid.uuid4().hex}"
    try:
        yield draft
        fsync(draft)
        draft.replace(path)
    except BaseException:
        remove(draft)
        raise


def replace_file(path: Path, lines: Iterable[bytes]) -> None:
    with replacing(path) as draft, draft.open("wb") as file:
        file.writelines(lines)


def remove(path: Path) -> None:
    """Deletes a file or a folder, as far as it can."""
    shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        path.unlink()


def fsync(path: Path) -> None:
    """Puts a file's bytes, or a folder's list of names, on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
