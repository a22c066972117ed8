"""A vision tower's stored tensors. The frozen ones are hashed at the start, and a rank checks them as it reads them."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache, partial

import torch
from torch import Tensor

from syncline.checkpoint.digest import weights_digest
from syncline.checkpoint.source import Source, carried_in
from syncline.checkpoint.stored import Stored, is_moment
from syncline.errors import InputError, RunError
from syncline.models.spec import ModelSpec
from syncline.models.tower import Tower, tower_tensors, trained_shapes
from syncline.models.tower_keys import plain_picture
from syncline.models.tower_sizes import tower_key
from syncline.pretrained.names import names_of
from syncline.pretrained.weights import are_equal, stored_tensors
from syncline.shards.box import Box, Shard
from syncline.shards.files import is_adapter


def with_tower_checked(spec: ModelSpec, digests: dict[object, str]) -> ModelSpec:
    """Files that lack the tower still serve for text. `digests` keeps the hashes, for models with the same files."""
    if spec.why_blind:
        return spec
    stored = stored_tensors(spec)
    for name, tensor in tower_tensors(spec).items():
        if name not in stored or tuple(stored[name].shape) != tensor.shape:
            fault = (
                f"its files have no {name} of the shape {list(tensor.shape)}. Use the whole model's files."
            )
            return replace(spec, tower_fault=fault)
    if (key := tower_key(spec).weights) not in digests:
        digests[key] = weights_digest(Source(spec.folder, "hf", _frozen(spec)))
    return replace(spec, tower_digest=digests[key])


def _frozen(spec: ModelSpec) -> dict[str, Stored]:
    stored = stored_tensors(spec)
    return {name: stored[name] for name in tower_tensors(spec).keys() - trained_shapes(spec).keys()}


def with_tower_fitted(
    source: Source, spec: ModelSpec, key: str, initial: Callable[[], Source], with_moments: bool
) -> Source:
    """A role's part of checkpoint.load_from, whose tower may have been trained otherwise than `key` says. What it
    didn't train starts as in `initial`, or from the tower that it carries."""
    if spec.scores and spec.why_blind:  # it leaves without one
        return source
    theirs = {name: t for name, t in source.tensors.items() if spec.in_tower(name) and not is_moment(name)}
    place, trained = f"checkpoint.load_from: {source.path}", trained_shapes(spec).keys()
    ours = stored_tensors(spec) if theirs.keys() - trained else {}
    for name in sorted(theirs.keys() - trained):
        if is_adapter(name):
            raise InputError(f"{place} has adapters in its vision tower. Set {key}=lora, as that run did.")
        if name in ours and not are_equal(ours[name], theirs[name], theirs[name].dtype):
            raise InputError(
                f"{place} has its own {name}, and a vision tower that doesn't train whole is read from `model`. Set "
                f"{key}=full, or give this folder as `model`, in the hf format."
            )
    missing = [name for name in trained if not source.keeps(name)]
    if not missing or theirs.keys() & trained:
        return source
    if with_moments:
        raise InputError(
            f"{place} has no optimizer state for {key}={spec.source.tower}, as its tower was frozen. Use "
            "checkpoint.load_state=weights."
        )
    carried = {names_of(spec).ours(name): each for name, each in carried_in(source).items()}
    found = {**initial().tensors, **carried}
    return replace(source, tensors={**source.tensors, **{name: found[name] for name in missing}})


class Towers:
    """One rank's. Models whose towers are alike get the same one, and so share its features."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._towers = device, dict[object, Tower]()

    def lender(self, spec: ModelSpec, dtype: torch.dtype) -> Callable[[], Tower]:
        """Where pictures are certain it reads the files now, since they may be gone by this rank's first one."""
        get = cache(partial(self._get, spec, dtype))
        if spec.rows_have_pictures and not spec.why_blind:
            get().inputs(plain_picture())  # which loads its processor
        return get

    def _get(self, spec: ModelSpec, dtype: torch.dtype) -> Tower:
        if (key := (tower_key(spec), dtype)) not in self._towers:
            self._towers[key] = Tower(spec, self._device, dtype, partial(_read, spec))
        return self._towers[key]


def _read(spec: ModelSpec, shards: list[Shard]) -> None:
    """The values that are hashed are those that are kept. So every rank, a sampler's or a trainer's, has the same."""
    changed = RunError(
        f"model: the vision tower in {spec.weights_folder} is not the one that this run began with. Put those files "
        "back on every host, and run the same command."
    )
    try:
        digest = weights_digest(Source(spec.folder, "hf", _copying(_frozen(spec), shards)))
    except (InputError, KeyError, OSError) as error:
        raise changed from error
    if digest != spec.tower_digest:
        raise changed


def _copying(stored: Mapping[str, Stored], shards: list[Shard]) -> dict[str, Stored]:
    """Tensors that fill the shards as they are read."""

    @torch.no_grad()  # in a thread of its own
    def read(shard: Shard, box: Box, out: Tensor) -> None:
        stored[shard.spec.name].read_into(box, out)
        shard.view(box).copy_(out)

    alike = (each for each in shards if stored[each.spec.name].shape == each.spec.shape)
    return {s.spec.name: Stored.whole(s.spec.shape, torch.float32, partial(read, s)) for s in alike}
