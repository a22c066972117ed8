"""The completions that are being sampled together, and the forward pass that adds a token to each."""

import math
from collections.abc import Callable, Container, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

import torch
import torch.distributed as dist
from torch import Tensor

from syncline.errors import RunError
from syncline.models.decoder import Decoder
from syncline.parallel.device import out_of_memory, upload
from syncline.rollout.cache import KVCache
from syncline.rollout.pages import PagePool
from syncline.rollout.passes import Passes
from syncline.rollout.sampling import sample
from syncline.rollout.scheduler import Branch, Scheduler, Span
from syncline.samples import Completion
from syncline.sampling import Request


@dataclass
class Unfinished:
    """A request, and the tokens that it has so far."""

    request: Request
    completion: Completion = field(default_factory=Completion)


class Decoding:
    """Every rank of a replica must make the same calls. Each runs the same schedule on its part of the model."""

    def __init__(
        self,
        decoder: Decoder,
        passes: Passes,
        device: torch.device,
        pages: int,
        is_finished: Callable[[Request, list[int]], bool],
    ) -> None:
        self._decoder, self._passes, self._device = decoder, passes, device
        self._is_finished = is_finished
        self.scheduler = Scheduler(PagePool(pages), on_gpu=device.type == "cuda")
        self._cache: KVCache | None = None
        self._samples: dict[Hashable, Unfinished] = {}  # by request id

    def __len__(self) -> int:
        return len(self._samples)

    def add(self, samples: Mapping[Hashable, Unfinished]) -> None:
        self._samples |= samples
        by_tokens: dict[tuple[int, ...], list[Hashable]] = {}
        for request_id, each in samples.items():
            by_tokens.setdefault((*each.request.prompt_ids, *each.completion.token_ids), []).append(
                request_id
            )
        self.scheduler.waiting.extend(Branch(list(tokens), ids) for tokens, ids in by_tokens.items())

    def remove(self, request_ids: Container[Hashable]) -> dict[Hashable, Unfinished]:
        """Frees the pages of those that are here. They keep their tokens, and can be added again."""
        self.scheduler.remove(request_ids)
        return {each: self._samples.pop(each) for each in list(self._samples) if each in request_ids}

    def drop_cache(self) -> None:
        """Unfinished samples keep their tokens, and the next pass fills the cache again."""
        self.scheduler.preempt_all()
        self._cache = None

    @torch.inference_mode()
    @out_of_memory(
        "while sampling",
        "Set rollout.kv_cache_mb, or lower it. If the weights leave no room, raise rollout.tp.",
    )
    def run_pass(self, version: int) -> dict[Hashable, Completion]:
        """Returns the completions that this pass finished."""
        planned = self.scheduler.next_pass()
        if self._cache is None:
            decoder, pages = self._decoder, self.scheduler.pool.capacity
            layers, heads = map(int, decoder.model.layers), len(decoder.heads.kv)
            self._cache = KVCache(layers, heads, decoder.spec.head_dim, pages, self._device, decoder.dtype)
        self._cache.grow_to(self.scheduler.pool.high_water)
        self._cache.copy_pages(planned.copies)
        picks = iter(self._pick(self._forward(planned.spans, self._cache), planned.spans))
        finished = {}
        successors: dict[Branch, Sequence[tuple[int, list[Hashable]]]] = {}
        for branch in (span.branch for span in planned.spans if span.reaches_end):
            going_on: dict[int, list[Hashable]] = {}
            for request_id in branch.samples:
                current = self._samples[request_id]
                if self._extend(current, next(picks), version):
                    going_on.setdefault(current.completion.token_ids[-1], []).append(request_id)
                else:
                    finished[request_id] = self._samples.pop(request_id).completion
            successors[branch] = list(going_on.items())
        self.scheduler.advance(successors)
        return finished

    def _forward(self, spans: Sequence[Span], cache: KVCache) -> Tensor:
        pp, hidden = self._decoder.mesh.pp, None
        if pp.index > 0:
            shape = (sum(span.stop - span.start for span in spans), self._decoder.spec.config.hidden_size)
            hidden = torch.empty(shape, device=self._device, dtype=self._decoder.dtype)
            dist.recv(hidden, pp.ranks[pp.index - 1], pp.group)
        outputs = self._passes(spans, cache, hidden)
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
        pp = self._decoder.mesh.pp
        if pp.is_last:
            if len(ready) < len(hidden):
                hidden = hidden[upload([last for last, _ in ready], self._device)]
            picks = sample(
                self._decoder.head_inputs(hidden),
                self._decoder.head,
                rows,
                [each.request.noise_key for each in samples],
                [len(each.completion.token_ids) for each in samples],
                [each.request.sampling for each in samples],
            )
        else:
            picks = torch.empty((len(samples), 3), device=self._device, dtype=torch.float64)
        if pp.size > 1:
            dist.broadcast(picks, pp.ranks[-1], pp.group)
        return picks.tolist()

    def _extend(self, current: Unfinished, pick: list[float], version: int) -> bool:
        """Adds a token, and says whether the completion goes on."""
        completion, (token, logprob, entropy) = current.completion, pick
        if not math.isfinite(logprob):
            raise RunError(
                f"The sampler's logits are not finite with the weights of version {version}. If training "
                "made them so, lower optimizer.learning_rate; at version 0, check the model's files."
            )
        completion.token_ids.append(int(token))
        completion.logprobs.append(logprob)
        completion.entropies.append(entropy)
        completion.versions.append(version)
        if self._is_finished(current.request, completion.token_ids):
            completion.finish_reason = "stop"
            return False
        return len(completion.token_ids) < current.request.max_new_tokens
