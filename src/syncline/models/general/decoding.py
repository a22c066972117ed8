"""Extends a batch of sequences a token at a time, through the model's own cache where that is right."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from syncline.models.general.decoder import GeneralDecoder
from syncline.models.pass_pictures import PassPictures
from syncline.models.sight import Seen
from syncline.models.tower import KeptFeatures
from syncline.parallel.device import upload
from syncline.placeholders import Located

# What models call their cache, as an argument and in their outputs.
_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state", "mems", "past_buckets_states")


@dataclass(frozen=True)
class Way:
    """How a model is called while it samples."""

    caches: bool  # if not, every pass computes each sequence whole
    mixes_lengths: bool  # in one batch. With a cache, that takes padding on the left
    gives_positions: bool = False  # if not, the model counts them itself
    masks_cache: bool = True  # a recurrent model takes a mask for new tokens only
    batches: bool = True  # if not, each sequence has a cache and a call of its own

    @property
    def cost(self) -> str | None:
        """For the user, if it is slower than the quickest."""
        if not self.caches:
            return "no cache gives the logits of a whole pass, so sampling computes every sequence again for each token"
        if not self.batches:
            return "its cache doesn't keep a batch's sequences apart, so it samples them one at a time"
        if not self.mixes_lengths:
            return "padding changes its logits, so only prompts of one length are sampled together"
        return None


CACHED_WAYS = (  # the quickest first
    Way(True, True, gives_positions=True),
    Way(True, True, gives_positions=True, masks_cache=False),
    Way(True, False),
    Way(True, False, gives_positions=True),
    Way(True, True, batches=False),
)
UNCACHED = Way(False, True)


def start_decoding(
    decoder: GeneralDecoder,
    way: Way,
    sequences: Sequence[Sequence[int]],
    device: torch.device,
    located: Sequence[Located] = (),
    kept: KeptFeatures | None = None,
) -> "Decoding | OneByOne":
    """`located` has each sequence's pictures."""
    located = located or [[]] * len(sequences)
    if way.batches:
        return Decoding(decoder, way, sequences, device, located, kept)
    pairs = zip(sequences, located, strict=True)
    return OneByOne(
        [Decoding(decoder, way, [each], device, [own], kept) for each, own in pairs], decoder, kept
    )


class Decoding:
    """Some sequences, and the model's cache of them."""

    def __init__(
        self,
        decoder: GeneralDecoder,
        way: Way,
        sequences: Sequence[Sequence[int]],
        device: torch.device,
        located: Sequence[Located],
        kept: KeptFeatures | None,
    ) -> None:
        self._decoder, self._way, self._device = decoder, way, device
        self._located, self._kept = located, kept
        self.sequences = [list(each) for each in sequences]
        self._name = next((name for name in _CACHE_NAMES if name in decoder.arguments), _CACHE_NAMES[0])
        self._cache: Any = None
        self._filled = 0  # columns of the cache, padding included
        self._padding = [max(map(len, sequences)) - len(each) for each in sequences]

    def next_logits(self) -> Tensor:
        """Float32 [sequences, vocabulary]. Call it once before each `extend`."""
        return self._decoder.logits(self._through_cache() if self._way.caches else self._whole())

    def extend(self, parents: Sequence[int], tokens: Sequence[int]) -> None:
        """Sequence i becomes sequence parents[i] and then tokens[i]. So one may end, or go on in several ways."""
        if list(parents) != list(range(len(self.sequences))):
            self._cache = _selected(self._cache, upload(parents, self._device), len(self.sequences))
            self.sequences = [self.sequences[parent].copy() for parent in parents]
            self._padding = [self._padding[parent] for parent in parents]
            self._located = [self._located[parent] for parent in parents]
        for sequence, token in zip(self.sequences, tokens, strict=True):
            sequence.append(token)

    def cache_bytes(self) -> int:
        return sum(each.nbytes for each in set(_tensors(self._cache)))

    def _seen(self, padding: Sequence[int], width: int) -> Seen | None:
        """For a pass over whole sequences, each after its `padding`."""
        if not any(self._located):
            return None
        pictures = PassPictures()
        for left, located in zip(padding, self._located, strict=True):
            pictures.add([(shown, own + left) for shown, own in located], 0, width)
        return pictures.seen(self._device, kept=self._kept)

    def _whole(self) -> Tensor:
        width = max(map(len, self.sequences))
        rows = [each + each[-1:] * (width - len(each)) for each in self.sequences]
        features, _ = self._decoder.run(upload(rows, self._device), seen=self._seen([0] * len(rows), width))
        return features[range(len(rows)), [len(each) - 1 for each in self.sequences]]

    def _through_cache(self) -> Tensor:
        decoder, start, pairs = self._decoder, self._filled, zip(self._padding, self.sequences, strict=True)
        rows = [each[-1:] if start else each[:1] * padding + each for padding, each in pairs]
        self._filled += len(rows[0])
        columns = torch.arange(self._filled, device=self._device)
        positions = columns - upload(self._padding, self._device)[:, None]
        offered: dict[str, Any] = {"cache_position": columns[start:]}
        if self._way.gives_positions:
            offered["position_ids"] = positions[:, start:].clamp(min=0)
        if decoder.head is None:
            offered["logits_to_keep"] = 1
        features, outputs = decoder.run(
            upload(rows, self._device),
            seen=None if start else self._seen(self._padding, self._filled),
            attention_mask=(positions >= 0).long() if self._way.masks_cache or not start else None,
            use_cache=True,
            **{name: value for name, value in offered.items() if name in decoder.arguments},
            **{self._name: self._cache},
        )
        self._cache = next(outputs[name] for name in (self._name, *_CACHE_NAMES) if name in outputs)
        return features[:, -1]


class OneByOne:
    """A `Decoding` for models whose cached passes mix the sequences of a batch."""

    def __init__(self, parts: list[Decoding], *shared: Any) -> None:
        """A copy of a part has the same `shared` objects."""
        self._parts, self._shared = parts, shared

    @property
    def sequences(self) -> list[list[int]]:
        return [part.sequences[0] for part in self._parts]

    def next_logits(self) -> Tensor:
        return torch.cat([part.next_logits() for part in self._parts])

    def extend(self, parents: Sequence[int], tokens: Sequence[int]) -> None:
        self._parts = [
            copy.deepcopy(self._parts[parent], {id(each): each for each in self._shared})
            if parent in parents[:index]
            else self._parts[parent]
            for index, parent in enumerate(parents)
        ]
        for part, token in zip(self._parts, tokens, strict=True):
            part.extend([0], [token])

    def cache_bytes(self) -> int:
        return sum(part.cache_bytes() for part in self._parts)


def _selected(cache: Any, rows: Tensor, count: int) -> Any:
    """The cache of these of its `count` rows. It may be changed in place."""
    if hasattr(cache, "reorder_cache"):
        cache.reorder_cache(rows)
    elif isinstance(cache, Tensor):
        return cache[rows] if cache.shape[:1] == (count,) else cache
    elif isinstance(cache, list | tuple):
        return type(cache)(_selected(each, rows, count) for each in cache)
    elif (parts := _parts(cache)) is not None:
        parts.update({key: _selected(each, rows, count) for key, each in parts.items()})
    return cache


def _tensors(cache: Any) -> Iterator[Tensor]:
    if isinstance(cache, Tensor):
        yield cache
    else:
        for part in cache if isinstance(cache, list | tuple) else (_parts(cache) or {}).values():
            yield from _tensors(part)


def _parts(cache: Any) -> dict[Any, Any] | None:
    if isinstance(cache, dict):
        return cache
    return None if isinstance(cache, nn.Module | type) else getattr(cache, "__dict__", None)
