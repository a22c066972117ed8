"""Gives a process a Triton cache that no other uses. vLLM runs this text too, so it imports nothing of ours."""

import errno
import functools
import hashlib
import itertools
import os
import socket


@functools.cache  # once for each process
def claim_triton_cache(prefix: str = "") -> None:
    """Triton replaces files that others are reading, which on a network file system fails those readers.

    It takes the host's first folder that no live process has, so the next run finds the kernels.
    """
    home = os.getenv("TRITON_HOME") or os.path.expanduser("~")
    hosts_folder = os.path.join(home, ".triton", "cache", socket.gethostname())
    if (chosen := os.getenv("TRITON_CACHE_DIR")) and os.path.dirname(chosen) != hosts_folder:
        return  # by the user, and not by the process that started this one
    for number in itertools.count():
        folder = os.path.join(hosts_folder, f"{prefix}{number}")
        if _claim(folder):
            os.environ["TRITON_CACHE_DIR"] = folder
            return


def _claim(folder: str) -> bool:
    """By a name among Linux's abstract sockets, which ends with the process. A home folder may have no locks."""
    with socket.socket(socket.AF_UNIX) as claim:
        try:
            claim.bind(f"\0syncline-{hashlib.sha256(os.fsencode(folder)).hexdigest()}")
        except OSError as error:
            return error.errno != errno.EADDRINUSE  # other systems have no Triton
        claim.detach()
    return True
