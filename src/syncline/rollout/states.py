"""What recurrent layers keep of each running sequence: a convolution's last inputs, and a DeltaNet's state."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from syncline.models.layers.delta_rule import DeltaInputs, Scan, fla_kernels, step
from syncline.models.sizes import CacheShapes
from syncline.parallel.device import upload
from syncline.rollout.branches import Pass, Span


class StateCache:
    """Float32 tensors [slots, ...] by layer. They grow with use, up to `capacity` slots."""

    def __init__(self, shapes: CacheShapes, capacity: int, device: torch.device) -> None:
        self.capacity, self.device, self.slots = capacity, device, 0
        self.tails, self.states = (
            {layer: torch.zeros((0, *shape), device=device) for layer, shape in each.items()}
            for each in (shapes.tails, shapes.states)
        )

    def prepare(self, planned: Pass, slots: int) -> None:
        """Makes room for that many `slots`, copies those of sequences that part, and clears those of new ones."""
        if not self.tails:  # a DeltaNet has one too
            return
        if slots > self.slots:
            added = min(self.capacity, slots + slots // 2) - self.slots
            self.slots += added
            for tensors in (self.tails, self.states):
                for layer, tensor in tensors.items():
                    tensors[layer] = torch.cat([tensor, tensor.new_zeros((added, *tensor.shape[1:]))])
        tensors_now = [*self.tails.values(), *self.states.values()]
        if planned.state_copies:
            sources, targets = upload(planned.state_copies, self.device).T
            for tensor in tensors_now:
                tensor.index_copy_(0, targets, tensor.index_select(0, sources))
        if new := [span.branch.state[0] for span in planned.spans if span.start == 0]:
            cleared = upload(new, self.device)
            for tensor in tensors_now:
                tensor.index_fill_(0, cleared, 0)


class CachedRecurrence:
    """For one pass: each span goes on from its sequence's slot, and leaves there what the next pass needs."""

    def __init__(self, cache: StateCache, spans: Sequence[Span]) -> None:
        self._cache, self._spans = cache, spans
        self._windows: dict[int, tuple[Tensor, Tensor]] = {}

    @cached_property
    def _lengths(self) -> np.ndarray:
        return np.array([span.stop - span.start for span in self._spans])

    @cached_property
    def _slot_list(self) -> np.ndarray:
        return np.array([span.branch.state[0] for span in self._spans])

    @cached_property
    def _slots(self) -> Tensor:
        return upload(self._slot_list, self._cache.device)

    def windows(self, layer: int, inputs: Tensor, width: int) -> tuple[Tensor, Tensor]:
        if width not in self._windows:
            self._windows[width] = self._make_windows(width)
        (windows, last), tails = self._windows[width], self._cache.tails[layer]
        rows = torch.cat([inputs, tails.index_select(0, self._slots).flatten(0, 1).to(inputs.dtype)])
        tails.index_copy_(0, self._slots, rows[last].float())
        return rows, windows

    def _make_windows(self, width: int) -> tuple[Tensor, Tensor]:
        """Among the tokens and then the spans' tails: each token's window, and each span's next tail."""
        lengths, ends = self._lengths, self._lengths.cumsum()
        spans = np.arange(len(lengths)).repeat(lengths)
        wanted = np.arange(ends[-1]) - np.arange(width)[::-1, None]
        offsets = wanted - (ends - lengths)[spans]
        windows = np.where(offsets >= 0, wanted, ends[-1] + (spans + 1) * (width - 1) + offsets)
        return upload(windows, self._cache.device), upload(windows[1:, ends - 1].T.copy(), self._cache.device)

    @cached_property
    def _groups(self) -> list[tuple[Tensor, Tensor, Scan | None]]:
        """The tokens and slots of the spans of one token, and those of the longer ones with their scan."""
        lengths, device, groups = self._lengths, self._cache.device, []
        for is_long in (False, True):
            if (chosen := (lengths > 1) == is_long).any():
                scan = Scan(lengths[chosen], np.full(chosen.sum(), -1), device) if is_long else None
                tokens = np.flatnonzero(chosen.repeat(lengths))
                groups.append((upload(tokens, device), upload(self._slot_list[chosen], device), scan))
        return groups

    def scan(self, layer: int, inputs: DeltaInputs) -> Tensor:
        states, outputs = self._cache.states[layer], torch.empty_like(inputs.value)
        for tokens, slots, scan in self._groups:
            own = DeltaInputs(*(each.index_select(0, tokens) for each in inputs))
            if scan is None:
                outputs[tokens] = self._decode(own, states[: self._slot_list.max() + 1], slots)
            else:
                outputs[tokens] = scan(own, chosen := states.index_select(0, slots))
                states.index_copy_(0, slots, chosen)
        return outputs

    def _decode(self, inputs: DeltaInputs, states: Tensor, slots: Tensor) -> Tensor:
        if fla := fla_kernels(states.device, inputs.value.dtype):
            query, key, value, log_decay, strength = (each[:, None] for each in inputs)
            options = {"output_final_state": True, "use_qk_l2norm_in_kernel": True}
            outputs, chosen = fla.fused_recurrent_gated_delta_rule(
                query, key, value, g=log_decay, beta=strength, initial_state=states[slots], **options
            )
            outputs = outputs[:, 0]
        elif 2 * len(slots) >= len(states):
            # Quicker than copying the states out and back: the other slots get zeros, which change nothing.
            spread = inputs.map(lambda t: t.new_zeros((len(states), *t.shape[1:])).index_copy_(0, slots, t))
            return step(spread, states).index_select(0, slots)
        else:
            outputs = step(inputs, chosen := states.index_select(0, slots))
        states.index_copy_(0, slots, chosen)
        return outputs
