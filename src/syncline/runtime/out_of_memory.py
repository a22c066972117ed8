"""Turns a failed allocation on a rank into an error that names the phase, and the settings to change."""

import errno
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any, TypeVar, cast

import torch

from syncline.errors import RunError
from syncline.topology.advice import Need, advice
from syncline.topology.topology import Topology

# Only torch's own GPU allocator has an error class. CUDA, cuBLAS, NCCL and Triton have these words.
_GPU_WORDS = re.compile(r"out of memory|CUBLAS_STATUS_ALLOC_FAILED|Failed to CUDA (host )?c?alloc")
_HOST_WORDS = re.compile(r"can't allocate memory|Cannot allocate memory|std::bad_alloc")
Method = TypeVar("Method", bound=Callable[..., Any])


@contextmanager
def out_of_memory(topology: Topology, phase: str, need: Need, role: str = "policy") -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError, OSError) as error:
        if (memory := _which_memory(error, need)) is None:
            raise
        whose = "" if role == "policy" else f' of the model "{role}"'
        raise RunError(
            f"The {memory} ran out of memory {phase}{whose}. {advice(topology, need, role)}"
        ) from error


def phase(name: str, need: Need, *, of_role: bool = False) -> Callable[[Method], Method]:
    """`out_of_memory` around a worker's method, whose first argument may be a role's name."""

    def decorate(method: Method) -> Method:
        @wraps(method)
        def guarded(worker: Any, *args: Any, **options: Any) -> Any:
            with out_of_memory(worker.topology, name, need, *args[:of_role]):
                return method(worker, *args, **options)

        return cast(Method, guarded)

    return decorate


def _which_memory(error: Exception, need: Need) -> str | None:
    if isinstance(error, torch.OutOfMemoryError):
        return "GPU"
    if isinstance(error, MemoryError | OSError):
        return "host" if getattr(error, "errno", errno.ENOMEM) == errno.ENOMEM else None
    if isinstance(error, RunError):
        return None
    # A save only pins the host's memory, which CUDA reports in the same way.
    if _GPU_WORDS.search(str(error)):
        return "host" if need == "save" else "GPU"
    return "host" if _HOST_WORDS.search(str(error)) else None
