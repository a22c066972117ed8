"""Compiles the C files of this folder into the user's cache, and loads the result."""

import ctypes
import hashlib
import logging
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

import torch

from syncline.files import fsync

logger = logging.getLogger(__name__)

# By what torch found the CPU to have. Unlike -march=native, these name the build, so hosts can share a cache.
_FLAGS = {"AVX2": ["-mavx2", "-mfma"], "AVX512": ["-mavx512f", "-mavx512dq", "-mavx512vl", "-mfma"]}
# OpenMP's threads are then torch's own, as both load libgomp. Without -Bsymbolic, a kernel's call of `rotate` or
# `product` would go to any function of that name that the process has already.
_COMMAND = ["gcc", "-O3", "-fopenmp", "-fno-math-errno", "-shared", "-fPIC", "-Wl,-Bsymbolic"]


@cache
def library() -> ctypes.CDLL | None:
    """None where there are no kernels for the system or the CPU, or they can't be built."""
    flags = _FLAGS.get(torch.backends.cpu.get_cpu_capability())
    if sys.platform != "linux" or flags is None:
        return None
    sources = {path: path.read_text() for path in sorted(Path(__file__).parent.glob("*.[ch]"))}
    # A build may not load with an older C library than its own.
    identity = _COMMAND, flags, platform.libc_ver(), *sources.values()
    name = f"kernels-{hashlib.sha256(repr(identity).encode()).hexdigest()[:32]}.so"
    command = [*_COMMAND, *flags, *(str(each) for each in sources if each.suffix == ".c"), "-lm"]
    try:
        loaded = _load_anywhere(name, command)
    except (OSError, subprocess.CalledProcessError) as error:
        reason = getattr(error, "stderr", b"").decode(errors="replace").strip().partition("\n")[0] or error
        logger.warning(
            "The CPU kernels can't be built (%s), so sampling and training will be slower. They need gcc with OpenMP.",
            reason,
        )
        return None
    if loaded is None:
        logger.info("Install gcc to sample and train faster on this CPU.")
        return None
    for function, parameters in re.findall(
        r"^void (\w+)\(([^)]*)\)", "".join(sources.values()), re.MULTILINE
    ):
        kinds = (re.fullmatch(r"\s*double \w+\s*", each) for each in parameters.split(","))
        getattr(loaded, function).argtypes = [ctypes.c_double if kind else ctypes.c_int64 for kind in kinds]
    return loaded


def _load_anywhere(name: str, command: list[str]) -> ctypes.CDLL | None:
    try:
        folder = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
        return _load(Path(folder, "syncline", name), command)
    except (OSError, RuntimeError) as error:  # the second, for a user with no home
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            if loaded := _load(Path(folder, name), command):
                logger.warning(
                    "The cache of CPU kernels can't be used (%s), so each start takes some seconds to build them. "
                    "Set XDG_CACHE_HOME to another folder.",
                    error,
                )
            return loaded


def _load(path: Path, command: list[str]) -> ctypes.CDLL | None:
    """Builds it first if it's missing. None if that takes a compiler, and there is none."""
    if not path.exists():
        if shutil.which(command[0]) is None:
            return None
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent, ignore_cleanup_errors=True) as folder:
            draft = Path(folder, path.name)
            subprocess.run([*command, "-o", draft], check=True, capture_output=True)
            fsync(draft)
            # The first build stays. On NFS, to replace it would crash the ranks of other hosts that have loaded it.
            try:
                os.link(draft, path)
            except FileExistsError:
                pass
            except OSError:  # a file system with no hard links
                draft.replace(path)
    return ctypes.CDLL(str(path))


def call(function: str, *arguments: torch.Tensor | float) -> None:
    """A tensor is passed as its address. Every kernel first takes the number of threads."""
    values = [each.data_ptr() if isinstance(each, torch.Tensor) else each for each in arguments]
    getattr(library(), function)(torch.get_num_threads(), *values)
