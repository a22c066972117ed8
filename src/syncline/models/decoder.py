"""One rank's part of a tuned model, made of transformers' own layers. Trainer and sampler both run it."""

import copy
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor, nn

from syncline.models.families import FAMILIES
from syncline.models.layer_inputs import Carried, LayerInputs
from syncline.models.layers.attention import Attention
from syncline.models.layers.experts import Experts
from syncline.models.layers.fused_layer import FusedLayer
from syncline.models.layers.head import Targets, target_logprobs
from syncline.models.layers.joined import Joined
from syncline.models.layers.linear import Embedding, Linear, WeightGradients
from syncline.models.layers.norm import fuse_norms
from syncline.models.layers.placement import Placement, in_rows, replicated, sliced
from syncline.models.layers.recurrent import Recurrence
from syncline.models.layers.rotary import RotaryTables
from syncline.models.layers.routing import Watcher
from syncline.models.multimodal import whole_model
from syncline.models.sight import Seen, Sight
from syncline.models.sizes import expert_layers
from syncline.models.skeleton import skeleton
from syncline.models.spec import SCORE, ModelSpec
from syncline.models.split import LayerSplitter
from syncline.models.stages import split_layers
from syncline.parallel.mesh import Mesh
from syncline.shards.box import Shard

EMBEDDING = "model.embed_tokens"


@dataclass(frozen=True)
class Packed:
    """The tokens of one forward pass, end to end with no padding."""

    token_ids: Tensor  # [tokens]
    positions: Tensor  # [tokens] within each token's own sequence
    attention: Attention
    recurrence: Recurrence
    routing: Watcher | None = None  # of the routers' choices
    # Puts the last hidden states of a prefix that ran apart before this pass's. Targets then index both.
    with_prefix: Callable[[Tensor], Tensor] | None = None
    seen: Seen | None = None
    # With M-RoPE, if they aren't `positions`: [3, tokens], or [tokens] where all three are equal.
    rotary_positions: Tensor | None = None


class Decoder(nn.Module):
    """Built on the meta device, with shards under the names that the model's files use. Of the model's
    pp * `chunks` stages, stage s is on pp rank s % pp. With `layers`, it has those in place of its stages',
    and can only be measured."""

    def __init__(
        self, spec: ModelSpec, mesh: Mesh, dtype: torch.dtype, chunks: int = 1, layers: Collection[int] = ()
    ) -> None:
        super().__init__()
        config, original = spec.config, skeleton(spec.config).model
        self.spec, self.mesh, self.dtype, self.family = spec, mesh, dtype, FAMILIES[config.model_type]
        self.gradients, self.expert_layers = WeightGradients(), expert_layers(config)
        self.last_stage = mesh.pp.size * chunks - 1
        spans = [] if layers else split_layers(spec, self.last_stage + 1)
        self.stages = dict(list(enumerate(spans))[mesh.pp.index :: mesh.pp.size])
        self.model: Any = nn.Module()
        self.model.layers = nn.ModuleDict()
        self.placements: dict[str, list[Placement]] = {}  # by the parameter's path in this module
        splitter = LayerSplitter(spec, mesh, dtype, self.gradients)
        for index in layers or (index for span in self.stages.values() for index in span):
            layer = copy.deepcopy(original.layers[index], {id(original.config): original.config})
            self.model.layers[str(index)] = layer
            self.placements |= splitter.split(layer, index)
        self._inputs = LayerInputs(original, config, mesh.tp, dtype) if self.family.has_layer_inputs else None
        vision = None if spec.why_blind else spec.vision
        self._deepstack = vision.deepstack if vision else 0
        # Later stages' layers get their features beside the hidden states.
        self._handed_on = max(0, self._deepstack - len(spans[0])) if spans else 0
        # A token's, between stages.
        self.stage_width = self._inputs.width if self._inputs else config.hidden_size * (1 + self._handed_on)
        self.placements |= {place.spec.name: [place] for place in self._add_ends(original)}
        fuse_norms(self.model, self.family.norms_from_zero)
        for name, parameter in self.named_parameters():
            parameter.requires_grad_(spec.trains(name))
        self.sight = Sight(spec, mesh, dtype) if vision and mesh.pp.index == 0 else None
        self.placements |= self.sight.placements("sight") if self.sight else {}
        # Rounded to the compute dtype, as transformers rounds it.
        scale = torch.tensor(getattr(original.embed_tokens, "scalar_embed_scale", 1), dtype=dtype).item()
        # This one scales a picture's features too.
        self._input_scale = getattr(config, self.family.embedding_multiplier, 1)
        self._embedding_scale = scale * self._input_scale
        self._logit_divisor = 1 if spec.scores else getattr(config, self.family.logit_divisor, 1)
        self._rotary = RotaryTables(
            whole_model(spec.multimodal).get_decoder() if vision and vision.mrope else original
        )
        self.allocate_buffers(torch.device("meta"))
        self.eval()  # dropout would make the trainer and the sampler disagree

    def _add_ends(self, original: Any) -> list[Placement]:
        config, tp, pp = self.spec.config, self.mesh.tp, self.mesh.pp
        shape, rows = (config.vocab_size, config.hidden_size), tp.share(config.vocab_size)
        cap = getattr(config, "final_logit_softcapping", None)
        placements = []
        if pp.index == 0 or (pp.is_last and config.tie_word_embeddings):
            self.model.embed_tokens = Embedding(*shape, original.embed_tokens.padding_idx, tp, cap)
            owned = rows if pp.index == 0 else range(rows.start, rows.start)
            placements.append(sliced(f"{EMBEDDING}.weight", shape, 0, rows, owned))
        if pp.index == 0 and self._inputs:
            placements += self._inputs.add_modules(self.model, self.gradients)
        if pp.is_last:
            name = self.family.final_norm
            self.model.add_module(name, norm := copy.deepcopy(getattr(original, name)))
            placements.append(replicated(f"model.{name}.weight", norm.weight, tp))
            if self.spec.scores:
                self.score = Linear((1, config.hidden_size), False, torch.float32, self.gradients)
                placements.append(replicated(SCORE, self.score.weight, tp))
            elif not config.tie_word_embeddings:
                self.lm_head = Embedding(*shape, None, tp, cap)
                placements.append(sliced("lm_head.weight", shape, 0, rows, rows))
        for name, table in [*self.named_modules()] if self.spec.token_rows else ():
            if name in self.spec.token_rows:
                is_owner = pp.index == 0 or name != EMBEDDING
                placements.append(table.train_rows(name, self.spec.token_rows[name], is_owner))
        return placements

    @property
    def head(self) -> Embedding:
        return self.model.embed_tokens if self.spec.config.tie_word_embeddings else self.lm_head

    @property
    def units(self) -> list[nn.Module]:
        """What FSDP gathers one at a time."""
        return list(self.model.layers.values())

    def store_in(self, dtype: torch.dtype, frozen: torch.dtype | None = None) -> None:
        """Sets the dtype of the parameters, before they have storage. With `frozen`, those that don't train and are
        only ever used in the compute dtype get that. Norms and routers are not, and they are small."""
        self.to(dtype)
        layers = (each for each in self.modules() if isinstance(each, Linear | Embedding | Experts))
        for parameter in (each for layer in layers for each in layer.parameters(recurse=False)):
            if frozen and not parameter.requires_grad:
                parameter.data = parameter.data.to(frozen)

    def allocate(self, device: torch.device, dtype: torch.dtype, frozen: torch.dtype | None = None) -> None:
        """Gives the parameters storage, by `store_in`, and the buffers theirs, to be filled by a load or a sync."""
        self.store_in(dtype, frozen)
        self.to_empty(device=device)
        self.allocate_buffers(device)
        for layer in self.model.layers.values():
            for _, block, module in self.family.blocks_of(layer):
                members = [each for name in block.fused if (each := getattr(module, name, None)) is not None]
                if len(members) > 1 and len({each.bias is None for each in members}) == 1:
                    Joined(members, device, trains=block.kind in ("attention", "mlp"))
            if self.family.fuses_layers and dtype == self.dtype and not layer.self_attn.heads.evened:
                layer.forward = FusedLayer(layer, getattr(self.spec.config, self.family.window, None))

    def matrices(self) -> list[Tensor]:
        """Those that a pass multiplies by, but for experts', with gradients enabled or not as they are now."""
        linears = (each for each in self.model.modules() if isinstance(each, Linear))
        found = [each.joined.weight if each.joined and each.joined.runs else each.weight for each in linears]
        heads = [self.head.weight] if self.mesh.pp.is_last and not self.spec.scores else []
        return list({id(each): each for each in heads + found}.values())

    def allocate_buffers(self, device: torch.device) -> None:
        """In float32, whatever the weights are: rounding a router's bias would change its choices."""
        for path, buffer in list(self.named_buffers()):
            owner, _, name = path.rpartition(".")
            setattr(
                self.get_submodule(owner), name, torch.empty_like(buffer, dtype=torch.float32, device=device)
            )

    def shards(self) -> list[Shard]:
        return [
            Shard(place.spec, view(tensor.detach()))
            for name, tensor in self.named_parameters()
            for place, view in in_rows(self.placements[name], range(len(tensor)))
        ]

    def buffer_shards(self) -> list[Shard]:
        """The buffers that the model's files hold. Every dp and tp rank has them whole."""
        return [Shard.whole(name, buffer) for name, buffer in self.named_buffers()]

    def forward(
        self,
        stage: int,
        packed: Packed,
        hidden: Tensor | None = None,
        targets: Sequence[Targets] = (),
        recompute: bool = False,
    ) -> Tensor:
        """Runs one stage: from the tokens on the first and from `hidden` on the others, to [tokens, `stage_width`],
        or on the last to its hidden states. With `targets`, that goes on to their log-probs, or a reward model's
        scores. Every tp, cp and ep rank must call it, with the same `recompute`."""
        carried, added = None, list[Tensor]()
        if hidden is None:
            hidden, carried, added = self._embed(packed)
        elif self._inputs:
            hidden, carried = self._inputs.part(hidden)
        elif self._handed_on:
            hidden, *added = hidden.chunk(1 + self._handed_on, 1)
        hidden, first_added = hidden[None], self._deepstack - len(added)
        rotary = packed.positions if packed.rotary_positions is None else packed.rotary_positions
        tables = self._rotary(hidden, rotary, self.stages[stage])
        common = {"attention": packed.attention, "recurrence": packed.recurrence, "routing": packed.routing}
        positions = packed.positions[None]
        for index, table in zip(self.stages[stage], tables, strict=True):
            layer, own = self.model.layers[str(index)], carried.arguments(index) if carried else {}
            arguments = {"position_embeddings": table, "position_ids": positions, **common, **own}
            if recompute:
                hidden = torch.utils.checkpoint.checkpoint(layer, hidden, use_reentrant=False, **arguments)
            else:
                hidden = layer(hidden, **arguments)
            if first_added <= index < self._deepstack:
                hidden = hidden + added[index - first_added]
        if self._handed_on and stage != self.last_stage:
            return torch.cat([hidden[0], *added[-self._handed_on :]], 1)
        if self._inputs and carried and stage != self.last_stage:
            return self._inputs.join(hidden[0], carried)
        if stage != self.last_stage or not targets:
            return hidden[0].clone() if hidden.requires_grad else hidden[0]  # FSDP can't hook a view
        hidden = packed.with_prefix(hidden[0]) if packed.with_prefix else hidden[0]
        return torch.cat([self._outputs(hidden, each) for each in targets], -1)

    def _embed(self, packed: Packed) -> tuple[Tensor, Carried | None, list[Tensor]]:
        """The first layer's inputs, and with deepstack what is added to the first layers' outputs."""
        token_ids, seen, added = packed.token_ids, packed.seen, []
        hidden = self.model.embed_tokens(token_ids).to(self.dtype)
        if self._embedding_scale != 1:
            hidden = hidden * self._embedding_scale
        if self.sight and seen:
            first, *later = self.sight(seen).unbind(1)
            hidden = hidden.index_copy(0, seen.places, first * self._input_scale)
            added = [torch.zeros_like(hidden).index_copy(0, seen.places, each) for each in later]
            if self._inputs:  # Gemma 4's layers take the padding token's inputs there
                token_ids = token_ids.index_fill(0, seen.places, self.spec.config.pad_token_id)
        elif self._handed_on:
            added = [torch.zeros_like(hidden)] * self._handed_on
        hidden = self.sight.tie(hidden) if self.sight else hidden
        return hidden, self._inputs.start(self.model, token_ids, hidden) if self._inputs else None, added

    def _outputs(self, hidden: Tensor, targets: Targets) -> Tensor:
        rows = self.head_inputs(hidden[targets.positions])
        if targets.gives_hidden:
            return rows[targets.rows].T
        if self.spec.scores:
            return self.score.multiply(rows.float())[targets.rows, 0]
        return target_logprobs(rows, self.head, targets)

    def waits_for_host(self) -> bool:
        """Whether a forward pass reads values back from its device, which a CUDA graph can't hold."""
        blocks = (module for module in self.modules() if isinstance(module, Experts))
        return self._rotary.waits_for_host or not all(block.runs_in_one_call() for block in blocks)

    def head_inputs(self, hidden: Tensor) -> Tensor:
        normed = getattr(self.model, self.family.final_norm)(hidden).to(self.dtype)
        return normed if self._logit_divisor == 1 else normed / self._logit_divisor
