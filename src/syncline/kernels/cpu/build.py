"""Compiles the C files of this folder into the user's cache, and loads the result."""

import ctypes
import hashlib
import logging
import os
import re
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

import torch

from syncline.files import replacing

logger = logging.getLogger(__name__)

# By what torch found the CPU to have. Unlike -march=native, these name the build, so hosts can share a cache.
_FLAGS = {"AVX2": ["-mavx2", "-mfma"], "AVX512": ["-mavx512f", "-mavx512dq", "-mavx512vl", "-mfma"]}
# OpenMP's threads are then torch's own, as both load libgomp.
_COMMAND = ["gcc", "-O3", "-fopenmp", "-fno-math-errno", "-shared", "-fPIC"]


@cache
def library() -> ctypes.CDLL | None:
    """None where there are no kernels for the system or the CPU, or they can't be built."""
    flags = _FLAGS.get(torch.backends.cpu.get_cpu_capability())
    if sys.platform != "linux" or flags is None:
        return None
    sources = {path: path.read_text() for path in sorted(Path(__file__).parent.glob("*.[ch]"))}
    name = hashlib.sha256(repr((_COMMAND, flags, *sources.values())).encode()).hexdigest()[:32]
    try:
        path = Path(
            os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "syncline", f"kernels-{name}.so"
        )
        if not path.exists():
            if shutil.which(_COMMAND[0]) is None:
                logger.info("Install gcc to sample and train faster on this CPU.")
                return None
            path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(path) as draft:
                files = [each for each in sources if each.suffix == ".c"]
                subprocess.run(
                    [*_COMMAND, *flags, *files, "-lm", "-o", draft], check=True, capture_output=True
                )
        loaded = ctypes.CDLL(str(path))
    except (OSError, RuntimeError, subprocess.CalledProcessError) as error:
        reason = getattr(error, "stderr", b"").decode(errors="replace").strip().partition("\n")[0] or error
        logger.warning(
            "The CPU kernels can't be built (%s), so sampling and training will be slower. They need gcc with "
            "OpenMP, and a folder that XDG_CACHE_HOME names, or ~/.cache, to write to.",
            reason,
        )
        return None
    for function, parameters in re.findall(
        r"^void (\w+)\(([^)]*)\)", "".join(sources.values()), re.MULTILINE
    ):
        kinds = (re.fullmatch(r"\s*double \w+\s*", each) for each in parameters.split(","))
        getattr(loaded, function).argtypes = [ctypes.c_double if kind else ctypes.c_int64 for kind in kinds]
    return loaded


def call(function: str, *arguments: torch.Tensor | float) -> None:
    """A tensor is passed as its address. Every kernel first takes the number of threads."""
    values = [each.data_ptr() if isinstance(each, torch.Tensor) else each for each in arguments]
    getattr(library(), function)(torch.get_num_threads(), *values)
