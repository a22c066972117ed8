"""One rank's part of a language model, made of transformers' own layers. Trainer and sampler both run it."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.utils.checkpoint
import transformers
from torch import Tensor, nn

from syncline.models.attention import IMPLEMENTATION, Attention
from syncline.models.experts import Experts
from syncline.models.families import expert_layers
from syncline.models.head import Targets, target_logprobs
from syncline.models.linear import Embedding, Fused, Linear, WeightGradients
from syncline.models.norm import fuse_norms
from syncline.models.placement import Placement, in_rows, replicated, sliced
from syncline.models.routing import Routing
from syncline.models.spec import SCORE, ModelSpec
from syncline.models.split import LayerSplitter, split_layers
from syncline.parallel.mesh import Mesh
from syncline.shards.box import Shard

EMBEDDING = "model.embed_tokens"
_FUSED = (("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"), ("mlp.gate_proj", "mlp.up_proj"))


@dataclass(frozen=True)
class Packed:
    """The tokens of one forward pass, end to end with no padding."""

    token_ids: Tensor  # [tokens]
    positions: Tensor  # [tokens] within each token's own sequence
    attention: Attention
    routing: Routing | None = None  # to have the routers' choices counted


class Decoder(nn.Module):
    """Built on the meta device, with shards under the names that the model's files use. Of the model's
    pp * `chunks` stages, stage s is on pp rank s % pp."""

    def __init__(self, spec: ModelSpec, mesh: Mesh, dtype: torch.dtype, chunks: int = 1) -> None:
        super().__init__()
        self.spec, self.mesh, self.dtype = spec, mesh, dtype
        self.gradients = WeightGradients()
        splitter = LayerSplitter(spec, mesh, dtype, self.gradients)
        self.heads, self.expert_layers = splitter.heads, expert_layers(spec.config)
        self.last_stage = mesh.pp.size * chunks - 1
        self.stages = dict(
            list(enumerate(split_layers(spec, self.last_stage + 1)))[mesh.pp.index :: mesh.pp.size]
        )
        original = _transformers_model(spec).model
        self.model: Any = nn.Module()
        self.model.layers = nn.ModuleDict(
            {str(i): original.layers[i] for span in self.stages.values() for i in span}
        )
        self.placements: dict[str, list[Placement]] = {}  # by the parameter's path in this module
        for index, layer in self.model.layers.items():
            self.placements |= splitter.split(layer, f"model.layers.{index}")
        self.placements |= {place.spec.name: [place] for place in self._add_ends(original)}
        fuse_norms(self.model, spec.config.model_type)
        for name, parameter in self.named_parameters():
            parameter.requires_grad_(spec.trains(name))
        # Rounded to the compute dtype, as transformers rounds it.
        scale = getattr(original.embed_tokens, "scalar_embed_scale", 1)
        self._embedding_scale = torch.tensor(scale, dtype=dtype).item()
        # In a list to keep it out of the module tree, where allocation would wipe its buffers.
        self._rotary = [type(original.rotary_emb)(original.config)]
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
        if pp.is_last:
            self.model.norm = original.norm
            placements.append(replicated("model.norm.weight", original.norm.weight, tp))
            if self.spec.scores:
                self.score = Linear((1, config.hidden_size), False, torch.float32, self.gradients)
                placements.append(replicated(SCORE, self.score.weight, tp))
            elif not config.tie_word_embeddings:
                self.lm_head = Embedding(*shape, None, tp, cap)
                placements.append(sliced("lm_head.weight", shape, 0, rows, rows))
        return placements

    @property
    def head(self) -> Embedding:
        return self.model.embed_tokens if self.spec.config.tie_word_embeddings else self.lm_head

    def allocate(self, device: torch.device, dtype: torch.dtype) -> None:
        """Gives the parameters storage of `dtype`, to be filled by a load or a sync."""
        self.to(dtype).to_empty(device=device)
        for layer in self.model.layers.values():
            modules = dict(layer.named_modules())
            for paths in _FUSED:
                if paths[0] in modules:
                    Fused([modules[path] for path in paths], device, dtype)

    def shards(self) -> list[Shard]:
        return [
            Shard(place.spec, tensor.detach()[rows])
            for name, tensor in self.named_parameters()
            for place, rows in in_rows(self.placements[name], range(len(tensor)))
        ]

    def buffer_shards(self) -> list[Shard]:
        """The buffers that the model's files hold. Every dp and tp rank has them whole."""
        return []

    def forward(
        self,
        stage: int,
        packed: Packed,
        hidden: Tensor | None = None,
        targets: Sequence[Targets] = (),
        recompute: bool = False,
    ) -> Tensor:
        """Runs one stage: from the tokens on the first and from `hidden` on the others, to hidden states
        [tokens, width]. With `targets`, the last stage goes on to their log-probs, or a reward model's
        scores. Every tp and ep rank must call it, with the same `recompute`."""
        if hidden is None:
            hidden = self.model.embed_tokens(packed.token_ids).to(self.dtype)
            if self._embedding_scale != 1:
                hidden = hidden * self._embedding_scale
        hidden = hidden[None]
        tables = self._rotary_tables(hidden, packed.positions, self.stages[stage])
        common = {"attention": packed.attention, "heads": self.heads, "routing": packed.routing}
        for index, table in zip(self.stages[stage], tables, strict=True):
            layer = self.model.layers[str(index)]
            shared = {"position_embeddings": table, **common}
            if recompute:
                hidden = torch.utils.checkpoint.checkpoint(layer, hidden, use_reentrant=False, **shared)
            else:
                hidden = layer(hidden, **shared)
        if stage != self.last_stage or not targets:
            return hidden[0].clone() if hidden.requires_grad else hidden[0]  # FSDP can't hook a view
        return torch.cat([self._outputs(hidden[0], each) for each in targets], -1)

    def _outputs(self, hidden: Tensor, targets: Targets) -> Tensor:
        rows = self.head_inputs(hidden[targets.positions])
        if self.spec.scores:
            return self.score.multiply(rows.float())[targets.rows, 0]
        return target_logprobs(rows, self.head, targets)

    def _rotary_tables(self, hidden: Tensor, positions: Tensor, layers: range) -> list[Any]:
        """Cosines and sines for each of `layers`. Gemma 3 has one table for each type of layer."""
        rotary = self._rotary[0].to(hidden.device)
        if not hasattr(rotary, "layer_types"):
            return [rotary(hidden, positions[None])] * len(layers)
        kinds = self.spec.config.layer_types[layers.start : layers.stop]
        tables = {kind: rotary(hidden, positions[None], kind) for kind in set(kinds)}
        return [tables[kind] for kind in kinds]

    def waits_for_host(self) -> bool:
        """Whether a forward pass reads values back from its device, which a CUDA graph can't hold."""
        kinds = self._rotary[0].rope_type  # a dict of them in Gemma 3
        blocks = (module for module in self.modules() if isinstance(module, Experts))
        return "dynamic" in str(kinds) or not all(block.runs_in_one_call() for block in blocks)

    def head_inputs(self, hidden: Tensor) -> Tensor:
        return self.model.norm(hidden).to(self.dtype)


def first_layers(spec: ModelSpec, count: int) -> ModelSpec:
    """The same model cut down to its first `count` layers."""
    config = copy.deepcopy(spec.config)
    config.num_hidden_layers = count
    if getattr(config, "layer_types", None):
        config.layer_types = config.layer_types[:count]
    return replace(spec, config=config)


def _transformers_model(spec: ModelSpec) -> Any:
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(
            copy.deepcopy(spec.config), attn_implementation=IMPLEMENTATION, dtype=torch.float32
        )
