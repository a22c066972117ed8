"""The folder that a program runs in, which goes when it ends."""

import fcntl
import glob
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

_PREFIX = "syncline-program-"


@contextmanager
def program_folder(parent: str) -> Iterator[str]:
    with ExitStack() as stack:
        while True:  # until it is locked, a new folder can be taken for an abandoned one
            folder = tempfile.mkdtemp(prefix=_PREFIX, dir=parent)
            with suppress(FileNotFoundError):
                stack.enter_context(_locked(folder, fcntl.LOCK_EX))
            if os.path.isdir(folder):
                break
        stack.callback(_remove, folder)
        yield folder


def remove_abandoned(parent: str) -> None:
    """Those of servers that were killed."""
    for folder in glob.glob(os.path.join(glob.escape(parent), f"{_PREFIX}*")):
        with suppress(OSError):
            if os.lstat(folder).st_uid == os.getuid() and not os.path.islink(folder):
                with _locked(folder, fcntl.LOCK_EX | fcntl.LOCK_NB) as is_held:
                    if is_held:
                        _remove(folder)


@contextmanager
def _locked(folder: str, how: int) -> Iterator[bool]:
    fd, is_held = os.open(folder, os.O_RDONLY | os.O_DIRECTORY), False
    with suppress(OSError):  # another holds it, or the disk has no locks
        fcntl.flock(fd, how)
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
