"""Ties a process to its parent, and its descendants to it. Only Linux can, and elsewhere these do nothing."""

import ctypes
import sys

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER, _PR_GET_CHILD_SUBREAPER = 1, 36, 37
_LIBC = ctypes.CDLL(None)


def adopt_orphans(adopt: bool = True) -> bool:
    """Makes orphans among this process's descendants its children. Returns whether that was so before."""
    before = ctypes.c_int()
    _prctl(_PR_GET_CHILD_SUBREAPER, ctypes.addressof(before))
    _prctl(_PR_SET_CHILD_SUBREAPER, adopt)
    return bool(before.value)


def signal_on_parents_death(number: int) -> None:
    _prctl(_PR_SET_PDEATHSIG, number)


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        _LIBC.prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))
