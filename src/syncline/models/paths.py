"""The two paths that a model can take, tuned and general, behind one interface."""

from contextlib import nullcontext
from typing import Any
from weakref import WeakKeyDictionary

import torch

from syncline.errors import InputError
from syncline.models import stages
from syncline.models.decoder import Decoder
from syncline.models.general.build import has_experts
from syncline.models.general.decoder import GeneralDecoder
from syncline.models.multimodal import whole_model
from syncline.models.sizes import expert_layers
from syncline.models.spec import ModelSpec
from syncline.parallel.mesh import Layout, Mesh
from syncline.shards.files import TOKEN_ROWS

AnyDecoder = Decoder | GeneralDecoder
_outlines: WeakKeyDictionary[Any, dict[tuple[Any, ...], AnyDecoder]] = WeakKeyDictionary()  # by skeleton


def make_decoder(spec: ModelSpec, mesh: Mesh, dtype: torch.dtype, chunks: int = 1) -> AnyDecoder:
    return GeneralDecoder(spec, mesh, dtype) if spec.general else Decoder(spec, mesh, dtype, chunks)


def outline(spec: ModelSpec) -> Any:
    """The whole model's decoder, to read names and shapes from. Callers share it, so none may change it."""
    known = _outlines.setdefault(spec.skeleton, {})
    adapters = repr((spec.lora, spec.token_rows)) if spec.lora else None
    tower = None if spec.source.tower == "frozen" else (spec.source.tower, whole_model(spec.multimodal))
    if (key := (spec.general, spec.scores, spec.tied_in_files, adapters, tower)) not in known:
        # A general decoder would make its buffers for real.
        with torch.device("meta") if spec.general else nullcontext():
            known[key] = make_decoder(spec, Mesh(), torch.float32)
    return known[key]


def tensor_shapes(spec: ModelSpec) -> dict[str, tuple[int, ...]]:
    """Every weight and stored buffer of the whole model. A tied head is listed only as the embedding."""
    decoder = outline(spec)
    specs = [place.spec for places in decoder.placements.values() for place in places]
    return {name: shape for name, shape, _ in specs + [shard.spec for shard in decoder.buffer_shards()]}


def trained_rows(spec: ModelSpec) -> dict[str, tuple[int, ...]]:
    """`spec.token_rows`, for the tables that the decoder has."""
    shapes = tensor_shapes(spec)
    return {table: ids for table, ids in spec.token_rows.items() if table + TOKEN_ROWS in shapes}


def buffer_dtypes(spec: ModelSpec) -> dict[str, torch.dtype]:
    """The tensors that are stored and never trained. They keep these dtypes wherever they go."""
    if spec.general:
        return {each.spec.name: each.tensor.dtype for each in outline(spec).buffer_shards()}
    return {name: torch.float32 for name, _ in spec.skeleton.model.layers.named_buffers("model.layers")}


def routes_tokens(spec: ModelSpec) -> bool:
    """Whether the model has experts."""
    return has_experts(spec.skeleton) if spec.general else bool(expert_layers(spec.config))


def check_layout(spec: ModelSpec, layout: Layout, chunks: int, section: str) -> None:
    if not spec.general:
        return stages.check_layout(spec, layout, chunks, section)
    fix = "Use trainer.dp, with trainer.sharding.stage=3 if the model is large."
    sizes = {"cp": layout.cp, "tp": layout.tp, "pp": layout.pp, "ep": layout.ep, "pipeline.chunks": chunks}
    for key, size in sizes.items():
        if size > 1:
            raise tuned_only(
                spec, f"{section}.{key}={size}", fix if section == "trainer" else "Use rollout.dp."
            )
    return None


def tuned_only(spec: ModelSpec, setting: str, fix: str) -> InputError:
    return InputError(
        f"{setting} needs the tuned path, and {spec.source.path} takes the general one, as {spec.general}. {fix}"
    )
