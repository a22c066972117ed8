"""What the built-in samplers of both paths share: the unfinished requests, and the loop that extends them."""

import math
from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, Generic, TypeVar

import numpy as np
import psutil
import torch

from syncline.data.tokens.detokenizer import Detokenizer
from syncline.errors import InputError, RunError
from syncline.models.paths import AnyDecoder
from syncline.models.tower import KeptFeatures
from syncline.models.vision import placeholder_ids
from syncline.parallel.device import spare_gpu_bytes
from syncline.replay import Replay
from syncline.rollout.pictures import keyed_prompt
from syncline.samples import Completion, FinishReason
from syncline.sampling import Request

MB = 2**20
PASSES_AT_ONCE = 16  # the most between two looks at what the controller wants
D = TypeVar("D", bound=AnyDecoder)


def auto_cache_bytes(spare_gpu_bytes: int | None, host_bytes: int, ranks: int) -> float:
    return host_bytes / 4 / ranks if spare_gpu_bytes is None else 0.6 * spare_gpu_bytes


@dataclass(slots=True)
class Unfinished:
    request: Request
    token_ids: list[int] = field(default_factory=list)
    figures: array = field(default_factory=partial(array, "d"))  # each token's log-prob, entropy and version
    kept: list[bytes] = field(default_factory=list)
    # Of the prompt, and then of each token that follows, as when it was first computed.
    experts: list[np.ndarray] = field(default_factory=list)

    @property
    def longest(self) -> int:
        """The tokens that it may come to, with its prompt."""
        return len(self.request.prompt_ids) + self.request.max_new_tokens

    def completion(self, finish_reason: FinishReason) -> Completion:
        logprobs, entropies, versions = np.array(self.figures).reshape(-1, 3).T
        replay, experts = None, self.experts
        if self.kept or experts:
            replay = Replay(
                tuple(self.kept), (experts[0], np.concatenate(experts[1:])) if experts[1:] else (*experts,)
            )
        return Completion(
            np.array(self.token_ids), logprobs, entropies, versions, finish_reason, replay=replay
        )


class BaseEngine(ABC, Generic[D]):
    """Every rank of the replica must make the same calls.

    The cache exists only while there is something to sample or a session keeps part of it, so on a shared
    device its memory is the trainer's in between.
    """

    def __init__(
        self,
        decoder: D,
        device: torch.device,
        load_tokenizer: Callable[[], Any],
        end_token_ids: frozenset[int],
        kv_cache_mb: float | None,
    ) -> None:
        self.decoder, self.device = decoder, device
        self._detokenizer = cache(lambda: Detokenizer(load_tokenizer()))  # only stop strings need it
        self.end_token_ids, self.kv_cache_mb = end_token_ids, kv_cache_mb
        self.version, spec = 0, decoder.spec
        self._features = KeptFeatures()  # of a tower that trains
        placeholders = [] if spec.why_blind else placeholder_ids(spec.multimodal)
        self._barred = [each for each in placeholders if each in range(spec.config.vocab_size)]  # never drawn
        self._samples: dict[Hashable, Unfinished] = {}  # by request id
        self._held: list[Hashable] = []  # those that aren't scheduled: paused, or refused
        self._sessions: set[Hashable] = set()  # that have had a request, and have not been ended

    def poll(
        self, new: Mapping[Hashable, Request], cancelled: Set[Hashable], paused: Set[Hashable], passes: int
    ) -> dict[Hashable, Completion] | InputError:
        """Runs about `passes` forward passes on all requests but the paused, and gives those that finish.

        The error for a request that can never fit is returned, since raising it would end the group of ranks.
        """
        if cancelled or paused:
            self._held += self._unschedule(cancelled | paused)
            self._held = [each for each in self._held if each not in cancelled]
            self._samples = {each: kept for each, kept in self._samples.items() if each not in cancelled}
            self._end_sessions(cancelled)
        self._free_if_idle()
        self._samples |= {each: Unfinished(request) for each, request in new.items()}
        self._sessions.update(each.session for each in new.values() if each.session is not None)
        self._held += new
        if starting := [each for each in self._held if each not in paused]:
            if refusal := self._schedule(starting):
                return refusal
            self._held = [each for each in self._held if each in paused]
        finished: dict[Hashable, Completion] = {}
        # Ended rows stay until their run of passes ends, which affects rounding. So long polls make `decode`'s runs.
        is_long = passes >= PASSES_AT_ONCE
        while passes > 0 and self.unfinished:
            passes -= self._run_passes(PASSES_AT_ONCE if is_long else passes, finished)
        self._free_if_idle()
        return finished

    def decode(self, is_wanted: Callable[[], bool]) -> Iterator[dict[Hashable, Completion]]:
        """Goes on from a `poll` until nothing is left, or `is_wanted()` on any of the replica's ranks, and gives what
        finishes as it goes. The passes are the same wherever it is interrupted."""
        while self.unfinished and not self._on_any_rank(is_wanted()):
            finished: dict[Hashable, Completion] = {}
            self._run_passes(PASSES_AT_ONCE, finished)
            self._free_if_idle()
            yield finished

    @property
    def unfinished(self) -> int:
        """The samples that are scheduled."""
        return len(self._samples) - len(self._held)

    def _on_any_rank(self, is_true: bool) -> bool:
        ranks = self.decoder.mesh.model
        return (
            is_true
            if ranks.size == 1
            else bool(ranks.all_reduce(torch.tensor([+is_true], device=self.device)))
        )

    def set_version(self, version: int) -> None:
        """Call this whenever the weights change. Unfinished samples keep their tokens, and fill the cache again.
        Sessions keep nothing."""
        self.version = version
        self._features.clear()
        self._empty_cache()

    @abstractmethod
    def _empty_cache(self) -> None:
        """Queues the running samples again."""

    @abstractmethod
    def _schedule(self, request_ids: Sequence[Hashable]) -> InputError | None:
        """Queues them all, or gives the reason why one of them can't be sampled."""

    @abstractmethod
    def _unschedule(self, request_ids: Set[Hashable]) -> list[Hashable]:
        """Takes out those that are scheduled, and gives them."""

    @abstractmethod
    def _run_passes(self, most: int, finished: dict[Hashable, Completion]) -> int:
        """Runs from one to `most` passes, and says how many. Adds the completions that they finish."""

    def _end_sessions(self, sessions: Set[Hashable]) -> None:
        self._sessions -= sessions

    def _free_if_idle(self) -> None:
        """For a cache that outlives its samples."""
        return None

    def _cache_room(self) -> float:
        """In bytes."""
        if self.kv_cache_mb is not None:
            return self.kv_cache_mb * MB
        spare = spare_gpu_bytes(self.device) if self.device.type == "cuda" else None
        return auto_cache_bytes(spare, psutil.virtual_memory().total, self.decoder.mesh.everyone.size)

    def _too_small(self, held_tokens: int, longest: int, needed_bytes: int) -> InputError:
        return InputError(
            f"rollout.kv_cache_mb={self.kv_cache_mb or 'auto'} holds {held_tokens} tokens, but one "
            f"prompt and its completion may need {longest}. Set it to "
            f"{math.ceil(100 * needed_bytes / MB) / 100} or more, or lower max_completion_length, in rollout or eval."
        )

    def _by_tokens(self, request_ids: Sequence[Hashable]) -> dict[tuple[int, ...], list[Hashable]]:
        """Samples whose tokens and pictures are the same so far are computed once."""
        groups: dict[tuple[int, ...], list[Hashable]] = {}
        group: list[Hashable] = []
        last = None
        for request_id in request_ids:
            each = self._samples[request_id]
            # A group's samples come in a row, and comparing is much quicker than hashing.
            if (parts := (each.request.prompt_ids, each.token_ids, each.request.pictures)) != last:
                group, last = groups.setdefault(tuple(keyed_prompt(each.request) + each.token_ids), []), parts
            group.append(request_id)
        return groups

    def _advance(
        self,
        request_ids: Sequence[Hashable],
        picks: Iterator[list[Any]],
        finished: dict[Hashable, Completion],
    ) -> list[tuple[int, list[Hashable]]]:
        """Gives each sample the next of the `picks`. Returns (token, samples) for those that go on, and moves
        the others to `finished`."""
        going_on: dict[int, list[Hashable]] = {}
        for request_id in request_ids:
            current = self._samples[request_id]
            if finish_reason := self._extend(current, next(picks)):
                finished[request_id] = self._samples.pop(request_id).completion(finish_reason)
            else:
                going_on.setdefault(current.token_ids[-1], []).append(request_id)
        return list(going_on.items())

    def _extend(self, current: Unfinished, pick: list[Any]) -> FinishReason | None:
        """Adds a token, and says why the completion ends there, if it does."""
        token, logprob, entropy = pick[:3]
        if not math.isfinite(logprob):
            raise RunError(
                f"The sampler's logits are not finite with the weights of version {self.version}. If training "
                "made them so, lower optimizer.learning_rate; at version 0, check the model's files."
            )
        current.token_ids.append(token := int(token))
        current.figures.fromlist([logprob, entropy, self.version])
        request, stop = current.request, current.request.sampling.stop
        if request.sampling.reports_kept:
            current.kept.append(pick[3])
        if token in self.end_token_ids or (
            stop and self._detokenizer().reaches(stop, request.prompt_ids, current.token_ids)
        ):
            return "stop"
        return None if len(current.token_ids) < request.max_new_tokens else "length"
