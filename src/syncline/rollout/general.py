"""The built-in sampler on the general path: batches that start together, each with the model's own cache."""

import logging
from collections.abc import Hashable, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any

import torch

from syncline.errors import InputError
from syncline.models.general.decoder import GeneralDecoder
from syncline.models.general.decoding import Decoding, OneByOne, start_decoding
from syncline.models.general.probe import SamplingPlan, examine, plan_sampling
from syncline.models.layers.linear import Embedding
from syncline.parallel.mesh import Axis
from syncline.rollout.base import BaseEngine
from syncline.rollout.pictures import located_in, without_keys
from syncline.rollout.sampling import as_lists, kept_buffer, sample
from syncline.rollout.scheduler import MAX_RUNNING_SAMPLES
from syncline.samples import Completion
from syncline.sampling import Request

logger = logging.getLogger(__name__)

# A model's cache takes no new rows. Each batch costs a call in every pass, so newcomers gather for the next.
MAX_BATCHES = 2
MAX_CALL_TOKENS = 4096  # with padding; four times as many on a GPU. One sequence may have more


@dataclass(eq=False)
class _Batch:
    decoding: Decoding | OneByOne
    rows: list[list[Hashable]]  # the samples that have each of its sequences
    sample_bytes: int  # the most that the cache will take for one of them

    @property
    def samples(self) -> list[Hashable]:
        return [each for row in self.rows for each in row]


class GeneralEngine(BaseEngine[GeneralDecoder]):
    """Every replica must be polled at once the first time, when the model is probed."""

    _plan: SamplingPlan
    _refusal: InputError | None = None

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._waiting: list[Hashable] = []
        self._batches: list[_Batch] = []
        self._room = 0.0

    def poll(
        self, new: Mapping[Hashable, Request], cancelled: Set[Hashable], paused: Set[Hashable], passes: int
    ) -> dict[Hashable, Completion] | InputError:
        if not hasattr(self, "_plan"):
            self._refusal = self._refusal or examine(self.decoder)
            if self._refusal:
                return self._refusal
            self._plan = plan_sampling(self.decoder)
            if (cost := self._plan.way.cost) and self.decoder.mesh.everyone.index == 0:
                logger.warning("%s: %s.", self.decoder.spec.source.path, cost)
        return super().poll(new, cancelled, paused, passes)

    def _empty_cache(self) -> None:
        self._waiting[:0] = [each for batch in self._batches for each in batch.samples]
        self._batches = []

    def _schedule(self, request_ids: Sequence[Hashable]) -> InputError | None:
        if not self._batches and not self._waiting:
            self._room = self._cache_room()
        plan, longest = self._plan, max(self._samples[each].longest for each in request_ids)
        if (needed := plan.cache_bytes(longest)) > self._room:
            held = max(0, int(self._room - plan.cache_bytes(0)) // max(1, plan.token_bytes))
            return self._too_small(held, longest, needed)
        self._waiting += request_ids
        return None

    def _unschedule(self, request_ids: Set[Hashable]) -> list[Hashable]:
        scheduled = [*(each for batch in self._batches for each in batch.samples), *self._waiting]
        self._waiting = [each for each in self._waiting if each not in request_ids]
        for batch in self._batches:  # an empty row goes with the next pass
            batch.rows = [[each for each in row if each not in request_ids] for row in batch.rows]
        self._batches = [batch for batch in self._batches if batch.samples]
        return [each for each in scheduled if each in request_ids]

    @torch.no_grad()
    def _run_passes(self, most: int, finished: dict[Hashable, Completion]) -> int:
        if self._waiting and len(self._batches) < MAX_BATCHES:
            self._admit()
        for batch in self._batches:
            self._extend_batch(batch, finished)
        self._batches = [batch for batch in self._batches if batch.rows]
        return 1

    def _admit(self) -> None:
        """Starts a batch with the sample that has waited longest, and all that fit in with it."""
        way, scale, context = (
            self._plan.way,
            1 if self.device.type == "cpu" else 4,
            self.decoder.spec.context_length,
        )
        room = self._room - sum(len(batch.samples) * batch.sample_bytes for batch in self._batches)
        rows: dict[tuple[int, ...], list[Hashable]] = {}
        width = steps = count = 0
        for tokens, request_ids in self._by_tokens(self._waiting).items():
            for request_id in request_ids:
                wider, longer = (
                    max(width, len(tokens)),
                    max(steps, self._samples[request_id].longest - len(tokens)),
                )
                filled = (
                    (len(rows) + (tokens not in rows)) * wider
                    if way.caches
                    else (count + 1) * (wider + longer)
                )
                joins = (
                    (way.mixes_lengths or len(tokens) == width)
                    and count < scale * MAX_RUNNING_SAMPLES
                    and (filled <= scale * MAX_CALL_TOKENS or (way.caches and tokens in rows))
                    and wider + longer <= context  # some models have a table for the cache's columns
                )
                if (joins or not rows) and (count + 1) * self._plan.cache_bytes(wider + longer) <= room:
                    rows.setdefault(tokens, []).append(request_id)
                    width, steps, count = wider, longer, count + 1
                elif not rows:
                    return
        located = [located_in(self._samples[row[0]].request) for row in rows.values()]
        sequences = [without_keys(row) if own else row for row, own in zip(rows, located, strict=True)]
        decoding = start_decoding(self.decoder, way, sequences, self.device, located, self._features)
        self._batches.append(_Batch(decoding, list(rows.values()), self._plan.cache_bytes(width + steps)))
        admitted = set(self._batches[-1].samples)
        self._waiting = [each for each in self._waiting if each not in admitted]

    def _extend_batch(self, batch: _Batch, finished: dict[Hashable, Completion]) -> None:
        logits, samples = batch.decoding.next_logits(), [self._samples[each] for each in batch.samples]
        samplings = [each.request.sampling for each in samples]
        kept = kept_buffer(samplings, logits.shape[1], logits.device)
        picks = sample(
            logits,
            Embedding(logits.shape[1], 0, None, Axis()),
            [index for index, row in enumerate(batch.rows) for _ in row],
            [each.request.noise_key for each in samples],
            [len(each.token_ids) for each in samples],
            samplings,
            kept,
            self._barred,
        )
        remaining = iter(as_lists(picks, kept))
        successors = [
            (parent, token, request_ids)
            for parent, row in enumerate(batch.rows)
            for token, request_ids in self._advance(row, remaining, finished)
        ]
        batch.rows = [request_ids for _, _, request_ids in successors]
        if successors:
            batch.decoding.extend([each[0] for each in successors], [each[1] for each in successors])
