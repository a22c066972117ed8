"""Triton kernels for GPUs. Each has a counterpart in plain torch at the place that calls it."""

import importlib
import logging
from functools import cache
from typing import Any

import torch

logger = logging.getLogger(__name__)


@cache
def run_on(device: torch.device) -> bool:
    """Triton comes with torch's CUDA builds for Linux, and needs a C compiler when it first launches a kernel."""
    if device.type != "cuda":
        return False
    try:
        load("softmax").row_statistics(torch.zeros((1, 16), device=device), 1.0)
    except Exception as error:  # whatever a missing package, compiler or header file raises
        logger.warning(
            "Triton can't run here (%s), so sampling and training will be slower. Install triton and a C "
            "compiler, with Python's header files.",
            next(iter(str(error).splitlines()), type(error).__name__),
        )
        return False
    return True


@cache
def load(name: str) -> Any:
    """A module of this package. They import Triton, which a CPU install lacks."""
    return importlib.import_module(f"{__name__}.{name}")
