"""The experts that each token in the KV cache went to. They lie in pages as its keys do, and are shared with them."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from syncline.models.decoder import Decoder
from syncline.models.sizes import expert_count, experts_per_token
from syncline.parallel.device import download
from syncline.replay import expert_dtype
from syncline.rollout.branches import Branch, Span
from syncline.rollout.pages import PAGE_TOKENS, pages_for


class ExpertCache:
    """A pass's routers write to `buffer`, whose address the CUDA graphs hold. The pages are on the host."""

    def __init__(self, decoder: Decoder, device: torch.device) -> None:
        config, self._pp = decoder.spec.config, decoder.mesh.pp
        self._columns = {layer: column for column, layer in enumerate(decoder.expert_layers)}
        shape = len(self._columns), experts_per_token(config)
        self.buffer = torch.zeros((0, *shape), dtype=torch.int32, device=device)
        self._pages = np.zeros((0, PAGE_TOKENS, *shape), expert_dtype(expert_count(config)))

    def reserve(self, tokens: int) -> bool:
        """For a pass. Says whether the buffer has moved."""
        if moves := tokens > len(self.buffer):
            self.buffer = self.buffer.new_zeros((2 * tokens, *self.buffer.shape[1:]))
        return moves

    def route(
        self, layer: int, router: nn.Module, logits: Tensor, weights: Tensor, chosen: Tensor
    ) -> tuple[Tensor, Tensor]:
        self.buffer[: len(chosen), self._columns[layer]] = chosen
        return weights, chosen

    def prepare(self, pages: int, copies: Sequence[tuple[int, int]]) -> None:
        if (added := pages - len(self._pages)) > 0:
            self._pages = np.pad(self._pages, [(0, added), *[(0, 0)] * 3])
        if copies:
            sources, targets = np.array(copies).T
            self._pages[targets] = self._pages[sources]

    def fetch(self, tokens: int) -> Callable[[], Tensor]:
        """Starts to `download` the last pass's. Every pp rank must call this: each has filled in its own layers."""
        return download(self._pp.all_reduce(self.buffer[:tokens].clone()))

    def write(self, spans: Sequence[Span], experts: np.ndarray) -> None:
        slots = [
            span.branch.pages[position // PAGE_TOKENS] * PAGE_TOKENS + position % PAGE_TOKENS
            for span in spans
            for position in range(span.start, span.stop)
        ]
        self._pages.reshape(-1, *self._pages.shape[2:])[slots] = experts

    def read(self, branch: Branch, start: int) -> np.ndarray:
        """A copy, from that position to the branch's last."""
        first, offset = divmod(start, PAGE_TOKENS)
        if start + 1 == branch.filled:
            return self._pages[branch.pages[first], offset : offset + 1].copy()
        pages = self._pages[branch.pages[first : pages_for(branch.filled)].tolist()]
        return pages.reshape(-1, *pages.shape[2:])[offset : offset + branch.filled - start]
