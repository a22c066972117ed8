"""A Triton kernel's launch without its data, and what Triton would compile for it on an H100."""

import importlib
from dataclasses import dataclass, field

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

H100 = GPUTarget("cuda", 90, 32)
H100_SHARED_BYTES = 227 * 1024


def name_of(function):
    return function.__module__, function.__name__


@dataclass(frozen=True)
class Pointer:
    """All that Triton reads of a tensor when it compiles."""

    dtype: torch.dtype
    misalignment: int

    def data_ptr(self):
        return self.misalignment


def _without_data(value):
    if isinstance(value, tuple):
        return tuple(map(_without_data, value))
    return Pointer(value.dtype, value.data_ptr() % 16) if isinstance(value, torch.Tensor) else value


@dataclass(frozen=True)
class Launch:
    kernel: tuple[str, str]
    arguments: tuple
    options: tuple

    @classmethod
    def of(cls, function, arguments, options):
        return cls(name_of(function), _without_data(arguments), _without_data(tuple(options.items())))

    @property
    def form(self):
        """The same for launches that differ only in numbers, and so take the same branches."""
        values = (*self.arguments, *dict(self.options).values())
        return self.kernel, *(
            type(value) if type(value) in (int, float) else getattr(value, "dtype", value) for value in values
        )

    def compile(self):
        """As `JITFunction.run` does, which would ask a GPU for the target."""
        kernel = getattr(importlib.import_module(self.kernel[0]), self.kernel[1])
        backend, keywords = make_backend(H100), dict(self.options)
        bind = create_function_from_signature(kernel.signature, kernel.params, backend)
        options, *source = kernel._pack_args(backend, keywords, *bind(*self.arguments, **keywords))
        return triton.compile(ASTSource(kernel, *source), H100, options.__dict__)


@dataclass
class Outcome:
    launches: set[Launch] = field(default_factory=set)
    reached: set[tuple[str, str]] = field(default_factory=set)  # kernels, and the functions that they call
    failure: str = ""
