"""Picks next tokens from one rank's slice of the logits, with noise that no layout or batch can change.

A token is drawn by the Gumbel-max rule twice: first a block of the vocabulary, then a token in it. That
is exact, needs a few hundred random numbers and not one for each token, and, unlike inverting the
cumulative distribution, changes its pick under rounding only when two candidates nearly tie.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from syncline import kernels
from syncline.models.layers.kept import LOWEST_LOGIT, as_bitmaps
from syncline.models.layers.linear import Embedding, locate
from syncline.parallel.device import upload
from syncline.parallel.mesh import Axis
from syncline.replay import bitmap_bytes, kept_sets
from syncline.sampling import NOISE_STRIDE, Sampling

Integers = Sequence[int] | np.ndarray

_BLOCK = 256
_GOLDEN = np.uint64(NOISE_STRIDE)


class _Slice(NamedTuple):
    """Which tokens a rank's logits are for."""

    tp: Axis
    vocabulary: range
    vocab_size: int


def noise_streams(keys: Integers, positions: Integers, device: torch.device) -> Tensor:
    """64 bits for each sample, a pure function of its key and position."""
    streams = _mix(np.array(keys, dtype=np.uint64) + np.array(positions, dtype=np.uint64) * _GOLDEN)
    return upload(streams.view(np.int64), device)


@kernels.fused("noise")
def gumbel(streams: Tensor, count: int) -> Tensor:
    """[samples, count]."""
    steps = np.arange(1, count + 1, dtype=np.uint64) * _GOLDEN
    uniform = (
        (_mix(streams.cpu().numpy().view(np.uint64)[:, None] + steps) >> np.uint64(12)) + 0.5
    ) * 2.0**-52
    return torch.from_numpy(-np.log(-np.log(uniform))).to(streams.device, torch.float32)


def _mix(values: np.ndarray) -> np.ndarray:
    """SplitMix64's output function."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


def kept_buffer(samplings: Sequence[Sampling], vocab_size: int, device: torch.device) -> Tensor | None:
    """For `sample`, if any of these reports the tokens that it kept."""
    if not any(each.reports_kept for each in samplings):
        return None
    return torch.zeros((len(samplings), bitmap_bytes(vocab_size)), dtype=torch.uint8, device=device)


def as_lists(picks: Tensor, kept: Tensor | None) -> list[list[Any]]:
    """`sample`'s results for each sample, and after them any set of kept tokens."""
    if kept is None:
        return picks.tolist()
    return [[*pick, own] for pick, own in zip(picks.tolist(), kept_sets(kept.cpu().numpy()), strict=True)]


def sample(
    logits: Tensor,
    head: Embedding,
    rows: Integers,
    keys: Integers,
    positions: Integers,
    samplings: Sequence[Sampling],
    kept: Tensor | None = None,
    barred: Sequence[int] = (),
) -> Tensor:
    """Sample i draws from float32 logits[rows[i]], which may be overwritten; `head` says which tokens they are for.
    Gives float64 [samples, 3]: token id, its log-prob, and the entropy, both before top-k and top-p. A sample that
    reports the tokens that those kept gets them in its row of `kept`, and its log-prob among them. The `barred`
    tokens are cut before all others. Every tp rank must call this, and all get the same result."""
    indexes, streams = upload(rows, logits.device), noise_streams(keys, positions, logits.device)
    if samplings.count(samplings[0]) == len(samplings):
        return _pick(logits, head, indexes, streams, samplings[0], kept, barred)
    by_sampling: dict[Sampling, list[int]] = {}
    for index, sampling in enumerate(samplings):
        by_sampling.setdefault(sampling, []).append(index)
    picks = logits.new_empty((len(rows), 3), dtype=torch.float64)
    for sampling, members in by_sampling.items():
        chosen = upload(members, logits.device)
        used, among_used = indexes[chosen].unique(return_inverse=True)
        own = None if kept is None else kept[chosen]
        picks[chosen] = _pick(logits[used], head, among_used, streams[chosen], sampling, own, barred)
        if kept is not None and own is not None:
            kept[chosen] = own
    return picks


def _pick(
    logits: Tensor,
    head: Embedding,
    rows: Tensor,
    streams: Tensor,
    sampling: Sampling,
    kept: Tensor | None,
    barred: Sequence[int],
) -> Tensor:
    """`sample` for one setting."""
    taken = _take_out(logits, head, barred) if barred else None
    if head.tp.size == 1 and not sampling.cuts:
        tokens, logprobs, entropies, levels = _draw(logits, rows, streams, sampling.temperature)
    else:
        own = _Slice(head.tp, head.vocabulary, head.vocab_size)
        tokens, logprobs, entropies, levels = _draw_from_slice(logits, own, rows, streams, sampling, kept)
    if taken is not None:
        # The whole softmax first chooses between the rest as one, and each barred token.
        shares = (torch.cat([levels[:, None], taken[rows]], 1) / (sampling.temperature or 1)).log_softmax(1)
        chances = shares.exp()
        entropies = torch.special.entr(chances).sum(1).addcmul_(chances[:, 0], entropies)
        logprobs = logprobs if sampling.reports_kept else logprobs + shares[:, 0]
    return torch.stack([tokens, logprobs, entropies], 1)


def _take_out(logits: Tensor, head: Embedding, token_ids: Sequence[int]) -> Tensor:
    """Rules these tokens out, and gives what their logits were: [rows, tokens]."""
    taken = logits.new_zeros((len(logits), len(token_ids)))
    for place, token_id in enumerate(token_ids):
        if token_id in head.vocabulary:
            taken[:, place] = column = logits[:, token_id - head.vocabulary.start]
            column.fill_(LOWEST_LOGIT)
    return head.tp.all_reduce(taken)


@kernels.fused("softmax")
def _draw(logits: Tensor, rows: Tensor, streams: Tensor, temperature: float) -> tuple[Tensor, ...]:
    """From the whole vocabulary, with no token left out."""
    whole = _Slice(Axis(), range(logits.shape[1]), logits.shape[1])
    return _draw_from_slice(logits, whole, rows, streams, Sampling(temperature))


def _draw_from_slice(
    logits: Tensor,
    head: _Slice,
    rows: Tensor,
    streams: Tensor,
    sampling: Sampling,
    kept: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """`sample`'s three figures, and a level: the logit of one token that would be as likely as all together."""
    tp, greedy = head.tp, sampling.temperature == 0
    logits.sub_(peaks := tp.all_reduce(logits.amax(1, keepdim=True), dist.ReduceOp.MAX))
    if sampling.temperature not in (0, 1):
        logits /= sampling.temperature
    odds = logits.exp()
    total, weighted = tp.all_reduce(torch.stack([odds.sum(1), logits.mul_(odds).sum(1)]))
    if sampling.cuts:
        odds.masked_fill_(odds < _cutoff(odds, total, head, sampling), 0)

    block_odds = _block_odds(odds, head, greedy)[rows]
    blocks = block_odds.shape[1]
    count = blocks + _BLOCK
    noise = odds.new_zeros((len(rows), count)) if greedy else gumbel(streams, count)
    block = (block_odds.log() + noise[:, :blocks]).argmax(1, keepdim=True)
    candidates = block * _BLOCK + torch.arange(_BLOCK, device=odds.device)
    columns, held = locate(candidates, head.vocabulary)
    log_odds = tp.all_reduce(odds[rows[:, None], columns] * held).log()
    pick = (log_odds + noise[:, blocks:]).argmax(1, keepdim=True)

    if kept is not None and sampling.reports_kept:
        kept.copy_(as_bitmaps(odds > 0, head.vocabulary, head.vocab_size, tp)[rows])
        log_total = block_odds.sum(1).log()
    else:
        log_total = total.log()[rows]
    logprobs = log_odds.gather(1, pick)[:, 0] - log_total
    entropies = (total.log() - weighted / total)[rows]
    levels = peaks[:, 0].double().add(total.log(), alpha=sampling.temperature or 1)[rows]
    return candidates.gather(1, pick)[:, 0].double(), logprobs.double(), entropies.double(), levels


def _block_odds(odds: Tensor, head: _Slice, greedy: bool) -> Tensor:
    """[rows, blocks of the whole vocabulary]: each block's sum, or if greedy its maximum."""
    first, left = divmod(head.vocabulary.start, _BLOCK)
    right = -head.vocabulary.stop % _BLOCK
    blocks = (F.pad(odds, (left, right)) if left or right else odds).unflatten(1, (-1, _BLOCK))
    local = blocks.amax(2) if greedy else blocks.sum(2)
    after = -(-head.vocab_size // _BLOCK) - first - local.shape[1]
    return head.tp.all_reduce(
        F.pad(local, (first, after)), dist.ReduceOp.MAX if greedy else dist.ReduceOp.SUM
    )


def _cutoff(odds: Tensor, total: Tensor, head: _Slice, sampling: Sampling) -> Tensor:
    """[rows, 1]: the lowest odds that top-k, then top-p on what top-k left, let through."""
    count = sampling.top_k or _BLOCK
    while True:  # without top-k, look at more and more of the best tokens until they hold enough mass
        count = min(count, head.vocab_size)
        best = _best(odds, count, head.tp)
        if sampling.top_p == 1:
            return best[:, -1:]
        mass = best.cumsum(1)
        wanted = sampling.top_p * (mass[:, -1:] if sampling.top_k else total[:, None])
        if sampling.top_k or count == head.vocab_size or bool((mass[:, -1:] >= wanted).all()):
            return best.gather(1, (mass < wanted).sum(1, keepdim=True).clamp(max=count - 1))
        count *= 8


def _best(odds: Tensor, count: int, tp: Axis) -> Tensor:
    """The `count` highest odds of each row over all ranks, in falling order."""
    local = odds.topk(min(count, odds.shape[1])).values
    if tp.size == 1:
        return local
    pooled = odds.new_zeros((len(odds), tp.size, count))
    pooled[:, tp.index, : local.shape[1]] = local
    return tp.all_reduce(pooled).flatten(1).topk(count).values
