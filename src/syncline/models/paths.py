"""The two paths that a model can take, tuned and general, behind one interface."""

import torch

from syncline.models.decoder import Decoder
from syncline.models.spec import ModelSpec
from syncline.parallel.mesh import Mesh


def make_decoder(spec: ModelSpec, mesh: Mesh, dtype: torch.dtype, chunks: int = 1) -> Decoder:
    return Decoder(spec, mesh, dtype, chunks)


def tensor_shapes(spec: ModelSpec) -> dict[str, tuple[int, ...]]:
    """Every weight and stored buffer of the whole model. A tied head is listed only as the embedding."""
    placements = make_decoder(spec, Mesh(), torch.float32).placements
    return {place.spec.name: place.spec.shape for places in placements.values() for place in places}


def buffer_dtypes(spec: ModelSpec) -> dict[str, torch.dtype]:
    """The tensors that are stored and never trained. They keep these dtypes wherever they go."""
    return {
        each.spec.name: each.tensor.dtype
        for each in make_decoder(spec, Mesh(), torch.float32).buffer_shards()
    }


def is_derived(spec: ModelSpec, name: str) -> bool:
    """Whether a tensor that a file may hold follows from the others or is of no use, and so needn't be read."""
    return name.endswith("rotary_emb.inv_freq") or (
        name == "lm_head.weight" and (spec.config.tie_word_embeddings or spec.scores)
    )
