"""Which part of a model each rank holds: layers by pipeline stage, experts by ep rank, slices by tp rank."""

import copy
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import nn

from syncline.errors import InputError
from syncline.models.experts import Experts
from syncline.models.families import EXPERT_NAMES, active_mlp_features, expert_layers
from syncline.models.linear import Linear, SharedRows, WeightGradients
from syncline.models.lora import Adapted, adapter_placements
from syncline.models.mlp import SwiGlu
from syncline.models.norm import SplitNorm
from syncline.models.placement import Placement, parameter_shape, replicated, sliced
from syncline.models.rotary import fuse_rotation
from syncline.models.routing import RouterWatch
from syncline.models.spec import ModelSpec
from syncline.parallel.mesh import Axis, Layout, Mesh
from syncline.parallel.tensor import HeadSplit, enter_split

# What the linear layers' rows stand for (o_proj's columns), in order: query heads, KV heads or MLP features.
_FEATURES = {
    "q_proj": ("query",),
    "k_proj": ("kv",),
    "v_proj": ("kv",),
    "o_proj": ("query",),
    "qkv_proj": ("query", "kv", "kv"),
    "gate_proj": ("mlp",),
    "up_proj": ("mlp",),
    "down_proj": ("mlp",),
    "gate_up_proj": ("mlp", "mlp"),
}


def check_layout(spec: ModelSpec, layout: Layout, chunks: int, section: str) -> None:
    heads, layers = spec.config.num_attention_heads, spec.config.num_hidden_layers
    if layout.tp > heads:
        raise InputError(
            f"{section}.tp={layout.tp}, but the model has {heads} query heads. Use {heads} or fewer."
        )
    experts = spec.config.num_experts if expert_layers(spec.config) else 0
    if layout.ep > max(1, experts):
        fix = f"{experts} experts a layer. Use {experts} or fewer" if experts else "no experts. Remove it"
        raise InputError(f"{section}.ep={layout.ep}, but the model has {fix}.")
    if layout.pp > layers:
        raise InputError(
            f"{section}.pp={layout.pp}, but the model has {layers} layers. Use {layers} or fewer."
        )
    if layout.pp * chunks > layers:
        fix = f"{layers // layout.pp} chunks or fewer" if layers // layout.pp > 1 else "the 1f1b schedule"
        raise InputError(
            f"{section}.pp={layout.pp} with {section}.pipeline.chunks={chunks} makes {layout.pp * chunks} "
            f"stages, but the model has {layers} layers. Use {fix}, or a smaller pp."
        )


def split_layers(spec: ModelSpec, stages: int) -> list[range]:
    """Each stage's layers, so that the slowest stage is as quick as can be. The last also runs the head."""
    config = spec.config
    layer_cost = 2 * (config.num_attention_heads + config.num_key_value_heads) * spec.head_dim
    layer_cost += 3 * active_mlp_features(config)
    counts = [1] * stages
    extra = [0] * (stages - 1) + [config.vocab_size]
    for _ in range(config.num_hidden_layers - stages):
        # Ties go to later stages, which hold fewer micro-batches at once.
        counts[min(reversed(range(stages)), key=lambda stage: counts[stage] * layer_cost + extra[stage])] += 1
    return [range(start, stop) for start, stop in pairwise(accumulate(counts, initial=0))]


class LayerSplitter:
    """Swaps a transformers layer's linears for this rank's slices, as the model's own tp plan says."""

    def __init__(self, spec: ModelSpec, mesh: Mesh, dtype: torch.dtype, gradients: WeightGradients) -> None:
        config, tp = spec.config, mesh.tp
        self.mesh, self.family, self.lora = mesh, config.model_type, spec.lora
        self.tp, self.dtype, self.gradients, self.head_dim = tp, dtype, gradients, spec.head_dim
        self.heads = HeadSplit(config.num_attention_heads, config.num_key_value_heads, tp.size, tp.index)
        self.activation = getattr(config, "hidden_activation", None) or config.hidden_act
        self.styles = {
            path.removeprefix("layers.*."): style for path, style in config.base_model_tp_plan.items()
        }

    def split(self, layer: Any, prefix: str) -> dict[str, list[Placement]]:
        """The placements of each parameter, by its path in the model."""
        fuse_rotation(layer.self_attn)
        if hasattr(layer.mlp, "gate_proj") and self.activation == "silu":
            layer.mlp = SwiGlu(layer.mlp)
        placements = {
            f"{prefix}.{path}": [replicated(f"{prefix}.{path}", parameter, self.tp, self._is_partial(path))]
            for path, parameter in layer.named_parameters()
        }
        linears = {path: module for path, module in layer.named_modules() if isinstance(module, nn.Linear)}
        for path, module in linears.items():
            linear, slices = self._slice(path, module, f"{prefix}.{path}")
            layer.set_submodule(path, linear)
            placements |= slices
        if hasattr(layer.mlp, "experts"):
            placements |= self._split_experts(layer, prefix)
        if self.tp.size > 1:
            placements |= self._fit_attention(layer.self_attn, f"{prefix}.self_attn")
            for block in {path.rpartition(".")[0] for path in linears}:
                layer.get_submodule(block).register_forward_pre_hook(
                    partial(_enter, self.tp), with_kwargs=True
                )
        return placements

    def _split_experts(self, layer: Any, prefix: str) -> dict[str, list[Placement]]:
        names = EXPERT_NAMES[self.family]
        layer.mlp.experts = experts = Experts(layer.mlp.experts, self.mesh, self.dtype, self.gradients)
        RouterWatch(layer)
        router = replicated(f"{prefix}.{names.block}.gate.weight", layer.mlp.gate.weight, self.tp)
        return {f"{prefix}.mlp.gate.weight": [router]} | {
            f"{prefix}.mlp.experts.{path}": places
            for path, places in experts.placements(prefix, names).items()
        }

    def _is_partial(self, path: str) -> bool:
        return self.styles.get(path.rpartition(".")[0]) == "replicated_with_grad_allreduce"

    def _slice(self, path: str, original: nn.Linear, name: str) -> tuple[Linear, dict[str, list[Placement]]]:
        shape, has_bias = tuple(original.weight.shape), original.bias is not None
        # Where the plan would gather the output, we keep it split and fit the block to that.
        dim = {"colwise": 0, "rowwise": 1}[self.styles[path].partition("_")[0]]
        kinds = _FEATURES[path.rpartition(".")[2]]
        spans = self._spans(kinds, shape[dim])
        weight = [sliced(f"{name}.weight", shape, dim, *span) for span in spans]
        placements = {f"{name}.weight": weight}
        if has_bias and dim == 0:  # a bias after the sum over ranks stays whole
            placements[f"{name}.bias"] = [sliced(f"{name}.bias", shape[:1], 0, *span) for span in spans]
        summed_over = self.tp if dim == 1 and self.tp.size > 1 else None
        shared = self._shared_rows(kinds)
        arguments = (parameter_shape(weight), has_bias, self.dtype, self.gradients, summed_over, shared)
        if self.lora is None or path.rpartition(".")[2] not in self.lora.target_modules:
            return Linear(*arguments), placements
        adapters = adapter_placements(name, shape, self.lora.rank, dim, spans, self.tp)
        return Adapted(self.lora, *arguments), placements | adapters

    def _fit_attention(self, attention: Any, name: str) -> dict[str, list[Placement]]:
        """Mends what in an attention block counts on having all the heads."""
        if hasattr(attention, "qkv_proj"):  # it cuts the projection's output by these counts
            attention.config = copy.copy(attention.config)
            attention.config.num_attention_heads = len(self.heads.queries)
            attention.num_key_value_heads = len(self.heads.kv)
        placements = {}
        if hasattr(attention, "q_norm") and len(attention.q_norm.weight) > self.head_dim:
            for path, kind in (("q_norm", "query"), ("k_norm", "kv")):
                original, weight = getattr(attention, path), f"{name}.{path}.weight"
                width, shared = len(original.weight), self._shared_rows((kind,))
                ((held, owned),) = self._spans((kind,), width)
                setattr(
                    attention, path, SplitNorm(width, held, owned, original.variance_epsilon, self.tp, shared)
                )
                placements[weight] = [sliced(weight, (width,), 0, held, owned)]
        return placements

    def _spans(self, kinds: tuple[str, ...], total: int) -> list[tuple[range, range]]:
        """Of `total` features of those kinds, the runs that this rank holds, each with the part that it owns."""
        if self.tp.size == 1:
            return [(range(total), range(total))]
        heads, features = self.heads, total // len(kinds)
        units = {  # (features in one, how many there are, held, owned)
            "query": (self.head_dim, heads.num_heads, heads.queries, heads.queries),
            "kv": (self.head_dim, heads.num_kv_heads, heads.kv, heads.owned_kv),
            "mlp": (1, features, self.tp.share(features), self.tp.share(features)),
        }
        spans, offset = [], 0
        for size, count, *chosen in (units[kind] for kind in kinds):
            held, owned = (range(offset + size * run.start, offset + size * run.stop) for run in chosen)
            spans.append((held, owned))
            offset += size * count
        return spans

    def _shared_rows(self, kinds: tuple[str, ...]) -> SharedRows | None:
        def rows(head: int) -> slice:
            return slice(head * self.head_dim, (head + 1) * self.head_dim)

        shared, held = self.heads.shared_kv, self.heads.kv
        if not shared or "kv" not in kinds:
            return None
        first = kinds.count("query") * len(self.heads.queries) - held.start
        spans = [
            (rows(first + run * len(held) + head), rows(run * len(shared) + index))
            for run in range(kinds.count("kv"))
            for index, head in enumerate(shared)
            if head in held
        ]
        return SharedRows(self.tp, kinds.count("kv") * len(shared) * self.head_dim, spans)


def _enter(tp: Axis, block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    if args:
        return (enter_split(args[0], tp), *args[1:]), kwargs
    return args, {**kwargs, "hidden_states": enter_split(kwargs["hidden_states"], tp)}
