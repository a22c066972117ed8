"""The frozen tensors of a vision tower: checked and hashed at the start, and read by a rank at its first picture."""

from dataclasses import replace

import torch

from syncline.checkpoint.digest import weights_digest
from syncline.checkpoint.source import Source
from syncline.checkpoint.stored import Stored
from syncline.errors import InputError, RunError
from syncline.models.spec import ModelSpec
from syncline.models.tower import Tower, tower_tensors, trained_shapes
from syncline.pretrained.weights import stored_tensors
from syncline.shards.box import Box, Shard


def with_tower_checked(spec: ModelSpec) -> ModelSpec:
    """Files that lack the tower still serve for text."""
    if spec.why_blind:
        return spec
    stored = stored_tensors(spec)
    for name, tensor in tower_tensors(spec).items():
        if name not in stored or tuple(stored[name].shape) != tensor.shape:
            fault = (
                f"its files have no {name} of the shape {list(tensor.shape)}. Use the whole model's files."
            )
            if spec.source.tower != "frozen":
                raise InputError(f"model.tower={spec.source.tower}, but {fault}")
            return replace(spec, tower_fault=fault)
    return replace(spec, tower_digest=weights_digest(_frozen(spec)))


def _frozen(spec: ModelSpec) -> Source:
    stored, names = stored_tensors(spec), tower_tensors(spec).keys() - trained_shapes(spec).keys()
    return Source(spec.folder, "hf", {name: stored[name] for name in names})


class Towers:
    """One rank's. Models whose towers are alike get the same one, and so share its features."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._towers = device, dict[tuple[object, ...], Tower]()

    def get(self, spec: ModelSpec, dtype: torch.dtype) -> Tower:
        # A tower that trains whole has few frozen tensors to tell it by, so its folder counts too.
        key = spec.tower_digest, spec.config_folder, repr(spec.source.processor), dtype
        if key not in self._towers:
            self._towers[key] = Tower(spec, self._device, dtype, lambda shards: _read(spec, shards))
        return self._towers[key]


def _read(spec: ModelSpec, shards: list[Shard]) -> None:
    """The values that are hashed are those that are kept. So every rank, a sampler's or a trainer's, has the same."""
    changed = RunError(
        f"model: the vision tower in {spec.weights_folder} is not the one that this run began with. Put those files "
        "back on every host, and run the same command."
    )
    try:
        values = {name: each.read(Box.whole(each.shape)) for name, each in _frozen(spec).tensors.items()}
    except (InputError, KeyError, OSError) as error:
        raise changed from error
    source = Source(spec.folder, "hf", {name: Stored.of(each) for name, each in values.items()})
    if weights_digest(source) != spec.tower_digest:
        raise changed
    for shard in shards:
        shard.tensor.copy_(values[shard.spec.name])
