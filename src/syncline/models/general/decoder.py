"""A whole transformers model behind the interface of the tuned decoder. Trainer and sampler both run it."""

import inspect
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from transformers import Cache

from syncline.models.general.adapters import add_adapters, add_token_rows
from syncline.models.general.build import base_name, build_model, find_layers, self_contained, stored_names
from syncline.models.general.casting import Casts
from syncline.models.general.logits import LinearHead, chunked_logprobs, own_logits
from syncline.models.layers.head import Targets
from syncline.models.layers.linear import WeightGradients
from syncline.models.layers.placement import replicated
from syncline.models.layers.products import gradient_of
from syncline.models.sight import Seen, Sight
from syncline.models.spec import SCORE, ModelSpec
from syncline.parallel.mesh import Mesh
from syncline.shards.box import Shard


@dataclass(frozen=True)
class Padded:
    """The tokens of one forward pass: rows of one width, end to end. Their padding is on the right."""

    token_ids: Tensor  # [rows * width]
    width: int
    seen: Seen | None = None


class GeneralDecoder(nn.Module):
    """Its weights start on the meta device. Its shards have the names of the model's `state_dict`."""

    last_stage, stages, expert_layers, stage_width = 0, (0,), (), 0  # one stage, and no experts that we run

    def __init__(self, spec: ModelSpec, mesh: Mesh, dtype: torch.dtype) -> None:
        super().__init__()
        self.spec, self.mesh, self.dtype = spec, mesh, dtype
        self.gradients = WeightGradients()  # autograd makes them, so none is ever deferred
        self.model = model = build_model(spec, dtype)
        self.arguments = inspect.signature(model.forward).parameters.keys()
        self.adapters = add_adapters(model, spec.lora, dtype) if spec.lora else []
        add_token_rows(model, spec.token_rows, dtype)
        self.head: LinearHead | None = None  # once a probe has found that the model has such a one
        self.is_probed = self._is_widened = self._recomputes = False
        stored = stored_names(model, _input_embedding(model))
        _keep_in_float32(model)
        layers = find_layers(model)
        self.layers, self.units = layers, self_contained(model, layers)
        for layer in layers:
            layer.forward = self._wrapped(layer, Casts(layer.modules(), dtype))
        inside = {module for layer in layers for module in layer.modules()}
        self._ends = [module for module in model.modules() if module not in inside]
        self._casts = Casts(self._ends, dtype)
        if spec.scores:
            self.score = nn.Linear(score_width(spec), 1, bias=False, device="meta")
            stored[SCORE] = self.score.weight
        names = {tensor: name for name, tensor in stored.items()}
        self.placements = {
            path: [replicated(names[each], each, mesh.tp)] for path, each in self.named_parameters()
        }
        for parameter in self.parameters():
            parameter.requires_grad_(spec.trains(names[parameter]))
        self.sight = None if spec.why_blind else Sight(spec, mesh, dtype)
        self.placements |= self.sight.placements("sight") if self.sight else {}
        self._stored_buffers = {
            name: torch.empty_like(
                each, device="meta", dtype=torch.float32 if each.is_floating_point() else None
            )
            for name, each in stored.items()
            if not isinstance(each, nn.Parameter)
        }
        # Allocating the weights wipes all buffers, so they are set again from here.
        self._tensors = [
            (table, key, tensor, names.get(tensor))
            for module in model.modules()
            for table in (module._buffers, vars(module))
            for key, tensor in table.items()
            if isinstance(tensor, Tensor)
        ]

    def store_in(self, dtype: torch.dtype, frozen: torch.dtype | None = None) -> None:
        """Sets the dtype of the parameters, before they have storage. Those that don't train get `frozen`."""
        for parameter in self.parameters():
            parameter.data = parameter.data.to(dtype if parameter.requires_grad else frozen or dtype)

    def allocate(self, device: torch.device, dtype: torch.dtype, frozen: torch.dtype | None = None) -> None:
        """Gives the parameters storage, by `store_in`, to be filled by a load or a sync. Tied ones stay tied."""
        self.store_in(dtype, frozen)
        fresh = {
            each: nn.Parameter(torch.empty(each.shape, device=device, dtype=each.dtype), each.requires_grad)
            for each in self.parameters()
        }
        for module in self.modules():
            for name, parameter in module._parameters.items():
                module._parameters[name] = None if parameter is None else fresh[parameter]
        self.allocate_buffers(device)

    def allocate_buffers(self, device: torch.device) -> None:
        """Stored buffers get storage. Other buffers and tensor attributes get the values they were built with."""
        stored = {name: torch.zeros_like(each, device=device) for name, each in self._stored_buffers.items()}
        self._stored_buffers = stored
        for table, key, tensor, name in self._tensors:
            table[key] = stored[name] if name else tensor if tensor.is_meta else tensor.to(device)
        self._tensors = [(table, key, table[key], name) for table, key, _, name in self._tensors]

    def shards(self) -> list[Shard]:
        return [Shard(self.placements[path][0].spec, each.detach()) for path, each in self.named_parameters()]

    def buffer_shards(self) -> list[Shard]:
        buffers = self._stored_buffers.items()
        return [Shard(replicated(name, each, self.mesh.tp).spec, each) for name, each in buffers]

    def forward(
        self,
        stage: int,
        packed: Padded,
        hidden: None = None,
        targets: Sequence[Targets] = (),
        recompute: bool = False,
    ) -> Tensor:
        """The targets' log-probs, or their scores. No token sees the padding after it, so that needs no mask."""
        features = self.run(packed.token_ids.view(-1, packed.width), recompute, packed.seen)[0].flatten(0, 1)
        outputs = torch.cat([self._outputs(features[each.positions], each) for each in targets], -1)
        return self._for_fsdp(outputs, self._ends)

    def run(
        self, token_ids: Tensor, recompute: bool = False, seen: Seen | None = None, **arguments: Any
    ) -> tuple[Tensor, Any]:
        """token_ids [rows, width] -> features [rows, width, ...], and all that the model returns. Features are
        a linear head's or a score head's inputs, and for any other head the logits."""
        self._recomputes = recompute
        arguments = {"attention_mask": torch.ones_like(token_ids), "use_cache": False, **arguments}
        if "use_cache" not in self.arguments and "kwargs" not in self.arguments:
            del arguments["use_cache"]
        with (
            self._casts.applied(self._is_widened),
            self.head.skipped() if self.head else nullcontext() as taken,
        ):
            arguments |= self._embedded(token_ids, seen)
            if self.spec.scores:
                outputs = getattr(self.model, base_name(self.model))(**arguments)
                return outputs[0], outputs
            outputs = self.model(**arguments)
        return taken[0] if taken else outputs.logits, outputs

    def _embedded(self, token_ids: Tensor, seen: Seen | None) -> dict[str, Tensor]:
        """As the whole model hands them to its text model, where the tower has a part in them."""
        if not self.sight or not (seen or self.sight.trained):
            return {"input_ids": token_ids}
        flat = token_ids.flatten()
        # A placeholder's id may lie beyond the table.
        hidden = self.model.get_input_embeddings()(flat.index_fill(0, seen.places, 0) if seen else flat)
        if seen:
            hidden = hidden.index_copy(0, seen.places, self.sight(seen)[:, 0].to(hidden.dtype))
        return {"inputs_embeds": self.sight.tie(hidden).unflatten(0, token_ids.shape)}

    def logits(self, features: Tensor) -> Tensor:
        """[rows, ...] -> float32 [rows, vocabulary]"""
        if self.head is None:
            return own_logits(features)
        return self.head.logits(features if self._is_widened else features.to(self.dtype), self.dtype)

    def call(self, function: Callable[["GeneralDecoder"], Any]) -> Any:
        """For passes other than `forward`'s: FSDP gathers the weights around this method too."""
        return function(self)

    @contextmanager
    def probed(self, widen: bool) -> Iterator[None]:
        """Meanwhile every adapter has an effect, and with `widen` the model computes in float32."""
        was_widened, self._is_widened = self._is_widened, widen
        changed = [adapter for adapter in self.adapters if not adapter.is_probed]
        for adapter in changed:
            adapter.is_probed = True
        try:
            yield
        finally:
            self._is_widened = was_widened
            for adapter in changed:
                adapter.is_probed = False

    def _outputs(self, rows: Tensor, targets: Targets) -> Tensor:
        if self.spec.scores:
            return (rows.float() @ self.score.weight.to(self.dtype).float().T)[targets.rows, 0]
        if self.head and targets.gives_hidden:
            return self.head.scaled(rows.to(self.dtype))[targets.rows].T
        if self.head:
            return self.head.logprobs(rows.to(self.dtype), targets)
        return chunked_logprobs(rows, targets, rows.shape[1], own_logits)

    def _wrapped(self, layer: nn.Module, casts: Casts) -> Callable[..., Any]:
        original, modules = layer.forward, [*layer.modules()]

        def cast(*args: Any, **kwargs: Any) -> Any:
            with casts.applied(self._is_widened):
                return original(*args, **kwargs)

        @wraps(original)
        def forward(*args: Any, **kwargs: Any) -> Any:
            # XLM fills a cache even when it is told not to, and a second call would add to that.
            if self._recomputes and not any(isinstance(each, Cache) for each in (*args, *kwargs.values())):
                outputs = torch.utils.checkpoint.checkpoint(
                    partial(cast, **kwargs), *args, use_reentrant=False
                )
            else:
                outputs = cast(*args, **kwargs)
            return self._for_fsdp(outputs, modules)

        return forward

    def _for_fsdp(self, outputs: Any, modules: Sequence[nn.Module]) -> Any:
        """The modules' outputs, whose backward pass first gives each of their weights a gradient. FSDP reduces only
        those that exist, and would mix up those of ranks whose tokens went to different experts."""
        if self.mesh.replicas == 1 or not torch.is_grad_enabled():
            return outputs
        trained = [each for module in modules for each in module.parameters(False) if each.requires_grad]

        def give(_: Tensor) -> None:
            for parameter in trained:
                gradient_of(parameter)

        def hooked(output: Tensor) -> Tensor:
            if output.requires_grad:
                output = output if output._base is None else output.clone()  # a view can lose its hooks
                output.register_hook(give)
            return output

        return tree_map_only(Tensor, hooked, outputs)


def _input_embedding(model: Any) -> nn.Module | None:
    with suppress(NotImplementedError, AttributeError):
        return model.get_input_embeddings()
    return None


def _keep_in_float32(model: Any) -> None:
    """The tensors that from_pretrained keeps so in a bfloat16 model."""
    patterns = getattr(model, "_keep_in_fp32_modules_strict", None) or ()
    for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
        if tensor.is_floating_point() and any(re.search(each.replace("*", ".*"), name) for each in patterns):
            tensor.data = tensor.data.float()


def score_width(spec: ModelSpec) -> int:
    """Of the base model's outputs, which need not be its `hidden_size`."""
    children, head = [*spec.skeleton.children()], spec.skeleton.get_output_embeddings()
    is_next = len(children) == 2 and head in children and isinstance(head, nn.Linear)
    return head.in_features if is_next else spec.config.hidden_size
