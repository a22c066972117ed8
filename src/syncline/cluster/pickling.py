"""How calls and their results are written for another process."""

import io
import sys
from functools import cache
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle
import torch


def dumps(value: Any) -> bytes:
    """For `pickle.loads`. Tensors arrive as copies on the CPU, and code that can't be imported is sent."""
    file = io.BytesIO()
    _TensorPickler(file).dump(value)
    return file.getvalue()


class _TensorPickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if type(value) is torch.Tensor and value.layout == torch.strided:
            # Left alone, a view takes its whole storage along, and a GPU tensor starts CUDA in the reader.
            if value.is_cuda or value.untyped_storage().nbytes() > value.nbytes:
                return value.detach().to("cpu", copy=True).__reduce_ex__(self.proto)
        elif isinstance(value, FunctionType | type):
            module = sys.modules.get(value.__module__)
            if isinstance(module, ModuleType) and _loaded_by_path(module):
                cloudpickle.register_pickle_by_value(module)
        return super().reducer_override(value)


@cache
def _loaded_by_path(module: ModuleType) -> bool:
    """Whether the module came from a file that `import` would not find, as a reward file or a test can."""
    if module.__name__ not in sys.modules or not getattr(module, "__file__", None):
        return False
    package = module.__name__.partition(".")[0]
    return not any(finder.find_spec(package, None) for finder in sys.meta_path)
