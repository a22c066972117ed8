"""Kernels: Triton's for GPUs here, and C's for CPUs in `cpu/`, under the same names.

Each has a counterpart in plain torch at the place that calls it, and is compared with that before its first use.
"""

import importlib
import logging
from collections.abc import Callable, Sequence
from functools import cache, wraps
from importlib.util import find_spec
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor

logger = logging.getLogger(__name__)

_COMPARED_ROWS = 64
F = TypeVar("F", bound=Callable[..., Any])


class PagedBatch(NamedTuple):
    """Where one forward pass's tokens lie in the cache, as int64 tensors. A tile is a run of one sequence's tokens."""

    slots: Tensor  # [1] how many tokens the cache has room for
    positions: Tensor  # [tokens] -1 for padding
    tables: Tensor  # [tokens] where the pages of the token's sequence start in `pages`
    tiles: Tensor  # [tiles * 2] each one's first token, and how many it has
    pages: Tensor
    page_tokens: int  # a power of two
    tile_tokens: int  # the most in any tile


@cache
def run_on(device: torch.device) -> bool:
    """Triton comes with torch's CUDA builds for Linux, and needs a C compiler when it first launches a kernel."""
    if device.type != "cuda":
        return False
    try:
        load("softmax").row_statistics(torch.zeros((1, 16), device=device), 1.0, True)
    except Exception as error:  # whatever a missing package, compiler or header file raises
        logger.warning(
            "Triton can't run here (%s), so sampling and training will be slower. Install triton and a C "
            "compiler, with Python's header files.",
            _summary(error),
        )
        return False
    return True


@cache
def load(name: str) -> Any:
    """A module of this package. They import Triton, which a CPU install lacks."""
    return importlib.import_module(f"{__name__}.{name}")


def find(name: str, device: torch.device, dtype: torch.dtype) -> Any:
    """The module of that name for such tensors, or None."""
    if run_on(device):
        return load(name)
    if device.type == "cpu" and dtype == torch.float32 and load("cpu.build").library() is not None:
        return _in_c(name)
    return None


@cache
def _in_c(name: str) -> Any:
    return load(f"cpu.{name}") if find_spec(f"{__name__}.cpu.{name}") else None


def fused(module: str, row_dims: Sequence[int] = ()) -> Callable[[F], F]:
    """Has the kernel with the function's name run in its place, where there is one for its first argument.

    `row_dims` are where the first arguments have their rows. Only a few of those are compared, as the comparison
    takes many times the memory of its arguments."""

    def decorate(plain: F) -> F:
        name = plain.__name__.lstrip("_")
        verdicts: dict[tuple[Any, ...], bool] = {}

        @wraps(plain)
        def call(*arguments: Any) -> Any:
            device, dtype = arguments[0].device, arguments[0].dtype
            kernel = getattr(find(module, device, dtype), name, None)
            if kernel is None or not arguments[0].numel():
                return plain(*arguments)
            if (key := (kernel, device, dtype)) not in verdicts:
                # On noise, so that the verdict can't depend on which data came first.
                few = [
                    each.narrow(dim, 0, min(each.shape[dim], _COMPARED_ROWS))
                    for each, dim in zip(arguments, row_dims, strict=False)
                ]
                trial = [noise_like(each, seed) for seed, each in enumerate([*few, *arguments[len(few) :]])]
                verdicts[key] = agrees(f"The kernel {name}", lambda: kernel(*trial), lambda: plain(*trial))
            return kernel(*arguments) if verdicts[key] else plain(*arguments)

        return cast(F, call)

    return decorate


def dense_rows(tensor: Tensor) -> Tensor:
    """The kernels take any distance between rows, but none between a row's elements."""
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def noise_like(value: Any, seed: int) -> Any:
    """Random floats in place of a tensor of floats, and a mild setting in place of one such as a low temperature,
    with which they would overflow. Anything else stays."""
    if isinstance(value, float) and value:
        return 0.7
    if not isinstance(value, Tensor) or not value.is_floating_point():
        return value
    return torch.empty_like(value).normal_(generator=torch.Generator(value.device).manual_seed(seed))


def agrees(what: str, fast: Callable[[], Any], plain: Callable[[], Any]) -> bool:
    """Whether the two give the same tensor or tensors, to within rounding. If not, it warns."""
    try:
        found = fast()
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # whatever a compiler or a driver raises
        fault = f"fails here ({_summary(error)})"
    else:
        expected = plain()
        pairs = [(found, expected)] if isinstance(found, Tensor) else zip(found, expected, strict=True)
        if all(_is_close(*pair) for pair in pairs):
            return True
        fault = "gives other results here than plain torch"
    logger.warning("%s %s, so it is not used, and the run is slower. Please report this.", what, fault)
    return False


def _is_close(found: Tensor, expected: Tensor) -> bool:
    tolerance = 1e-4 if expected.itemsize > 2 else 4e-2
    norms = (
        torch.linalg.vector_norm(each.detach(), dtype=torch.float64) for each in (found - expected, expected)
    )
    return bool(next(norms) <= tolerance * next(norms))


def _summary(error: Exception) -> str:
    return next(iter(str(error).splitlines()), type(error).__name__)
