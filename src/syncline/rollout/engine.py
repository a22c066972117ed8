"""The built-in sampler, as one rank of a replica sees it: unfinished requests, and the pass that extends them."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from functools import cache
from itertools import accumulate
from typing import Any

import numpy as np
import psutil
import torch
import torch.distributed as dist
from torch import Tensor

from syncline.data.tokens.detokenizer import Detokenizer
from syncline.errors import InputError, RunError
from syncline.models.decoder import Decoder
from syncline.models.sizes import cache_shapes
from syncline.parallel.device import out_of_memory, upload
from syncline.rollout.cache import KVCache
from syncline.rollout.pages import PAGE_TOKENS, PagePool, pages_for
from syncline.rollout.passes import make_passes
from syncline.rollout.sampling import sample
from syncline.rollout.scheduler import Branch, Scheduler, Span
from syncline.rollout.states import CachedRecurrence, StateCache
from syncline.samples import Completion, FinishReason
from syncline.sampling import Request

MB = 2**20


@dataclass
class _Sample:
    request: Request
    token_ids: list[int] = field(default_factory=list)
    figures: list[tuple[float, float, int]] = field(default_factory=list)  # log-prob, entropy and version

    def completion(self, finish_reason: FinishReason) -> Completion:
        logprobs, entropies, versions = np.array(self.figures).T
        return Completion(np.array(self.token_ids), logprobs, entropies, versions, finish_reason)


class Engine:
    """Every rank of the replica must make the same calls, and runs the same schedule on its part of the model.

    The KV cache exists only while there is something to sample, so on a shared device its memory is the
    trainer's in between.
    """

    def __init__(
        self,
        decoder: Decoder,
        device: torch.device,
        load_tokenizer: Callable[[], Any],
        end_token_ids: frozenset[int],
        kv_cache_mb: float | None,
    ) -> None:
        self.decoder, self.device = decoder, device
        self._detokenizer = cache(lambda: Detokenizer(load_tokenizer()))  # only stop strings need it
        self.end_token_ids, self.kv_cache_mb = end_token_ids, kv_cache_mb
        self._shapes = cache_shapes(decoder.spec.config, decoder.mesh.tp, map(int, decoder.model.layers))
        self._passes = make_passes(decoder, self._shapes, device)
        self.version = 0
        self._samples: dict[Hashable, _Sample] = {}  # all that are unfinished, by request id
        self._held: list[Hashable] = []  # those that the scheduler lacks: paused, or refused
        self._scheduler = Scheduler(PagePool(0))
        self._cache: tuple[KVCache, StateCache] | None = None
        self._page_bytes = self._state_bytes = 0

    def poll(
        self, new: Mapping[Hashable, Request], cancelled: Set[Hashable], paused: Set[Hashable], passes: int
    ) -> dict[Hashable, Completion] | InputError:
        """Runs up to `passes` forward passes on all requests but the paused, and gives those that finish.

        The error for a request that can never fit is returned, since raising it would end the group of ranks.
        """
        if cancelled or paused:
            self._held += self._scheduler.remove(cancelled | paused)
            self._held = [each for each in self._held if each not in cancelled]
            self._samples = {each: kept for each, kept in self._samples.items() if each not in cancelled}
        if not self._scheduler:
            self._cache = None
        self._samples |= {each: _Sample(request) for each, request in new.items()}
        self._held += new
        if starting := [each for each in self._held if each not in paused]:
            if refusal := self._schedule(starting):
                return refusal
            self._held = [each for each in self._held if each in paused]
        finished: dict[Hashable, Completion] = {}
        for _ in range(passes):
            if self._scheduler:
                finished |= self._run_pass()
        if not self._scheduler:
            self._cache = None
        return finished

    def set_version(self, version: int) -> None:
        """Call this whenever the weights change. Unfinished samples keep their tokens, and fill the cache again."""
        self.version, self._cache = version, None
        self._scheduler.preempt_all()

    def _schedule(self, request_ids: Sequence[Hashable]) -> InputError | None:
        """Queues them all, or gives the reason why one of them can't be sampled."""
        if not self._scheduler:
            self._scheduler = self._make_scheduler()
        samples, pages = [self._samples[each] for each in request_ids], self._scheduler.pool.capacity
        longest = max(len(each.request.prompt_ids) + each.request.max_new_tokens for each in samples)
        if pages_for(longest) > pages:
            needed = pages_for(longest) * self._page_bytes
            needed += max(needed, self._state_bytes) if self._state_bytes else 0
            return InputError(
                f"rollout.kv_cache_mb={self.kv_cache_mb or 'auto'} holds {pages * PAGE_TOKENS} tokens, but one "
                f"prompt and its completion may need {longest}. Set it to "
                f"{math.ceil(100 * needed / MB) / 100} or more, or lower "
                "rollout.max_completion_length."
            )
        by_tokens: dict[tuple[int, ...], list[Hashable]] = {}
        for request_id, each in zip(request_ids, samples, strict=True):
            tokens = (*each.request.prompt_ids, *each.token_ids)
            by_tokens.setdefault(tokens, []).append(request_id)
        self._scheduler.waiting.extend(Branch(list(tokens), ids) for tokens, ids in by_tokens.items())
        return None

    def _make_scheduler(self) -> Scheduler:
        decoder = self.decoder
        if self.kv_cache_mb is not None:
            room = self.kv_cache_mb * MB
        elif self.device.type == "cuda":
            unused = torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(self.device)
            room = 0.6 * (torch.cuda.mem_get_info(self.device)[0] + unused)
        else:
            room = psutil.virtual_memory().total / 4 / decoder.mesh.everyone.size
        # The ranks must agree on the numbers of pages and slots, or their schedules would part.
        sizes = [
            -int(room),
            PAGE_TOKENS * self._shapes.token_bytes(decoder.dtype),
            self._shapes.sequence_bytes,
        ]
        agreed = decoder.mesh.model.all_reduce(
            torch.tensor(sizes, device=self.device), dist.ReduceOp.MAX
        ).tolist()
        room, self._page_bytes, self._state_bytes = -agreed[0], max(1, agreed[1]), agreed[2]
        slots = max(1, room // 2 // self._state_bytes) if self._state_bytes else 0
        pages = max(0, room - slots * self._state_bytes) // self._page_bytes
        return Scheduler(PagePool(pages), PagePool(slots), on_gpu=self.device.type == "cuda")

    @torch.inference_mode()
    @out_of_memory(
        "while sampling",
        "Set rollout.kv_cache_mb, or lower it. If the weights leave no room, raise rollout.tp.",
    )
    def _run_pass(self) -> dict[Hashable, Completion]:
        """Returns the completions that this pass finished."""
        planned, pages, slots = self._scheduler.next_pass(), self._scheduler.pool, self._scheduler.states
        keys, states = self._cache = self._cache or (
            KVCache(self._shapes, pages.capacity, self.device, self.decoder.dtype),
            StateCache(self._shapes, slots.capacity, self.device),
        )
        keys.grow_to(pages.high_water)
        keys.copy_pages(planned.copies)
        states.prepare(planned, slots.high_water)
        picks = iter(self._pick(self._forward(planned.spans, keys, states), planned.spans))
        finished = {}
        successors: dict[Branch, Sequence[tuple[int, list[Hashable]]]] = {}
        for branch in (span.branch for span in planned.spans if span.reaches_end):
            going_on: dict[int, list[Hashable]] = {}
            for request_id in branch.samples:
                current = self._samples[request_id]
                if finish_reason := self._extend(current, next(picks)):
                    finished[request_id] = self._samples.pop(request_id).completion(finish_reason)
                else:
                    going_on.setdefault(current.token_ids[-1], []).append(request_id)
            successors[branch] = list(going_on.items())
        self._scheduler.advance(successors)
        return finished

    def _forward(self, spans: Sequence[Span], keys: KVCache, states: StateCache) -> Tensor:
        pp, hidden = self.decoder.mesh.pp, None
        if pp.index > 0:
            shape = (sum(span.stop - span.start for span in spans), self.decoder.stage_width)
            hidden = torch.empty(shape, device=self.device, dtype=self.decoder.dtype)
            dist.recv(hidden, pp.ranks[pp.index - 1], pp.group)
        outputs = self._passes(spans, keys, CachedRecurrence(states, spans), hidden)
        if not pp.is_last:
            dist.send(outputs.contiguous(), pp.ranks[pp.index + 1], pp.group)
        return outputs

    def _pick(self, hidden: Tensor, spans: Sequence[Span]) -> list[list[float]]:
        """(token, log-prob, entropy) for each sample of each span that reaches its branch's end."""
        stops = accumulate(span.stop - span.start for span in spans)
        ready = [(stop - 1, span.branch) for span, stop in zip(spans, stops, strict=True) if span.reaches_end]
        rows = [row for row, (_, branch) in enumerate(ready) for _ in branch.samples]
        samples = [self._samples[request_id] for _, branch in ready for request_id in branch.samples]
        if not samples:
            return []
        pp = self.decoder.mesh.pp
        if pp.is_last:
            if len(ready) < len(hidden):
                hidden = hidden[upload([last for last, _ in ready], self.device)]
            picks = sample(
                self.decoder.head_inputs(hidden),
                self.decoder.head,
                rows,
                [each.request.noise_key for each in samples],
                [len(each.token_ids) for each in samples],
                [each.request.sampling for each in samples],
            )
        else:
            picks = torch.empty((len(samples), 3), device=self.device, dtype=torch.float64)
        if pp.size > 1:
            dist.broadcast(picks, pp.ranks[-1], pp.group)
        return picks.tolist()

    def _extend(self, current: _Sample, pick: list[float]) -> FinishReason | None:
        """Adds a token, and says why the completion ends there, if it does."""
        token, logprob, entropy = pick
        if not math.isfinite(logprob):
            raise RunError(
                f"The sampler's logits are not finite with the weights of version {self.version}. If training "
                "made them so, lower optimizer.learning_rate; at version 0, check the model's files."
            )
        current.token_ids.append(int(token))
        current.figures.append((logprob, entropy, self.version))
        request, stop = current.request, current.request.sampling.stop
        if int(token) in self.end_token_ids or (
            stop and self._detokenizer().reaches(stop, request.prompt_ids, current.token_ids)
        ):
            return "stop"
        return None if len(current.token_ids) < request.max_new_tokens else "length"
