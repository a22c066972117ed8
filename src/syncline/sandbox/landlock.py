"""Which files a program may use: Python's and the system's libraries to read, and its own folder to write."""

import ctypes
import os
import struct
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446  # the same on every processor
_EXECUTE, _WRITE_FILE, _READ_FILE, _READ_FOLDER = 1, 2, 4, 8
_RIGHTS_OF_VERSION = {1: 2**13 - 1, 2: 2**14 - 1, 3: 2**15 - 1}  # later ones add what seccomp refuses anyway
_NO_NEW_PRIVILEGES, _CAP_DAC_READ_SEARCH = 38, 1 << 2

# Not all of /usr, since containers keep projects in /usr/src.
_SYSTEM = (
    "/bin",
    "/lib",
    "/lib64",
    "/usr/bin",
    "/usr/lib",
    "/usr/lib64",
    "/usr/local/lib",
    "/usr/share/zoneinfo",
)
_SYSTEM_FILES = ("/etc/ld.so.cache", "/dev/urandom", "/dev/zero")

libc = ctypes.CDLL(None, use_errno=True)


def system_call(number: int, *arguments: Any) -> int:
    return checked(
        libc.syscall(*(ctypes.c_long(a) if isinstance(a, int) else a for a in (number, *arguments)))
    )


def checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


class Landlock:
    def __init__(self, packages: Sequence[str]) -> None:
        if sys.platform != "linux":
            raise OSError("it needs Linux")
        try:
            self._all_rights = _RIGHTS_OF_VERSION[min(system_call(_CREATE_RULESET, None, 0, 1), 3)]
        except OSError as error:
            raise OSError(f"it needs Landlock, which Linux has from 5.13 on ({error.strerror})") from None
        # A project may be its own virtual environment, so only these parts of one are open.
        venv = os.path.dirname(os.path.dirname(sys.executable))
        python = [os.path.join(sys.base_prefix, part) for part in ("bin", "lib", sys.platlibdir)]
        rights = dict.fromkeys([*_SYSTEM, *python, *packages], _EXECUTE | _READ_FILE | _READ_FOLDER)
        rights |= dict.fromkeys([*_SYSTEM_FILES, os.path.join(venv, "pyvenv.cfg")], _READ_FILE)
        rights |= {sys.executable: _EXECUTE | _READ_FILE, os.devnull: _READ_FILE | _WRITE_FILE}
        self._rules = []
        for path, allowed in rights.items():
            with suppress(OSError):
                self._rules.append((os.open(path, os.O_PATH), allowed))

    def enter(self) -> None:
        """For good, for this process and all that it starts. The current folder becomes its own."""
        ruleset = system_call(_CREATE_RULESET, struct.pack("Q", self._all_rights), 8, 0)
        for fd, allowed in [*self._rules, (os.open(".", os.O_PATH), self._all_rights)]:
            system_call(_ADD_RULE, ruleset, 1, struct.pack("=Qi", allowed, fd), 0)
        checked(libc.prctl(_NO_NEW_PRIVILEGES, *map(ctypes.c_ulong, (1, 0, 0, 0))))
        system_call(_RESTRICT_SELF, ruleset, 0)
        _drop_capabilities()


def _drop_capabilities() -> None:
    """Root could raise its limits again. It may need the one that is left to reach another user's Python."""
    header = ctypes.create_string_buffer(struct.pack("Ii", 0x20080522, 0))
    sets = (ctypes.c_uint32 * 6)()
    checked(libc.capget(header, sets))
    kept = sets[0] & _CAP_DAC_READ_SEARCH
    checked(libc.capset(header, (ctypes.c_uint32 * 6)(kept, kept)))
