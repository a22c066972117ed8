"""The two paths that a model can take, tuned and general, behind one interface."""

import torch

from syncline.models.decoder import Decoder
from syncline.models.spec import ModelSpec
from syncline.parallel.mesh import Mesh


def make_decoder(spec: ModelSpec, mesh: Mesh, dtype: torch.dtype, chunks: int = 1) -> Decoder:
    return Decoder(spec, mesh, dtype, chunks)


def tensor_shapes(spec: ModelSpec) -> dict[str, tuple[int, ...]]:
    """Every weight and stored buffer of the whole model. A tied head is listed only as the embedding."""
    decoder = make_decoder(spec, Mesh(), torch.float32)
    specs = [place.spec for places in decoder.placements.values() for place in places]
    return {name: shape for name, shape, _ in specs + [shard.spec for shard in decoder.buffer_shards()]}


def buffer_dtypes(spec: ModelSpec) -> dict[str, torch.dtype]:
    """The tensors that are stored and never trained. They keep these dtypes wherever they go."""
    return {name: torch.float32 for name, _ in spec.skeleton.model.layers.named_buffers("model.layers")}


def is_derived(spec: ModelSpec, name: str) -> bool:
    """Whether a tensor that a file may hold follows from the others or is of no use, and so needn't be read."""
    return name.endswith("rotary_emb.inv_freq") or (
        name == "lm_head.weight" and (spec.config.tie_word_embeddings or spec.scores)
    )
