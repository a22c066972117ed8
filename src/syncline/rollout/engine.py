"""The built-in sampler on the tuned path, as one rank of a replica sees it: pages, and the pass that fills them."""

from collections.abc import Hashable, Iterable, Iterator, Sequence, Set
from itertools import accumulate, compress
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from syncline.errors import InputError
from syncline.models.decoder import Decoder
from syncline.models.layers.head import head_logits
from syncline.models.layers.token_rows import own_rows
from syncline.models.sizes import cache_shapes
from syncline.parallel.device import download, upload
from syncline.rollout.base import BaseEngine, Unfinished
from syncline.rollout.branches import Branch, Pass, Span
from syncline.rollout.cache import KVCache
from syncline.rollout.experts import ExpertCache
from syncline.rollout.pages import PAGE_TOKENS, PagePool, pages_for
from syncline.rollout.passes import KernelPasses, make_passes
from syncline.rollout.pictures import PromptPictures
from syncline.rollout.sampling import as_lists, kept_buffer, sample
from syncline.rollout.scheduler import Scheduler, most_samples
from syncline.rollout.states import CachedRecurrence, StateCache
from syncline.samples import Completion
from syncline.sampling import Sampling

_RUNS_AHEAD_ON = ("cuda",)  # a CPU has no second processor to keep busy


class _Draws(NamedTuple):
    """`sample`'s arguments for each sample."""

    rows: np.ndarray
    keys: np.ndarray
    positions: np.ndarray
    samplings: list[Sampling]
    kept: Tensor | None = None

    @classmethod
    def of(cls, rows: np.ndarray, samples: Sequence[Unfinished]) -> "_Draws":
        return cls(
            rows,
            np.array([each.request.noise_key for each in samples], dtype=np.uint64),
            np.array([len(each.token_ids) for each in samples]),
            [each.request.sampling for each in samples],
        )


class Engine(BaseEngine[Decoder]):
    """Every rank of the replica runs the same schedule on its part of the model."""

    def __init__(
        self, decoder: Decoder, device: torch.device, *arguments: Any, notes_experts: bool = False
    ) -> None:
        super().__init__(decoder, device, *arguments)
        self._shapes = cache_shapes(decoder.spec.config, decoder.mesh.tp, map(int, decoder.model.layers))
        self._experts = ExpertCache(decoder, device) if notes_experts else None
        self._passes = make_passes(decoder, self._shapes, device, self._experts, self._features)
        repeats = isinstance(self._passes, KernelPasses) and self._passes.can_repeat
        self._runs_ahead = repeats and device.type in _RUNS_AHEAD_ON
        self._scheduler = Scheduler(PagePool(0))
        self._cache: tuple[KVCache, StateCache] | None = None
        self._page_bytes = self._state_bytes = 0

    def _empty_cache(self) -> None:
        self._cache = None
        self._scheduler.preempt_all()

    def _schedule(self, request_ids: Sequence[Hashable]) -> InputError | None:
        if self._is_idle:
            self._scheduler = self._make_scheduler()
        pages, longest = (
            self._scheduler.pool.capacity,
            max(self._samples[each].longest for each in request_ids),
        )
        if pages_for(longest) > pages:
            needed = pages_for(longest) * self._page_bytes
            needed += max(needed, self._state_bytes) if self._state_bytes else 0
            return self._too_small(pages * PAGE_TOKENS, longest, needed)
        groups = self._by_tokens(request_ids).items()
        self._scheduler.add(self._branch(list(tokens), ids) for tokens, ids in groups)
        return None

    def _branch(self, tokens: list[int], request_ids: list[Hashable]) -> tuple[Branch, list[Hashable]]:
        """With its samples' sessions."""
        samples = [self._samples[each] for each in request_ids]
        prompt_tokens, longest = len(samples[0].request.prompt_ids), max(each.longest for each in samples)
        pictures = PromptPictures.of(samples[0].request, self.decoder.spec.vision)
        branch = Branch(tokens, request_ids, prompt_tokens=prompt_tokens, longest=longest, pictures=pictures)
        return branch, [each.request.session for each in samples]

    def _unschedule(self, request_ids: Set[Hashable]) -> list[Hashable]:
        return self._scheduler.remove(request_ids)

    def _end_sessions(self, sessions: Set[Hashable]) -> None:
        super()._end_sessions(sessions)
        self._scheduler.forget([each for each in self._scheduler.kept if each in sessions])

    @property
    def _is_idle(self) -> bool:
        return not self._scheduler and not self._scheduler.kept

    def _free_if_idle(self) -> None:
        if self._is_idle:
            self._cache = None

    def _make_scheduler(self) -> Scheduler:
        decoder, room = self.decoder, self._cache_room()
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
        on_gpu = self.device.type == "cuda"
        most_slots = 4 * most_samples(on_gpu)  # sessions hold some between their turns
        slots = min(max(1, room // 2 // self._state_bytes), most_slots) if self._state_bytes else 0
        pages = max(0, room - slots * self._state_bytes) // self._page_bytes
        return Scheduler(PagePool(pages), PagePool(slots), on_gpu)

    @torch.inference_mode()
    def _run_passes(self, most: int, finished: dict[Hashable, Completion]) -> int:
        scheduler, may_run_ahead = self._scheduler, most > 1 and self._runs_ahead
        if may_run_ahead and scheduler.is_settled:
            scheduler.part()
        planned = scheduler.next_pass()
        count = scheduler.reserve_ahead(most) if may_run_ahead and planned.tokens == len(planned.spans) else 1
        keys, states = self._prepared_cache(planned)
        hidden = self._forward(planned.spans, keys, states)
        ready = [span.branch for span in planned.spans if span.stop == len(span.branch.tokens)]
        if count > 1:
            return self._run_ahead(hidden, ready, count, finished)
        picks = self._pick(hidden, planned, ready)
        if self._experts:
            self._experts.write(planned.spans, self._experts.fetch(planned.tokens)().numpy())
        self._take(ready, iter(picks), finished)
        return 1

    def _prepared_cache(self, planned: Pass) -> tuple[KVCache, StateCache]:
        pages, slots = self._scheduler.pool, self._scheduler.states
        keys, states = self._cache = self._cache or (
            KVCache(self._shapes, pages.capacity, self.device, self.decoder.dtype),
            StateCache(self._shapes, slots.capacity, self.device),
        )
        if pages.high_water > keys.pages:
            # A GPU's is sized once, for all that is queued. A CPU's memory isn't only ours, so it grows with use.
            on_gpu = self.device.type == "cuda"
            keys.grow_to(max(pages.high_water * 3 // 2, self._scheduler.most_pages if on_gpu else 0))
        keys.copy_pages(planned.copies)
        states.prepare(planned, slots.high_water)
        if self._experts:
            self._experts.prepare(keys.pages, planned.copies)
        return keys, states

    def _run_ahead(
        self, hidden: Tensor, branches: list[Branch], count: int, finished: dict[Hashable, Completion]
    ) -> int:
        """Each pass is queued on the device before the host has the last one's tokens, so neither waits for the
        other. A sample that ends keeps its row until the last of these passes."""
        assert isinstance(self._passes, KernelPasses)
        scheduler, samples = self._scheduler, [self._samples[branch.samples[0]] for branch in branches]
        draws = _Draws.of(np.arange(len(samples)), samples)
        for done in range(1, count + 1):
            kept = kept_buffer(draws.samplings, self.decoder.spec.config.vocab_size, self.device)
            picks = self._sample(hidden, draws._replace(positions=draws.positions + (done - 1), kept=kept))
            arrival, of_kept = download(picks), None if kept is None else download(kept)
            of_experts = self._experts.fetch(len(branches)) if self._experts else None
            if goes_on := done < count and scheduler.is_settled:
                hidden = self._passes.again(picks[:, 0])
            is_running = [branch.filled for branch in branches]
            running = list(compress(branches, is_running))
            if self._experts and of_experts:
                spans = [Span(branch, branch.filled - 1, branch.filled) for branch in running]
                self._experts.write(spans, of_experts().numpy().compress(is_running, 0))
            arrived = as_lists(arrival(), of_kept() if of_kept else None)
            self._take(running, compress(arrived, is_running), finished)
            if not (goes_on and scheduler.running):
                break
            scheduler.fill_ahead()
        for branch in scheduler.running:
            scheduler.trim(branch)
        return done

    def _take(
        self, branches: Iterable[Branch], picks: Iterator[list[Any]], finished: dict[Hashable, Completion]
    ) -> None:
        """Gives each sample of these branches the next of the `picks`. The session of one that ends keeps its pages."""
        changed: dict[Branch, Sequence[tuple[int, list[Hashable]]]] = {}
        for branch in branches:
            if self._experts:
                self._note_experts(self._experts, branch)
            if len(branch.samples) > 1:
                samples = [self._samples[each] for each in branch.samples]
                changed[branch] = self._advance(branch.samples, picks, finished)
            elif finish_reason := self._extend(current := self._samples[branch.samples[0]], next(picks)):
                samples, changed[branch] = [self._samples.pop(branch.samples[0])], []
                finished[branch.samples[0]] = current.completion(finish_reason)
            else:  # as most do, and then no books change
                branch.tokens.append(current.token_ids[-1])
                continue
            for request_id, each in zip(branch.samples, samples, strict=True):
                if each.request.session in self._sessions and request_id in finished:
                    self._scheduler.keep(each.request.session, branch)
        self._scheduler.advance(changed)

    def _note_experts(self, experts: ExpertCache, branch: Branch) -> None:
        """Gives its samples those that they lack. They keep the earlier ones, whatever a refilled cache has."""
        read: dict[int, np.ndarray] = {}
        for each in map(self._samples.__getitem__, branch.samples):
            if each.request.sampling.reports_experts:
                start = branch.filled - 1 if each.token_ids else each.request.experts_from
                if start not in read:
                    read[start] = experts.read(branch, start)
                each.experts.append(read[start])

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

    def _pick(self, hidden: Tensor, planned: Pass, ready: Sequence[Branch]) -> list[list[Any]]:
        """`as_lists` for each sample of the `ready` branches, whose ends the pass has reached."""
        samples = [self._samples[request_id] for branch in ready for request_id in branch.samples]
        if not samples:
            return []
        pp, samplings = self.decoder.mesh.pp, [each.request.sampling for each in samples]
        kept = kept_buffer(samplings, self.decoder.spec.config.vocab_size, self.device)
        if pp.is_last:
            if len(ready) < len(hidden):
                stops = accumulate(span.stop - span.start for span in planned.spans)
                lasts = [
                    stop - 1 for span, stop in zip(planned.spans, stops, strict=True) if span.reaches_end
                ]
                hidden = hidden[upload(lasts, self.device)]
            rows = np.arange(len(ready))
            if len(samples) > len(ready):
                rows = rows.repeat([len(branch.samples) for branch in ready])
            picks = self._sample(hidden, _Draws.of(rows, samples)._replace(kept=kept))
        else:
            picks = torch.empty((len(samples), 3), device=self.device, dtype=torch.float64)
        for each in (picks, kept) if pp.size > 1 else ():
            if each is not None:
                dist.broadcast(each, pp.ranks[-1], pp.group)
        return as_lists(picks, kept)

    def _sample(self, hidden: Tensor, draws: _Draws) -> Tensor:
        head, inputs = self.decoder.head, self.decoder.head_inputs(hidden)
        logits = head_logits(inputs, head.weight, head.cap, own_rows(head))
        return sample(logits, head, *draws, barred=self._barred)
