"""The gated delta rule, over runs of tokens that may each go on from another's last state.

A head's state S is [key width, value width]. With queries and keys of length 1, a token does:

    S <- decay S;  u = strength (value - key S);  S <- S + key^T u;  output = query S / sqrt(key width)
"""

import importlib
import importlib.util
from collections.abc import Callable
from functools import cache
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.utils.checkpoint
from torch import Tensor

from syncline import kernels
from syncline.parallel.device import upload

_CHUNK_TOKENS = (64, 32, 16, 8, 4, 2, 1)
_MOST_PADDED = 1.25  # the largest chunks are taken that pad the tokens to no more than this many times
_NEGLIGIBLE = -40.0  # a decay below e to this counts as 0. Near float32's end, a CPU's products crawl


class DeltaInputs(NamedTuple):
    query: Tensor  # [tokens, heads, key width]
    key: Tensor
    value: Tensor  # [tokens, heads, value width]
    log_decay: Tensor  # [tokens, heads], float32
    strength: Tensor  # [tokens, heads]

    def map(self, change: Callable[[Tensor], Tensor]) -> "DeltaInputs":
        return DeltaInputs(*map(change, self))

    def normalised(self) -> "DeltaInputs":
        """In float32, with the queries' scale in them."""
        query, key, *others = self.map(Tensor.float)
        query, key = (each * (each.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for each in (query, key))
        return DeltaInputs(query * query.shape[-1] ** -0.5, key, *others)


@cache
def fla_kernels(device: torch.device, dtype: torch.dtype) -> Any:
    """fla-core's module, if it is installed and can take such tensors."""
    if dtype.itemsize == 2 and kernels.run_on(device) and importlib.util.find_spec("fla"):
        return importlib.import_module("fla.ops.gated_delta_rule")
    return None


def step(inputs: DeltaInputs, states: Tensor) -> Tensor:
    """One token of each of several sequences. It changes their `states`, [tokens, heads, key width, value width]."""
    query, key, value, log_decay, strength = inputs.normalised()
    states.mul_(log_decay.exp()[..., None, None])
    recalled, read = (torch.stack([key, query], 2) @ states).unbind(2)
    update = (value - recalled) * strength[..., None]
    states.addcmul_(key[..., None], update[:, :, None])
    return read.addcmul_((query * key).sum(-1, keepdim=True), update).to(inputs.value.dtype)


class _Levels:
    """The runs, cut into chunks of at most `size` tokens, and sorted by how many chunks come before each."""

    def __init__(self, lengths: np.ndarray, parents: np.ndarray, size: int, device: torch.device) -> None:
        counts = -(-lengths // size)
        lasts, depths = counts.cumsum() - 1, np.zeros_like(counts)
        for run in np.flatnonzero(parents >= 0).tolist():
            depths[run] = depths[parents[run]] + counts[parents[run]]
        runs = np.arange(len(lengths)).repeat(counts)
        within = np.arange(len(runs)) - (lasts - counts + 1)[runs]
        levels, before = (
            depths[runs] + within,
            np.where(within, np.arange(len(runs)) - 1, lasts[parents][runs]),
        )
        order = levels.argsort(kind="stable")
        places, self.counts = order.argsort(), np.bincount(levels).tolist()
        edges = np.cumsum([0, *self.counts])
        self.starts = ((lengths.cumsum() - lengths)[runs] + within * size)[order]
        self.lengths = np.minimum(size, lengths[runs] - within * size)[order]
        # For each level but the first: where, in the level before, each chunk's predecessor is.
        sources = upload((places[before] - edges[levels - 1])[order], device).split(self.counts)
        self.sources: list[Tensor | None] = [None, *sources[1:]]
        self.lasts = places[lasts]  # each run's last chunk
        self.edges = edges.tolist()


class Scan:
    """Runs of `lengths` lie end to end. Each goes on from the earlier run that `parents` names, or from none (-1)."""

    def __init__(self, lengths: np.ndarray, parents: np.ndarray, device: torch.device) -> None:
        self._lengths, self._parents, self._device = lengths, parents, device
        self._levels, self._padding = cache(self._make_levels), cache(self._make_padding)
        most = _MOST_PADDED * lengths.sum()
        self.chunk_tokens = next(size for size in _CHUNK_TOKENS if (lengths + -lengths % size).sum() <= most)

    def __call__(self, inputs: DeltaInputs, states: Tensor | None = None) -> Tensor:
        """The outputs. With `states`, no run may have a parent: each starts from its own, and leaves its last there."""
        return self._run(inputs, states, states)[0]

    def after(self, inputs: DeltaInputs, state: Tensor | None) -> tuple[Tensor, Tensor]:
        """With every run that has no parent going on from `state`, [1, heads, key width, value width]: the outputs,
        and if there is only one run, its last state. Both have gradients."""
        roots = int((self._parents < 0).sum())
        return self._run(inputs, None if state is None else state.expand(roots, -1, -1, -1), None)

    def _run(self, inputs: DeltaInputs, firsts: Tensor | None, lasts: Tensor | None) -> tuple[Tensor, Tensor]:
        if fla := fla_kernels(self._device, inputs.value.dtype):
            return self._by_kernel(fla, inputs, firsts, lasts)
        if torch.is_grad_enabled():  # or a state would be kept for each chunk
            return torch.utils.checkpoint.checkpoint(
                lambda firsts, *tensors: self._by_chunks(DeltaInputs(*tensors), firsts, None),
                firsts,
                *inputs,
                use_reentrant=False,
            )
        return self._by_chunks(inputs, firsts, lasts)

    def _make_levels(self, size: int) -> _Levels:
        return _Levels(self._lengths, self._parents, size, self._device)

    def _make_padding(self, size: int) -> tuple[Tensor, Tensor, Tensor]:
        """[chunks, size]: the token in each place, and whether there is one. Then each token's place."""
        levels = self._levels(size)
        used = np.arange(size) < levels.lengths[:, None]
        tokens = (levels.starts[:, None] + np.arange(size)) * used
        places = np.flatnonzero(used)[tokens[used].argsort()]
        return upload(tokens, self._device), upload(used, self._device), upload(places, self._device)

    def _by_chunks(
        self, inputs: DeltaInputs, firsts: Tensor | None, lasts: Tensor | None
    ) -> tuple[Tensor, Any]:
        levels, (tokens, used, places) = self._levels(self.chunk_tokens), self._padding(self.chunk_tokens)
        query, key, value, log_decay, strength = inputs.normalised().map(
            lambda each: each.index_select(0, tokens.flatten()).unflatten(0, tokens.shape).transpose(1, 2)
        )
        # With no decay and no strength, padding leaves a state as it is.
        terms = _chunk_terms(
            DeltaInputs(query, key, value, log_decay * used[:, None], strength * used[:, None])
        )
        state, outputs = firsts, []
        for level, (fresh, recall, read, mix, keep, write) in enumerate(
            zip(*(each.split(levels.counts) for each in terms), strict=True)
        ):
            if state is None:
                outputs.append(mix @ fresh)
                state = write @ fresh
                continue
            if (source := levels.sources[level]) is not None:
                state = state.index_select(0, source)
            update = fresh - recall @ state
            outputs.append(read @ state + mix @ update)
            state = keep * state + write @ update
            if lasts is not None:
                self._keep_last(levels, level, state, lasts)
        padded = torch.cat(outputs).transpose(1, 2).flatten(0, 1)
        return padded.index_select(0, places).to(inputs.value.dtype), state

    def _keep_last(self, levels: _Levels, level: int, state: Tensor, states: Tensor) -> None:
        places = levels.lasts - levels.edges[level]
        if len(ended := np.flatnonzero((places >= 0) & (places < len(state)))):
            states[upload(ended, self._device)] = state[upload(places[ended], self._device)]

    def _by_kernel(
        self, fla: Any, inputs: DeltaInputs, firsts: Tensor | None, lasts: Tensor | None
    ) -> tuple[Tensor, Any]:
        """One call for all the runs of each depth."""
        size = int(self._lengths.max())
        levels, state, outputs = self._levels(size), None if firsts is None else firsts.contiguous(), []
        ends = np.cumsum([0, *levels.lengths])
        order = upload((levels.starts - ends[:-1]).repeat(levels.lengths) + np.arange(ends[-1]), self._device)
        for source, (first, last) in zip(levels.sources, pairwise(levels.edges), strict=True):
            bounds, chosen = ends[first : last + 1] - ends[first], order[ends[first] : ends[last]]
            output, state = fla.chunk_gated_delta_rule(
                *(each.index_select(0, chosen)[None] for each in inputs),
                initial_state=state if state is None or source is None else state.index_select(0, source),
                output_final_state=True,
                use_qk_l2norm_in_kernel=True,
                cu_seqlens=upload(bounds, self._device),
            )
            outputs.append(output.squeeze(0))
        if lasts is not None and state is not None:
            lasts.copy_(state)
        return torch.cat(outputs).index_select(0, order.argsort()), state


def _chunk_terms(chunks: DeltaInputs) -> tuple[Tensor, ...]:
    """From [chunks, heads, tokens, ...], all that a chunk does without knowing its first state S. With
    U = fresh - recall S, its outputs are read S + mix U, and its last state is keep S + write U."""
    query, key, value, log_decay, strength = chunks.map(Tensor.contiguous)
    size = log_decay.shape[-1]
    # between[t, j] is the decay after token j up to token t. A difference of running sums would lose digits.
    between = _decay(log_decay[..., None].expand(-1, -1, -1, size).tril(-1).cumsum(-2)).tril()
    so_far = _decay(log_decay.cumsum(-1))[..., None]
    overlaps = key @ key.mT * between * strength[..., None]
    solved = torch.linalg.solve_triangular(overlaps, strength.diag_embed(), upper=False, unitriangular=True)
    fresh, recall, write = solved @ value, (solved * so_far.mT) @ key, key.mT * between[..., -1:, :]
    return fresh, recall, query * so_far, query @ key.mT * between, so_far[..., -1:, :], write


def _decay(logs: Tensor) -> Tensor:
    return logs.masked_fill(logs < _NEGLIGIBLE, -torch.inf).exp()
