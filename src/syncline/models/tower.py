"""A vision tower: transformers' own modules from a picture's pixels to its features, with the projection.

What is frozen of it is no part of a decoder. A rank reads that from the model's files when it knows that it needs it,
and all its roles share it. What trains is a decoder's parameters like any others, and is lent to it for each call.
"""

import copy
import inspect
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from syncline.models.layers.products import product
from syncline.models.multimodal import whole_model
from syncline.models.processor import Processor
from syncline.models.skeleton import parameters_on_meta
from syncline.models.spec import ModelSpec
from syncline.pictures import Picture
from syncline.shards.box import Shard
from syncline.shards.files import LORA_A, LORA_B

KEPT_FEATURE_BYTES = 2**30


def tower_tensors(spec: ModelSpec) -> dict[str, Tensor]:
    """Its parameters and stored buffers, with no values, by their names in transformers' whole model."""
    if spec.vision is None:
        return {}
    tensors = whole_model(spec.multimodal).state_dict(keep_vars=True)
    return {name: each for name, each in tensors.items() if spec.in_tower(name)}


def trained_shapes(spec: ModelSpec) -> dict[str, tuple[int, ...]]:
    """Of the tensors that a decoder holds for it."""
    if spec.source.tower == "full":
        return {n: tuple(t.shape) for n, t in tower_tensors(spec).items() if isinstance(t, nn.Parameter)}
    if spec.source.tower == "frozen" or spec.lora is None:
        return {}
    shapes, rank = dict[str, tuple[int, ...]](), spec.lora.rank
    for name, layer in whole_model(spec.multimodal).named_modules():
        # MultiheadAttention has a subclass, and multiplies by its weight without calling it.
        if spec.in_tower(name) and type(layer) is nn.Linear:
            shapes |= {name + LORA_A: (rank, layer.in_features), name + LORA_B: (layer.out_features, rank)}
    return shapes


class KeptFeatures:
    """Those of the latest pictures, in host memory."""

    def __init__(self) -> None:
        self._by_digest: OrderedDict[str, Tensor] = OrderedDict()
        self._bytes = 0

    def of(self, picture: Picture, device: torch.device, encode: Callable[[], Tensor]) -> Tensor:
        if (kept := self._by_digest.get(picture.digest)) is not None:
            self._by_digest.move_to_end(picture.digest)
            return kept.to(device)
        with torch.inference_mode(False), torch.no_grad():
            features = encode()
            self._by_digest[picture.digest] = features.cpu()
        self._bytes += features.nbytes
        while self._bytes > KEPT_FEATURE_BYTES:
            self._bytes -= self._by_digest.popitem(last=False)[1].nbytes
        return features

    def clear(self) -> None:
        self._by_digest.clear()
        self._bytes = 0


class Tower:
    """`read` fills shards from the model's files."""

    @torch.inference_mode(False)  # a sampler may be the first to need it, and a trainer differentiates it
    @torch.no_grad()
    def __init__(
        self, spec: ModelSpec, device: torch.device, dtype: torch.dtype, read: Callable[[list[Shard]], None]
    ) -> None:
        assert spec.vision is not None
        self._processor, self._device, self._dtype = Processor(spec), device, dtype
        self._depth = 1 + spec.vision.deepstack
        self._model = model = _bare_tower(spec, dtype)
        self._encode = parts_owner(model).get_image_features
        self._arguments = inspect.signature(self._encode).parameters.keys()
        self._kept = KeptFeatures()
        stored, shards = tower_tensors(spec).keys() - trained_shapes(spec).keys(), []
        for path, module in model.named_modules():
            if type(module) is nn.Linear and device.type == "cpu":
                module.forward = partial(_multiply, module)  # type: ignore[method-assign]
            for name, buffer in [*module.named_buffers(recurse=False)]:
                module._buffers[name] = buffer.to(device)
            for name, tensor in [*module._parameters.items(), *module._buffers.items()]:
                if (whole := f"{path}.{name}") in stored:
                    value = torch.empty(tensor.shape, device=device, dtype=tensor.dtype)
                    (module._parameters if name in module._parameters else module._buffers)[name] = value
                    shards.append(Shard.whole(whole, value))
        read(shards)

    def frozen_features(self, picture: Picture) -> Tensor:
        """The latest are kept, so the sampler, the reference and the policy encode a picture once between them."""
        return self._kept.of(picture, self._device, lambda: self.features(self.inputs(picture), {}, 0.0))

    def inputs(self, picture: Picture) -> dict[str, Tensor]:
        found = {
            name: each for name, each in self._processor.inputs(picture).items() if name in self._arguments
        }
        return {
            name: each.to(self._device, self._dtype if each.is_floating_point() else None)
            for name, each in found.items()
        }

    def features(self, inputs: Mapping[str, Tensor], trained: Mapping[str, Tensor], scale: float) -> Tensor:
        """[tokens, 1 + deepstack, width]. A picture goes alone, so that no batch can change its rounding."""
        with self._lent(trained, scale):
            outputs = self._encode(**inputs, return_dict=True)
        parts = [outputs.pooler_output, *(outputs.get("deepstack_features") or ())][: self._depth]
        return torch.stack([_rows(each) for each in parts], 1).to(self._dtype)

    @contextmanager
    def _lent(self, trained: Mapping[str, Tensor], scale: float) -> Iterator[None]:
        with ExitStack() as undo:
            for name, tensor in trained.items():
                if name.endswith(LORA_A):
                    path, first = name.removesuffix(LORA_A), tensor.to(self._dtype)
                    adapt = partial(_adapt, first, trained[path + LORA_B].to(self._dtype), scale)
                    undo.enter_context(self._model.get_submodule(path).register_forward_hook(adapt))
                elif not name.endswith(LORA_B):
                    path, _, key = name.rpartition(".")
                    slots = self._model.get_submodule(path)._parameters
                    undo.callback(slots.__setitem__, key, slots[key])
                    slots[key] = tensor.to(self._dtype)
            yield


def _bare_tower(spec: ModelSpec, dtype: torch.dtype) -> Any:
    """The whole model less all else, with its parameters on the meta device."""
    with parameters_on_meta(), torch.random.fork_rng([]):
        model = transformers.AutoModelForImageTextToText.from_config(
            copy.deepcopy(spec.multimodal), dtype=dtype
        )
    for owner in (model, base := parts_owner(model)):
        for name, child in [*owner.named_children(), *owner.named_parameters(recurse=False)]:
            if child is not base and not spec.in_tower(name):
                delattr(owner, name)
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)  # a part's config may name a dtype of its own
    return model.eval()


def parts_owner(model: Any) -> Any:
    return getattr(model, "model", model)  # Llama 4 has its parts itself


def _multiply(layer: nn.Linear, inputs: Tensor) -> Tensor:
    if torch.is_grad_enabled():
        return nn.Linear.forward(layer, inputs)
    outputs = product(inputs.reshape(-1, layer.in_features), layer.weight).contiguous()
    return (outputs if layer.bias is None else outputs.add_(layer.bias)).view(*inputs.shape[:-1], -1)


def _rows(features: Any) -> Tensor:
    parts = [features] if isinstance(features, Tensor) else features
    return torch.cat([each.flatten(0, -2) for each in parts])


def _adapt(first: Tensor, second: Tensor, scale: float, layer: Any, inputs: Any, outputs: Tensor) -> Tensor:
    return outputs + (inputs[0] @ first.T * scale) @ second.T
