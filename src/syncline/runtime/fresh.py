"""The tensors that a model's files lack: adapters and a score head, drawn from the seed, and LoRA's token rows."""

from collections.abc import Mapping
from functools import partial

import torch
import xxhash
from torch import Tensor

from syncline.checkpoint.stored import Stored
from syncline.models.paths import tensor_shapes, trained_rows
from syncline.models.spec import SCORE, ModelSpec
from syncline.pretrained.weights import stored_tensors
from syncline.shards.box import Box
from syncline.shards.files import TOKEN_ROWS


def fresh_tensors(spec: ModelSpec, seed: int, *, inert: bool = True) -> Mapping[str, Stored]:
    """They are read like a file's, so every layout gets the same. `inert` adapters leave the model as it is."""
    if spec.lora is None and not spec.scores:
        return {}
    tensors, score_spread = {}, getattr(spec.config, "initializer_range", None) or 0.02
    for name, shape in tensor_shapes(spec).items():
        if name == SCORE or ".lora_" in name:
            # As transformers and PEFT start them.
            spread = score_spread if name == SCORE else shape[1] ** -0.5
            if spec.lora is not None and ".lora_B." in name:
                spread *= 0.0 if inert else 0.1 / spec.lora.scale  # a small change, whatever the scale
            read = partial(_read, name, shape, seed, spread)
            tensors[name] = Stored.whole(shape, torch.float32, read)
    return tensors | _token_rows(spec, inert)


def _token_rows(spec: ModelSpec, inert: bool) -> dict[str, Stored]:
    """Copies of the tables' own."""
    rows, found = trained_rows(spec), {}
    tables = stored_tensors(spec.start or spec) if rows else {}
    for name, ids in rows.items():
        table = tables[f"{name}.weight"]
        values = torch.cat([table.read(Box.whole(table.shape).along(0, range(i, i + 1))) for i in ids])
        found[name + TOKEN_ROWS] = Stored.of(values if inert else values * 1.1)
    return found


def zero_head(spec: ModelSpec) -> Mapping[str, Stored]:
    """A new critic's. Random values would drown the first rewards."""
    if not spec.scores:
        return {}
    return {SCORE: Stored.of(torch.zeros(tensor_shapes(spec)[SCORE], dtype=torch.float32))}


def _read(name: str, shape: tuple[int, ...], seed: int, spread: float, box: Box, target: Tensor) -> None:
    generator = torch.Generator().manual_seed(xxhash.xxh32_intdigest(f"{seed} {name}".encode()))
    whole = torch.empty(shape, dtype=torch.float32)
    if name == SCORE:
        whole.normal_(0, spread, generator=generator)
    else:
        whole.uniform_(-spread, spread, generator=generator)
    target.copy_(whole[box.within(Box.whole(shape))])
