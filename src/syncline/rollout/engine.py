"""The built-in sampler, as one rank of a replica sees it."""

import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Set
from functools import cache
from typing import Any

import psutil
import torch
import torch.distributed as dist

from syncline.data.tokens.detokenizer import Detokenizer
from syncline.errors import InputError
from syncline.models.decoder import Decoder
from syncline.rollout.decoding import Decoding, Unfinished
from syncline.rollout.pages import PAGE_TOKENS, pages_for
from syncline.rollout.passes import make_passes
from syncline.samples import Completion
from syncline.sampling import Request

MB = 2**20


class Engine:
    """Every rank of the replica must make the same calls. The KV cache exists only while there is
    something to sample, so on a shared device its memory is the trainer's in between."""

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
        self._passes = make_passes(decoder, device)
        self.version = 0
        self._decoding: Decoding | None = None
        self._held: dict[Hashable, Unfinished] = {}  # paused or refused, and so without pages
        self._page_bytes = 0

    def poll(
        self, new: Mapping[Hashable, Request], cancelled: Set[Hashable], paused: Set[Hashable], passes: int
    ) -> dict[Hashable, Completion] | InputError:
        """Runs up to `passes` forward passes on all requests but the paused, and gives those that finish.

        The error for a request that can never fit is returned, since raising it would end the group of ranks.
        """
        if self._decoding and (cancelled or paused):
            self._held |= self._decoding.remove(cancelled | paused)
            self._decoding = self._decoding or None
        self._held = {each: sample for each, sample in self._held.items() if each not in cancelled}
        self._held |= {each: Unfinished(request) for each, request in new.items()}
        if starting := [each for each in self._held if each not in paused]:
            self._decoding = self._decoding or self._start()
            pages = self._decoding.scheduler.pool.capacity
            if refusal := self._refusal((self._held[each].request for each in starting), pages):
                return refusal
            self._decoding.add({each: self._held.pop(each) for each in starting})
        finished: dict[Hashable, Completion] = {}
        for _ in range(passes):
            if self._decoding:
                finished |= self._decoding.run_pass(self.version)
        self._decoding = self._decoding or None
        return finished

    def set_version(self, version: int) -> None:
        """Call this whenever the weights change: keys and values from the old ones must not be used again."""
        self.version = version
        if self._decoding:
            self._decoding.drop_cache()

    def _start(self) -> Decoding:
        decoder = self.decoder
        if self.kv_cache_mb is not None:
            room = self.kv_cache_mb * MB
        elif self.device.type == "cuda":
            unused = torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(self.device)
            room = 0.6 * (torch.cuda.mem_get_info(self.device)[0] + unused)
        else:
            room = psutil.virtual_memory().total / 4 / decoder.mesh.everyone.size
        token_bytes = (
            2
            * len(decoder.model.layers)
            * len(decoder.heads.kv)
            * decoder.spec.head_dim
            * decoder.dtype.itemsize
        )
        # The ranks must agree on the number of pages, or their schedules would part.
        limits = torch.tensor([int(room // (PAGE_TOKENS * token_bytes)), -token_bytes], device=self.device)
        pages, negated = decoder.mesh.model.all_reduce(limits, dist.ReduceOp.MIN).tolist()
        self._page_bytes = -negated * PAGE_TOKENS
        return Decoding(decoder, self._passes, self.device, pages, self._is_finished)

    def _refusal(self, requests: Iterable[Request], pages: int) -> InputError | None:
        longest = max(len(each.prompt_ids) + each.max_new_tokens for each in requests)
        if pages_for(longest) <= pages:
            return None
        return InputError(
            f"rollout.kv_cache_mb={self.kv_cache_mb or 'auto'} holds {pages * PAGE_TOKENS} tokens, but one "
            f"prompt and its completion may need {longest}. Set it to "
            f"{math.ceil(100 * pages_for(longest) * self._page_bytes / MB) / 100} or more, or lower "
            "rollout.max_completion_length."
        )

    def _is_finished(self, request: Request, token_ids: list[int]) -> bool:
        if token_ids[-1] in self.end_token_ids:
            return True
        stop = request.sampling.stop
        return bool(stop) and self._detokenizer().reaches(stop, request.prompt_ids, token_ids)
