"""The folder that a program runs in, which goes when it ends."""

import fcntl
import glob
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_PREFIX = "syncline-program-"
_UNLOCKED_S = 10  # a new folder has no lock yet


@contextmanager
def program_folder(parent: str) -> Iterator[str]:
    folder = tempfile.mkdtemp(prefix=_PREFIX, dir=parent)
    with _locked(folder):
        try:
            yield folder
        finally:
            _remove(folder)


def remove_abandoned(parent: str) -> None:
    """Those of servers that were killed."""
    for folder in glob.glob(os.path.join(glob.escape(parent), f"{_PREFIX}*")):
        with suppress(OSError):
            found = os.lstat(folder)
            is_ours = found.st_uid == os.getuid() and not os.path.islink(folder)
            if is_ours and found.st_mtime < time.time() - _UNLOCKED_S:
                with _locked(folder) as is_held:
                    if is_held:
                        _remove(folder)


@contextmanager
def _locked(folder: str) -> Iterator[bool]:
    fd, is_held = os.open(folder, os.O_RDONLY | os.O_DIRECTORY), False
    with suppress(OSError):  # another holds it, or the disk has no locks
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        is_held = True
    try:
        yield is_held
    finally:
        os.close(fd)


def _remove(folder: str) -> None:
    for _, folders, _, fd in os.fwalk(folder):  # a program may make folders that it can't list
        for name in folders:
            with suppress(OSError, NotImplementedError, ValueError):
                os.chmod(name, 0o700, dir_fd=fd, follow_symlinks=False)
    shutil.rmtree(folder, ignore_errors=True)
