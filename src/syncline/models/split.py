"""Swaps the parts of a transformers layer for one rank's: slices by tp rank, and experts by ep rank."""

import copy
from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from syncline.models.families import FAMILIES
from syncline.models.layers.attention import IMPLEMENTATION
from syncline.models.layers.blocks import WHOLE, Block, Cut, Mixture
from syncline.models.layers.experts import EXPERTS
from syncline.models.layers.latent import LatentAttention
from syncline.models.layers.linear import Linear, SharedRows, WeightGradients
from syncline.models.layers.lora import Adapted, adapter_placements
from syncline.models.layers.mlp import SwiGlu, is_swiglu
from syncline.models.layers.norm import SplitNorm
from syncline.models.layers.placement import Placement, parameter_shape, replicated, sliced
from syncline.models.layers.recurrent import Convolution, GatedDeltaNet, ShortConvolution
from syncline.models.layers.rotary import fuse_rotation
from syncline.models.layers.routing import RouterWatch
from syncline.models.sizes import head_split, key_sources
from syncline.models.spec import ModelSpec
from syncline.parallel.mesh import Axis, Mesh
from syncline.parallel.tensor import HeadSplit, enter_split

Placements = dict[str, list[Placement]]  # by a parameter's path in the model


class _Slice(NamedTuple):
    """One rank's features along an axis."""

    dim: int
    spans: Sequence[tuple[range, range]]  # each run that it holds, with the part that it owns
    shared: SharedRows | None

    def place(self, name: str, tensor: Tensor) -> list[Placement]:
        return [sliced(name, tuple(tensor.shape), self.dim, *span) for span in self.spans]


class LayerSplitter:
    def __init__(self, spec: ModelSpec, mesh: Mesh, dtype: torch.dtype, gradients: WeightGradients) -> None:
        self.family, self.lora = FAMILIES[spec.config.model_type], spec.lora
        self.mesh, self.tp, self.dtype, self.gradients = mesh, mesh.tp, dtype, gradients
        self.config, self._key_sources = copy.copy(spec.config), key_sources(spec.config)
        self.config._attn_implementation = IMPLEMENTATION

    def split(self, layer: Any, index: int) -> Placements:
        prefix, mixture = f"model.layers.{index}", self.family.mixture
        placements: Placements = {}
        for path, block, module in list(self.family.blocks_of(layer)):
            heads = head_split(block, module, self.config, self.tp)
            placements |= self._split_block(block, module, heads, f"{prefix}.{path}")
            layer.set_submodule(path, module := self._fitted(block, module, heads, index))
            if self.tp.size > 1:
                module.register_forward_pre_hook(partial(_enter, self.tp), with_kwargs=True)
        for path, module in list(layer.named_modules()):
            if isinstance(module, nn.Linear):
                linear, _ = self._linear(module, f"{prefix}.{path}", None)
                layer.set_submodule(path, linear)
        if mixture and self.family.experts_of(layer) is not None:
            placements |= self._split_experts(layer, index, mixture)
        for path, parameter in layer.named_parameters(prefix):
            if path not in placements:
                placements[path] = [replicated(self._in_files(path), parameter, self.tp)]
        return placements

    def _in_files(self, path: str) -> str:
        mixture = self.family.mixture
        return path.replace(".mlp.", f".{mixture.mlp_in_files}.") if mixture else path

    def _split_experts(self, layer: Any, index: int, mixture: Mixture) -> Placements:
        path, original = f"model.layers.{index}.{mixture.experts}", layer.get_submodule(mixture.experts)
        experts = EXPERTS[mixture.form](
            original, self._in_files(path), mixture, self.mesh, self.dtype, self.gradients
        )
        layer.set_submodule(mixture.experts, experts)
        RouterWatch(index, layer, layer.get_submodule(mixture.router))
        return {f"{path}.{name}": places for name, places in experts.placements.items()}

    def _split_block(self, block: Block, module: Any, heads: HeadSplit, prefix: str) -> Placements:
        placements: Placements = {}
        for path, cut in block.parts.items():
            if (part := getattr(module, path, None)) is not None:
                name, weight = f"{prefix}.{path}", getattr(part, "weight", part)
                own = None if cut == WHOLE else self._slice(cut, weight.shape[cut.dim], heads, module)
                part, places = self._part(part, name, own)
                setattr(module, path, part)
                if own is None:  # each rank uses it for its own heads, and so has a share of its gradient
                    places = {
                        key: [replicated(key, p, self.tp, True)] for key, p in part.named_parameters(name)
                    }
                placements |= places
        return placements

    def _part(self, part: Any, name: str, own: _Slice | None) -> tuple[Any, Placements]:
        if isinstance(part, nn.Linear):
            return self._linear(part, name, own)
        if own is None:
            return part, {}
        if isinstance(part, Tensor):
            places = own.place(name, part)
            return nn.Parameter(torch.empty(parameter_shape(places), device="meta")), {name: places}
        placements = {key: own.place(key, tensor) for key, tensor in part.named_parameters(name)}
        if isinstance(part, nn.Conv1d):
            shape = parameter_shape(placements[f"{name}.weight"])
            return Convolution(shape, part.bias is not None, own.shared), placements
        if self.tp.size > 1:
            part = SplitNorm(len(part.weight), *own.spans[0], part.variance_epsilon, self.tp, own.shared)
        return part, placements

    def _linear(self, original: nn.Linear, name: str, own: _Slice | None) -> tuple[Linear, Placements]:
        """With the placements of what is cut."""
        shape, has_bias = tuple(original.weight.shape), original.bias is not None
        lora = self.lora if self.lora and self.lora.adapts(name) else None
        make: Any = partial(Adapted, lora) if lora else Linear
        if own is None:
            return make(shape, has_bias, self.dtype, self.gradients), {}
        placements = {f"{name}.weight": (weight := own.place(f"{name}.weight", original.weight))}
        if has_bias and own.dim == 0:  # a bias after the sum over ranks stays whole
            placements[f"{name}.bias"] = own.place(f"{name}.bias", original.bias)
        if lora:
            placements |= adapter_placements(name, shape, lora.rank, own.dim, own.spans, self.tp)
        summed_over = self.tp if own.dim == 1 and self.tp.size > 1 else None
        linear = make(parameter_shape(weight), has_bias, self.dtype, self.gradients, summed_over, own.shared)
        return linear, placements

    def _fitted(self, block: Block, module: Any, heads: HeadSplit, index: int) -> nn.Module:
        """What runs a block whose parts are cut."""
        match block.kind:
            case "latent":
                return LatentAttention(module, heads)
            case "delta":
                return GatedDeltaNet(module, heads)
            case "convolution":
                return ShortConvolution(module)
            case "mlp":
                return SwiGlu(module, list(block.parts)) if block.fused and is_swiglu(module) else module
        module.config, module.heads, module.key_source = self.config, heads, self._key_sources[index]
        if hasattr(module, "qkv_proj"):  # it cuts the projection's output by these counts
            module.config = copy.copy(self.config)
            module.config.num_attention_heads, module.num_key_value_heads = len(heads.queries), len(heads.kv)
        if self.family.fuses_rotation:
            fuse_rotation(module)
        return module

    def _slice(self, cut: Cut, total: int, heads: HeadSplit, module: Any) -> _Slice:
        if self.tp.size == 1:
            return _Slice(cut.dim, [(range(total), range(total))], None)
        features = total // len(cut.units)
        units = {  # how many there are, those held, and those owned
            "query": (heads.num_heads, heads.queries, heads.queries),
            "kv": (heads.num_kv_heads, heads.kv, heads.owned_kv),
            "feature": (features, self.tp.share(features), self.tp.share(features)),
        }
        sizes = [total // sum(units[unit][0] for unit in cut.units)] * len(cut.units)
        if len(cut.units) > 1 and hasattr(module, "head_k_dim"):  # a DeltaNet's two kinds of head may differ
            sizes = [module.head_k_dim if unit == "kv" else module.head_v_dim for unit in cut.units]
        spans, offset = [], 0
        for size, (count, *chosen) in zip(sizes, map(units.__getitem__, cut.units), strict=True):
            held, owned = (range(offset + size * run.start, offset + size * run.stop) for run in chosen)
            spans.append((held, owned))
            offset += size * count
        return _Slice(cut.dim, spans, self._shared_rows(cut, spans, heads))

    def _shared_rows(
        self, cut: Cut, spans: Sequence[tuple[range, range]], heads: HeadSplit
    ) -> SharedRows | None:
        shared, pairs, total = heads.shared_kv, [], 0
        starts = accumulate((len(held) for held, _ in spans), initial=0)
        for unit, (held, _), start in zip(cut.units, spans, starts, strict=False):
            for head in shared if unit == "kv" else ():
                size = len(held) // len(heads.kv)
                if head in heads.kv:
                    here = start + size * (head - heads.kv.start)
                    pairs.append((slice(here, here + size), slice(total, total + size)))
                total += size
        return SharedRows(self.tp, total, pairs) if total else None


def _enter(tp: Axis, block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    if args:
        return (enter_split(args[0], tp), *args[1:]), kwargs
    return args, {**kwargs, "hidden_states": enter_split(kwargs["hidden_states"], tp)}
