"""Gets a model's log-probs without its logits at every position, where its head allows that."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor, nn

from syncline.models.layers.divergence import divergence_of, kls_of
from syncline.models.layers.head import CHUNK_LOGITS, Targets, head_logits, target_logprobs
from syncline.models.layers.kept import LOWEST_LOGIT, without_cut
from syncline.models.layers.linear import Embedding
from syncline.models.layers.token_rows import OwnRows, own_rows
from syncline.parallel.mesh import Axis


@dataclass(frozen=True)
class LinearHead:
    """The model's logits are its `layer`'s outputs, times `scale` and then soft-capped."""

    layer: nn.Linear
    scale: float
    cap: float | None

    @contextmanager
    def skipped(self) -> Iterator[list[Tensor]]:
        """Meanwhile the layer computes nothing, and its inputs are put in the list."""
        taken: list[Tensor] = []

        def take(layer: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
            taken.append(inputs[0])
            return inputs[0][:, :0]

        with self.layer.register_forward_pre_hook(take):
            yield taken

    def logits(self, hidden: Tensor, dtype: torch.dtype) -> Tensor:
        """hidden [rows, width] -> float32 [rows, vocabulary], with the weights rounded to `dtype`."""
        weight, bias, own = self.layer.weight.to(dtype), self.layer.bias, own_rows(self.layer)
        own = own and own._replace(weight=own.weight.to(dtype))
        if bias is None:
            return head_logits(self.scaled(hidden), weight, self.cap, own)
        return self._with_bias(weight, bias.to(dtype), own, hidden)

    def logprobs(self, hidden: Tensor, targets: Targets) -> Tensor:
        weight, bias = self.layer.weight, self.layer.bias
        if bias is not None:
            logits_of = partial(self._with_bias, weight, bias, own_rows(self.layer))
            return chunked_logprobs(hidden, targets, len(weight), logits_of)
        table = Embedding(len(weight), weight.shape[1], None, Axis(), self.cap)
        table.weight = weight
        vars(table)["token_adapter"] = getattr(self.layer, "token_adapter", None)
        return target_logprobs(self.scaled(hidden), table, targets)

    def scaled(self, hidden: Tensor) -> Tensor:
        return hidden if self.scale == 1 else hidden * self.scale

    def _with_bias(self, weight: Tensor, bias: Tensor, own: OwnRows | None, hidden: Tensor) -> Tensor:
        logits = (hidden @ weight.to(hidden.dtype).T).float()
        logits = ((own.put_logits(logits, hidden) if own else logits) + bias.to(hidden.dtype)) * self.scale
        return logits if self.cap is None else (logits / self.cap).tanh() * self.cap


def fit_head(layer: Any, run: Callable[[], Tensor]) -> LinearHead | None:
    """Learns what the model does to its last layer's outputs, by putting known numbers in their place.

    `run` gives the model's logits, with gradients on."""
    if type(layer) is not nn.Linear or layer.out_features < 3:
        return None
    ramp = torch.linspace(-10, 10, layer.out_features, device=layer.weight.device).sinh()
    ramp[:2] = ramp.new_tensor([2.0**-10, 2.0**20])
    with layer.register_forward_hook(lambda _, __, outputs: ramp.expand_as(outputs).clone()):
        logits = run()
    if logits.requires_grad or logits.shape[-1] != len(ramp):  # with a gradient, a weight comes after it
        return None
    slope, top = (logits[0, 0, :2] / ramp[:2]).tolist()
    scale = 1.0 if math.isclose(slope, 1, rel_tol=1e-6) else slope
    cap = None if math.isclose(top, slope, rel_tol=1e-5) else top * 2.0**20
    expected = ramp * scale if cap is None else (ramp * scale / cap).tanh() * cap
    return LinearHead(layer, scale, cap) if torch.allclose(logits.float(), expected, 1e-5, 0) else None


def own_logits(logits: Tensor) -> Tensor:
    return logits.float().clamp(min=LOWEST_LOGIT)


def chunked_logprobs(
    rows: Tensor, targets: Targets, vocab_size: int, logits_of: Callable[[Tensor], Tensor]
) -> Tensor:
    """As `target_logprobs`, for any function from rows to their logits. The backward pass calls it again."""

    def part(chunk: Tensor, start: int, at: Tensor, token_ids: Tensor) -> Tensor:
        logprobs = (logits_of(chunk) / targets.temperature).log_softmax(1)
        kept = targets.kept[start : start + len(chunk)]
        among = without_cut(logprobs, kept, range(vocab_size)).log_softmax(1) if kept else logprobs
        figures = [among[at, token_ids]]
        if targets.entropies:
            figures.append(-(logprobs.exp() * logprobs).sum(1)[at])
        if teacher := targets.teacher:
            theirs = (teacher.logits(slice(start, start + len(chunk))) / targets.temperature).log_softmax(1)
            figures.append(divergence_of(kls_of(logprobs, theirs, teacher.share), teacher.share)[at])
        return torch.stack(figures)

    size = max(1, CHUNK_LOGITS // vocab_size)
    count = 1 + targets.entropies + bool(targets.teacher)
    outputs = rows.new_zeros((count, len(targets.rows)), dtype=torch.float32)
    for index, chunk in enumerate(rows.split(size)):
        (inside,) = torch.where(targets.rows // size == index)
        arguments = chunk, index * size, targets.rows[inside] % size, targets.token_ids[inside]
        outputs[:, inside] = torch.utils.checkpoint.checkpoint(part, *arguments, use_reentrant=False)
    return outputs if targets.entropies else outputs[0]
