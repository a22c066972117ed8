"""Finds out what a loaded model gets right, by comparing a few short passes with its plainest ones.

The passes compute in float32 where the model can, and their tokens are fixed. So the answers don't depend on the
run's dtype or layout. Every rank of the decoder's mesh must make the same calls.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from syncline.errors import InputError
from syncline.models.general.build import base_name, refusal, summary
from syncline.models.general.decoder import GeneralDecoder, score_width
from syncline.models.general.decoding import CACHED_WAYS, UNCACHED, Way, start_decoding
from syncline.models.general.logits import fit_head
from syncline.shards.box import dtype_name

_LENGTH = 24
_PREFIXES = (1, 7, 18)
_PROMPTS = (13, 6, 9)
_STEPS = ([2, 0, 0, 1], [0, 1, 2, 3], [3, 1, 0], [0, 1, 2], [0, 1, 2])  # each sequence's parent
# Of the spread of a position's outputs. In float32, the real GPT-2's rounding is below a tenth of this.
_TOLERANCES = {torch.float32: 1e-3, torch.bfloat16: 0.1}
# A near-tie in a router can tip with rounding. A large model routes thousands of times in one test, so that isn't
# rare, and a test passes if it does on any of these sets of tokens.
_SEEDS = (0, 1, 2, 3)
_NO_LIMIT = (0.0, math.inf)


@dataclass(frozen=True)
class SamplingPlan:
    way: Way
    row_bytes: int = 0  # that the cache takes for a sequence of any length
    token_bytes: int = 0  # and at most for each of its tokens

    def cache_bytes(self, tokens: int) -> int:
        return self.row_bytes + tokens * self.token_bytes


def examine(decoder: GeneralDecoder) -> InputError | None:
    """Gives the reason why the model can't be trained, if there is one. Else it sets the decoder's `head`."""
    if decoder.is_probed:
        return None
    try:
        with _probing(decoder) as probe:
            probe.require_causal()
            probe.require_gradients()
            probe.find_head()
            probe.require_own_dtype()
    except InputError as error:
        return error
    decoder.is_probed = True
    return None


def plan_sampling(decoder: GeneralDecoder) -> SamplingPlan:
    """The quickest way that gives the logits of whole passes."""
    with _probing(decoder) as probe:
        for way in CACHED_WAYS:
            gap = partial(probe.decoding_gap, way)
            if not _fails_unseen(way, decoder) and probe.passes(gap) and probe.runs_in_own_dtype(gap):
                short, long = (probe.cache_bytes(way, length) for length in (1, 5))
                token_bytes = -(-(long - short) // 4)
                return SamplingPlan(way, short - token_bytes, token_bytes)
    return SamplingPlan(UNCACHED)


def _fails_unseen(way: Way, decoder: GeneralDecoder) -> bool:
    """The faults that a few short sequences needn't show. benchmarks/model_types.py looks for more."""
    config = decoder.spec.config
    limits = {tuple(getattr(each, "time_step_limit", None) or _NO_LIMIT) for each in decoder.modules()}
    if limits != {_NO_LIMIT}:  # Mamba-2 limits its step in a scan, and not for a single token
        return True
    if getattr(config, "attn_temperature_tuning", False):  # Llama 4 counts padding into a query's position
        return way.mixes_lengths and way.batches
    # Moshi's cache forgets what lies outside a window, and its whole passes don't.
    return config.model_type == "moshi" and decoder.spec.context_length > config.sliding_window


@contextmanager
def _probing(decoder: GeneralDecoder) -> Iterator["_Probe"]:
    with torch.no_grad():
        for dtype in dict.fromkeys([torch.float32, decoder.dtype]):  # some GPU kernels refuse float32
            with decoder.probed(widen=dtype == torch.float32):
                probe = _Probe(decoder, _TOLERANCES[dtype])
                try:
                    probe.plain(_SEEDS[0])
                except torch.OutOfMemoryError:
                    raise
                except Exception as error:
                    fault = error
                else:
                    yield probe
                    return
    reason = f"its forward pass fails on token ids alone ({summary(fault)}). Use a model that continues text."
    if decoder.spec.scores:
        reason = (
            f"a critic or reward model reads the hidden states of its base model, and its "
            f"{base_name(decoder.model)!r} gives none ({summary(fault)}). Use another model for that role."
        )
    raise refusal(decoder.spec, reason) from fault


class _Probe:
    def __init__(self, decoder: GeneralDecoder, tolerance: float) -> None:
        self._decoder, self._tolerance = decoder, tolerance
        self._device = next(decoder.parameters()).device
        self._length = min(_LENGTH, decoder.spec.context_length)
        self._error: str | None = None  # that the last test raised
        self.plain = cache(self._plain)

    def _tokens(self, seed: int) -> Tensor:
        config, generator = self._decoder.spec.config, torch.Generator().manual_seed(seed)
        tokens = torch.randint(config.vocab_size, (len(_PROMPTS), self._length), generator=generator)
        if isinstance(pad := getattr(config, "pad_token_id", None), int) and 0 <= pad < config.vocab_size:
            tokens[1, 3:4] = pad  # it can be sampled, and some models take it for padding
        tokens[2, 2:] = tokens[2, -1].item()  # so that one expert gets more than any capacity
        return tokens.to(self._device)

    def _outputs(self, token_ids: Tensor) -> Tensor:
        decoder, (features, _) = self._decoder, self._decoder.run(token_ids)
        width = score_width(decoder.spec) if decoder.spec.scores else features.shape[-1]
        if features.shape != (*token_ids.shape, width):
            raise ValueError(f"it gives outputs {list(features.shape)} for tokens {list(token_ids.shape)}")
        return decoder.logits(features.flatten(0, 1)).unflatten(0, token_ids.shape)

    def _plain(self, seed: int) -> Tensor:
        """[sequences, length, outputs], each sequence from a pass of its own."""
        return torch.cat([self._outputs(row[None]) for row in self._tokens(seed)])

    def passes(self, gap: Callable[[int], float]) -> bool:
        """A pass that raises fails."""
        return any(self._everywhere(self._succeeds(lambda: gap(seed) <= self._tolerance)) for seed in _SEEDS)  # noqa: B023

    def runs_in_own_dtype(self, gap: Callable[[int], float]) -> bool:
        """There rounding hides any gap, so all that counts is that nothing raises."""
        if self._decoder.dtype == torch.float32:
            return True
        with self._decoder.probed(widen=False):
            return self._everywhere(self._succeeds(lambda: gap(_SEEDS[0]) >= 0))

    def require_own_dtype(self) -> None:
        if not self.runs_in_own_dtype(lambda seed: _gap(self._outputs(self._tokens(seed)), self.plain(seed))):
            dtype = dtype_name(self._decoder.dtype)
            raise refusal(self._decoder.spec, f"its forward pass fails in {dtype}. Set dtype=float32.")

    def _succeeds(self, test: Callable[[], bool]) -> bool:
        self._error = None
        try:
            return test()
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            self._error = summary(error)
            return False

    def _refusal(self, reason: str) -> InputError:
        """For the test that has just failed."""
        if self._error:
            reason = (
                f"its forward pass fails on a short sequence or a batch ({self._error}). Use another model."
            )
        return refusal(self._decoder.spec, reason)

    def _everywhere(self, holds: bool) -> bool:
        vote = torch.tensor([int(holds)], device=self._device)
        return bool(self._decoder.mesh.everyone.all_reduce(vote, dist.ReduceOp.MIN))

    def require_causal(self) -> None:
        def prefix_gap(seed: int) -> float:
            rows = zip(self._tokens(seed), self.plain(seed), _PREFIXES, strict=True)
            return max(_gap(self._outputs(row[None, :n]), plain[:n]) for row, plain, n in rows)

        spec = self._decoder.spec
        if not self.plain(_SEEDS[0]).isfinite().all():
            raise refusal(spec, "its outputs are not finite. Check the model's files.")
        if not self.passes(prefix_gap):
            fix = "Use a causal model."
            if getattr(spec.config, "is_decoder", None) is False:
                fix = 'Use a causal model, or set "is_decoder": true in its config.json.'
            raise self._refusal(f"its output at a token depends on the tokens after it. {fix}")
        if not self.passes(lambda seed: _gap(self._outputs(self._tokens(seed)), self.plain(seed))):
            raise self._refusal(
                "its outputs for a sample depend on the other samples in the batch, as when experts have a "
                "capacity. Turn that off in its config.json.",
            )

    def require_gradients(self) -> None:
        """Some remote code runs its experts under `no_grad` outside training mode, where we keep every model."""
        decoder, cut_off = self._decoder, list[str]()
        if not decoder.model.is_remote_code():
            return
        names = {module: name for name, module in decoder.model.named_modules()}

        def watch(module: nn.Module, _: Any) -> None:
            if module in names and not torch.is_grad_enabled():
                cut_off.extend(names[module] for each in module.parameters(False) if each.requires_grad)

        with nn.modules.module.register_module_forward_pre_hook(watch):
            self._with_gradients()
        if cut_off:
            raise refusal(
                decoder.spec,
                f"in evaluation mode, which keeps dropout off, its code runs {cut_off[0]} without gradients. "
                "Remove that no_grad, or use transformers' own class for it.",
            )

    def find_head(self) -> None:
        decoder = self._decoder
        if decoder.spec.scores:
            return

        def gap(seed: int) -> float:
            decoder.head = None
            plain = self.plain(seed)
            decoder.head = fit_head(decoder.model.get_output_embeddings(), self._with_gradients)
            return _gap(self._outputs(self._tokens(seed)[:1]), plain[0])

        if not self.passes(gap):
            decoder.head = None

    def _with_gradients(self) -> Tensor:
        """No backward pass follows, so nothing is kept for one."""
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda none: none):
            return self._decoder.run(self._tokens(_SEEDS[0])[:1, :4])[0]

    def decoding_gap(self, way: Way, seed: int) -> float:
        """Two batches take turns, as some models keep state in their modules."""
        tokens, plain, gaps = self._tokens(seed).tolist(), self.plain(seed), []
        batches = []
        for lengths in (_PROMPTS if way.mixes_lengths else (_PROMPTS[2],) * 3, (1, 1, 1)):
            prompts = [row[:n] for row, n in zip(tokens, lengths, strict=True)]
            batches.append((start_decoding(self._decoder, way, prompts, self._device), [0, 1, 2]))
        for parents in _STEPS:
            for batch, origins in batches:
                last = [len(each) - 1 for each in batch.sequences]
                gaps.append(_gap(batch.next_logits(), plain[origins, last]))
                batch.extend(parents, [tokens[origins[each]][last[each] + 1] for each in parents])
                origins[:] = [origins[each] for each in parents]
        return max(gaps)

    def cache_bytes(self, way: Way, length: int) -> int:
        batch = start_decoding(
            self._decoder, way, self._tokens(_SEEDS[0])[:1, :length].tolist(), self._device
        )
        with self._decoder.probed(widen=False):
            batch.next_logits()
        return batch.cache_bytes()


def _gap(found: Tensor, expected: Tensor) -> float:
    """The largest difference at any position, over the spread of its outputs."""
    counts = expected > -1e4  # tokens that the model rules out would swamp the spread

    def spread(values: Tensor) -> Tensor:
        mean = (values * counts).sum(-1, keepdim=True) / counts.sum(-1, keepdim=True)
        return ((values - mean) * counts).norm(dim=-1)

    gaps = spread(found - expected) / spread(expected).clamp(min=1e-20)
    return gaps.nan_to_num(torch.inf).max().item()
