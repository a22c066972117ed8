"""Lends a model's modules their tensors in the dtypes that they compute in, whatever they are stored in."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn


class Casts:
    """For the tensors that some modules have, each with the dtype that it has when this is made."""

    def __init__(self, modules: Iterable[nn.Module], dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._slots: list[tuple[dict[str, Any], str, torch.dtype]] = [
            (tensors, name, tensor.dtype)
            for module in modules
            for tensors in (module._parameters, module._buffers)
            for name, tensor in tensors.items()
            if tensor is not None and tensor.is_floating_point()
        ]

    @contextmanager
    def applied(self, widen: bool) -> Iterator[None]:
        """With `widen`, all are float32. Gradients flow through the casts to the stored tensors."""
        lent: list[tuple[dict[str, Any], str, Tensor]] = []
        for tensors, name, own in self._slots:
            stored, dtype = tensors[name], torch.float32 if widen else own
            # FSDP and the sampler hold every weight in the compute dtype, so a master weight is rounded alike.
            rounded = self._dtype if isinstance(stored, nn.Parameter) else stored.dtype
            if not stored.dtype == rounded == dtype:
                lent.append((tensors, name, stored))
                tensors[name] = stored.to(rounded).to(dtype)
        try:
            yield
        finally:
            for tensors, name, stored in lent:
                tensors[name] = stored
