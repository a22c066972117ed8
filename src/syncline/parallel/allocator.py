"""Makes glibc keep the memory that a CPU run frees, as torch's own allocator does on a GPU.

By default every large tensor is mapped afresh and unmapped when freed, so each step faults in its
gradients and activations again, a 4 KiB page at a time.
"""

import ctypes
import mmap
import platform
from functools import cache

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
HUGE_HEAP_BYTES = 8 * 2**30


@cache
def keep_freed_memory() -> None:
    """Lasts for the rest of the process. Does nothing with another C library."""
    if libc := _glibc():
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)
        _stretch_heap(libc)


def release_freed_memory() -> None:
    """Once, for a moment after which the gaps would be of no use."""
    if libc := _glibc():
        libc.malloc_trim(ctypes.c_size_t(0))
        _stretch_heap(libc)


@cache
def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def _stretch_heap(libc: ctypes.CDLL) -> None:
    """Touches none of it, and asks for huge pages there."""
    libc.malloc.restype = ctypes.c_void_p
    if start := libc.malloc(ctypes.c_size_t(HUGE_HEAP_BYTES)):
        aligned = ctypes.c_void_p(start - start % mmap.PAGESIZE)
        libc.madvise(aligned, ctypes.c_size_t(HUGE_HEAP_BYTES), mmap.MADV_HUGEPAGE)
        libc.free(ctypes.c_void_p(start))
