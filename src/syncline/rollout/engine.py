"""The built-in sampler. Every rank of a replica runs the same schedule on its own part of the model."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import psutil
import torch
import torch.distributed as dist
from torch import Tensor

from syncline.errors import InputError, RunError
from syncline.models.decoder import Decoder, Packed
from syncline.rollout.cache import KVCache, PagedAttention
from syncline.rollout.pages import PAGE_TOKENS, PagePool, pages_for
from syncline.rollout.sampling import Sampling, sample
from syncline.rollout.scheduler import Branch, Scheduler, Span
from syncline.samples import Completion

MB = 2**20


@dataclass(frozen=True)
class Request:
    """One completion to sample."""

    prompt_ids: list[int]
    max_new_tokens: int
    noise_key: int


def page_bytes(decoder: Decoder) -> int:
    per_token = 2 * len(decoder.model.layers) * len(decoder.heads.kv) * decoder.spec.head_dim
    return PAGE_TOKENS * per_token * decoder.dtype.itemsize


class Engine:
    """The KV cache lasts for one call of `generate`, so its memory is the trainer's in between."""

    def __init__(
        self,
        decoder: Decoder,
        device: torch.device,
        tokenizer: Any,
        end_token_ids: frozenset[int],
        kv_cache_mb: float | None,
    ) -> None:
        self.decoder, self.device, self.tokenizer, self.end_token_ids = (
            decoder,
            device,
            tokenizer,
            end_token_ids,
        )
        self.kv_cache_mb = kv_cache_mb
        self.version = 0
        self.preemptions = 0

    @torch.inference_mode()
    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[Completion]:
        """Every rank of the replica must call this with the same arguments."""
        decoder = self.decoder
        pool = PagePool(self._capacity(requests))
        layers, heads = map(int, decoder.model.layers), len(decoder.heads.kv)
        cache = KVCache(layers, heads, decoder.spec.head_dim, pool.capacity, self.device, decoder.dtype)
        scheduler = Scheduler(pool)
        by_prompt: dict[tuple[int, ...], list[int]] = {}
        for index, request in enumerate(requests):
            by_prompt.setdefault(tuple(request.prompt_ids), []).append(index)
        scheduler.waiting.extend(Branch(list(prompt), samples) for prompt, samples in by_prompt.items())
        completions = [Completion() for _ in requests]
        while scheduler:
            planned = scheduler.next_pass()
            cache.grow_to(pool.high_water)
            cache.copy_pages(planned.copies)
            hidden = self._forward(planned.spans, cache)
            picks = iter(self._pick(hidden, planned.spans, requests, completions, sampling))
            successors: dict[Branch, Sequence[tuple[int, list[int]]]] = {}
            for branch in (span.branch for span in planned.spans if span.reaches_end):
                going_on: dict[int, list[int]] = {}
                for index in branch.samples:
                    if self._extend(completions[index], next(picks), requests[index], sampling):
                        going_on.setdefault(completions[index].token_ids[-1], []).append(index)
                successors[branch] = list(going_on.items())
            scheduler.advance(successors)
        self.preemptions += scheduler.preemptions
        return completions

    def _forward(self, spans: Sequence[Span], cache: KVCache) -> Tensor:
        token_ids = [token for span in spans for token in span.branch.tokens[span.start : span.stop]]
        positions = [position for span in spans for position in range(span.start, span.stop)]
        both = torch.tensor([token_ids, positions], device=self.device)
        pp, hidden = self.decoder.mesh.pp, None
        if pp.index > 0:
            shape = (len(token_ids), self.decoder.spec.config.hidden_size)
            hidden = torch.empty(shape, device=self.device, dtype=self.decoder.dtype)
            dist.recv(hidden, pp.ranks[pp.index - 1], pp.group)
        outputs = self.decoder(pp.index, Packed(both[0], both[1], PagedAttention(cache, spans)), hidden)
        if not pp.is_last:
            dist.send(outputs.contiguous(), pp.ranks[pp.index + 1], pp.group)
        return outputs

    def _pick(
        self,
        hidden: Tensor,
        spans: Sequence[Span],
        requests: Sequence[Request],
        completions: Sequence[Completion],
        sampling: Sampling,
    ) -> list[list[float]]:
        """(token, log-prob, entropy) for each sample of each span that reaches its branch's end."""
        stops = accumulate(span.stop - span.start for span in spans)
        ready = [(stop - 1, span.branch) for span, stop in zip(spans, stops, strict=True) if span.reaches_end]
        samples = [(row, index) for row, (_, branch) in enumerate(ready) for index in branch.samples]
        if not samples:
            return []
        pp = self.decoder.mesh.pp
        if pp.is_last:
            picks = sample(
                self.decoder.head_inputs(hidden[[last for last, _ in ready]]),
                self.decoder.head,
                torch.tensor([row for row, _ in samples], device=self.device),
                [requests[index].noise_key for _, index in samples],
                [len(completions[index].token_ids) for _, index in samples],
                sampling,
            )
        else:
            picks = torch.empty((len(samples), 3), device=self.device, dtype=torch.float64)
        if pp.size > 1:
            dist.broadcast(picks, pp.ranks[-1], pp.group)
        return picks.tolist()

    def _extend(
        self, completion: Completion, pick: list[float], request: Request, sampling: Sampling
    ) -> bool:
        """Adds a token, and says whether the completion goes on."""
        token, logprob, entropy = int(pick[0]), pick[1], pick[2]
        if not math.isfinite(logprob):
            raise RunError(
                f"The sampler's logits are not finite with the weights of version {self.version}. If training "
                "made them so, lower optimizer.learning_rate; at version 0, check the model's files."
            )
        completion.token_ids.append(token)
        completion.logprobs.append(logprob)
        completion.entropies.append(entropy)
        completion.versions.append(self.version)
        if token in self.end_token_ids or self._has_stop_string(completion.token_ids, sampling.stop):
            completion.finish_reason = "stop"
            return False
        return len(completion.token_ids) < request.max_new_tokens

    def _has_stop_string(self, token_ids: list[int], stop: tuple[str, ...]) -> bool:
        if not stop:
            return False
        # A token has at least a byte. Two more allow for decoders that trim the first token's space.
        tail = self.tokenizer.decode(token_ids[-2 - max(len(text.encode()) for text in stop) :])
        return any(text in tail for text in stop)

    def _capacity(self, requests: Sequence[Request]) -> int:
        """Pages, the same on every rank of the replica."""
        mesh = self.decoder.mesh
        if self.kv_cache_mb is not None:
            room = self.kv_cache_mb * MB
        elif self.device.type == "cuda":
            unused = torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(self.device)
            room = 0.6 * (torch.cuda.mem_get_info(self.device)[0] + unused)
        else:
            room = psutil.virtual_memory().total / 4 / mesh.everyone.size
        size = page_bytes(self.decoder)
        limits = torch.tensor([-int(room // size), size], device=self.device)
        negated, size = mesh.model.all_reduce(limits, dist.ReduceOp.MAX).tolist()
        longest = max((len(request.prompt_ids) + request.max_new_tokens for request in requests), default=0)
        if pages_for(longest) > -negated:
            raise InputError(
                f"rollout.kv_cache_mb={self.kv_cache_mb or 'auto'} holds {-negated * PAGE_TOKENS} tokens, but one "
                f"prompt and its completion may need {longest}. Set it to "
                f"{math.ceil(100 * pages_for(longest) * size / MB) / 100} or more, or lower "
                "rollout.max_completion_length."
            )
        return -negated
