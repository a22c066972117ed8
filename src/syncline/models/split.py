"""Which part of a model each rank holds: layers by pipeline stage, and slices of them by tp rank."""

from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor, nn

from syncline.errors import InputError
from syncline.models.linear import Linear, SharedRows, WeightGradients
from syncline.models.spec import ModelSpec
from syncline.parallel.mesh import Axis, Layout
from syncline.parallel.tensor import HeadSplit, enter_split
from syncline.shards.box import Box, ShardSpec


@dataclass(frozen=True)
class Placement:
    """Where a rank's parameter lies in the whole model."""

    spec: ShardSpec
    owned: Box  # the part that this rank answers for; over pp and tp, each element has one owner
    partial_gradient: bool = False  # each tp rank sees only its own heads' share of the gradient


def check_layout(spec: ModelSpec, layout: Layout, chunks: int, section: str) -> None:
    heads, layers = spec.config.num_attention_heads, spec.config.num_hidden_layers
    if layout.tp > heads:
        raise InputError(
            f"{section}.tp={layout.tp}, but the model has {heads} query heads. Use {heads} or fewer."
        )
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
    layer_cost += 3 * config.intermediate_size
    counts = [1] * stages
    extra = [0] * (stages - 1) + [config.vocab_size]
    for _ in range(config.num_hidden_layers - stages):
        # Ties go to later stages, which hold fewer micro-batches at once.
        counts[min(reversed(range(stages)), key=lambda stage: counts[stage] * layer_cost + extra[stage])] += 1
    return [range(start, stop) for start, stop in pairwise(accumulate(counts, initial=0))]


def replicated(name: str, parameter: Tensor, tp: Axis, partial_gradient: bool = False) -> Placement:
    box = Box.whole(tuple(parameter.shape))
    owned = box if tp.index == 0 else box.along(0, range(0))
    return Placement(ShardSpec(name, box.stop, box), owned, partial_gradient)


def sliced(name: str, shape: tuple[int, ...], dim: int, held: range, owned: range) -> Placement:
    whole = Box.whole(shape)
    return Placement(ShardSpec(name, shape, whole.along(dim, held)), whole.along(dim, owned))


class LayerSplitter:
    """Swaps a transformers layer's linears for this rank's slices, as the model's own tp plan says."""

    def __init__(self, spec: ModelSpec, tp: Axis, dtype: torch.dtype, gradients: WeightGradients) -> None:
        config = spec.config
        self.tp, self.dtype, self.gradients, self.head_dim = tp, dtype, gradients, spec.head_dim
        self.heads = HeadSplit(config.num_attention_heads, config.num_key_value_heads, tp.size, tp.index)
        self.styles = {
            path.removeprefix("layers.*."): style for path, style in config.base_model_tp_plan.items()
        }

    def split(self, layer: nn.Module, prefix: str) -> list[Placement]:
        placements = {
            f"{prefix}.{name}": replicated(
                f"{prefix}.{name}",
                parameter,
                self.tp,
                partial_gradient=self.styles.get(name.rpartition(".")[0]) == "replicated_with_grad_allreduce",
            )
            for name, parameter in layer.named_parameters()
        }
        for path, module in list(layer.named_modules()):
            if isinstance(module, nn.Linear):
                linear, slices = self._slice(path, module, f"{prefix}.{path}")
                layer.set_submodule(path, linear)
                placements.update((placement.spec.name, placement) for placement in slices)
        if self.tp.size > 1:
            for block in {
                path.rpartition(".")[0] for path, style in self.styles.items() if style == "colwise"
            }:
                layer.get_submodule(block).register_forward_pre_hook(
                    partial(_enter, self.tp), with_kwargs=True
                )
        return list(placements.values())

    def _slice(self, path: str, stock: nn.Linear, name: str) -> tuple[Linear, list[Placement]]:
        shape, has_bias = tuple(stock.weight.shape), stock.bias is not None
        dim = {"colwise": 0, "rowwise": 1}[self.styles[path]]
        shared = None
        if path.endswith(("k_proj", "v_proj")):
            held, owned, shared = (
                self._rows(self.heads.kv),
                self._rows(self.heads.owned_kv),
                self._shared_rows(),
            )
        elif path.endswith(("q_proj", "o_proj")):
            held = owned = self._rows(self.heads.queries)
        else:
            held = owned = self.tp.share(shape[dim])
        placements = [sliced(f"{name}.weight", shape, dim, held, owned)]
        if has_bias and dim == 0:  # a bias after the sum over ranks stays whole
            placements.append(sliced(f"{name}.bias", shape[:1], 0, held, owned))
        summed_over = self.tp if dim == 1 and self.tp.size > 1 else None
        linear = Linear(
            placements[0].spec.box.shape, has_bias, self.dtype, self.gradients, summed_over, shared
        )
        return linear, placements

    def _rows(self, heads: range) -> range:
        return range(heads.start * self.head_dim, heads.stop * self.head_dim)

    def _shared_rows(self) -> SharedRows | None:
        def rows(head: int) -> slice:
            return slice(head * self.head_dim, (head + 1) * self.head_dim)

        shared, held = self.heads.shared_kv, self.heads.kv
        spans = [(rows(head - held.start), rows(index)) for index, head in enumerate(shared) if head in held]
        return SharedRows(self.tp, len(shared) * self.head_dim, spans) if shared else None


def _enter(tp: Axis, block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    if args:
        return (enter_split(args[0], tp), *args[1:]), kwargs
    return args, {**kwargs, "hidden_states": enter_split(kwargs["hidden_states"], tp)}
